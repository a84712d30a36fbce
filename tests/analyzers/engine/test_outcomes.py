"""Every rule has exactly one outcome, and "passed" means that it was verified."""

import json
import re

import pytest
import torch
from harness.commands import ROOT, tracerec
from harness.expect import does_not_check
from harness.models import batch, batches, fit, mlp, mse, sgd, trainable
from harness.recorder_internals import set_limit
from junitparser import JUnitXml
from tracerec.analyzers import analyze, rules
from tracerec.analyzers.engine.outcomes import Verdicts
from tracerec.analyzers.engine.rule import Verdict
from tracerec.analyzers.filters.suppression import Scope
from tracerec.traces import open_trace

TRACES = ROOT / "tests" / "compatibility" / "traces"
CRASH, CAUSE = TRACES / "v1.zst", "autograd/step-before-backward"
ALL = [rule.id for rule in rules.ALL]


@pytest.mark.parametrize("path", sorted(TRACES.glob("*.zst")), ids=lambda path: path.name)
@pytest.mark.parametrize(
    "scope",
    [
        Scope(),
        Scope(ignore=frozenset({CAUSE, "memory/growth"})),
        Scope(select=frozenset({"memory/growth"})),
        Scope(steps=range(10**6, 10**7)),
    ],
    ids=["all", "ignore", "select", "steps"],
)
def test_the_outcomes_add_up(path, scope):
    report = analyze(open_trace(path), scope=scope)
    assert sorted([*report.found, *report.explained, *report.passed, *report.not_checked]) == ALL
    assert {finding.rule for finding in report.findings} <= set(report.found)
    assert report.complete or not report.passed


def test_a_crash_is_explained_by_its_cause_and_found_without_it():
    report = analyze(open_trace(CRASH))
    assert report.explained == dict.fromkeys(
        ["autograd/saved-tensor-overwritten", "run/crashed"], CAUSE
    )
    assert "run/crashed" in analyze(open_trace(CRASH), scope=Scope(ignore=frozenset({CAUSE}))).found


@pytest.mark.parametrize("form", ["text", "github", "gitlab", "markdown", "html"])
def test_a_report_counts_every_rule(tmp_path, form):
    result = tracerec(tmp_path, "analyze", CRASH, f"--format={form}")
    counts = r"(\d+) rules passed, (1) found, (2) explained, (\d+) not checked"
    assert sum(map(int, re.search(counts, result.stdout + result.stderr).groups())) == len(ALL)


def test_a_report_lists_every_rule(tmp_path):
    def output(*options):
        return tracerec(tmp_path, "analyze", CRASH, *options).stdout

    assert re.search(f"explained +run/crashed +by {CAUSE}", output("-v"))
    assert json.loads(output("--format=json"))["checks"]["explained"]["run/crashed"] == CAUSE
    (checks,) = json.loads(output("--format=sarif"))["runs"][0]["properties"]["checks"]
    assert checks.pop("measured").keys() <= set(checks["passed"])
    assert sorted(rule for listed in checks.values() for rule in listed) == ALL
    (suite,) = JUnitXml.fromstring(output("--format=junit").encode())
    assert sorted({case.name.split()[0] for case in suite} - {"trace/incomplete"}) == ALL


def outcomes_of(*verdicts, found=()):
    collected = Verdicts()
    for verdict in verdicts:
        collected.add("a", verdict)
    return collected.outcomes(["a"], found, is_complete=True)


def test_one_rank_with_an_occasion_is_enough_but_all_must_have_seen():
    assert outcomes_of(Verdict(no_occasion="idle"), Verdict()).passed == ["a"]
    assert outcomes_of(Verdict(), Verdict(unseen="late")).not_checked == {"a": "late"}


def test_a_consequence_of_a_consequence_names_the_finding():
    verdicts = Verdicts()
    for rule, cause in ("ab", "bc", "de", "ed"):
        verdicts.explain(rule, cause)
    passed, not_checked, explained, _ = verdicts.outcomes("abcde", {"c"}, is_complete=True)
    assert (passed, list(not_checked), explained) == ([], ["d", "e"], {"a": "c", "b": "c"})


@does_not_check("optimizer/stale-gradient", "values on the meta device cannot be read")
def test_a_device_that_cannot_be_read():
    torch.set_default_device("meta")
    model, optimizer = trainable()
    for x, y in batches():
        mse(model(x), y).backward()
        optimizer.step()


@does_not_check("autograd/non-finite", "complex64 values are not read")
def test_weights_that_cannot_be_read():
    model = torch.nn.Linear(4, 1, dtype=torch.complex64)
    optimizer = sgd(model)
    for x, _ in batches():
        optimizer.zero_grad()
        model(x.cfloat()).abs().mean().backward()
        optimizer.step()


@does_not_check("optimizer/stale-gradient", "call stacks")
def test_the_cap_on_stacks():
    model, optimizer = trainable()
    fit(model, optimizer)
    set_limit("MAX_STACKS", 0)
    fit(model, optimizer)


@does_not_check("memory/graph-retained", "too many lines")
def test_the_cap_on_graphs():
    set_limit("MAX_GRAPH_ROUNDS", 1)
    fit(*trainable(), batches(20))


@does_not_check("autograd/graph-cut", "no op window covered a loss of step 6")
def test_a_line_that_no_window_covered():
    model, optimizer = trainable()
    fit(model, optimizer)
    set_limit("MAX_TRANSITIONS", 0)
    fit(model, optimizer)


@does_not_check("autograd/step-before-backward", "a hook hides what a graph saved")
def test_weights_that_were_saved_through_a_hook():
    model = mlp()
    optimizer, (x, y) = sgd(model, fused=True), batch()
    for _ in range(2):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
            loss = mse(model(x), y)
        for _ in range(2):
            optimizer.zero_grad()
            loss.backward(retain_graph=True)
            optimizer.step()


@does_not_check("optimizer/scheduler-cadence", "it needs 8 optimizer steps, and the run has 6")
def test_a_run_that_is_too_short():
    model, optimizer = trainable()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    fit(model, optimizer)
    scheduler.step()
