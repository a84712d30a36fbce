"""Everything that a release made public, or wrote to disk, keeps working."""

import json
from pathlib import Path

import pytest
import yaml
from compatibility.surface import TRACES, run, surface
from harness.commands import ROOT
from tracerec.analyzers import analyze
from tracerec.replayer import iter_events
from tracerec.traces import open_trace
from tracerec.traces.format import codec, frames
from tracerec.traces.records.kinds import NUMBERS

RELEASES = sorted((Path(__file__).parent / "releases").glob("*.txt"))
CRASH = TRACES / "v1.zst"


@pytest.fixture(scope="module")
def today():
    return surface()


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_the_released_surface_is_still_there(today, release):
    """Edit a release's list only to correct a finding that was wrong."""
    released = set(release.read_text().splitlines())
    assert sorted(released - today) == []

    def required(facts):
        return {fact for fact in facts if fact.endswith(" required")}

    new = required(today) - required(released)
    assert [fact for fact in new if fact.partition(" argument ")[0] in released] == []


def test_the_stored_traces_hold_every_record_kind_of_format_1_0():
    spans = ((0, 5), (8, 53), (56, 62), (64, 79), (96, 104), (128, 143))
    released = {number for first, last in spans for number in range(first, last + 1)}
    stored = {
        NUMBERS[type(record)]
        for path in TRACES.glob("0.1.0-*.zst")
        for frame in frames.scan(path.read_bytes())
        for _, record in codec.decode(frame.unpack())
    }
    assert stored == released


def test_a_released_trace_keeps_its_source_and_evidence():
    (finding,) = analyze(open_trace(CRASH)).findings
    assert finding.location.source.strip() == "optimizer.step()"
    assert "encoder.2.weight [4, 32]" in finding.evidence[0].note


def test_the_plain_names_stand_beside_the_released_ones():
    report = analyze(open_trace(TRACES / "0.1.0-synthetic.zst"))
    assert report.missing_data == report.losses != []
    assert report.caveats is report.doubts
    assert (report.has_errors_or_warnings, report.has_alarms) == (True, True)
    names = {event.kind: event.name for event in iter_events(open_trace(CRASH))}
    assert (names["Census"], names["Holds"], names["Step"]) == (
        "ModelLayouts",
        "ParamGroups",
        "Step",
    )


def test_a_released_baseline_covers_the_findings_that_it_accepted():
    baseline = TRACES / "0.1.0-baseline.json"
    traces = sorted(TRACES.glob("0.1.0-*.zst"))
    _, output = run("analyze", "--each", "--format=json", f"--baseline={baseline}", *traces)
    runs = json.loads(output)["runs"]
    suppressed = {finding["rule"] for each in runs for finding in each["suppressed"]}
    accepted = {entry["rule"] for entry in json.loads(baseline.read_text())["findings"]}
    assert suppressed == accepted
    assert [f for each in runs for f in each["findings"] if f["rule"] in accepted] == []


@pytest.mark.parametrize(
    "form", ["text", "json", "sarif", "junit", "github", "gitlab", "markdown", "html"]
)
def test_a_released_report_format(form):
    status, output = run("analyze", f"--format={form}", CRASH)
    assert (status, "autograd/step-before-backward" in output) == (1, True)


def test_the_released_configuration_keys(tmp_path):
    (config := tmp_path / "pyproject.toml").write_text(
        f"""
        [tool.tracerec]
        select = ["autograd"]
        ignore = ["memory/growth"]
        steps = "0:10"
        fail-on = "error"
        baseline = "{TRACES / "v1-baseline.json"}"
        user-code = ["lightning"]
        allow-incomplete = true
        """
    )
    status, output = run("analyze", f"--config={config}", CRASH)
    assert (status, "1 in the baseline" in output) == (0, True)


def test_the_released_inputs_of_the_github_action():
    released = (
        "artifact path each fail-on allow-incomplete baseline select ignore user-code reports"
    )
    assert (
        set(released.split()) <= yaml.safe_load((ROOT / "action.yml").read_text())["inputs"].keys()
    )
