"""Finds a recorded line in the current sources, so that a new ignore comment needs no new run."""

import ast
import os
import tokenize
import warnings
from pathlib import Path

from ...traces import ignore_comments
from ...traces.records.definitions import Site

# A trace can name any file as a source, including a huge one.
_MAX_SOURCE_SIZE = 8 << 20

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def folders_up(start: Path) -> list[Path]:
    """Return `start` and its parents, up to the root of its repository or of the file system."""
    folders = [start, *start.parents]
    top = next((n for n, f in enumerate(folders) if os.path.exists(f / ".git")), len(folders))
    return folders[: top + 1]


def comment_at(site: Site, start: Path) -> str | None:
    """Return the ignore comments that the statement at `site` has in the current sources.

    The line is found by its code, since it may have moved. The result is None if it is not found,
    or if several lines match and their comments differ.
    """
    if site.installed or not (code := ignore_comments.normalized_code(site.source)):
        return None
    # The recorder's paths start at the repository's root, or at its own folder if there is none.
    folders = folders_up(start)
    for folder in folders[::-1] if os.path.exists(folders[-1] / ".git") else folders:
        lines = _lines(folder / site.file)
        numbers = [
            n for n, line in enumerate(lines, 1) if ignore_comments.normalized_code(line) == code
        ]
        if len(numbers) > 1:
            numbers = _in_function(numbers, lines, site.function) or numbers
        if site.line in numbers:
            numbers = [site.line]
        if numbers:
            comments_by_line = ignore_comments.ignore_comments(lines)
            comments = {comments_by_line.get(number, "") for number in numbers}
            return comments.pop() if len(comments) == 1 else None
    return None


def _lines(path: Path) -> list[str]:
    try:
        if not path.is_file() or not 0 < path.stat().st_size <= _MAX_SOURCE_SIZE:
            return []
        with tokenize.open(path) as file:
            return file.readlines()
    except (OSError, SyntaxError, ValueError):
        return []


def _in_function(numbers: list[int], lines: list[str], function: str) -> list[int]:
    """Return the line numbers among `numbers` that are inside the named function."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the user's own escape sequences
            tree = ast.parse("".join(lines))
    except (SyntaxError, ValueError, RecursionError):
        return []
    scopes = [node for node in ast.walk(tree) if isinstance(node, _SCOPES)]  # outermost first
    # Before Python 3.11, a trace has only the last part of the qualified name.
    wanted = [name for name in function.split(".") if not name.startswith("<")]

    def is_inside(number: int) -> bool:
        names = [s.name for s in scopes if s.lineno <= number <= (s.end_lineno or 0)]
        return names[-len(wanted) :] == wanted

    return list(filter(is_inside, numbers))
