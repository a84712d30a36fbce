"""Records each test under `pytest --tracerec`, and fails it for a finding."""

import re
import shutil
import tempfile
import zlib
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path

import pytest

from ..analyzers.engine.findings import Finding, Report
from ..analyzers.filters import rule_names
from ..analyzers.report_text import render_findings
from ..recorder.block import recording
from ..traces.errors import NothingRecorded, TracerecError
from ..traces.sources.trace import Trace
from . import config
from .run_analysis import AnalysisCommand

_MAX_NAME_LENGTH = 120


class TrainingChecks:
    def __init__(self, pytest_config: pytest.Config) -> None:
        try:
            self._analysis = AnalysisCommand(config.load(), jobs=1)
        except TracerecError as error:
            raise pytest.UsageError(f"--tracerec: {error}") from None
        self._folder = Path(pytest_config.getoption("tracerec_dir")).absolute()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        ignored, expected = _rules_of_markers(item)
        with tempfile.TemporaryDirectory() as folder:
            trace = Path(folder, "trace.zst")
            try:
                with recording(str(trace)):
                    yield
            except Exception:
                # The test has failed by itself, and a finding may say why.
                found = [f for f in self._findings(trace) if not f.rule.startswith("run/")]
                if found := [f for f in found if f.rule not in ignored | expected]:
                    item.add_report_section("call", "tracerec", self._describe(item, trace, found))
                raise
            found = self._findings(trace)
            missing = expected - {finding.rule for finding in found}
            unwanted = [f for f in found if f.rule not in ignored | expected and self._fails(f)]
            problems = [self._describe(item, trace, unwanted)] if unwanted else []
        problems += [
            f"tracerec: {rule} was expected, and found nothing" for rule in sorted(missing)
        ]
        if problems:
            pytest.fail("\n".join(problems), pytrace=False)

    def _findings(self, trace: Path) -> list[Finding]:
        try:
            self._report: Report = self._analysis.report(Trace([trace]))
        except NothingRecorded:
            return []
        return self._report.findings

    def _fails(self, finding: Finding) -> bool:
        """A test that passed has expected its exceptions, and one without a step does not train."""
        mildest = self._analysis.config.fail_on
        is_expected = finding.raised or finding.fatal or not self._report.steps
        return mildest is not None and finding.severity <= mildest and not is_expected

    def _describe(self, item: pytest.Item, trace: Path, findings: list[Finding]) -> str:
        name = re.sub(r"[^\w.]+", "-", item.nodeid, flags=re.ASCII).strip("-.")[-_MAX_NAME_LENGTH:]
        kept = self._folder / f"{name}-{zlib.crc32(item.nodeid.encode()):08x}.zst"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(trace, kept)
            where = f"The trace is {kept}"
        except OSError as error:
            where = f"The trace could not be kept in {self._folder}: {error.strerror}"
        return f"{render_findings(replace(self._report, findings=findings))}\n\n{where}"


def _rules_of_markers(item: pytest.Item) -> tuple[set[str], set[str]]:
    """Return the rules that a test's markers ignore, and those that they expect."""
    rules: dict[str, set[str]] = {"ignore": set(), "expect": set()}
    for marker in item.iter_markers("tracerec"):
        try:
            if marker.args or not marker.kwargs.keys() <= rules.keys():
                raise TracerecError('the tracerec marker takes ignore="RULE" or expect=["RULE"]')
            for key, given in marker.kwargs.items():
                names = (
                    list(map(str, given)) if isinstance(given, list | tuple | set) else [str(given)]
                )
                rules[key] |= rule_names.resolve(names, f"the tracerec marker's {key}")
        except TracerecError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
    return rules["ignore"], rules["expect"]
