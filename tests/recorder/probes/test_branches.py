"""Which lines a branch can skip, and which loop it can end."""

import ast

from tracerec.recorder.probes.distributed.branches import Statement, find

SOURCE = """\
@decorated
def train():
    for epoch in epochs:
        for batch in loader:
            try:
                step()
            except MemoryError:
                continue
            if bad:
                break
            elif done:
                return
            log()
        def nested():
            if other:
                return
    try:
        save()
    except OSError:
        raise
"""


def test_a_functions_own_statements():
    assert find(ast.parse(SOURCE), "train", 1) == [
        Statement(3, 3, 16, reach=16, leaves=3),
        Statement(4, 4, 13, reach=13, leaves=4),
        Statement(7, 5, 8, reach=13, leaves=0),
        Statement(9, 9, 12, reach=13, leaves=4),
        Statement(11, 11, 12, reach=20, leaves=3),
    ]


def test_a_function_that_the_source_no_longer_has():
    assert find(ast.parse(SOURCE), "train", 2) == []
