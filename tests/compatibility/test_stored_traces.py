"""A trace of every format version, which every later release must read whole."""

from harness.commands import ROOT
from tracerec.analyzers.analysis import analyze
from tracerec.traces.sources.trace import Trace


def test_version_1():
    """Two ranks of examples/two_losses.py."""
    report = analyze(Trace([ROOT / "tests" / "compatibility" / "traces" / "v1.zst"]))
    assert report.complete
    finding = report.findings[0]
    assert (finding.rule, finding.ranks) == ("autograd/step-before-backward", [0, 1])
    assert finding.location.source.strip() == "optimizer.step()"
    assert "encoder.2.weight [4, 32]" in finding.evidence[0].note
