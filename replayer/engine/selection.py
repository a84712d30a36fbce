"""Selects the ranks and steps of a run to export."""

from collections.abc import Collection
from dataclasses import dataclass

from ...traces.errors import TracerecError
from ...traces.sources.trace import Trace
from .observer import Observer
from .run import Process, Run


@dataclass(frozen=True)
class Selection:
    """The chosen processes and steps. `steps` is None for all.

    `ranks` maps each chosen process to its rank. A loader's worker has the rank of its parent.
    """

    trace: Trace
    run: Run
    ranks: dict[Process, int | None]
    steps: range | None
    is_whole: bool

    def covers(self, step: int) -> bool:
        return self.steps is None or step in self.steps

    def is_past(self, step: int) -> bool:
        return self.steps is not None and step >= self.steps.stop


def select(trace: Trace, ranks: Collection[int] = (), steps: range | None = None) -> Selection:
    """Resolve the user's ranks and steps against a trace.

    This replays the run once, since only a replay tells what each process was and how it ended.
    """
    run = Run(trace)
    for _ in run.replay(lambda state: Observer()):
        pass
    if absent := sorted(set(ranks) - set(run.ranks)):
        raise TracerecError(f"the trace has no rank {absent[0]}; `tracerec info` lists its ranks")
    by_pid = {(p.recording, p.definition.pid): p.rank for p in run.processes if p.definition}

    def rank_of(process: Process) -> int | None:
        if process.rank is None and process.data.worker and process.definition:
            return by_pid.get((process.recording, process.definition.parent))
        return process.rank

    # Only a process that trains counts steps.
    chosen = {
        process: rank_of(process)
        for process in run.processes
        if (not ranks or rank_of(process) in ranks) and (steps is None or process.rank is not None)
    }
    last = max((process.steps for process in chosen), default=0)
    if steps is not None and steps.start > last:
        raise TracerecError(
            f"--steps starts at {steps.start}, and the trace ends in step {last}; give earlier ones"
        )
    return Selection(trace, run, chosen, steps, is_whole=not ranks and steps is None)
