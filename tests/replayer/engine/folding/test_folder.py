"""Folding must change no report, and nothing that the state or any rule holds."""

import itertools
import math
import random
from array import array
from collections import Counter, deque

import pytest
from harness.commands import ROOT
from harness.effort import THOROUGH
from harness.folding import assert_same_when_folded, lengthened
from harness.replays import ADAM, BOTH, DEFINITIONS, FIRST, RETURN, SECOND, SGD, backward, zero_grad
from harness.streams import trace_bytes
from tracerec.analyzers import analyze, rules
from tracerec.analyzers.engine.findings import Severity
from tracerec.analyzers.engine.rule import RawFinding, Rule
from tracerec.traces import open_trace
from tracerec.traces.records import definitions, events

STEPS = 600
FAULTS = ("no clear", "no backward", "nan", "spike", "rate", "eval", "gap", "two steps", "sample")


def loop(rng, micro_batches=1, optimizers=1, is_late=False, fault=None, during=()):
    """A steady run. On a device, its values arrive some steps late."""
    parts = [(SGD, BOTH)] if optimizers == 1 else [(SGD, FIRST), (ADAM, SECOND)]
    yield from (*DEFINITIONS, definitions.Scheduler(1, 40, "StepLR"))
    yield from map(definitions.ProbeOn, {"ledger", *(p for r in rules.ALL for p in r.probes)})
    yield from (events.ParamGroups(optimizer, (held,), ()) for optimizer, held in parts)
    yield from (events.Trainable(BOTH), events.ModuleParameters(1, BOTH))
    tickets, late = itertools.count(1), []

    def scalar(subject, value):
        late.append(events.Scalar(next(tickets) * is_late, subject, value))
        return events.Placeholder(late[-1].ticket, subject) if is_late else late.pop()

    for step in range(STEPS):
        now, (optimizer, held) = fault * (step in during) if fault else "", parts[step % optimizers]
        yield events.Clock(1000 * step + rng.randrange(500))
        yield from [events.Gap("lost")] * (now == "gap" and step == during[0])
        yield from [events.SetMode(11, 1, BOTH, False, 1)] * (now == "eval" and step == during[0])
        yield from zero_grad(held) * (now != "no clear")
        for _ in range(micro_batches * (now != "no backward")):
            loss = rng.uniform(1, 2) * {"nan": math.nan, "spike": 1e4}.get(now, 1)
            yield from (events.Forward(11, 1, True, now != "eval", int(now != "eval")), RETURN)
            yield from backward(held, inside=[scalar(events.LOSS, loss)])
        yield from (
            events.Clip(30, held, 1, 1.0, False),
            scalar(events.GRADIENT_NORM, rng.random()),
            RETURN,
        )
        yield from [events.Step(20, optimizer, False), RETURN] * (1 + (now == "two steps"))
        yield events.StepEnd(step + 1)
        if now == "sample" or step % 128 == 0:
            spoiled = (0, 1) if fault == "nan" and step >= during[0] else ()
            yield events.Values(0, events.WEIGHTS, (0, 1), (step, step), (), spoiled)
        rate = 0.1 * (1 - step / STEPS) * (50 if now == "rate" else 1)
        yield from (
            events.SchedulerStep(40, 1, SGD, False),
            events.LearningRates(SGD, (rate,)),
            RETURN,
        )
        while len(late) > (rng.randrange(12) if step < STEPS - 1 else 0):
            yield late.pop(0)


def written(folder, *streams):
    (path := folder / "trace.zst").write_bytes(trace_bytes(*streams))
    return path


@pytest.mark.parametrize("seed", range(900 if THOROUGH else len(FAULTS)))
def test_a_fault_at_a_random_step(seed, tmp_path):
    rng = random.Random(seed)
    start = rng.randrange(100, STEPS - 1)
    during = range(start, start + rng.choice([1, 3, 20, STEPS]))
    shape = rng.choice([1, 3]), rng.choice([1, 2]), rng.random() < 0.5
    path = written(tmp_path, loop(rng, *shape, FAULTS[seed % len(FAULTS)], during))
    assert assert_same_when_folded(path) < STEPS


@pytest.mark.parametrize("shape", [{}, {"micro_batches": 4}, {"optimizers": 2}, {"is_late": True}])
def test_most_steps_are_skipped(shape, tmp_path):
    assert assert_same_when_folded(written(tmp_path, loop(random.Random(0), **shape))) < STEPS / 4


def test_a_fault_that_repeats_is_counted_exactly(tmp_path):
    path = lengthened(ROOT / "traces/samples/missing_zero_grad.zst", tmp_path / "long.zst")
    assert assert_same_when_folded(path) < 200
    (finding,) = analyze(open_trace(path)).findings
    assert (finding.rule, finding.step, finding.count) == ("optimizer/stale-gradient", 1, 419)


@pytest.mark.parametrize(
    "name",
    ["traces/samples/left_in_eval.zst", "tests/compatibility/traces/0.1.0-unsynced-step.zst"],
)
def test_real_traces_made_longer(name, tmp_path):
    path = lengthened(ROOT / name, tmp_path / "long.zst")
    streams = open_trace(path).streams
    steps = sum(type(event) is events.StepEnd for s in streams for _, event in s.events())
    assert assert_same_when_folded(path) < steps / 2


def rule_that(fires, **attributes):
    """A rule that knows nothing of folding. `fires` is given the rule, and each loss."""

    class Unaware(Rule):
        def prepare(self):
            vars(self).update({name: make() for name, make in attributes.items()}, count=0)

        def on_backward(self, backward):
            self.count += 1
            if fires(self, backward.loss):
                self.report(0, RawFinding(Severity.NOTE, f"{self.count}", backward.call, [], ""))

    return Unaware


def smoothed(rule, loss):
    rule.mean += (loss - rule.mean) / 8
    return rule.mean > 1.7


def rekeyed(rule, loss):
    """The key changes now and then, and a lookup of another number must notice that."""
    if rule.count % 150 == 0:
        rule.by = {rule.count // 150: 0}
    return 3 in rule.by


def counter():
    calls = [0]
    return lambda: calls.append(calls.pop() + 1) or calls[0]


FOLDABLE = {
    "a count": rule_that(lambda rule, loss: rule.count == 477),
    "a period": rule_that(lambda rule, loss: rule.state.step % 200 == 199),
    "a value": rule_that(lambda rule, loss: loss > 1.99),
    "a time": rule_that(lambda rule, loss: 400_000 < rule.state.time < 402_000),
    "a running mean": rule_that(smoothed, mean=float),
    "a window": rule_that(
        lambda rule, loss: rule.last.append(loss) or sum(rule.last) > 9,
        last=lambda: deque(maxlen=5),
    ),
}
OTHERS = {
    "C": rule_that(lambda rule, loss: math.log(loss) > 0.69),
    "text": rule_that(lambda rule, loss: f"{loss:.2f}" == "1.23"),
    "an index": rule_that(lambda rule, loss: ([False] * 450 + [True] * 200)[rule.count]),
    "a key": rule_that(rekeyed, by=lambda: {0: 0}),
    "a list": rule_that(lambda rule, loss: rule.all.append(loss), all=list),
    "an array": rule_that(lambda rule, loss: rule.all.append(1), all=lambda: array("d")),
    "a table": rule_that(lambda rule, loss: rule.by.update([rule.count // 100]), by=Counter),
    "an iterator": rule_that(lambda rule, loss: next(rule.n) == 477, n=itertools.count),
    "a closure": rule_that(lambda rule, loss: rule.next() == 477, next=counter),
}


@pytest.mark.parametrize("name", [*FOLDABLE, *OTHERS])
def test_a_new_rule_is_correct_without_knowing_of_it(name, tmp_path):
    path = written(tmp_path, loop(random.Random(1)))
    replayed = assert_same_when_folded(path, [(FOLDABLE | OTHERS)[name]])
    assert name in OTHERS or replayed < STEPS / 3


def test_forged_numbers_claim_no_more_steps_than_there_are_events(tmp_path):
    def forged(event):
        is_end = type(event) is events.StepEnd
        return events.StepEnd(event.step << 50) if is_end else event

    path = written(tmp_path, map(forged, loop(random.Random(0))))
    assert_same_when_folded(path)
    assert analyze(open_trace(path)).steps == STEPS << 50
