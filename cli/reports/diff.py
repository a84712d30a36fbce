"""What `tracerec diff` prints. Keys may be added to its JSON; none is ever removed."""

import json
from collections.abc import Iterator
from typing import Any

from ...analyzers.diff.compare import Comparison, Difference, Side
from ...replayer import formatting
from ...traces.untrusted_text import printable
from .replay.json import location

SCHEMA_VERSION = 1


def as_json(comparison: Comparison) -> str:
    difference = comparison.difference
    document = {
        "schema_version": SCHEMA_VERSION,
        "match": difference is None and not comparison.missing_data,
        "difference": _difference_json(difference) if difference else None,
        "settings": [setting._asdict() for setting in comparison.settings],
        "complete": not comparison.missing_data,
        "warnings": comparison.missing_data,
    }
    return json.dumps(document, indent=2) + "\n"


def as_text(comparison: Comparison) -> str:
    if comparison.difference is not None:
        lines = list(_divergence_lines(comparison.difference, comparison.ranks))
    else:
        result = "No difference in the intact part" if comparison.missing_data else "The runs match"
        extent = (
            formatting.plural(comparison.steps, "step"),
            formatting.plural(comparison.ranks, "rank"),
        )
        lines = [f"{result}: {extent[0]} on {extent[1]}."]
    if comparison.settings:
        lines += ["", "versions and settings that differ (good -> bad):"]
        width = max(len(setting.name) for setting in comparison.settings)
        lines += [
            f"  {name:{width}}  {good or '(none)'} -> {bad or '(none)'}"
            for name, good, bad in comparison.settings
        ]
    return "".join(f"{printable(line)}\n" for line in lines)


def _divergence_lines(difference: Difference, ranks: int) -> Iterator[str]:
    where = f", {formatting.ranks(difference.ranks)}" if ranks > 1 and difference.ranks else ""
    yield f"step {difference.step}{where}: {difference.message}"
    sides = {"both": difference.after, "good": difference.good, "bad": difference.bad}
    for label, side in sides.items():
        if side is not None:
            yield f"  {label + ':':5} {side.what}"
            if site := side.site:
                yield f"        {site.file}:{site.line}  {site.source.strip()}".rstrip()
    if difference.note is not None:
        yield f"  note: {difference.note}"
    if difference.may_be_random:
        yield "  help: if the runs are not seeded alike, --any-seed lists what else differs"


def _difference_json(difference: Difference) -> dict[str, Any]:
    return {
        "kind": difference.kind.value,
        "message": difference.message,
        "step": difference.step,
        "ranks": difference.ranks,
        "good": _side_json(difference.good),
        "bad": _side_json(difference.bad),
        "after": _side_json(difference.after) if difference.after else None,
        "note": difference.note,
    }


def _side_json(side: Side) -> dict[str, Any]:
    return {"what": side.what, "location": location(side.site)}
