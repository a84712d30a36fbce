"""Where the reports of one analysis are written."""

import json

import pytest
from harness.artifacts import CLEAN_BYTES, CRASH_BYTES, zipped
from harness.commands import as_json, tracerec
from harness.refusals import assert_refused


def test_several_reports_from_one_call(tmp_path):
    (tmp_path / "trace.zst").write_bytes(CRASH_BYTES)
    formats = [
        "--format",
        "text=trace.zst/x",
        "--format",
        "json=out/a=b.json",
        "--format",
        "github",
    ]
    result = tracerec(tmp_path, "analyze", "trace.zst", *formats)
    assert (result.returncode, "cannot write" in result.stderr) == (2, True)
    assert result.stdout.startswith("::error ")
    assert json.loads((tmp_path / "out/a=b.json").read_text()) == as_json(tmp_path, "analyze")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--format json --format sarif", "sarif=report.sarif"),
        ("--format json=x --format sarif=./x", "overwrite another report"),
        ("--format json=a.zip", "holds a trace"),
        ("--baseline x --update-baseline -o x", "overwrite the baseline"),
        ("--each --format html", "-o report.html"),
    ],
)
def test_reports_that_would_collide(tmp_path, flags, words):
    before = zipped(tmp_path / "a.zip", {"a.zst": CRASH_BYTES}).read_bytes()
    result = tracerec(tmp_path, "analyze", "a.zip", *flags.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_a_report_never_overwrites_a_trace(tmp_path):
    (tmp_path / "trace.zst").write_bytes(CLEAN_BYTES)
    assert_refused(tracerec(tmp_path, "analyze", "trace.zst", "-o", "trace.zst"), "overwrite")
    assert (tmp_path / "trace.zst").read_bytes() == CLEAN_BYTES
