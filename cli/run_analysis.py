"""Judges traces, writes the reports and picks the exit status, for `analyze` and `run --check`."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..analyzers import analysis
from ..analyzers.engine.findings import Report
from ..analyzers.filters import baseline
from ..replayer.formatting import plural
from ..traces.errors import TracerecError
from ..traces.sources.group_runs import RunFiles, runs_in
from ..traces.sources.trace import Trace
from . import atomic_file, outputs, terminal
from .config import Config
from .executors import workers_for
from .main import COULD_NOT
from .outputs import Judged, Output
from .progress import progress_bar

_FOUND = 1


@dataclass
class Check:
    """Making one raises for every mistake that can be seen without a trace."""

    config: Config
    outputs: Sequence[Output] = (Output("text", None),)
    each: bool = False
    update_baseline: bool = False
    jobs: int | None = None
    scheduler: str | None = None
    verbose: bool = False

    def __post_init__(self) -> None:
        path = self.config.baseline
        if self.update_baseline and path is None:
            raise TracerecError("--update-baseline needs a file; name one with --baseline FILE")
        outputs.refuse_to_overwrite([output.path for output in self.outputs], path)
        self._accepted: list[baseline.Entry] = []
        if path is not None and not (self.update_baseline and _is_blank(path)):
            self._accepted = baseline.read(path)

    def run(self, paths: Sequence[Path]) -> int:
        if self.each:
            runs = [self._judge_one_of_many(group) for group in runs_in(paths)]
        else:
            whole = Trace(paths)
            runs = [Judged(self._judge(whole), whole)]
        if self.update_baseline:
            self._accept([run.report for run in runs])
        runs = [Judged(baseline.apply(self._accepted, report), trace) for report, trace in runs]
        outputs.write(self.outputs, runs, self.verbose)
        for report, trace in runs:
            if trace is not None:
                self._warn(report)
        return self._status(runs)

    def _judge(self, trace: Trace) -> Report:
        config = self.config
        with workers_for(trace, self.jobs, self.scheduler) as workers, progress_bar(trace) as told:
            report = analysis.analyze(trace, config.user_code, workers, told, scope=config.scope)
        if (steps := config.scope.steps) is not None and steps.start > report.steps:
            report.caveats.append(
                f"the run has {plural(report.steps, 'step')}, so none from {steps.start} on "
                "was there to judge"
            )
        return report

    def _judge_one_of_many(self, group: RunFiles) -> Judged:
        try:
            trace = Trace(group.files)
            run = Judged(self._judge(trace), trace)
        except TracerecError as error:
            terminal.tell(f"error: {error}")
            run = Judged(Report([], [], {}, ranks=0, steps=0, losses=[str(error)]), None)
        run.report.name = group.name
        return run

    def _accept(self, reports: list[Report]) -> None:
        assert self.config.baseline is not None
        before, self._accepted = Counter(self._accepted), baseline.updated(self._accepted, reports)
        after = Counter(self._accepted)
        write_baseline(self.config.baseline, self._accepted)
        terminal.tell(
            f"{self.config.baseline} now accepts {plural(after.total(), 'finding')}: "
            f"{(after - before).total()} added, {(before - after).total()} removed"
        )

    def _warn(self, report: Report) -> None:
        run = f"{report.name}: " if report.name else ""
        terminal.warn_of(report.missing_data, report.caveats, run)
        if report.suppressed and Output("text", None) not in self.outputs:
            terminal.tell(run + report.suppression)

    def _status(self, runs: Sequence[Judged]) -> int:
        if any(run.trace is None for run in runs):
            return COULD_NOT
        reports, mildest = [run.report for run in runs], self.config.fail_on
        if mildest is not None and any(f.severity <= mildest for r in reports for f in r.findings):
            return _FOUND
        is_whole = all(report.complete for report in reports)
        return 0 if is_whole or self.config.allow_incomplete else COULD_NOT


def write_baseline(path: Path, entries: Sequence[baseline.Entry]) -> None:
    """Write a baseline. The old file stays until the new one is safely on disk."""
    try:
        with atomic_file.replacing(path) as file:
            file.write(baseline.serialize(entries))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise TracerecError(
            f"cannot write the baseline {path}: {error.strerror}; it is left as it was"
        ) from None


def _is_blank(path: Path) -> bool:
    return not os.path.exists(path) or (os.path.isfile(path) and not os.path.getsize(path))
