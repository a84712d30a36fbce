"""Finds the `for` and `while` statements that enclose a line of source."""

import ast
import contextlib
import re
import warnings
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

_FILENAME = "<tracerec>"
_IGNORE_OWN_WARNINGS = ("ignore", None, Warning, re.compile(re.escape(_FILENAME)), 0)

# Expressions, which are most of a syntax tree, hold no statements and so are never visited.
_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")


def find(source: str) -> list[range]:
    """Return the lines of each loop, from its header to the end of its body, outer loops first.

    Source that does not parse, as when the file was edited after the job started, has no loops.
    """
    try:
        return list(_loops_in(parse(source)))
    except RecursionError:
        return []


def parse(source: str) -> ast.Module:
    """Return the syntax tree of some source, or an empty one."""
    try:
        with _parser_warnings_ignored():
            return ast.parse(source, _FILENAME)
    except (SyntaxError, ValueError, RecursionError, MemoryError, SystemError):
        return ast.Module([], [])


def around(loops: Iterable[range], code: CodeType, line: int) -> tuple[int, ...]:
    """Return the first line of each loop in `code` that encloses `line`, outermost first."""
    # A loop that starts before the function does is not the function's own.
    return tuple(loop.start for loop in loops if line in loop and loop.start >= code.co_firstlineno)


def _loops_in(node: Any) -> Iterator[range]:
    if isinstance(node, ast.For | ast.AsyncFor | ast.While):
        yield range(node.lineno, (node.body[-1].end_lineno or node.lineno) + 1)
    for block in _BLOCKS:
        for child in getattr(node, block, ()):
            yield from _loops_in(child)


@contextlib.contextmanager
def _parser_warnings_ignored() -> Iterator[None]:
    """Silence the parser's warnings about the job's source, such as for an invalid escape.

    `warnings.catch_warnings` would affect the job's other threads, and would make Python forget
    which warnings it has shown, so that the job printed them again. This filter matches only our
    own file name, and is added without telling the `warnings` module that anything has changed.
    """
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_OWN_WARNINGS)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # another thread has reset the filters
            filters.remove(_IGNORE_OWN_WARNINGS)
