"""Parses `# tracerec: ignore[rule]` comments, for both the recorder and the analyzers."""

import re
import tokenize
from collections.abc import Sequence

_IGNORE = re.compile(r"#\s*tracerec:\s*ignore(?:\s*\[(?P<rules>[^\]]*)\]|(?![\w-]|\s*\[))")
_STRING_OR_HASH = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|#""")
_WHITESPACE_TOKENS = frozenset({tokenize.NL, tokenize.INDENT, tokenize.DEDENT})

EVERY_RULE = "*"


def split(line: str) -> tuple[str, str]:
    """Split a source line into its code and its trailing comment."""
    hashes = (found.start() for found in _STRING_OR_HASH.finditer(line) if found[0] == "#")
    start = next(hashes, len(line))
    return line[:start], line[start:]


def normalized_code(line: str) -> str:
    """Return a line without whitespace or comment, so that reformatting does not change it."""
    return "".join(split(line)[0].split())


def ignored_by(comment: str) -> list[str]:
    """Return the rule names in an ignore comment. A comment without brackets gives `EVERY_RULE`."""
    lists = (EVERY_RULE if m["rules"] is None else m["rules"] for m in _IGNORE.finditer(comment))
    return [name.strip("'\"") for names in lists for name in names.replace(",", " ").split()]


def ignore_comments(lines: Sequence[str]) -> dict[int, str]:
    """Return the ignore comments of a source file, by line number.

    A comment on any line of a multi-line statement applies to all of its lines.
    """
    found: dict[int, str] = {}
    if not any("tracerec:" in line for line in lines):
        return found
    statement_start, comments = 0, []
    try:
        for token in tokenize.generate_tokens(iter(lines).__next__):
            if token.type == tokenize.COMMENT:
                if statement_start:
                    comments += [m[0] for m in _IGNORE.finditer(token.string)]
            elif token.type == tokenize.NEWLINE:
                if comments:
                    found |= dict.fromkeys(
                        range(statement_start, token.start[0] + 1), "  ".join(comments)
                    )
                statement_start, comments = 0, []
            elif not statement_start and token.type not in _WHITESPACE_TOKENS:
                statement_start = token.start[0]
    except (tokenize.TokenError, SyntaxError):
        pass  # the statements before a syntax error still count
    return found
