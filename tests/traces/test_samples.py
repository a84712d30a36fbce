import pytest
from harness.commands import ROOT
from tracerec.analyzers.analysis import analyze
from tracerec.traces.sources.trace import Trace

SAMPLES = ROOT / "traces" / "samples"
FAULTS = {
    "two_losses": ("autograd/step-before-backward", "optimizer.step()"),
    "missing_zero_grad": ("optimizer/stale-gradient", "optimizer.step()"),
    "detached_features": ("autograd/no-gradient", "features = features.detach().clamp(max=6)"),
    "left_in_eval": ("optimizer/train-in-eval-mode", "model.eval()"),
}


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.zst")), ids=lambda path: path.stem)
def test_a_sample_gives_its_finding_on_a_line_of_its_example(path):
    report = analyze(Trace([path]))
    (finding,) = report.findings
    line = (ROOT / finding.location.file).read_text().splitlines()[finding.location.line - 1]
    assert (finding.rule, line.strip()) == FAULTS[path.stem]
    assert report.complete


@pytest.mark.parametrize("name", FAULTS)
def test_a_sample_names_no_host_and_no_absolute_path(name):
    for stream in Trace([SAMPLES / f"{name}.zst"]).streams:
        for record in [*stream.definitions(), *(event for _, event in stream.events())]:
            assert getattr(record, "host", "example") == "example"
            assert "'/" not in repr(record)
