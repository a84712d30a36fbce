"""A baseline accepts existing findings, and never hides a new or worse one."""

from dataclasses import replace

import pytest
from harness.commands import tracerec, write
from harness.known_faults import (
    CRASH,
    PROGRAM,
    UNTRAINED,
    UNTRAINED_TRACE,
    analyze_as_json,
    record,
    reported_rules,
    suppression_reasons,
)
from tracerec.analyzers.analysis import analyze
from tracerec.analyzers.filters import baseline
from tracerec.analyzers.filters.fingerprints import fingerprints
from tracerec.analyzers.filters.suppression import Scope
from tracerec.traces.sources.trace import Trace


def test_a_baseline_survives_edits_and_lets_new_faults_through(recorder, tmp_path):
    before = record(
        recorder,
        tmp_path,
    )
    assert (
        analyze_as_json(tmp_path, "trace.zst", "--baseline", "b.json", "--update-baseline")[0] == 0
    )
    accepted = (tmp_path / "b.json").read_text()

    head, body = PROGRAM.replace("range(6)", "range(9)").split("def main():\n")
    indented = "".join(f"    {line}\n" for line in body.splitlines())
    after = record(
        recorder,
        tmp_path,
        f"{head}\n\ndef main():\n    if True:\n{indented}".replace("SGD(", "SGD(  # why"),
    )
    assert after.findings[0].location.line != before.findings[0].location.line
    assert fingerprints(after.findings) == fingerprints(before.findings)
    status, report = analyze_as_json(
        tmp_path, "trace.zst", "--baseline", "b.json", "--update-baseline"
    )
    assert (status, suppression_reasons(report)) == (0, [(UNTRAINED, "baseline")])
    assert (tmp_path / "b.json").read_text() == accepted

    # The same rule and line, but one more layer goes untrained.
    wider = PROGRAM.replace("    model =", "    neck = torch.nn.Linear(4, 4)\n    model =")
    record(recorder, tmp_path, wider.replace("(body, ", "(body, neck, "))
    status, report = analyze_as_json(tmp_path, "trace.zst", "--baseline", "b.json")
    assert (status, reported_rules(report)) == (1, [UNTRAINED])


def test_an_entry_hides_no_duplicate_and_nothing_worse():
    report = analyze(Trace([CRASH]))
    (old,) = report.findings
    entry = baseline.Entry.of(old)
    assert not baseline.apply([entry], report).findings
    for milder in (replace(entry, severity="warning"), replace(entry, fatal=False)):
        assert baseline.apply([milder], report).findings == [old]
    duplicate = replace(old, location=old.location._replace(line=1))
    report.findings.append(duplicate)
    assert len(set(fingerprints(report.findings))) == 2
    assert duplicate in baseline.apply([entry], report).findings
    assert not baseline.apply([entry, entry], report).findings


def test_an_accepted_crash_hides_no_other_on_its_line(recorder, tmp_path):
    def crash(error):
        program = PROGRAM.replace("body.parameters", "model.parameters")
        write(tmp_path, f"{program}    error = {error}\n    raise error\n")
        return recorder.run(tmp_path / "train.py", "main", tmp_path).report

    entries = baseline.updated([], [crash("ValueError('row 17 is bad')")])
    assert not baseline.apply(entries, crash("ValueError('row 4 is bad')")).has_errors_or_warnings
    assert baseline.apply(entries, crash("KeyError('label')")).has_errors_or_warnings


def test_an_update_drops_only_what_it_saw_fixed(recorder, tmp_path):
    entries = baseline.updated([], [analyze(Trace([UNTRAINED_TRACE]))])
    fixed = record(recorder, tmp_path, PROGRAM.replace("body.parameters", "model.parameters"))
    narrowed = analyze(Trace([UNTRAINED_TRACE]), scope=Scope(select=frozenset({"memory/growth"})))
    assert baseline.updated(entries, [fixed]) == []
    assert baseline.updated(entries, [narrowed]) == entries != []
    assert baseline.updated(entries, [replace(fixed, losses=["cut"])]) == entries


def test_a_baseline_of_version_1_still_matches(tmp_path):
    """The stored file was written once, and must never be written again."""
    stored = CRASH.with_name("v1-baseline.json").read_bytes()
    (tmp_path / "b.json").write_bytes(b"\xef\xbb\xbf" + stored.replace(b"\n", b"\r\n"))
    result = tracerec(tmp_path, "analyze", CRASH, "--baseline", "b.json")
    assert result.returncode == 0
    assert "1 in the baseline. The job failed" in result.stdout


@pytest.mark.parametrize(
    "content", [CRASH.read_bytes(), b'{"name": "app"}', b'{"tracerec_baseline": 2}'], ids=len
)
def test_an_update_overwrites_no_other_file(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    result = tracerec(tmp_path, "analyze", CRASH, "--baseline", "file", "--update-baseline")
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert (tmp_path / "file").read_bytes() == content
