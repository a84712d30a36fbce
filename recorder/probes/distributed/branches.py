"""Records the statements at which ranks can part, in the user's functions that make recorded calls.

A branch leaves no event. But given the last call that two ranks shared, and the one that only one
of them made, these definitions let the analysis name the statement in between.
"""

import ast
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist

from ....traces.records import definitions
from ...core import limits, source_lines
from ...core.guard import Recorder
from ...core.python_core import Call
from ...tracking.patching import Probe
from ...tracking.planner import Phase

_MAX_BRANCHES = 512  # of one function

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


class Statement(NamedTuple):
    """The line of a `definitions.Branch`, and its other fields."""

    line: int
    first: int
    last: int
    reach: int
    leaves: int


def install(probe: Probe, recorder: Recorder) -> None:
    stacks: set[int] = set()
    functions: set[tuple[str, str, int]] = set()

    def define_for_call(call: Call) -> None:
        is_new = call.event.stack not in stacks and len(stacks) < limits.MAX_TRANSITIONS
        if not (is_new and dist.is_available() and dist.is_initialized()):
            return
        stacks.add(call.event.stack)
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            code = frame.f_code
            key = (code.co_filename, code.co_name, code.co_firstlineno)
            if key not in functions and recorder.stacks.is_users(frame):
                functions.add(key)
                for line, *rest in find(source_lines.syntax_tree(code.co_filename), *key[1:]):
                    site = recorder.stacks.site_at(frame, line)
                    recorder.writer.define(definitions.Branch(site, *rest))
            frame = frame.f_back

    probe.listen(Phase.BEFORE, define_for_call)


def find(tree: ast.Module, name: str, first_line: int) -> list[Statement]:
    """Return the branches and loops of the function with this name and first line."""
    body = tree.body if name == "<module>" else []
    for node in () if body else ast.walk(tree):
        if isinstance(node, _FUNCTIONS) and node.name == name:
            start = min(each.lineno for each in (node, *node.decorator_list))
            body = node.body if start == first_line else body
    return list(_in_block(body, [], _end(body[-1])))[:_MAX_BRANCHES] if body else []


def _end(node: Any) -> int:
    return int(node.end_lineno or node.lineno)


def _in_block(block: list[Any], loops: list[Any], function_end: int) -> Iterator[Statement]:
    for node in block:
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            continue
        is_loop = isinstance(node, _LOOPS)
        if is_loop:
            yield Statement(node.lineno, node.lineno, _end(node), _end(node), node.lineno)
        elif isinstance(node, ast.If):
            yield _branch(node, node, [*node.body, *node.orelse], loops, function_end)
        for handler in getattr(node, "handlers", ()):
            if not isinstance(handler.body[-1], ast.Raise):
                yield _branch(handler, node, handler.body, loops, function_end)
        yield from _in_block(getattr(node, "body", []), loops + [node] * is_loop, function_end)
        for field in ("handlers", "cases", "orelse", "finalbody"):
            yield from _in_block(getattr(node, field, []), loops, function_end)


def _branch(head: Any, whole: Any, body: list[Any], loops: list[Any], end: int) -> Statement:
    jumps, reach, leaves = set(map(type, body)), _end(whole), 0
    if ast.Return in jumps:
        reach, leaves = end, loops[0].lineno if loops else 0
    elif loops and jumps & {ast.Break, ast.Continue}:
        reach, leaves = _end(loops[-1]), loops[-1].lineno if ast.Break in jumps else 0
    return Statement(head.lineno, whole.lineno, _end(whole), reach, leaves)
