"""Decorators that turn a training program into a test of what the rules say about it.

The function's body is the program. `# here` marks the line that the finding must point at.
"""

import inspect

from tracerec.analyzers.engine.findings import Severity
from tracerec.cli.reports.findings.text import render

from harness.snapshots import assert_report_matches


def finds(rule, *mentions, severity=None, crashes=False, count=None, step=None):
    """The program gets this one error or warning, which says all the `mentions`."""

    def check(program, take):
        assert bool(take.status) == crashes, take.stderr
        assert [finding.rule for finding in take.alarms] == [rule], render(take.report)
        _check_finding(program, take, take.alarms[0], mentions)
        assert severity in (None, take.alarms[0].severity.label)
        assert count in (None, take.alarms[0].count)
        assert step in (None, take.alarms[0].step)

    return _as_test(check)


def notes(rule, *mentions):
    """The program gets a note from this rule, and no error or warning from any."""

    def check(program, take):
        assert take.status == 0, take.stderr
        assert not take.alarms, render(take.report)
        found = [f for f in take.report.findings if (f.rule, f.severity) == (rule, Severity.NOTE)]
        assert found, render(take.report)
        _check_finding(program, take, found[0], mentions)

    return _as_test(check)


def passes(rule):
    """This rule checks the program, and no rule gives an error or a warning."""

    def check(program, take):
        assert take.status == 0, take.stderr
        assert not take.alarms, render(take.report)
        assert rule in take.report.passed, render(take.report, verbose=True)

    return _as_test(check)


def does_not_check(rule, reason):
    def check(program, take):
        assert take.status == 0, take.stderr
        assert not take.alarms, render(take.report)
        assert reason in take.report.not_checked.get(rule, ""), render(take.report, verbose=True)

    return _as_test(check)


def is_unchanged(program):
    """The program prints the same, recorded or bare, and gets no error or warning."""

    def test(studio, bare, tmp_path):
        expected, take = bare.call(program, tmp_path / "bare"), studio.call(program, tmp_path)
        assert expected.status == 0, expected.stderr
        assert take.status == 0, take.stderr
        assert take.stdout == expected.stdout != ""
        assert "tracerec:" not in take.stderr
        assert take.report.steps >= 3
        assert not take.alarms, render(take.report)

    test.program, test.__name__ = program, program.__name__
    return test


def _check_finding(program, take, finding, mentions):
    lines, first = inspect.getsourcelines(program)
    marked = [number for number, line in enumerate(lines, first) if line.endswith("# here\n")]
    assert inspect.getsourcefile(inspect.unwrap(program)).endswith(finding.location.file), render(
        take.report
    )
    assert finding.location.line in marked, render(take.report)
    said = " ".join(
        [finding.message, finding.fix, *(evidence.note for evidence in finding.evidence)]
    )
    assert [word for word in mentions if word not in said] == [], render(take.report)


def _as_test(check):
    def decorate(program):
        def test(studio, snapshot, tmp_path):
            take = studio.call(program, tmp_path)
            assert "tracerec:" not in take.stderr
            check(program, take)
            # A correct program has no snapshot, unless it gets a note.
            if take.report.findings:
                assert_report_matches(take.report, snapshot)

        test.program, test.__name__ = program, program.__name__
        return test

    return decorate
