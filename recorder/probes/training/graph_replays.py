"""Records the replays of CUDA graphs, which run whole steps with no Python call."""

import functools

from ....traces.records import events
from ...core.guard import Recorder
from ...core.plans import Plan
from ...core.python_core import Call
from ...schedule import Schedule
from ...tracking.accelerator import GRAPH_CLASSES
from ...tracking.patching import Probe
from ...tracking.planner import Description, Phase
from ...tracking.safe_inspect import IdentityMap


class GraphReplays:
    def __init__(self, probe: Probe, recorder: Recorder, schedule: Schedule) -> None:
        self._probe = probe
        self._recorder = recorder
        self._schedule = schedule
        self._training_calls = 0  # the backward passes and steps that were inspected
        self._calls_before_capture: IdentityMap[int] = IdentityMap()
        self._trains: IdentityMap[bool] = IdentityMap()
        begin, end = (self._begin_capture,), (self._end_capture,)
        for graph in GRAPH_CLASSES:
            probe.patch(graph, "capture_begin", lambda d: Plan(returned=begin))
            probe.patch(graph, "capture_end", lambda d: Plan(returned=end, raised=end))
            probe.patch(graph, "replay", self._describe_replay, cached=True)
        probe.listen(Phase.BEFORE, self._count_training_call, events.Backward, events.Step)

    def _count_training_call(self, call: Call) -> None:
        self._training_calls += 1

    def _begin_capture(self, call: Call) -> None:
        self._calls_before_capture.add(call.args[0], self._training_calls)
        self._schedule.hold(self._probe.name)

    def _end_capture(self, call: Call) -> None:
        graph = call.args[0]
        self._trains.add(graph, self._calls_before_capture.get(graph) != self._training_calls)
        self._schedule.hold(self._probe.name, False)
        self._recorder.core.forget_plans()  # it may have been captured before

    def _describe_replay(self, description: Description) -> Plan:
        trains = self._trains.get(description.args[0]) is not False
        replay = events.GraphReplay(description.stack, trains)
        return Plan(before=(functools.partial(self._write, replay),))

    def _write(self, replay: events.GraphReplay, call: Call) -> None:
        self._recorder.writer.emit(replay)
