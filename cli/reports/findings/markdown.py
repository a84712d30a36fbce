"""Markdown, for a job's summary or a comment on a pull request."""

import itertools
import re
from collections.abc import Iterator, Sequence

from ....analyzers.engine.findings import Report
from ....replayer.formatting import plural
from ...terminal import printable
from .annotations import Annotation, annotate, incompleteness, tally
from .repo_paths import Checkout

# A comment on GitHub holds 65,536 characters. The rest is room for the closing line.
_LONGEST_PAGE = 65_000

_WORD = re.compile(r"(?<!\S)`[^`]+`(?!\S)|\S+")
# Words and numbers with a sentence's punctuation, which no dialect of Markdown acts on.
_PROSE = re.compile(r"\(?(?:\d+\.\d+|[^\W_]+(?:['/,-][^\W_]+)*)%?\)?[.,;:]?")


def render(reports: Sequence[Report]) -> str:
    blocks = ["## tracerec", f"**{tally(reports)}**"]
    details = list(_details(reports))
    room = _LONGEST_PAGE - sum(map(len, blocks))
    sizes = itertools.accumulate(len(block) + len("\n\n") for block in details)
    shown = [block for block, size in zip(details, sizes, strict=True) if size <= room]
    if left_out := len(details) - len(shown):
        shown.append(f"{plural(left_out, 'more section')} did not fit; see the text report.")
    return "\n\n".join(blocks + shown) + "\n"


def _details(reports: Sequence[Report]) -> Iterator[str]:
    for report in reports:
        if not report.complete:
            yield f"> **Warning:** {_text(incompleteness(report))}"
        for doubt in report.caveats:
            yield f"> **Warning:** {_text(printable(doubt))}"
    yield from map(_finding, annotate(reports, Checkout()))
    if len(reports) > 1:
        yield "### Runs"
        yield from (f"- {_code(printable(run.name))}: {tally([run])}" for run in reports)
    elif reports and (skipped := reports[0].not_checked):
        items = [f"- {_code(rule)}: {_text(printable(why))}" for rule, why in skipped.items()]
        summary = f"<summary>{plural(len(items), 'rule')} not checked</summary>"
        yield "\n".join(["<details>", summary, "", *items, "", "</details>"])


def _finding(annotation: Annotation) -> str:
    finding = annotation.finding
    blocks = [
        f"### {finding.severity.label}: {_code(finding.rule)}",
        f"At {_code(annotation.place)} ({_text(annotation.when)}): {_text(annotation.message)}",
    ]
    if annotation.source:
        fence = _fence(annotation.source, shortest=3)
        blocks.append(f"{fence}python\n{annotation.source}\n{fence}")
    steps = enumerate(annotation.steps, 1)
    blocks.append("\n".join(f"{n}. {_code(step.place)} {_text(step.note)}" for n, step in steps))
    blocks.append(f"**Fix:** {_text(annotation.fix)}")
    return "\n\n".join(filter(None, blocks))


def _text(text: str) -> str:
    """All but prose goes into code spans. Backslashes would not stop @mentions or bare links."""
    phrases = []
    for is_prose, words in itertools.groupby(_WORD.findall(text), _is_prose):
        phrase = " ".join(words)
        if not is_prose:
            quoted = re.fullmatch(r"`([^`]+)`", phrase)
            phrase = _code(quoted[1] if quoted else phrase)
        phrases.append(phrase)
    return " ".join(phrases)


def _is_prose(word: str) -> bool:
    return _PROSE.fullmatch(word) is not None


def _code(text: str) -> str:
    fence = _fence(text, shortest=1)
    padding = " " if "`" in text or not text else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
