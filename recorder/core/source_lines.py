"""Describes a place in the code: whose file it is, and what the line says."""

import ast
import functools
import itertools
import linecache
import os
import sys
import tokenize
from pathlib import PurePath
from types import CodeType

from ...traces import ignore_comments
from ...traces.records.definitions import Site
from . import enclosing_loops

_MAX_SOURCE_LENGTH = 400
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_STANDARD_LIBRARY = PurePath(os.__file__).parent
_SCRIPTS = PurePath(sys.executable or "").parent


def describe(id: int, code: CodeType, offset: int, line: int, module: str, project: str) -> Site:
    """Return the site of the instruction at `offset` in `code`."""
    file, installed = _shown(code.co_filename, module, project)
    source = _source(code.co_filename, line)
    function = getattr(code, "co_qualname", code.co_name)
    columns = _columns(code, offset, line, source)
    loops = () if installed else enclosing_loops.around(_loops(code.co_filename), code, line)
    source = _with_ignore_comments(source, code.co_filename, line)
    return Site(id, file, line, function, module, installed, source, *columns, loops)


def describe_line(id: int, filename: str, line: int, project: str) -> Site:
    """Return a site of which only the file and the line are known, as with tracemalloc."""
    file, installed = _shown(filename, "", project)
    module = file.removesuffix(".py").replace("/", ".") if installed else ""
    source = _with_ignore_comments(_source(filename, line), filename, line)
    return Site(id, file, line, "", module, installed, source)


def is_users(filename: str, module: str, project: str) -> bool:
    return not _shown(filename, module, project)[1]


def forget_files() -> None:
    """Read every file afresh, as a new recorder must in a process that may have edited some."""
    for cache in (syntax_tree, _ignore_comments, _loops, _lines):
        cache.cache_clear()


@functools.lru_cache(2)
def syntax_tree(filename: str) -> ast.Module:
    return enclosing_loops.parse("".join(_lines(filename)))


def _source(filename: str, line: int) -> str:
    lines = _lines(filename)
    return lines[line - 1].rstrip()[:_MAX_SOURCE_LENGTH] if 0 < line <= len(lines) else ""


def _with_ignore_comments(source: str, filename: str, line: int) -> str:
    """Append the ignore comments from the statement's other lines, which a trace lacks."""
    comment = _ignore_comments(filename).get(line, "")
    return source if comment in source else f"{source}  {comment}"


@functools.lru_cache(1024)
def _ignore_comments(filename: str) -> dict[int, str]:
    return ignore_comments.ignore_comments(_lines(filename))


@functools.lru_cache(1024)
def _loops(filename: str) -> list[range]:
    return enclosing_loops.find("".join(_lines(filename)))


def _shown(filename: str, module: str, project: str) -> tuple[str, bool]:
    cell = _cell_number(filename)
    return _classify(filename, module, project) if cell is None else (f"cell {cell}", False)


def _cell_number(filename: str) -> int | None:
    """Return the number of the notebook's cell that last had this file name, if one did."""
    ipython = sys.modules.get("IPython.core.interactiveshell")
    shell = getattr(getattr(ipython, "InteractiveShell", None), "_instance", None)
    numbers = getattr(getattr(shell, "compile", None), "_filename_map", {})
    return numbers.get(filename)


@functools.lru_cache(1024)
def _classify(filename: str, module: str, project: str) -> tuple[str, bool]:
    """Return the path to show, and whether the file is installed code rather than the user's."""
    if filename.startswith("<"):
        return filename, module != "__main__"
    path = PurePath(os.path.abspath(filename))
    for depth in reversed(range(len(path.parts))):
        if path.parts[depth] in _PACKAGE_FOLDERS:
            return "/".join(path.parts[depth + 1 :]), True
    if path.is_relative_to(_STANDARD_LIBRARY):
        return str(path.relative_to(_STANDARD_LIBRARY)), True
    if path.parent == _SCRIPTS:
        return path.name, True
    # A torch that was built in place is no more the user's code than one in site-packages.
    if module.partition(".")[0] == "torch" and "torch" in path.parts:
        depth = len(path.parts) - 1 - path.parts[::-1].index("torch")
        return "/".join(path.parts[depth:]), True
    for candidate in (path, PurePath(os.path.realpath(path))):
        if candidate.is_relative_to(project):
            return str(candidate.relative_to(project)), False
    return str(path), False


# This avoids `linecache`, because filling that could change what the job's own tracebacks print.
@functools.lru_cache(16)
def _lines(filename: str) -> list[str]:
    if _cell_number(filename) is not None:
        return linecache.getlines(filename)  # where IPython has put them
    try:
        if not os.path.isfile(filename):
            return []
        with tokenize.open(filename) as file:
            return file.readlines()
    except (OSError, SyntaxError, ValueError):
        return []


def _columns(code: CodeType, offset: int, line: int, source: str) -> tuple[int, int]:
    """Return the instruction's first and last column in characters, or zeros if unknown."""
    if sys.version_info < (3, 11) or offset < 0:
        return 0, 0
    position = next(itertools.islice(code.co_positions(), offset // 2, None), None)
    if position is None:
        return 0, 0
    first_line, last_line, start, end = position
    if first_line != line or start is None or end is None:
        return 0, 0
    encoded = source.encode(errors="replace")  # Python counts columns in UTF-8 bytes
    before, through = encoded[:start], encoded[:end] if last_line == line else encoded
    return len(before.decode(errors="ignore")), len(through.decode(errors="ignore"))
