"""Markdown, for a job's summary or a comment on a pull request."""

import itertools
import re
from collections.abc import Iterator, Sequence

from ....analyzers import phrases
from ....analyzers.engine.findings import Report
from ....replayer.formatting import plural
from ....traces.untrusted_text import printable
from .annotations import Annotation, annotate, incomplete_message, summary
from .repo_paths import Checkout

# A comment on GitHub holds 65,536 characters. The rest is room for the closing line.
_MAX_PAGE_LENGTH = 65_000

_WORD = re.compile(r"(?<!\S)`[^`]+`(?!\S)|\S+")
# Words, numbers and sentence punctuation, which no dialect of Markdown treats as markup.
_PROSE = re.compile(r"\(?(?:\d+\.\d+|[^\W_]+(?:['/,-][^\W_]+)*)%?\)?[.,;:]?")


def render(reports: Sequence[Report]) -> str:
    blocks = ["## tracerec", f"**{summary(reports)}**"]
    details = list(_details(reports))
    room = _MAX_PAGE_LENGTH - sum(map(len, blocks))
    sizes = itertools.accumulate(len(block) + len("\n\n") for block in details)
    shown = [block for block, size in zip(details, sizes, strict=True) if size <= room]
    if left_out := len(details) - len(shown):
        shown.append(f"{plural(left_out, 'more section')} did not fit; see the text report.")
    return "\n\n".join(blocks + shown) + "\n"


def _details(reports: Sequence[Report]) -> Iterator[str]:
    for report in reports:
        if not report.complete:
            yield f"> **Warning:** {_escape(incomplete_message(report))}"
        for caveat in report.caveats:
            yield f"> **Warning:** {_escape(printable(caveat))}"
    yield from map(_finding, annotate(reports, Checkout()))
    if len(reports) > 1:
        yield "### Runs"
        yield from (f"- {_code_span(printable(run.name))}: {summary([run])}" for run in reports)
    elif reports and (rows := list(phrases.outcomes(reports[0]))):
        items = [
            f"- **{outcome}** {_code_span(rule)} {_escape(printable(reason))}".rstrip()
            for rule, outcome, reason in rows
        ]
        caption = f"<summary>The outcomes of {plural(len(items), 'rule')}</summary>"
        yield "\n".join(["<details>", caption, "", *items, "", "</details>"])


def _finding(annotation: Annotation) -> str:
    finding = annotation.finding
    blocks = [
        f"### {finding.severity.label}: {_code_span(finding.rule)}",
        f"At {_code_span(annotation.place)} ({_escape(annotation.when)}): "
        f"{_escape(annotation.message)}",
    ]
    if annotation.source:
        fence = _fence(annotation.source, shortest=3)
        blocks.append(f"{fence}python\n{annotation.source}\n{fence}")
    evidence = enumerate(annotation.evidence, 1)
    blocks.append(
        "\n".join(f"{n}. {_code_span(each.place)} {_escape(each.note)}" for n, each in evidence)
    )
    blocks.append(f"**Fix:** {_escape(annotation.fix)}")
    return "\n\n".join(filter(None, blocks))


def _escape(text: str) -> str:
    """Put all but plain words in code spans. Backslashes would not stop @mentions or URLs."""
    phrases = []
    for is_prose, words in itertools.groupby(_WORD.findall(text), _is_prose):
        phrase = " ".join(words)
        if not is_prose:
            quoted = re.fullmatch(r"`([^`]+)`", phrase)
            phrase = _code_span(quoted[1] if quoted else phrase)
        phrases.append(phrase)
    return " ".join(phrases)


def _is_prose(word: str) -> bool:
    return _PROSE.fullmatch(word) is not None


def _code_span(text: str) -> str:
    fence = _fence(text, shortest=1)
    padding = " " if "`" in text or not text else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def _fence(text: str, shortest: int) -> str:
    """Return a run of backticks that is longer than any in `text`."""
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
