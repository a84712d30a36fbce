"""Analyzes a trace: replays it, runs every rule, and builds the report."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from ..replayer.engine.run import Process, Run
from ..replayer.locations import Locator
from ..traces.errors import NothingRecorded
from ..traces.sources.trace import Trace
from ..traces.summary import why_empty
from . import rules
from .engine.findings import Finding, Report
from .engine.merge import Merger
from .engine.outcomes import Verdicts
from .engine.processes import Workers, check_processes
from .engine.rule import RawFinding, Rule, Verdict
from .engine.runner import ProcessResult
from .filters.suppression import Scope, apply_scope
from .rules.run.crashed import Crashed


def analyze(
    trace: Trace,
    user_code: Sequence[str] = (),
    workers: Workers | None = None,
    on_read: Callable[[int], None] | None = None,
    scope: Scope | None = None,
) -> Report:
    """Run every rule over a trace, and return the report.

    `user_code` names installed packages that findings may point into, as if they were the user's
    own. `workers` replay the processes in parallel. `on_read` is called with each further number
    of bytes checked, for a progress bar. `scope` selects the rules and steps to report.

    The ignore comments that were recorded in the trace are obeyed. No source file is read, unless
    `scope` names a checkout. Raises `TracerecError` if nothing was recorded, or if the files are
    from different runs.
    """
    analysis = Analysis(run := Run(trace), Locator(user_code))
    analysis.add_processes(check_processes(run, rules.ALL, workers, on_read))
    return apply_scope(analysis.finish(), scope or Scope())


class Analysis:
    """The three stages of an analysis, each of which builds on the findings of those before."""

    def __init__(self, run: Run, locator: Locator) -> None:
        self.run = run
        self._merger = Merger(rules.ALL, locator, crash_rule=Crashed.id)
        self._verdicts = Verdicts()
        # For each process whose failure has been explained, the finding that explains it.
        self._explained: dict[Process, Finding] = {}

    def finish(self) -> Report:
        """Go through the other two stages, and return the report."""
        self.run.refuse_other_runs()
        self._check_run()
        self._check_crashes()
        report = self.report()
        if not report.ranks and not report.findings:
            reason = why_empty(self.run.recordings[0].end)
            raise NothingRecorded(f"nothing was recorded in {self.run.trace.files[0]}: {reason}")
        return report

    def add_processes(self, results: Iterable[ProcessResult]) -> None:
        """Take what the `Rule`s found in each process."""
        spreading = {r.id: r for r in rules.ALL if issubclass(r, Rule) and r.spreads}
        held: dict[str, list[tuple[Process, RawFinding]]] = defaultdict(list)
        for result in results:
            self.run.processes.append(result.process)
            for rule, verdict in result.verdicts.items():
                self._verdicts.add(rule, verdict)
            for rule, cause in result.explained:
                self._verdicts.explain(rule, cause)
            for rule, raw in result.findings:
                if rule in spreading:
                    held[rule].append((result.process, raw))
                else:
                    self._add(rule, raw, result.process)
        for rule, found in held.items():
            for process, raw in spreading[rule].across_ranks(found):
                self._add(rule, raw, process)

    def _add(self, rule: str, raw: RawFinding, process: Process) -> None:
        finding = self._merger.add(rule, raw, process)
        if _explains_ending(raw, process):
            self._explained[process] = finding

    def _check_run(self) -> None:
        """Run every `RunRule`, and drop the findings whose cause was found on the same ranks."""
        for rule_type in rules.RUN_RULES:
            rule = rule_type(self.run, self._explained)
            causes = {cause.id for cause in rules.ALL if rule.id in cause.explains}
            # The rule reads `explained`, so it must finish before its own findings change that.
            for process, raw in list(rule.check()):
                involved = [process, *raw.involves]
                if cause := self._merger.rule_that_fired(causes, involved, raw.severity):
                    rule.defer_to(cause)
                    continue
                finding = self._merger.add(rule.id, raw, process)
                if raw.explains_death:
                    self._explained.update(dict.fromkeys(involved, finding))
            verdict = Verdict(rule.undecided, rule.why_not_applicable(), rule.measurement())
            self._verdicts.add_for_run(rule.id, verdict)
            for cause in rule.deferred_to:
                self._verdicts.explain(rule.id, cause)

    def _check_crashes(self) -> None:
        """Attach each failure to the finding that explains it, or report it as `run/crashed`."""
        for crash in Crashed(self.run, self._explained).crashes():
            self._merger.add_crash(crash, cause := self._explained.get(crash.process))
            if cause is not None:
                self._verdicts.explain(Crashed.id, cause.rule)
        for process, finding in self._explained.items():
            self._merger.mark_fatal(finding, process)

    def report(self) -> Report:
        findings, missing_data = self._merger.findings(), self.run.missing_data()
        outcomes = self._verdicts.outcomes(
            [rule.id for rule in rules.ALL],
            found={finding.rule for finding in findings},
            is_complete=not missing_data,
        )
        return Report(
            findings,
            ranks=len(self.run.ranks),
            steps=self.run.steps,
            losses=missing_data,
            doubts=self.run.caveats(),
            **outcomes._asdict(),
        )


def _explains_ending(raw: RawFinding, process: Process) -> bool:
    """Return whether the finding is about whatever ended the process."""
    failure = process.ending.failure
    raised_fatal_exception = failure is not None and raw.failure in failure.chain()
    return raw.explains_death or raised_fatal_exception
