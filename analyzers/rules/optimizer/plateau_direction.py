"""Finds plateau schedulers that take an improving metric for a worsening one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ....replayer.state.calls import Location
from ....replayer.state.schedulers import Schedule
from ....traces.records import events
from ....traces.records.kinds import Record
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule


@dataclass(eq=False)
class _Metrics:
    """The metrics that one scheduler was given, with the sign that makes lower better."""

    first: float
    last: float
    has_improved: bool = False
    worsenings: int = 0
    count: int = 1


class PlateauDirection(Rule):
    """A plateau scheduler cuts the rate while its metric moves steadily the other way.

    `ReduceLROnPlateau` expects a metric that should fall, unless it is built with `mode="max"`.
    Given an accuracy, it takes every gain for a setback, and cuts the rate while the model learns.

    ## Example

    ```python
    scheduler = ReduceLROnPlateau(optimizer)
    scheduler.step(accuracy)
    ```

    Use instead:

    ```python
    scheduler = ReduceLROnPlateau(optimizer, mode="max")
    scheduler.step(accuracy)
    ```

    ## Limits

    This is always a note, since a validation loss that overfits at once looks the same.
    """

    needs = (Fact.METRICS, Fact.SCHEDULES)
    explains = ("optimizer/scheduler-cadence",)
    event_types = (events.Scalar,)

    def prepare(self) -> None:
        self._metrics: dict[Schedule, _Metrics] = {}

    def on_event(self, event: Record) -> None:
        assert isinstance(event, events.Scalar)
        call = self.state.calls.innermost
        if event.subject != events.METRIC or call is None or not math.isfinite(event.value):
            return
        if isinstance(call.event, events.SchedulerStep):
            schedule = self.state.schedules.of(call)
            value = event.value * _sign(schedule)
            if (metrics := self._metrics.get(schedule)) is None:
                self._metrics[schedule] = _Metrics(value, value)
            elif schedule.curve.changes < 2:  # after that, the rate may be too low for any trend
                metrics.has_improved |= value < metrics.first
                metrics.worsenings += value > metrics.last
                metrics.last, metrics.count = value, metrics.count + 1

    def why_not_applicable(self) -> str | None:
        return None if self._metrics else "the trace holds no scheduler's metric"

    def conclude(self) -> Iterator[RawFinding]:
        for schedule, metrics in self._metrics.items():
            is_steady = not metrics.has_improved and 2 * metrics.worsenings > metrics.count
            if not is_steady or not schedule.curve.decays:
                continue
            sign, at = _sign(schedule), schedule.first.call
            went, mode = ("rose", "max") if sign > 0 else ("fell", "min")
            trend = (
                f"the metric {went} from {sign * metrics.first:.4g} to {sign * metrics.last:.4g}"
            )
            cut = f"the rate was cut from {schedule.curve.peak:.3g} to {schedule.curve.rate:.3g}"
            built = Location(schedule.built_at, 0, 0)
            yield RawFinding(
                Severity.NOTE,
                f"the {schedule.name} cut the rate because its metric only ever {went}",
                at,
                [
                    RawEvidence(built, f"the {schedule.name} was built"),
                    RawEvidence(at, f"{trend}; {cut}"),
                ],
                f'if that is an improvement, build the scheduler with mode="{mode}"',
            )


def _sign(schedule: Schedule) -> int:
    return 1 if schedule.settings.get("mode_worse", 1) > 0 else -1
