"""Renders the outcome of re-executing an op window, as text or JSON."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ....analyzers.phrases import step_range
from ....replayer.formatting import plural
from ....replayer.locations import Locator
from ....replayer.reexecute.outcome import Outcome, Result
from ....replayer.reexecute.select_window import Action, SelectedWindow, location_of
from ....replayer.state.calls import Location
from ....replayer.state.ops import Op
from ....traces.untrusted_text import printable

SCHEMA_VERSION = 1

_MAX_OPERATORS_LISTED = 4

# Any other reason means that the window ran to the end of its step, or of the job.
_CUT_SHORT_BY = ("a gap", "a failed probe", "the op limit", "the end of the trace")


def as_text(outcome: Outcome, script: Path | None) -> str:
    lines = [*_result_lines(outcome), "", *_count_lines(outcome)]
    lines += [f"note: {note}" for note in _notes(outcome)]
    if script is not None:
        does = "fails the same way" if outcome.result is Result.REPRODUCED else "runs clean"
        lines.append(f"Wrote {script}, which {does}.")
    return "".join(f"{printable(line)}\n" for line in lines)


def as_json(outcome: Outcome, script: Path | None) -> str:
    selected, counts = outcome.selected, outcome.counts
    failure = None
    if selected.failure is not None:
        failure = {
            **_place(selected, selected.failing, selected.failure),
            "recorded": f"{selected.failure.name}: {selected.failure.message}",
            "replayed": _error(outcome) if outcome.error is not None else None,
            "backward_of": outcome.node_op and _place(selected, outcome.node_op, outcome.node_op),
            "overwritten_by": outcome.writer and _place(selected, outcome.writer, outcome.writer),
        }
    document = {
        "schema_version": SCHEMA_VERSION,
        "result": outcome.result.value,
        "reason": outcome.reason or None,
        "rank": selected.process.rank,
        "steps": selected.steps,
        "full": selected.window.full,
        "failure": failure,
        "ops": {
            "executed": counts.executed,
            "substituted": counts.substituted,
            "adjusted": counts.adjusted,
        },
        "backward_passes": counts.backward_passes,
        "script": script and str(script),
        "notes": list(_notes(outcome)),
        "warnings": selected.missing_data,
    }
    return json.dumps(document, indent=2) + "\n"


def _place(selected: SelectedWindow, action: Action | None, fallback: Location) -> dict[str, Any]:
    location = location_of(action) if action is not None else fallback
    site = Locator().line(location.stack)
    return {
        "op": selected.operator(action) if isinstance(action, Op) else action and "backward",
        "position": action.number if isinstance(action, Op) else None,
        "step": location.step,
        "location": {"file": site.file, "line": site.line, "source": site.source},
    }


def _result_lines(outcome: Outcome) -> Iterator[str]:
    selected, failure = outcome.selected, outcome.selected.failure
    if failure is None:
        is_clean = outcome.result is Result.CLEAN
        yield "The window ran clean." if is_clean else "The window could not be replayed."
        return
    did = "reproduced" if outcome.result is Result.REPRODUCED else "did not reproduce"
    failing = selected.failing
    at = f" at {_name(selected, failing)}" if failing is not None else ""
    yield f"The failure {did}{at}, in step {failure.step} of {selected.process.name}."
    yield f"  --> {_line(location_of(failing) if failing is not None else failure)}"
    if outcome.node_op is not None:
        yield f"  in the backward of {_name(selected, outcome.node_op)}"
        yield f"      {_line(outcome.node_op)}"
    if outcome.writer is not None:
        yield f"  whose saved tensor was overwritten by {_name(selected, outcome.writer)}"
        yield f"      {_line(outcome.writer)}"
    yield f"  recorded: {failure.name}: {_first_line(failure.message)}"
    if outcome.error is not None:
        yield f"  replayed: {_first_line(_error(outcome))}"


def _count_lines(outcome: Outcome) -> Iterator[str]:
    selected, counts = outcome.selected, outcome.counts
    steps = step_range(*selected.steps)
    passes = "backward pass" if counts.backward_passes == 1 else "backward passes"
    yield (
        f"Ran {plural(counts.executed, 'op')} and {counts.backward_passes} {passes} "
        f"on meta tensors: {steps} of {selected.process.name}."
    )
    if count := counts.substituted.total():
        yield f"{plural(count, 'op')} used recorded outputs instead: {_listed(counts.substituted)}."
    if count := counts.adjusted.total():
        operators = _listed(counts.adjusted)
        yield f"{plural(count, 'op')} ran, but used a recorded shape or dtype: {operators}."


def _notes(outcome: Outcome) -> Iterator[str]:
    selected, counts = outcome.selected, outcome.counts
    for process in selected.other_endings[:1]:
        yield f"{process.name} {process.ending.describe()}, which this replay does not show"
    if counts.caught:
        yield f"skipped {counts.caught} ops or backward passes whose exceptions the job caught"
    if counts.skipped_passes:
        yield f"skipped {counts.skipped_passes} backward passes that cannot run on meta tensors"
    if selected.failure is None and selected.window.closed_by in _CUT_SHORT_BY:
        yield f"the window was cut short by {selected.window.closed_by}"


def _name(selected: SelectedWindow, action: Action) -> str:
    if not isinstance(action, Op):
        return "backward"
    inside = f", in {action.event.module}" if action.event.module else ""
    return f"{selected.operator(action)} (op {action.number}{inside})"


def _line(location: Location) -> str:
    site = Locator().line(location.stack)
    return f"{site.file}:{site.line}  {site.source.strip()}".rstrip()


def _error(outcome: Outcome) -> str:
    return f"{type(outcome.error).__name__}: {outcome.error}"


def _first_line(message: str) -> str:
    return message.partition("\n")[0].partition(" Hint: ")[0]


def _listed(counts: Counter[str]) -> str:
    listed = [f"{name} ({count:,})" for name, count in counts.most_common(_MAX_OPERATORS_LISTED)]
    return ", ".join(listed) + (", ..." if len(counts) > len(listed) else "")
