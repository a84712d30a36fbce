"""What came of re-executing an op window, as text or as JSON."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ....replayer.locations import Locator
from ....replayer.reexecute.outcome import Outcome, Result
from ....replayer.reexecute.select_window import Action, SelectedWindow, location_of
from ....replayer.state.calls import Location
from ....replayer.state.ops import Op
from ...terminal import printable

SCHEMA_VERSION = 1

_OPERATORS_LISTED = 4

# A window that ends for any other reason ends where the job's step or the job did.
_CUT_SHORT_BY = ("a gap", "a failed probe", "the op limit", "the end of the trace")


def as_text(outcome: Outcome, script: Path | None) -> str:
    lines = [*_verdict(outcome), "", *_counts(outcome)]
    lines += [f"note: {note}" for note in _notes(outcome)]
    if script is not None:
        does = "fails the same way" if outcome.result is Result.REPRODUCED else "runs clean"
        lines.append(f"Wrote {script}, which {does}.")
    return "".join(f"{printable(line)}\n" for line in lines)


def as_json(outcome: Outcome, script: Path | None) -> str:
    excerpt, tally = outcome.selected, outcome.counts
    failure = None
    if excerpt.failure is not None:
        failure = {
            **_place(excerpt, excerpt.failing, excerpt.failure),
            "recorded": f"{excerpt.failure.name}: {excerpt.failure.message}",
            "replayed": _error(outcome) if outcome.error is not None else None,
            "backward_of": outcome.node_op and _place(excerpt, outcome.node_op, outcome.node_op),
            "overwritten_by": outcome.writer and _place(excerpt, outcome.writer, outcome.writer),
        }
    document = {
        "schema_version": SCHEMA_VERSION,
        "result": outcome.result.value,
        "reason": outcome.reason or None,
        "rank": excerpt.process.rank,
        "steps": excerpt.steps,
        "full": excerpt.window.full,
        "failure": failure,
        "ops": {
            "executed": tally.executed,
            "substituted": tally.substituted,
            "adjusted": tally.adjusted,
        },
        "backward_passes": tally.backward_passes,
        "script": script and str(script),
        "notes": list(_notes(outcome)),
        "warnings": excerpt.missing_data,
    }
    return json.dumps(document, indent=2) + "\n"


def _place(excerpt: SelectedWindow, action: Action | None, otherwise: Location) -> dict[str, Any]:
    moment = location_of(action) if action is not None else otherwise
    site = Locator().line(moment.stack)
    return {
        "op": excerpt.operator(action) if isinstance(action, Op) else action and "backward",
        "position": action.number if isinstance(action, Op) else None,
        "step": moment.step,
        "location": {"file": site.file, "line": site.line, "source": site.source},
    }


def _verdict(outcome: Outcome) -> Iterator[str]:
    excerpt, failure = outcome.selected, outcome.selected.failure
    if failure is None:
        is_clean = outcome.result is Result.CLEAN
        yield "The window ran clean." if is_clean else "The window could not be replayed."
        return
    did = "reproduced" if outcome.result is Result.REPRODUCED else "did not reproduce"
    failing = excerpt.failing
    at = f" at {_name(excerpt, failing)}" if failing is not None else ""
    yield f"The failure {did}{at}, in step {failure.step} of {excerpt.process.name}."
    yield f"  --> {_line(location_of(failing) if failing is not None else failure)}"
    if outcome.node_op is not None:
        yield f"  in the backward of {_name(excerpt, outcome.node_op)}"
        yield f"      {_line(outcome.node_op)}"
    if outcome.writer is not None:
        yield f"  whose saved tensor was overwritten by {_name(excerpt, outcome.writer)}"
        yield f"      {_line(outcome.writer)}"
    yield f"  recorded: {failure.name}: {_gist(failure.message)}"
    if outcome.error is not None:
        yield f"  replayed: {_gist(_error(outcome))}"


def _counts(outcome: Outcome) -> Iterator[str]:
    excerpt, tally = outcome.selected, outcome.counts
    first, last = excerpt.steps
    steps = f"step {first}" if first == last else f"steps {first}-{last}"
    passes = "backward pass" if tally.backward_passes == 1 else "backward passes"
    yield (
        f"Ran {_ops(tally.executed)} and {tally.backward_passes} {passes} on meta tensors: "
        f"{steps} of {excerpt.process.name}."
    )
    if count := tally.substituted.total():
        yield f"{_ops(count)} took recorded outputs instead: {_listed(tally.substituted)}."
    if count := tally.adjusted.total():
        yield f"{_ops(count)} ran, but took a recorded shape or dtype: {_listed(tally.adjusted)}."


def _notes(outcome: Outcome) -> Iterator[str]:
    excerpt, tally = outcome.selected, outcome.counts
    for process in excerpt.other_endings[:1]:
        yield f"{process.name} {process.ending.describe()}, which this replay does not show"
    if tally.caught:
        yield f"left out, since they raised and the job went on: {tally.caught} ops or passes"
    if tally.skipped_passes:
        yield f"left out, since they cannot run on meta: {tally.skipped_passes} backward passes"
    if excerpt.failure is None and excerpt.window.closed_by in _CUT_SHORT_BY:
        yield f"the window was cut short by {excerpt.window.closed_by}"


def _name(excerpt: SelectedWindow, action: Action) -> str:
    if not isinstance(action, Op):
        return "backward"
    inside = f", in {action.event.module}" if action.event.module else ""
    return f"{excerpt.operator(action)} (op {action.number}{inside})"


def _line(moment: Location) -> str:
    site = Locator().line(moment.stack)
    return f"{site.file}:{site.line}  {site.source.strip()}".rstrip()


def _error(outcome: Outcome) -> str:
    return f"{type(outcome.error).__name__}: {outcome.error}"


def _gist(message: str) -> str:
    return message.partition("\n")[0].partition(" Hint: ")[0]


def _ops(count: int) -> str:
    return "1 op" if count == 1 else f"{count:,} ops"


def _listed(counts: Counter[str]) -> str:
    listed = [f"{name} ({count:,})" for name, count in counts.most_common(_OPERATORS_LISTED)]
    return ", ".join(listed) + (", ..." if len(counts) > len(listed) else "")
