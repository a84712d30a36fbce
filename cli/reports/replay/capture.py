"""Renders the replay of a captured step, as text or JSON."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ....replayer import frameworks
from ....replayer.capture.outcome import Origin, Outcome, Range, Source
from ....replayer.capture.selection import Capture
from ....replayer.formatting import plural
from ....replayer.locations import Locator
from ....replayer.reexecute.outcome import Result
from ....traces.records import captures, events
from ....traces.untrusted_text import printable
from .execution import SCHEMA_VERSION

_MAX_INPUTS_SHOWN = 6


def as_text(capture: Capture, outcome: Outcome, script: Path | None) -> str:
    lines = list(_result_lines(capture, outcome))
    if outcome.ops:
        lines += ["", f"Ran {plural(outcome.ops, 'op')} on the CPU, with the captured values."]
    if outcome.loss is not None and capture.event.loss is not None:
        lines.append(
            f"The loss was {capture.event.loss:.7g} in the job, and {outcome.loss:.7g} here."
        )
    lines += [f"note: {note}" for note in outcome.notes]
    if script is not None:
        lines.append(f"Wrote {script}.")
    return "".join(f"{printable(line)}\n" for line in lines)


def as_json(capture: Capture, outcome: Outcome, script: Path | None) -> str:
    origin, largest = outcome.origin, outcome.largest_gradient
    document = {
        "schema_version": SCHEMA_VERSION,
        "result": outcome.result.value,
        "reason": outcome.reason or None,
        "rank": capture.rank,
        "steps": [capture.step, capture.step],
        "captured_for": capture.event.reason,
        "loss": {"recorded": _number(capture.event.loss), "replayed": _number(outcome.loss)},
        "origin": origin and _origin(capture, origin),
        "error": outcome.error or None,
        "rows": [
            {"row": row, "index": _index(capture, outcome, row), "share": share}
            for row, share in outcome.rows or ()
        ],
        "largest_gradient": largest and {"weight": _path(largest[0]), "share": largest[1]},
        "ops": {"executed": outcome.ops},
        "script": script and str(script),
        "notes": outcome.notes,
    }
    return json.dumps(document, indent=2) + "\n"


def _origin(capture: Capture, origin: Origin) -> dict[str, Any]:
    source, site = origin.source, Locator().line(origin.source.stack)
    place = {"file": site.file, "line": site.line, "source": site.source}
    return {
        "phase": source.role or ("backward" if origin.in_backward else "forward"),
        "op": None if source.role else source.name,
        "value": _path(source.name) if source.role else None,
        "module": _path(source.module),
        "location": place if source.stack else None,
        "inputs": [each._asdict() for each in origin.inputs],
        "rows": origin.rows,
        "indices": _indices(capture, origin),
    }


def _result_lines(capture: Capture, outcome: Outcome) -> Iterator[str]:
    step, reason = f"Step {capture.step} of rank {capture.rank}", capture.event.reason
    if outcome.result is Result.CLEAN:
        yield f"{step} ran clean."
        return
    did = "reproduced" if outcome.result is Result.REPRODUCED else "did not reproduce"
    yield f"{step}, which was captured for {reason}, {did}."
    if outcome.origin is not None:
        yield from _origin_lines(capture, outcome.origin, bool(outcome.error))
    if outcome.result is Result.REPRODUCED and outcome.error:
        yield f"  replayed: {outcome.error.splitlines()[0]}"
    if outcome.result is Result.REPRODUCED and reason in captures.SPIKES and not outcome.origin:
        yield from _spike_lines(capture, outcome)


def _origin_lines(capture: Capture, origin: Origin, raised: bool) -> Iterator[str]:
    source = origin.source
    if source.role:
        name = "" if source.role == captures.INPUT else f" {_path(source.name)}"
        yield f"  The {source.role}{name} {list(origin.shape)} was not finite to begin with."
        if source.role == captures.WEIGHT:
            yield "  So the damage was done by an earlier update, or by a write to that weight."
    else:
        subject = f"The backward of {_op(source)}" if origin.in_backward else _op(source)
        made = "made a non-finite value" + ("" if origin.mask else " from finite inputs")
        yield f"  {subject} {'raised' if raised else made}."
        yield f"  --> {_line(source)}"
    for number, each in enumerate(origin.inputs[:_MAX_INPUTS_SHOWN], 1):
        yield f"  input {number}: {_range(each)}"
    if origin.mask is not None:
        where = f": {_line(origin.mask)}" if origin.mask.stack else ""
        yield f"  the infinities were put there by {_op(origin.mask)}{where}"
    if 0 < len(origin.rows) < min((*origin.shape[:1], events.MAX_NON_FINITE_ROWS)):
        indices = _indices(capture, origin)
        records = f", which the loader drew as dataset index {_listed(indices)}" if indices else ""
        yield f"  affected: row {_listed(origin.rows)} of {list(origin.shape)}{records}"


def _spike_lines(capture: Capture, outcome: Outcome) -> Iterator[str]:
    if outcome.rows is None:
        yield "  The loss cannot be split by the rows of the batch."
    elif not outcome.rows:
        yield f"  None of the {outcome.batch_size:,} rows dominates the loss."
    for row, share in outcome.rows or ():
        index = _index(capture, outcome, row)
        record = "" if index is None else f", which the loader drew as dataset index {index},"
        yield f"  Row {row} of {outcome.batch_size:,}{record} has {share:.1%} of the loss."
    if outcome.largest_gradient is not None:
        name, share = outcome.largest_gradient
        yield f"  {_path(name)} has {share:.1%} of the gradient's squared norm."


def _indices(capture: Capture, origin: Origin) -> list[int]:
    return [i for batch in capture.batches[:1] for i in batch.indices_in(origin.shape, origin.rows)]


def _index(capture: Capture, outcome: Outcome, row: int) -> int | None:
    found = (
        i for batch in capture.batches[:1] for i in batch.indices_in([outcome.batch_size], [row])
    )
    return next(found, None)


def _op(source: Source) -> str:
    module = _path(source.module)
    return f"{source.name} in {module}" if module else source.name


def _line(source: Source) -> str:
    site = Locator().line(source.stack)
    return f"{site.file}:{site.line}  {site.source.strip()}".rstrip()


def _range(values: Range) -> str:
    parts = [f"{values.dtype} {list(values.shape)}"]
    if values.low is not None:
        parts.append(f"from {values.low:.6g} to {values.high:.6g}")
    counts = ((values.nans, "NaN", ""), (values.infinities, "infinity", "infinities"))
    return ", ".join(parts + [f"with {plural(*count)}" for count in counts if count[0]])


def _path(name: str) -> str:
    return frameworks.without_wrappers(name)


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers))


def _number(value: float | None) -> float | str | None:
    """JSON has no NaN or infinity, so those are strings."""
    return value if value is None or math.isfinite(value) else str(value)
