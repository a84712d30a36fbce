"""Each `at(n)` below lies in n loops of its own function."""

import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
from tracerec.recorder.core import enclosing_loops, source_lines

LOOPS = enclosing_loops.find(Path(__file__).read_text())


def handlers_outside_a_loop(at):
    with nullcontext():
        at(0)
    at(0)
    for _ in range(2):
        at(1)
    try:
        at(0)
        raise KeyError
    except KeyError:
        at(0)
    at(0)
    for _ in range(2):
        at(1)


def handlers_inside_loops(at):
    for epoch in range(2):
        for step in range(2):
            try:
                at(2)
                {0: 0}[step]
            except KeyError:
                at(2)
                continue
            at(2)
        with nullcontext():
            at(1)
        if epoch:
            at(1)
        at(1)
    at(0)


def a_loop_inside_a_handler(at):
    try:
        raise KeyError
    except KeyError:
        for _ in range(2):
            at(1)
        at(0)


def a_while_that_continues(at):
    step = 0
    while step < 3:
        step += 1
        at(1)
        if step == 1:
            at(1)
            continue
        at(1)
    at(0)


def ways_out(at):
    for step in range(3):
        at(1)
        if step:
            at(1)
            break
    for step in range(2):
        if step > 5:
            break
    else:
        at(0)
    at(0)


def a_while_that_breaks(at):
    step = 0
    while step < 3:
        with nullcontext():
            step += 1
        if step == 2:
            at(1)
            break
        at(1)
    at(0)


def endless(at):
    while True:
        for _ in range(2):
            at(2)
        if at(1) is None:
            break
    at(0)


def a_function_inside_a_loop(at):
    for _ in range(2):

        def inner():
            at(0)
            for _ in range(2):
                at(1)

        inner()


@pytest.mark.parametrize(
    "program",
    [
        handlers_outside_a_loop,
        handlers_inside_loops,
        a_loop_inside_a_handler,
        a_while_that_continues,
        ways_out,
        a_while_that_breaks,
        endless,
        a_function_inside_a_loop,
    ],
)
def test_the_loops_around_a_call(program):
    expected, found = {}, {}

    def at(depth):
        frame = sys._getframe(1)
        expected[frame.f_lineno] = depth
        found[frame.f_lineno] = len(enclosing_loops.around(LOOPS, frame.f_code, frame.f_lineno))

    program(at)

    assert expected
    assert found == expected


def test_a_site_has_loops_only_if_its_source_can_be_read(tmp_path):
    source = "x = 0\nfor a in ():\n    while a:\n        pass\n"
    (tmp_path / "kept.py").write_text(source)
    (tmp_path / "edited.py").write_text(source + "def (")

    def loops(name):
        code = compile(source, tmp_path / name, "exec")
        return source_lines.describe(1, code, 0, 4, "__main__", str(tmp_path)).loops

    assert [loops(name) for name in ("kept.py", "edited.py", "deleted.py")] == [(2, 3), (), ()]


@pytest.mark.parametrize("action", ["default", "error"])
def test_parsing_neither_warns_nor_repeats_the_jobs_warnings(action):
    def warn_once():
        warnings.warn("the job's own", UserWarning, stacklevel=1)

    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter(action)
        warnings.simplefilter("default", UserWarning)
        filters = list(warnings.filters)
        warn_once()
        assert enclosing_loops.find("while 1if x else 2:\n    '\\d'\n") == [range(1, 3)]
        warn_once()
        assert warnings.filters == filters
    assert [str(warning.message) for warning in shown] == ["the job's own"]
