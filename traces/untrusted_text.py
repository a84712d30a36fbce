"""Escapes text from a trace, which may come from anyone."""

import re
import unicodedata

# The Unicode categories of control, formatting (such as a change of direction), separator,
# surrogate and unassigned characters. XML cannot hold some of the unassigned ones.
_UNPRINTABLE = ("Cc", "Cf", "Zl", "Zp", "Cs", "Cn")

# CI servers execute commands that appear in a job's log. GitHub reads `::error` at the start of a
# line and `##[error]` anywhere, Azure reads `##vso[...]`, and TeamCity `##teamcity[...]`.
_LEADING_COMMAND = re.compile(r"^(\s*):(?=:)")
INLINE_COMMAND = re.compile(r"#(?=#(?:vso|teamcity)?\[)", re.IGNORECASE)


def printable(text: str) -> str:
    """Escape everything that a terminal, or a CI server that reads the log, would act on."""
    if not text.isprintable():
        text = "".join(
            ascii(character)[1:-1] if unicodedata.category(character) in _UNPRINTABLE else character
            for character in text
        )
    if "##" in text:
        text = INLINE_COMMAND.sub(r"\\x23", text)
    return _LEADING_COMMAND.sub(r"\1\\x3a", text) if "::" in text else text
