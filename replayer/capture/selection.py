"""Finds the captures of a trace in a folder, and checks that each is the file that was written."""

import zlib
from dataclasses import dataclass
from pathlib import Path

from ...traces.errors import TracerecError
from ...traces.records import captures
from ...traces.sources.trace import Trace
from .. import formatting
from ..engine.observer import Observer
from ..engine.run import Run
from ..state.batches import Batch
from ..state.definitions import DefinitionTable

_CHUNK_BYTES = 1 << 20


@dataclass
class Capture:
    """One rank's capture of one step. `batches` are what it trained on, as far as is known."""

    event: captures.Captured
    rank: int
    step: int
    path: Path
    definitions: DefinitionTable
    batches: list[Batch]
    failure: str  # the name of the exception that ended its process, if one did

    def verified_path(self) -> Path:
        """Return the path of its file, or raise `TracerecError` if that is absent or altered."""
        checksum = 0
        try:
            with self.path.open("rb") as file:
                size = file.seek(0, 2)
                file.seek(0)
                while size == self.event.size and (chunk := file.read(_CHUNK_BYTES)):
                    checksum = zlib.crc32(chunk, checksum)
        except OSError as error:
            raise TracerecError(
                f"cannot read rank {self.rank}'s capture {self.path}: {error.strerror}; pass the "
                "folder that this run's --capture named, with the files of all its hosts"
            ) from None
        if (size, checksum) != (self.event.size, self.event.checksum):
            damage = f"has {size:,} of {self.event.size:,} bytes" if size < self.event.size else ""
            raise TracerecError(
                f"{self.path} {damage or 'was altered after it was written'}; copy it again"
            )
        return self.path


@dataclass
class Selection:
    """The captures to try, best first, and all those of their step, by rank."""

    candidates: list[Capture]
    peers: dict[int, Capture]
    missing_data: list[str]


def select(trace: Trace, folder: Path, rank: int | None, step: int | None) -> Selection:
    """Choose by rank and step, and otherwise the first capture of the gravest kind."""
    run, found = Run(trace), list[Capture]()
    for process, state in run.replay(lambda state: Observer()):
        failure = process.ending.failure
        found += [
            Capture(
                event,
                process.rank or 0,
                at,
                folder.absolute() / captures.file_name(at, process.rank or 0, event.checksum),
                state.definitions,
                state.batches.of(batches),
                failure.name if failure else "",
            )
            for event, at, batches in state.captures
            if event.reason in captures.REASONS
        ]
    run.refuse_other_runs()
    if not found:
        raise TracerecError(
            f"none of this run's {formatting.plural(run.steps, 'optimizer step')} was captured; "
            "`tracerec run --capture FOLDER` saves one that has a NaN or a spike, or fails before "
            "its backward is over, and any that --capture-step names"
        )
    wanted = [c for c in found if rank in (None, c.rank) and step in (None, c.step)]
    if not wanted:
        steps = ", ".join(map(str, sorted({each.step for each in found})))
        ranks = formatting.ranks(each.rank for each in found)
        raise TracerecError(f"there is no such capture; the run has those of {ranks}, at {steps}")
    best = min(wanted, key=lambda c: (_kind(c), c.step, captures.REASONS.index(c.event.reason)))
    if best.event.problem:
        raise TracerecError(
            f"rank {best.rank} could not capture step {best.step}: {best.event.problem}"
        )
    saved = [c for c in found if c.step == best.step and not c.event.problem]
    # After a reduction, every rank has the bad gradient of one. Each is tried until one makes it.
    alike = [c for c in saved if c in wanted and c.event.reason == best.event.reason]
    return Selection(alike, {c.rank: c for c in saved}, run.missing_data())


def _kind(capture: Capture) -> int:
    return captures.REASONS.index(captures.KINDS.get(capture.event.reason, capture.event.reason))
