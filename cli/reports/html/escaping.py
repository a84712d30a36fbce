"""Prepares text from a trace for the page. The template escapes it as markup."""

from ....traces.records.definitions import Site
from ....traces.untrusted_text import printable

# This is longer than any real message, and keeps a forged one from inflating the page.
_MAX_TEXT_LENGTH = 2000
MAX_NAME_LENGTH = 160


def displayed(text: str, max_length: int = _MAX_TEXT_LENGTH) -> str:
    """Spell out control characters and changes of direction, and truncate long text."""
    text = printable(text.replace("\t", "    "))
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def place(site: Site) -> str:
    return f"{displayed(site.file, MAX_NAME_LENGTH)}:{site.line}"
