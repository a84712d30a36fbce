"""The only two ways by which text from a trace enters the page."""

import html
import json

from ...terminal import printable

# Longer than any real message. It keeps a forged one from swelling the page.
_LONGEST = 2000


def shown(text: str, longest: int = _LONGEST) -> str:
    """With control characters and changes of direction spelled out."""
    text = printable(text.replace("\t", "    "))
    return text if len(text) <= longest else text[: longest - 1] + "…"


def escaped(text: str) -> str:
    """For an element's content, or a quoted attribute."""
    return html.escape(shown(text))


def embedded(data: object) -> str:
    """As JSON that cannot end the `<script>` that holds it, or open a comment there."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
