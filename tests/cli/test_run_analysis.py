"""The exit status of an analysis, separate runs, and writing the baseline."""

import json
import os
import shutil

import pytest
from harness.artifacts import CLEAN_BYTES, CRASH_BYTES, unpacked
from harness.commands import tracerec, write
from harness.known_faults import CAUSE, CRASH, PROGRAM, analyze_as_json, reported_rules
from tracerec.analyzers.filters import baseline
from tracerec.cli.run_analysis import write_baseline
from tracerec.traces.errors import TracerecError


def test_fail_on(tmp_path, recorder):
    healthy = PROGRAM.replace("body.parameters", "model.parameters")
    write(tmp_path, f"{healthy}    raise KeyboardInterrupt\n")
    noted = recorder.run(tmp_path / "train.py", "main", tmp_path).path
    assert analyze_as_json(tmp_path, noted)[0] == 0
    assert analyze_as_json(tmp_path, noted, "--fail-on", "note")[0] == 1
    assert analyze_as_json(tmp_path, CRASH, "--fail-on", "error")[0] == 1
    status, report = analyze_as_json(tmp_path, CRASH, "--fail-on", "never")
    assert (status, reported_rules(report)) == (0, [CAUSE])


def test_each_run_is_analyzed_even_if_another_cannot_be(tmp_path):
    unpacked(tmp_path / "runs", {"bad.zst": CRASH_BYTES, "good.zst": CLEAN_BYTES})
    result = tracerec(tmp_path, "analyze", "runs", "--each", "--format", "html=report.html")
    assert result.returncode == 1
    assert "== runs/good.zst ==\n\nNo findings" in result.stdout
    assert sorted(page.name for page in tmp_path.glob("*.html")) == [
        "report-1-runs-bad.html",
        "report-2-runs-good.html",
    ]
    (tmp_path / "runs" / "empty.zst").touch()
    result = tracerec(tmp_path, "analyze", "runs", "--each", "--format", "json")
    runs = json.loads(result.stdout)["runs"]
    assert result.returncode == 2
    assert "Not analyzed: " in tracerec(tmp_path, "analyze", "runs", "--each").stdout
    assert [(run["name"], len(run["findings"]), run["complete"]) for run in runs] == [
        ("runs/bad.zst", 1, True),
        ("runs/empty.zst", 0, False),
        ("runs/good.zst", 0, True),
    ]


def test_a_failed_write_leaves_the_baseline(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = shutil.copy(CRASH.with_name("v1-baseline.json"), tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(TracerecError, match="No space left"):
        write_baseline(tmp_path / path, [])
    assert [len(baseline.read(file)) for file in tmp_path.iterdir()] == [1]
