"""The formats for CI servers, against what each server requires of them."""

import json
import re
from dataclasses import replace

import pytest
from junitparser import Error, Failure, JUnitXml, Skipped
from tracerec.analyzers.engine.findings import (
    Evidence,
    Finding,
    Reason,
    Report,
    Severity,
    Suppressed,
)
from tracerec.cli.reports.findings import github as github_report
from tracerec.cli.reports.findings import gitlab as gitlab_report
from tracerec.cli.reports.findings import junit as junit_report
from tracerec.cli.reports.findings import markdown as markdown_report
from tracerec.cli.reports.findings import sarif as sarif_report
from tracerec.replayer.locations import UNKNOWN
from tracerec.traces.records.definitions import Site

RULE = "optimizer/stale-gradient"
RENDERERS = [sarif_report, junit_report, github_report, gitlab_report, markdown_report]
every_format = pytest.mark.parametrize("renderer", RENDERERS, ids=lambda module: module.__name__)


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path


def site(file="src/train.py", line=2, installed=False):
    return Site(1, file, line, "main", "", installed, "    optimizer.step()", 4, 20)


def finding(location=None, severity=Severity.ERROR, evidence=None, message="it was reused"):
    location = location or site()
    evidence = [Evidence(seen, 0, 3, "backward wrote it") for seen in evidence or [location]]
    return Finding(RULE, severity, message, location, [0, 1], 3, 5, evidence, "clear it")


def report(*findings, **fields):
    return Report(list(findings), ["run/crashed"], {"memory/growth": "too short"}, 2, 9, **fields)


def sarif(*reports):
    """The only run, once it has met GitHub's requirements."""
    text = sarif_report.render(reports)
    document = json.loads(text)
    assert (document["version"], "sarif" in document["$schema"]) == ("2.1.0", True)
    assert ': ""' not in text
    (run,) = document["runs"]
    rules = run["tool"]["driver"]["rules"]
    for rule in rules:
        assert 0 < len(rule["shortDescription"]["text"]) <= 1024
        assert 0 < len(rule["fullDescription"]["text"]) <= 1024
        assert rule["help"]["text"]
    for result in run["results"]:
        assert rules[result["ruleIndex"]]["id"] == result["ruleId"]
        assert result["message"]["text"]
        assert list(result["partialFingerprints"]) == ["tracerec/v1"]
        uri, line = place(result)
        assert re.fullmatch(r"[\w%.~-]+(/[\w%.~-]+)*", uri, re.ASCII)
        assert ".." not in uri.split("/")
        assert line >= 1
    return run


def place(result):
    physical = result["locations"][0]["physicalLocation"]
    return physical["artifactLocation"]["uri"], physical["region"]["startLine"]


def junit(*reports):
    return JUnitXml.fromstring(junit_report.render(reports).encode())


def gitlab(*reports):
    return json.loads(gitlab_report.render(reports))


def test_sarif_marks_the_call_and_tells_the_evidence_as_a_flow():
    run = sarif(report(finding(evidence=[site(line=1), site()])))
    (result,) = run["results"]
    assert (result["ruleId"], result["level"], place(result)) == (
        RULE,
        "error",
        ("src/train.py", 2),
    )
    region = result["locations"][0]["physicalLocation"]["region"]
    assert (region["startColumn"], region["endColumn"]) == (5, 21)
    flow = [step["location"] for step in result["codeFlows"][0]["threadFlows"][0]["locations"]]
    assert [step["physicalLocation"]["region"]["startLine"] for step in flow] == [1, 2]
    assert run["invocations"][0]["executionSuccessful"]


def test_junit_fails_errors_passes_notes_and_skips_what_was_not_checked():
    tests = junit(report(finding(), finding(site(line=7), Severity.NOTE)))
    (suite,) = tests
    assert {case.name: [type(result) for result in case.result] for case in suite} == {
        f"{RULE} at src/train.py:2": [Failure],
        f"{RULE} at src/train.py:7": [],
        "trace/incomplete": [],
        "run/crashed": [],
        "memory/growth": [Skipped],
    }
    assert (tests.tests, suite.failures, suite.errors, suite.skipped) == (5, 1, 0, 1)
    assert "fix: clear it" in next(iter(suite)).result[0].text


def test_github_annotates_the_line():
    assert github_report.render([report(finding(severity=Severity.NOTE))]).splitlines()[0] == (
        f"::notice file=src/train.py,line=2,title={RULE}::it was reused"
        "%0Aat src/train.py:2 (5 times from step 3, ranks 0-1)"
        "%0Afix: clear it%0A1. src/train.py:2: backward wrote it"
    )


def test_github_messages_are_cut_before_they_are_escaped():
    command = github_report.render([report(finding(message="%" * 5000))]).splitlines()[0]
    assert command.split("::")[2] == "%25" * 4093 + "..."


def test_gitlab_issues_repeat_the_rule_and_do_not_collapse():
    first, second = gitlab(report(finding(site("./train.py")), finding(site("./train.py", 9))))
    assert first["location"] == {"path": "train.py", "lines": {"begin": 2}}
    assert (first["check_name"], first["severity"]) == (RULE, "critical")
    assert first["description"].startswith(f"{RULE}: it was reused")
    assert first["fingerprint"] != second["fingerprint"]


def test_markdown_fits_in_a_comment():
    page = markdown_report.render([report(*(finding(site(line=n)) for n in range(1, 1000)))])
    assert 60_000 < len(page) <= 65_536
    assert "999 errors" in page
    assert "did not fit" in page


def test_fingerprints_survive_shifted_lines():
    before, after = report(finding()), report(finding(site(line=40)))
    fingerprints = [sarif(each)["results"][0]["partialFingerprints"] for each in (before, after)]
    assert fingerprints[0] == fingerprints[1]
    assert gitlab(before)[0]["fingerprint"] == gitlab(after)[0]["fingerprint"]


def test_several_runs_share_one_sarif_run_and_have_a_junit_suite_each():
    runs = [
        report(finding(severity=Severity.WARNING), name="a.zst"),
        report(finding(), finding(site(line=9)), name="b.zst"),
        report(name="c.zst"),
    ]
    shared, own = sarif(*runs)["results"]
    assert (shared["level"], "in a.zst, b.zst)" in shared["message"]["text"]) == ("error", True)
    assert "in b.zst)" in own["message"]["text"]
    assert len({issue["fingerprint"] for issue in gitlab(*runs)}) == 2
    assert [suite.failures for suite in junit(*runs)] == [1, 2, 0]
    names = [(case.classname, case.name) for suite in junit(*runs) for case in suite]
    assert len(set(names)) == len(names)
    assert "`c.zst`: No findings" in markdown_report.render(runs)


def test_a_clean_run_is_a_pass():
    assert (sarif(report())["results"], gitlab(report())) == ([], [])
    assert "::" not in github_report.render([report()])
    assert "incomplete" not in markdown_report.render([report()])


@pytest.mark.parametrize("others", [[], [report(name="whole.zst")]], ids=["alone", "each"])
def test_an_incomplete_trace_is_no_pass(others):
    runs = [report(losses=["rank 1 is absent"], name="cut.zst" if others else ""), *others]
    run = sarif(*runs)
    assert [result["ruleId"] for result in run["results"]] == ["trace/incomplete"]
    assert run["invocations"][0]["executionSuccessful"]  # or GitHub refuses the file
    results = [result for suite in junit(*runs) for case in suite for result in case.result]
    assert [type(result) for result in results if not isinstance(result, Skipped)] == [Error]
    assert [issue["severity"] for issue in gitlab(*runs)] == ["major"]
    assert github_report.render(runs).startswith("::warning title=trace/incomplete::")
    assert "incomplete" in markdown_report.render(runs).splitlines()[2]
    assert all("rank 1 is absent" in renderer.render(runs) for renderer in RENDERERS)


def test_a_suppressed_finding_is_counted_but_not_raised():
    quiet = report(suppressed=[Suppressed(finding(), Reason.BASELINE)])
    assert (sarif(quiet)["results"], gitlab(quiet), junit(quiet).failures) == ([], [], 0)
    for renderer in (junit_report, github_report, markdown_report):
        assert "in the baseline" in renderer.render([quiet])


@pytest.mark.parametrize(
    ("location", "uri"),
    [
        (site("/opt/job/train.py"), "external/opt/job/train.py"),
        (site("../../train.py"), "external/train.py"),
        (site("mylib/loop.py", installed=True), "site-packages/mylib/loop.py"),
        (site("<string>", 0), "%3Cstring%3E"),
        (site(""), "%3Cunknown%3E"),
        (UNKNOWN, "%3Cunknown%3E"),
    ],
)
def test_a_file_outside_the_repository_is_never_taken_for_one_in_it(checkout, location, uri):
    (checkout / "train.py").write_text("another = 1\nprogram = 2\n")
    outside = report(finding(location))
    assert place(sarif(outside)["results"][0])[0] == uri
    assert github_report.render([outside]).startswith(f"::error title={RULE}::")


@pytest.mark.parametrize(
    "copy", [site("/app/src/mylib/loop.py"), site("mylib/loop.py", installed=True)]
)
def test_a_copy_of_a_file_in_the_repository_is_known_by_its_line(checkout, monkeypatch, copy):
    (checkout / "src/mylib").mkdir(parents=True)
    (checkout / "src/mylib/loop.py").write_text("def main():\n    optimizer.step()\n")
    monkeypatch.chdir(checkout / "src")
    assert place(sarif(report(finding(copy)))["results"][0]) == ("src/mylib/loop.py", 2)


def test_a_finding_in_a_library_is_attached_to_its_evidence_in_the_repository():
    library = site("mylib/loop.py", 80, installed=True)
    (issue,) = gitlab(report(finding(library, evidence=[library, site(line=5)])))
    assert issue["location"] == {"path": "src/train.py", "lines": {"begin": 5}}
    assert "mylib/loop.py:80" in issue["description"]


@every_format
def test_a_finding_needs_no_source_or_evidence(renderer):
    assert "it was reused" in renderer.render([report(replace(finding(UNKNOWN), evidence=[]))])
