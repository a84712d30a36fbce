"""Renders a report for a snapshot, without the details that change from run to run."""

import ast
import functools
import re
import sys
from dataclasses import replace
from pathlib import Path

import torch
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode
from tracerec.analyzers.engine.findings import Severity
from tracerec.analyzers.report_text import render

from harness import devices
from harness.commands import ROOT

# Snapshots hold for the pinned CPU build only. Reports quote torch's messages and name its device,
# and they underline columns that Python 3.10 does not have.
_PINNED_TORCH = re.search(r"torch==(\S+)", (ROOT / "requirements" / "base.txt").read_text())[1]
_IS_COMPARABLE = torch.__version__.split("+")[0] == _PINNED_TORCH and sys.version_info[:2] == (
    3,
    11,
)

_MASKS = (
    (
        r"\d+ rules? passed(, \d+ (found|explained|not checked))*",
        "[N] rules passed, [N] not checked",
    ),
    (r"(\(in [\w/.]+):\d+\)", r"\1:[N])"),  # a library's line
    (r"(places this finding at \S+):\d+", r"\1:[N]"),
    (r"\[\S*/gloo/.*", "[gloo's message]"),
    (r"(resident memory was|largest tensors were) .*", r"\1 [...]"),
    (r"; ranks? [\d-]+ waited \d+ s at \S+", ""),  # a rank may lose its peer before it waits
    (r"(held by) .*", r"\1 [...]"),  # the search for a referrer has a deadline
)
# A process's resident memory and times, and all that a rule derives from them, differ in every run.
_MEASURING_RULES = (
    *("memory/growth", "memory/spike", "memory/out-of-memory", "sampler/materialized"),
    *("time/slow-rank", "time/slow-loader", "time/slowing-down"),
)
_MEASUREMENT = re.compile(r"(?<![\w.])\d[\d,]*(\.\d+)?( (bytes|[KMGT]iB|m?s\b))?")


_HEADLINE = re.compile(r"^(\w+\[.*?\]).*\n *--> (\S+) .*?(step \d+)", re.MULTILINE)


class TextSnapshot(SingleFileSnapshotExtension):
    """Stores each snapshot as a text file of its own."""

    file_extension = "txt"
    _write_mode = WriteMode.TEXT


def assert_report_matches(report, snapshot):
    """Compare the whole text report with the test's snapshot. `make snapshots` rewrites those."""
    if _IS_COMPARABLE and devices.IS_HOST:
        assert _stable_text(report) == snapshot


def assert_same_findings_as_on_the_host(report, test):
    """The snapshot from the CPU has the same rules and severities, at the same lines and steps."""
    path = test.path.parent / "__snapshots__" / test.path.stem / f"{test.name}.txt"
    expected = path.read_text() if path.exists() else ""
    if devices.IS_STAND_IN:
        # The stand-in's memory is the host's too, and malloc does not always give it back.
        is_on_device = any("CUDA memory grows" in f.message for f in report.findings)
        is_unexpected = "host memory grows" not in expected
        findings = [
            f
            for f in report.findings
            if "host memory grows" not in f.message
            or not (is_on_device or (is_unexpected and f.severity is Severity.NOTE))
        ]
        report = replace(report, findings=findings)
    assert _HEADLINE.findall(_stable_text(report)) == _HEADLINE.findall(expected), render(report)


def _stable_text(report):
    text = render(
        replace(report, findings=list(map(_stable_finding, report.findings)), measured={})
    )
    for pattern, mask in _MASKS:
        text = re.sub(pattern, mask, text)
    return text


def _stable_finding(finding):
    measures = finding.rule in _MEASURING_RULES

    def stable(text):
        return _MEASUREMENT.sub("[N]", text) if measures else text

    def step(number):
        return 0 if measures else number

    evidence = [
        replace(each, site=_in_function(each.site), note=stable(each.note), step=step(each.step))
        for each in finding.evidence
    ]
    return replace(
        finding,
        message=stable(finding.message),
        location=_in_function(finding.location),
        step=step(finding.step),
        evidence=evidence,
        fix=stable(finding.fix),
    )


def _in_function(site):
    """Number a line from the start of its top-level function, so that edits elsewhere keep it."""
    for node in _definitions(ROOT / site.file):
        if node.lineno <= site.line <= node.end_lineno:
            name = "program" if node.name.startswith("test_") else node.name
            return site._replace(file=name, line=site.line - node.lineno + 1)
    return site


@functools.cache
def _definitions(path: Path):
    tree = ast.parse(path.read_text() if path.is_file() else "")
    return [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
