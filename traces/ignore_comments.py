"""`# tracerec: ignore[rule]` comments, which the recorder keeps and the analyzers obey."""

import re
import tokenize
from collections.abc import Sequence

_IGNORE = re.compile(r"#\s*tracerec:\s*ignore(?:\s*\[(?P<rules>[^\]]*)\]|(?![\w-]|\s*\[))")
_STRING_OR_HASH = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|#""")
_LAYOUT = frozenset({tokenize.NL, tokenize.INDENT, tokenize.DEDENT})

EVERY_RULE = "*"


def split(line: str) -> tuple[str, str]:
    """The code on a line, and the comment after it."""
    hashes = (found.start() for found in _STRING_OR_HASH.finditer(line) if found[0] == "#")
    start = next(hashes, len(line))
    return line[:start], line[start:]


def normalized_code(line: str) -> str:
    """What stays the same when a line is indented, respaced or commented on."""
    return "".join(split(line)[0].split())


def ignored_by(comment: str) -> list[str]:
    """The rules that a comment names. One without brackets stands for every rule."""
    lists = (EVERY_RULE if m["rules"] is None else m["rules"] for m in _IGNORE.finditer(comment))
    return [name.strip("'\"") for names in lists for name in names.replace(",", " ").split()]


def ignore_comments(lines: Sequence[str]) -> dict[int, str]:
    """By line number. A comment on any line of a statement stands on all of them."""
    found: dict[int, str] = {}
    if not any("tracerec:" in line for line in lines):
        return found
    first, comments = 0, []
    try:
        for token in tokenize.generate_tokens(iter(lines).__next__):
            if token.type == tokenize.COMMENT:
                comments += [m[0] for m in _IGNORE.finditer(token.string)] if first else []
            elif token.type == tokenize.NEWLINE:
                if comments:
                    found |= dict.fromkeys(range(first, token.start[0] + 1), "  ".join(comments))
                first, comments = 0, []
            elif not first and token.type not in _LAYOUT:
                first = token.start[0]
    except (tokenize.TokenError, SyntaxError):
        pass  # a file in the middle of an edit still has its statements up to there
    return found
