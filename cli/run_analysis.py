"""Analyzes traces, writes reports and picks the exit status, for `analyze` and `run --check`."""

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
from .main import EXIT_ERROR
from .outputs import AnalyzedRun, Output
from .progress import progress_bar

_EXIT_FINDINGS = 1


@dataclass
class AnalysisCommand:
    """An analysis with its settings and outputs.

    The constructor raises for every mistake that can be found without a trace, so that `run
    --check` fails before the training starts.
    """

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
        self._baseline: list[baseline.Entry] = []
        if path is not None:
            is_new = self.update_baseline and _is_missing_or_empty(path)
            self._baseline = [] if is_new else baseline.read(path)

    def run(self, paths: Sequence[Path]) -> int:
        """Analyze the traces, write the reports, and return the exit status."""
        if self.each:
            runs = [self._analyze_group(group) for group in runs_in(paths)]
        else:
            combined = Trace(paths)
            runs = [AnalyzedRun(self._analyze(combined), combined)]
        if self.update_baseline:
            self._update_baseline([run.report for run in runs])
        runs = [AnalyzedRun(self.without_baseline(report), trace) for report, trace in runs]
        outputs.write(self.outputs, runs, self.verbose)
        for report, trace in runs:
            if trace is not None:
                self._warn(report)
        if any(run.trace is None for run in runs):
            return EXIT_ERROR
        return self.exit_status([run.report for run in runs])

    def report(self, trace: Trace) -> Report:
        """Return the report of one run, without what the settings and the baseline leave out."""
        return self.without_baseline(self._analyze(trace))

    def without_baseline(self, report: Report) -> Report:
        return baseline.apply(self._baseline, report)

    def _analyze(self, trace: Trace) -> Report:
        config = self.config
        with (
            workers_for(trace, self.jobs, self.scheduler) as workers,
            progress_bar(trace) as on_progress,
        ):
            report = analysis.analyze(
                trace, config.user_code, workers, on_progress, scope=config.scope
            )
        if (steps := config.scope.steps) is not None and steps.start > report.steps:
            report.caveats.append(
                f"the run has {plural(report.steps, 'step')}, so the chosen steps "
                f"(from {steps.start}) were never reached"
            )
        return report

    def _analyze_group(self, group: RunFiles) -> AnalyzedRun:
        """Analyze one run of `--each`. An error is reported and does not stop the other runs."""
        try:
            trace = Trace(group.files)
            run = AnalyzedRun(self._analyze(trace), trace)
        except TracerecError as error:
            terminal.log(f"error: {error}")
            run = AnalyzedRun(Report([], [], {}, ranks=0, steps=0, losses=[str(error)]), None)
        run.report.name = group.name
        return run

    def _update_baseline(self, reports: list[Report]) -> None:
        assert self.config.baseline is not None
        before, self._baseline = Counter(self._baseline), baseline.updated(self._baseline, reports)
        after = Counter(self._baseline)
        write_baseline(self.config.baseline, self._baseline)
        terminal.log(
            f"{self.config.baseline} now accepts {plural(after.total(), 'finding')}: "
            f"{(after - before).total()} added, {(before - after).total()} removed"
        )

    def _warn(self, report: Report) -> None:
        run = f"{report.name}: " if report.name else ""
        terminal.warn_incomplete(report.missing_data, report.caveats, run)
        if report.suppressed and Output("text", None) not in self.outputs:
            terminal.log(run + report.suppression)

    def exit_status(self, reports: Sequence[Report]) -> int:
        mildest = self.config.fail_on
        if mildest is not None and any(f.severity <= mildest for r in reports for f in r.findings):
            return _EXIT_FINDINGS
        is_complete = all(report.complete for report in reports)
        return 0 if is_complete or self.config.allow_incomplete else EXIT_ERROR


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


def _is_missing_or_empty(path: Path) -> bool:
    return not os.path.exists(path) or (os.path.isfile(path) and not os.path.getsize(path))
