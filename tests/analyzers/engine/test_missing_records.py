"""A rule whose evidence is taken out of a faulty trace may fall silent, but never passes."""

import functools
import runpy

import pytest
from harness.commands import ROOT
from harness.effort import THOROUGH
from tracerec.analyzers import analyze, rules
from tracerec.traces import TracerecError, open_trace
from tracerec.traces.format import codec
from tracerec.traces.records import events

pytestmark = pytest.mark.slow

STALLED = ROOT / "tests" / "compatibility" / "traces" / "0.1.0-stalled.zst"
RECORDED = [rule.id for rule in rules.ALL if rule.id != "run/stalled"]


def faulty_programs(rule):
    """The rule's own tests that need no library: the first, or all of them in `make proof`."""
    family, name = rule.replace("-", "_").split("/")
    names = runpy.run_path(str(ROOT / "tests/analyzers/rules" / family / f"test_{name}.py"))
    tests = [test for test in names.values() if getattr(test, "finds", None) == rule]
    programs = [test.program for test in tests if not hasattr(test, "pytestmark")]
    assert programs
    return programs if THOROUGH else programs[:1]


def without_kind(kind, record):
    return None if type(record) is kind else record


def never_arriving(subject, record):
    """Leave only the request for a value, as when a job is killed before its device answers."""
    is_rates = isinstance(record, events.LearningRates) and subject == events.LEARNING_RATES
    is_value = isinstance(record, events.Scalar | events.Values) and record.subject == subject
    return events.Placeholder(1, subject) if is_rates or is_value else record


def passes_without(rule, path, monkeypatch):
    """Return what can be taken out of the trace so that the rule passes."""
    decode, records = functools.cache(codec.Decoder().decode), []

    def report_with(edit):
        monkeypatch.setattr(
            codec.Decoder,
            "decode",
            lambda _, rows: (decode(rows)[0], [*map(edit, decode(rows)[1])]),
        )
        return analyze(open_trace(path))

    assert rule in report_with(lambda record: records.append(record) or record).found
    subjects = {record.subject for record in records if hasattr(record, "subject")}
    edits = [functools.partial(without_kind, kind) for kind in set(map(type, records))]
    edits += [functools.partial(never_arriving, s) for s in (*subjects, events.LEARNING_RATES)]
    passed = [edit.args[0] for edit in edits if rule in passed_or_none(report_with, edit)]
    monkeypatch.undo()
    return passed


def passed_or_none(report_with, edit):
    try:
        return report_with(edit).passed
    except TracerecError:  # nothing is left that trained
        return []


@pytest.mark.parametrize("rule", RECORDED)
def test_a_rule_does_not_pass_without_its_evidence(recorder, rule, tmp_path, monkeypatch):
    for program in faulty_programs(rule):
        run = recorder.call(program, tmp_path / program.__name__)
        assert passes_without(rule, run.path, monkeypatch) == [], program.__name__


def test_a_hang_that_left_no_trace_of_its_stall(monkeypatch):
    assert passes_without("run/stalled", STALLED, monkeypatch) == []
