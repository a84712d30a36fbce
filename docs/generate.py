"""Writes the pages that come from the code: the rules, the trace's records and the options."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import click
from tracerec.analyzers import rules
from tracerec.cli.main import tracerec
from tracerec.cli.reports import rule_pages
from tracerec.traces.format import codec
from tracerec.traces.records.kinds import KIND_NAMES

DOCS = Path(__file__).parent

_NOTICE = "<!-- Written by `make docs`, from the docstrings. -->\n\n"
_HELP = re.compile(r"(```text\n)Usage: tracerec (\w+) .*?(```)", re.DOTALL)


def pages() -> dict[Path, str]:
    found = {
        DOCS / "rules" / f"{rule.id}.md": _NOTICE + rule_pages.page(rule) for rule in rules.ALL
    }
    found[DOCS / "rules.md"] = _NOTICE + "".join(_rule_index())
    found[DOCS / "records.md"] = _NOTICE + "".join(_records())
    for page in (DOCS / "commands").glob("*.md"):
        found[page] = _HELP.sub(lambda m: f"{m[1]}{_help(m[2])}\n{m[3]}", page.read_text())
    return found


def _rule_index() -> Iterator[str]:
    yield "# Rules\n\n`tracerec explain RULE` prints the same pages.\n\n"
    yield "| Rule | Fires when |\n|---|---|\n"
    for rule in rules.ALL:
        yield f"| [{rule.id}](rules/{rule.id}.md) | {rule.summary()} |\n"


def _records() -> Iterator[str]:
    yield "# Records\n\nEverything that a trace can hold, in [this format](trace-format.md).\n"
    for module in (codec.definitions, codec.events, codec.ops, codec.captures):
        yield f"\n{inspect.getdoc(module)}\n\n"
        yield "| Kind | Record | Fields | Meaning |\n|---|---|---|---|\n"
        for number, kind in sorted(codec.TYPES.items()):
            if kind.__module__.startswith(module.__name__):
                meaning = " ".join((inspect.getdoc(kind) or "").split())
                yield f"| {number} | {_names(kind)} | {', '.join(kind._fields)} | {meaning} |\n"


def _names(kind: type) -> str:
    released = KIND_NAMES[kind]
    return released if released == kind.__name__ else f'{kind.__name__} (kind "{released}")'


def _help(name: str) -> str:
    parent = click.Context(tracerec, info_name="tracerec", **tracerec.context_settings)
    command = tracerec.get_command(parent, name)
    assert command is not None
    return command.get_help(click.Context(command, parent, name, terminal_width=96))


if __name__ == "__main__":
    for path, text in pages().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
