"""Makes a short trace long, and checks that folding its steps changes nothing."""

import os
import random
from array import array
from collections import deque
from unittest import mock

from tracerec.analyzers import rules
from tracerec.analyzers.analysis import Analysis
from tracerec.analyzers.engine.runner import RuleRunner
from tracerec.replayer.engine.folding import folder
from tracerec.replayer.engine.folding.state_graph import Role, StateGraph, attributes_of
from tracerec.replayer.engine.folding.symbols import CallRecorder, Symbol
from tracerec.replayer.engine.run import ProcessReplay, Run
from tracerec.replayer.locations import Locator
from tracerec.traces.format import codec
from tracerec.traces.format.writer import TraceWriter
from tracerec.traces.records import events, ops
from tracerec.traces.sources.trace import Trace

# What the recorder writes in every step, however long the run.
_STEADY = (
    *(events.CallEvent, events.Return, events.Raise, events.Gradients, events.Thread),
    *(events.StepEnd, events.LearningRates, events.SetMode, events.GradientSync),
)


def lengthened(source, destination, repeats=100, seed=0):
    """Repeat some steps from the middle of each process and from its end, with other values."""
    encode, rng = codec.Encoder().encode, random.Random(seed)
    with destination.open("wb") as file:
        writers = {}
        for stream in Trace([source]).streams:
            writer = writers.setdefault(stream.recording, TraceWriter(file)).stream(stream.number)
            writer.append(definitions=b"".join(map(encode, stream.definitions())))
            for time, event in _longer(list(stream.events()), repeats, rng):
                writer.append(events=encode(events.Clock(time)) + encode(event))
            writer.close() if stream.closed else writer.flush()
    return destination


def _longer(timed, repeats, rng):
    ends = [n + 1 for n, (_, event) in enumerate(timed) if type(event) is events.StepEnd]
    cycles = {ends[n]: ends[n - 2] for n in (len(ends) // 2, len(ends) - 1) if n >= 2}
    delay, added, window = 0, 0, None
    for position, (time, event) in enumerate(timed, 1):
        window = event if type(event) is ops.WindowOpen else window
        window = None if type(event) is ops.WindowClose else window
        if type(event) is not events.StepEnd:
            yield time + delay, event
            continue
        yield time + delay, event._replace(step=event.step + added)
        if position not in cycles:
            continue
        cycle = [e for _, e in timed[cycles[position] : position] if _is_steady(e)]
        if window:
            yield time + delay, ops.WindowClose("its steps ended")
        for each in cycle * repeats:
            delay += rng.randrange(50) * codec.TICK_MICROSECONDS
            added += type(each) is events.StepEnd
            if type(each) is events.StepEnd:
                each = events.StepEnd(event.step + added)
            elif type(each) is events.Scalar and each.subject != events.LOSS_SCALE:
                each = events.Scalar(0, each.subject, each.value * rng.uniform(0.9, 1.1))
            yield time + delay, each


def _is_steady(event):
    is_scalar = type(event) is events.Scalar and event.subject != events.INPUT_SCALE
    return is_scalar or isinstance(event, _STEADY)


def unfolded():
    return mock.patch.dict(os.environ, {folder.VARIABLE: "0"})


def assert_same_when_folded(path, rule_types=rules.ALL):
    """Compare the reports, and all that the state and the rules hold. Return the steps replayed."""
    with unfolded():
        expected, whole, _ = _analyzed(path, rule_types)
    report, folded, replayed = _analyzed(path, rule_types)
    assert repr(report) == repr(expected)
    _assert_alike(folded, whole)
    return replayed


def _analyzed(path, rule_types):
    found, steps, analysis = [], [], Analysis(Run(Trace([path])), Locator(()))
    for recording, stream in analysis.run.streams():
        runner = RuleRunner(rule_types)
        replay = ProcessReplay(recording, stream, runner.start)
        apply = (inner := replay._replay._folder)._apply

        def counting(block, apply=apply):
            steps.extend(event for _, event in block if type(event) is events.StepEnd)
            apply(block)

        inner._apply = counting
        found.append((runner, runner.result(replay.finish())))
    if rule_types is not rules.ALL:
        return None, [runner for runner, _ in found], len(steps)
    analysis.add_processes(result for _, result in found)
    return analysis.finish(), [runner for runner, _ in found], len(steps)


def _assert_alike(one, other):
    """Objects may be shared differently, but must hold the same."""
    pairs, seen = deque([(one, other, "")]), {}
    while pairs:
        a, b, path = pairs.popleft()
        assert type(a) not in (Symbol, CallRecorder), path
        assert type(a) is type(b), path
        if (id(a), id(b)) in seen:
            continue
        seen[id(a), id(b)] = a, b
        if isinstance(a, int | float | str | array | range):
            assert a == b or repr(a) == repr(b), path
        elif isinstance(a, set | frozenset):
            assert len(a) == len(b), path
            assert {x for x in a if type(x) is int} == {x for x in b if type(x) is int}, path
        elif isinstance(a, tuple | list | deque | dict):
            items = [list(x.items() if isinstance(x, dict) else x) for x in (a, b)]
            assert len(items[0]) == len(items[1]), path
            pairs += ((x, y, f"{path}[{n}]") for n, (x, y) in enumerate(zip(*items, strict=True)))
        elif _role(a) in (Role.OBJECT, Role.ACCUMULATOR):
            assert set(attributes_of(a)) == set(attributes_of(b)), path
            pairs += ((getattr(a, n), getattr(b, n), f"{path}.{n}") for n in attributes_of(a))


def _role(value):
    return StateGraph([value], lambda _: ()).nodes[0].role
