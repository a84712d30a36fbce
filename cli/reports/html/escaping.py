"""Escapes text from a trace, which enters the page only through `escaped` or `embedded`."""

import html
import json

from ....traces.untrusted_text import printable

# This is longer than any real message, and keeps a forged one from inflating the page.
_MAX_TEXT_LENGTH = 2000


def displayed(text: str, max_length: int = _MAX_TEXT_LENGTH) -> str:
    """Spell out control characters and changes of direction, and truncate long text."""
    text = printable(text.replace("\t", "    "))
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def escaped(text: str) -> str:
    """Escape text for an element's content or a quoted attribute."""
    return html.escape(displayed(text))


def embedded(data: object) -> str:
    """Return JSON that cannot close the `<script>` that holds it, or open a comment there."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
