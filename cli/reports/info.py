"""What `tracerec info` prints. Keys may be added to its JSON; none is ever removed."""

import json
import shlex
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any

from ...replayer import formatting
from ...replayer.engine.recording import Recording
from ...replayer.engine.run import Process, Run
from ...traces.signals import signal_name
from ...traces.summary import why_empty
from ...traces.untrusted_text import printable

SCHEMA_VERSION = 1


def as_json(run: Run) -> str:
    document = {
        "schema_version": SCHEMA_VERSION,
        "ranks": len(run.ranks),
        "steps": run.steps,
        "core": _core(run.processes),
        "complete": not run.missing_data(),
        "warnings": run.missing_data() + run.caveats(),
        "recordings": [_recording_json(recording) for recording in run.recordings],
        "processes": [_process_json(process) for process in _by_rank(run.processes)],
    }
    return json.dumps(document, indent=2) + "\n"


def as_text(run: Run) -> str:
    rows = [row for recording in run.recordings for row in _recording_rows(recording)]
    libraries = {pair for process in run.processes for pair in _versions(process).items()}
    probes = {probe for process in run.processes for probe in process.probes}
    rows += [
        ("versions", ", ".join(f"{name} {version}" for name, version in sorted(libraries))),
        ("core", _core(run.processes) or ""),
        ("probes", ", ".join(sorted(probes))),
        ("recorded", _run_summary(run)),
    ]
    if workers := sum(process.data.worker is not None for process in run.processes):
        rows.append(("workers", formatting.plural(workers, "DataLoader worker")))
    for process in _by_rank([p for p in run.processes if not p.data.worker or p.ending.failed]):
        rows.append((process.name, _process_summary(process)))
        rows += [
            ("", f"the {name} probe failed: {why}") for name, why in process.probes_off.items()
        ]
    rows += [("missing", part) for part in run.missing_data()]
    rows += [("warning", caveat) for caveat in run.caveats()]
    width = max(len(label) for label, _ in rows)
    return "".join(f"{label:{width}}  {printable(text)}\n" for label, text in rows if text)


def _by_rank(processes: list[Process]) -> list[Process]:
    return sorted(processes, key=lambda process: (process.rank is None, process.rank or 0))


def _core(processes: list[Process]) -> str | None:
    """Return "c" if every process had the C core, and None if the trace does not say."""
    return max((p.definition.core for p in processes if p.definition), default="") or None


def _versions(process: Process) -> dict[str, str]:
    python = {"python": process.definition.python} if process.definition else {}
    return python | process.libraries


def _started(recording: Recording) -> str | None:
    try:
        seconds = recording.header.started / 1e6 if recording.header else None
        started = datetime.fromtimestamp(seconds, timezone.utc) if seconds else None
    except (OverflowError, OSError, ValueError):
        return None
    return started.isoformat(timespec="seconds") if started else None


def _recording_json(recording: Recording) -> dict[str, Any]:
    header = recording.header
    return {
        "command": header.command if header else None,
        "host": header.host if header else None,
        "started": _started(recording),
        "tracerec": header.version if header else None,
        "run_id": header.run_id or None if header else None,
        "status": recording.end.status if recording.end else None,
    }


def _process_json(process: Process) -> dict[str, Any]:
    definition = process.definition
    return {
        "rank": process.rank,
        "pid": definition.pid if definition else None,
        "host": definition.host if definition else None,
        "steps": process.steps,
        "ending": process.ending.describe(),
        "status": process.ending.status,
        "versions": _versions(process),
        "probes": process.probes,
        "probes_off": process.probes_off,
    }


def _recording_rows(recording: Recording) -> Iterator[tuple[str, str]]:
    if header := recording.header:
        yield "command", shlex.join(header.command)
        yield "started", f"{_started(recording)} on {header.host}, by tracerec {header.version}"
        yield "run id", header.run_id
    if end := recording.end:
        yield (
            "ended",
            f"with status {end.status}" if end.status >= 0 else f"by {signal_name(-end.status)}",
        )


def _run_summary(run: Run) -> str:
    if not run.ranks:
        return f"nothing: {why_empty(run.recordings[0].end)}"
    return f"{formatting.plural(run.steps, 'step')} on {formatting.plural(len(run.ranks), 'rank')}"


def _process_summary(process: Process) -> str:
    parts = [process.ending.describe()]
    if process.rank is not None:
        parts[0] += f" after {formatting.plural(process.steps, 'step')}"
        parts.append(formatting.plural(process.windows, "op window"))
    if process.ending.peak_resident:
        parts.append(f"peak {formatting.size(process.ending.peak_resident)} resident")
    for device, memory in process.memory.devices.items():
        parts.append(
            f"peak {formatting.size(memory.peak)} allocated on {memory.device_type}:{device}"
        )
    return ", ".join(parts)
