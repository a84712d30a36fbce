"""Finds a loss or a gradient norm that leaps far beyond the run's own spread."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ....replayer.engine.run import Process
from ....replayer.foldable import Accumulator, is_finite
from ....replayer.formatting import plural
from ....replayer.state.calls import Call, Location
from ....replayer.state.definitions import Mask
from ....replayer.state.op_window import BackwardPass
from ....replayer.state.optimizers import Optimizer, Update
from ....traces import spikes
from ....traces.records import events
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule
from . import _batches

_LOSS, _NORM = "the loss", "the gradient norm"

# A spike is over when this many values in a row are no higher than the usual ones before it.
_CALM_VALUES = 5

# It must rise this many times further than any jump of the whole run that was no spike. Rewards,
# adversaries and noise levels make jumps of every size, with no such gap.
_GAP = 5.0

# With more than this many, and than one in so many values, spikes are what the series is like.
_FEW_SPIKES, _VALUES_PER_SPIKE = 3, 200
_MAX_SPIKES = 64
_MAX_PASSES = 4  # whose batches are shown for one norm

# A warning needs a loss this many times the run's first, and a run that took this long to recover.
_HARMFUL_FACTOR, _HARMFUL_STEPS = 10.0, 10

# What happened in this many steps before a spike is mentioned, such as a rate that doubled.
_RECENT_STEPS = 8
_RATE_FACTOR = 2.0

# A spike that begins this soon after another ended, on any rank, is the same event.
_SAME_EVENT_STEPS = 2


@dataclass(eq=False)
class _Spike:
    """`peak` is its highest value. `recovered` is the step from which it was over."""

    jump: spikes.Jump
    at: Call[Any]
    passes: list[BackwardPass]
    circumstances: list[RawEvidence]
    peak: float
    lowest: float
    calm: int = 0
    recovered: int | None = None
    overflowed: bool = False


class _Values(Accumulator):
    """One line's losses or norms. `longest` is the length of their longest earlier series."""

    def __init__(self) -> None:
        self.series = spikes.Series()
        self.longest = 0
        self.noise = 0.0  # the highest rise that was no spike

    def restart(self) -> None:
        self.longest, self.series = max(self.longest, self.series.count), spikes.Series()

    def add(self, value: float, is_in_spike: bool) -> spikes.Jump | None:
        """Return the jump if the value begins a spike."""
        if (jump := self.series.add(value)) is None or is_in_spike:
            return None
        if not jump.is_spike:
            self.noise = max(self.noise, jump.rise)
        return jump if jump.is_spike else None


@dataclass(eq=False)
class _History:
    values: _Values = field(default_factory=_Values)
    spikes: list[_Spike] = field(default_factory=list)
    count: int = 0
    open: _Spike | None = None
    data: int | None = None  # with `parameters`, what the series is of
    parameters: Mask = 0


@dataclass(eq=False)
class _Finding(RawFinding):
    is_loss: bool = True
    rise: float = 0


class LossSpike(Rule):
    """The loss or the gradient norm leaps far beyond the run's own spread.

    One mislabelled record can throw the weights far off, and so can a rate that jumps. The finding
    names the rank and the dataset indices of the batch, says whether the run recovered, and lists
    what else happened then. To see which rows made the spike, record with `tracerec run --capture`.

    It is a warning if a loss on a DataLoader's data rose to ten times the run's first, and stayed
    raised for ten steps, though not at one level. Otherwise it is a note.

    ## Example

    ```python
    loss = mse_loss(model(x), y)  # one y of 3,000 among others near 1
    ```

    Use instead:

    ```python
    loss = huber_loss(model(x), y)  # or mend the record, or clip the gradients
    ```

    ## Limits

    - Each line's values are a series, which starts again with each new dataset, model and
      process. A spike in its first 16 values is not seen.
    - A series with many jumps, or with jumps of all sizes, is taken to be noisy, and gets no
      finding.
    - The gradient norm is known only where the job calls `clip_grad_norm_`.
    """

    needs = (Fact.BACKWARDS, Fact.LOSSES)
    spreads = True
    call_types = (events.LoadWeights, events.LoadOptimizerState)

    def prepare(self) -> None:
        self._histories: dict[tuple[str, int], _History] = {}
        self._rates: dict[int, float] = {}  # by optimizer, at its last update
        self._events: deque[RawEvidence] = deque(maxlen=_RECENT_STEPS)
        self._last_shapes: tuple[tuple[int, ...], ...] = ()

    def on_call(self, call: Call[Any]) -> None:
        what = "weights were" if type(call.event) is events.LoadWeights else "optimizer state was"
        self._events.append(RawEvidence(call, f"{what} loaded"))

    def on_build(self, optimizer: Optimizer) -> None:
        assert optimizer.built is not None
        self._events.append(RawEvidence(optimizer.built, f"a new {optimizer.name} was built"))

    def on_input(self, shapes: events.InputShapes) -> None:
        last, self._last_shapes = self._last_shapes, shapes.shapes
        if last and shapes.shapes and last != shapes.shapes:
            note = f"the input had the shape {list(shapes.shapes[0])}, and not {list(last[0])}"
            if last[0] != shapes.shapes[0] and (forward := self.state.last.get(events.Forward)):
                self._events.append(RawEvidence(forward, note))

    def on_backward(self, backward: BackwardPass) -> None:
        scale = self.state.loss_scale if backward.scaled else 1.0
        if backward.loss is not None and backward.scaled is not None and scale:
            self._add(_LOSS, backward.loss / scale, backward.call, backward)

    def on_update(self, update: Update) -> None:
        for clipping in update.clippings:
            if clipping.norm is not None and not update.skipped:
                self._add(_NORM, clipping.norm, clipping.call, update)
        rate, last = update.optimizer.rate or 0, self._rates.get(update.optimizer.id)
        self._rates[update.optimizer.id] = rate
        if last and rate >= _RATE_FACTOR * last:
            note = f"the learning rate rose from {last:.3g} to {rate:.3g}"
            self._events.append(RawEvidence(update.call, note))

    def why_not_applicable(self) -> str | None:
        values = [history.values for history in self._histories.values()]
        if any(max(each.longest, each.series.count) > spikes.MIN_VALUES for each in values):
            return None
        return f"it needs more than {spikes.MIN_VALUES} losses from one line"

    def conclude(self) -> Iterator[RawFinding]:
        found = [
            (subject, history, spike)
            for (subject, _), history in self._histories.items()
            if history.count <= max(_FEW_SPIKES, history.values.series.count // _VALUES_PER_SPIKE)
            for spike in history.spikes
            if spike.jump.rise > _GAP * history.values.noise
        ]
        for subject, history, spike in found:
            finding = self._describe(subject, history, spike)
            alike = [each for _, other, each in found if other is history]
            if len(alike) > 1 and len(shared := set.intersection(*map(self._indices, alike))) == 1:
                note = f"dataset index {min(shared)} was in the batches of all {len(alike)} spikes"
                finding.evidence.append(RawEvidence(spike.at, note))
            yield finding

    @classmethod
    def across_ranks(
        cls, found: list[tuple[Process, _Finding]]
    ) -> list[tuple[Process, RawFinding]]:
        """Keep the worst event, as told by the rank and the value that showed it first."""
        ordered = sorted(found, key=lambda f: (f[1].at.step, not f[1].is_loss, -f[1].rise))
        firsts: list[tuple[Process, _Finding]] = []
        end = -1
        for process, finding in ordered:
            if finding.at.step > end:
                firsts.append((process, finding))
            first = firsts[-1][1]
            first.involves.append(process)
            end = max(end, (finding.last_step or 0) + _SAME_EVENT_STEPS)
        process, worst = min(firsts, key=lambda f: (f[1].severity, not f[1].is_loss, -f[1].rise))
        worst.count = sum(first.at.step >= worst.at.step for _, first in firsts)
        worst.last_step = None
        return [(process, worst)]

    def _add(
        self, subject: str, value: float, call: Call[Any], source: BackwardPass | Update
    ) -> None:
        key, loader = (subject, call.event.stack), self.state.data.training
        parameters = source.parameters if isinstance(source, Update) else source.written
        if not self.has_room(self._histories, key):
            return
        history = self._histories.get(key) or self._histories.setdefault(key, _History())
        data = (loader.sources or loader.id) if loader else None
        if data != history.data or (parameters and not parameters & history.parameters):
            history.data, history.open, history.parameters = data, None, 0
            history.values.restart()
        history.parameters |= parameters
        spike = history.open
        if not is_finite(value):
            if spike is not None:
                spike.overflowed = True
            return
        jump = history.values.add(value, spike is not None)
        if spike is not None:
            spike.peak, spike.lowest = max(spike.peak, value), min(spike.lowest, value)
            spike.calm = spike.calm + 1 if value <= spike.jump.usual else 0
            spike.recovered = (spike.recovered or call.step) if spike.calm else None
            history.open = None if spike.calm >= _CALM_VALUES else spike
        elif jump is not None:
            history.count += 1
            passes = source.passes if isinstance(source, Update) else [source]
            history.open = _Spike(jump, call, passes, self._circumstances(call), value, value)
            if len(history.spikes) < _MAX_SPIKES:
                history.spikes.append(history.open)

    def _indices(self, spike: _Spike) -> set[int]:
        batches = (batch for each in spike.passes for batch in self.state.batches.of(each.batches))
        return {index for batch in batches for part in batch.parts for index in part.indices}

    def _circumstances(self, call: Call[Any]) -> list[RawEvidence]:
        found = [each for each in self._events if each.at.step >= call.step - _RECENT_STEPS]
        loader = self.state.data.training
        if loader and (epoch := loader.current) and epoch.began.step == call.step:
            found.append(RawEvidence(epoch.began, f"epoch {epoch.number} began"))
        return [RawEvidence(Location(e.at.stack, e.at.step, e.at.order), e.note) for e in found]

    def _describe(self, subject: str, history: _History, spike: _Spike) -> _Finding:
        jump, step = spike.jump, spike.at.step
        end = self.state.step if spike.recovered is None else spike.recovered
        if spike.overflowed:
            outcome = "it went on to a value that is not finite"
        elif spike.recovered is None:
            outcome = f"it had not come back when the run ended, {plural(end - step, 'step')} later"
        else:
            outcome = f"it was back after {plural(end - step, 'step')}"
        # A reduced norm is the same on all ranks, and says nothing of which one is to blame.
        where = _batches.on_rank(self.state) if subject == _LOSS else ""
        is_harmful = (
            subject == _LOSS
            and not spike.overflowed
            and any(backward.batches for backward in spike.passes)
            and spike.peak > _HARMFUL_FACTOR * max(abs(history.values.series.start), jump.highest)
            and spike.peak > _HARMFUL_FACTOR * abs(spike.lowest)  # and so is no new level
            and end - step >= _HARMFUL_STEPS
        )
        return _Finding(
            Severity.WARNING if is_harmful else Severity.NOTE,
            f"{subject}{where} leapt from about {jump.median:.3g} to {jump.value:.3g}; {outcome}",
            spike.at,
            [
                *spike.circumstances,
                *(
                    e
                    for each in spike.passes[-_MAX_PASSES:]
                    for e in _batches.evidence(self.state, each)
                ),
                RawEvidence(spike.at, f"no recent value had been above {jump.highest:.3g}"),
            ],
            "check that batch's records, and what else happened then; clipping the gradients "
            "limits the harm",
            last_step=end,
            is_loss=subject == _LOSS,
            rise=jump.rise / (abs(jump.median) or 1),
        )
