"""Decorators that turn a training program into a test of what the rules say about it.

The function's body is the program. `# here` marks the line that the finding must point at,
and `# on a device` another, where the values that would show the first come too late.
A report with any finding, a note too, must also match the test's snapshot. A program that imports
transformers, accelerate, Lightning, Opacus or peft needs `@pytest.mark.libraries` on top.
"""

import inspect
from dataclasses import replace

from tracerec.analyzers.engine.findings import Severity
from tracerec.analyzers.report_text import render

from harness import devices
from harness.snapshots import assert_report_matches, assert_same_findings_as_on_the_host

_ON_DEVICE = "# on a device\n"


def finds(rule, *mentions, severity=None, crashes=False, count=None, step=None, on_host=()):
    """The program gets this one error or warning, which says all the `mentions`.

    It says those of `on_host` too, unless a device delivers its values too late for that.
    """

    def check(program, run):
        assert bool(run.status) == crashes, run.stderr
        assert [finding.rule for finding in run.errors_and_warnings] == [rule], render(run.report)
        _check_finding(
            program, run, run.errors_and_warnings[0], [*mentions, *on_host * devices.IS_HOST]
        )
        assert severity in (None, run.errors_and_warnings[0].severity.label)
        assert count in (None, run.errors_and_warnings[0].count)
        assert step in (None, run.errors_and_warnings[0].step)

    return _as_test(check, finds=rule)


def notes(rule, *mentions):
    """The program gets a note from this rule, and no error or warning from any."""

    def check(program, run):
        assert run.status == 0, run.stderr
        assert not run.errors_and_warnings, render(run.report)
        found = [f for f in run.report.findings if (f.rule, f.severity) == (rule, Severity.NOTE)]
        assert found, render(run.report)
        _check_finding(program, run, found[0], mentions)

    return _as_test(check, finds=rule, is_note=True)


def passes(rule):
    """This rule checks the program, and no rule gives an error or a warning."""

    def check(program, run):
        assert run.status == 0, run.stderr
        assert not run.errors_and_warnings, render(run.report)
        has_note = rule in run.report.found
        assert has_note or rule in run.report.passed, render(run.report, verbose=True)

    return _as_test(check)


def does_not_check(rule, reason):
    def check(program, run):
        assert run.status == 0, run.stderr
        assert not run.errors_and_warnings, render(run.report)
        assert reason in run.report.not_checked.get(rule, ""), render(run.report, verbose=True)

    return _as_test(check)


def is_unchanged(program):
    """The program prints the same, recorded or bare, and gets no error or warning."""

    def test(request, tmp_path):
        recorder, bare = _runner(request, "recorder"), _runner(request, "bare")
        expected, run = bare.call(program, tmp_path / "bare"), recorder.call(program, tmp_path)
        assert expected.status == 0, expected.stderr
        assert run.status == 0, run.stderr
        assert run.stdout == expected.stdout != ""
        assert "tracerec:" not in run.stderr
        assert run.report.steps >= 3
        assert not run.errors_and_warnings, render(run.report)

    test.program, test.__name__ = program, program.__name__
    return test


def _moves_on_device(program):
    return not devices.IS_HOST and _ON_DEVICE in inspect.getsource(program)


def _runner(request, fixture):
    uses_libraries = request.node.get_closest_marker("libraries")
    return request.getfixturevalue(f"{fixture}_with_libraries" if uses_libraries else fixture)


def _check_finding(program, run, finding, mentions):
    lines, first = inspect.getsourcelines(program)
    mark = _ON_DEVICE if _moves_on_device(program) else "# here\n"
    marked = [number for number, line in enumerate(lines, first) if line.endswith(mark)]
    assert inspect.getsourcefile(inspect.unwrap(program)).endswith(finding.location.file), render(
        run.report
    )
    assert finding.location.line in marked, render(run.report)
    said = " ".join(
        [finding.message, finding.fix, *(evidence.note for evidence in finding.evidence)]
    )
    assert [word for word in mentions if word not in said] == [], render(run.report)


def _without_notes_on_time(report):
    """Whether a program is slow enough for one depends on the machine's load."""
    kept = [
        f
        for f in report.findings
        if not (f.rule.startswith("time/") and f.severity is Severity.NOTE)
    ]
    return replace(report, findings=kept)


def _as_test(check, finds=None, is_note=False):
    def decorate(program):
        def test(request, snapshot, tmp_path):
            run = _runner(request, "recorder").call(program, tmp_path)
            assert "tracerec:" not in run.stderr
            check(program, run)
            is_about_time = request.path.parent.name == "time"
            report = run.report if is_about_time else _without_notes_on_time(run.report)
            # A correct program has no snapshot, unless it gets a note.
            if devices.IS_HOST and report.findings:
                assert_report_matches(report, snapshot)
            elif (
                not devices.IS_HOST
                and "rules" in request.path.parts
                and not _moves_on_device(program)
            ):
                assert_same_findings_as_on_the_host(report, request.node)

        test.program, test.finds, test.__name__ = program, finds, program.__name__
        test.is_note = is_note
        return test

    return decorate
