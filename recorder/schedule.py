"""Decides when the recorder looks closer.

Facts, such as calls and changes to gradients, are in every plan and need no schedule. Samples and
searches cost more, so they hang on *inspected* calls, which bypass the cache of plans and are shown
to the probes' listeners. A call is inspected while it is new, whenever no cached plan fits it, in
the steps that `is_due` names, and for as long as a probe asks.

`StepEnded` is published after each of the first steps, after an inspected step, when a small sample
of weights is due, and otherwise a few times a second.
"""

from collections.abc import Hashable

from ..traces.records.events import DENSE_STEPS, STEPS_BETWEEN_SMALL_SAMPLES, StepEnd
from .core import limits, notices
from .core.guard import WRITER_PROBE, Recorder

# A call's plan is cached when it has been the same this often. By then `Backoff` is past its dense
# part, and a loader's first batches have been sampled.
WARMUP_CALLS = 16

# Memory is sampled after each of these, since a short run may show a leak too. After that it is
# sampled by time, and more often while batches are loaded outside steps, which can fill it quickly.
FIRST_STEPS = 48
SECONDS_BETWEEN_MEMORY_SAMPLES = 0.25
SECONDS_BETWEEN_MEMORY_SAMPLES_IN_LONG_STEP = 0.05

# From here on, an op window opens whenever the step count doubles.
FIRST_PERIODIC_WINDOW_STEP = 1024

# Some loops call `train` in every step, so that cannot always cause a model scan. The gap between
# such scans starts at this many steps for each new optimizer, and grows.
MIN_STEPS_BETWEEN_MODE_SCANS = 4

# A step may hold a whole evaluation, or never end. Its inspection stops after this many calls.
_MAX_INSPECTED_CALLS = 256

_STEPS_BETWEEN_FULL_SAMPLES = 1024
_LAST_DENSE_STEP = max(DENSE_STEPS)

# Small samples of weights show when ranks diverge. A process with no peers needs fewer, once it has
# had its first full one.
_STEPS_BETWEEN_SMALL_SAMPLES_ALONE = 256


def is_due(count: int) -> bool:
    """Return whether an occurrence is checked: numbers 0 to 4, 8, 16, 128 and every 1,024th."""
    return count in DENSE_STEPS or count % _STEPS_BETWEEN_FULL_SAMPLES == 0


def next_graph_round(step: int) -> int:
    """Return when the graphs from a stack are next checked for being kept alive.

    Each round inspects ten steps, so the gaps grow. Growing memory starts a round at once.
    """
    return 4 * max(step, _LAST_DENSE_STEP)


class Backoff:
    """Applies `is_due` to a separate count for each key, so that a new key starts densely."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, int] = {}
        self._last_steps: dict[Hashable, int] = {}

    def is_due(self, key: Hashable, step: int = 0) -> bool:
        """Count an occurrence of `key`, and return whether to check it.

        A listener misses the calls that are not inspected, so its count soon stops. If it passes
        the current `step`, the first occurrence in each later due step is checked as well.
        """
        if len(self._counts) >= limits.MAX_BACKOFF_KEYS and key not in self._counts:
            key = None
        count = self._counts.get(key, 0)
        self._counts[key] = count + 1
        if step != self._last_steps.get(key, 0) and step >= _LAST_DENSE_STEP and is_due(step):
            self._last_steps[key] = step
            return True
        return is_due(count)


class Allowance:
    """Allows something a number of times at once, and then once in every `steps` steps."""

    def __init__(self, at_once: int, steps: int) -> None:
        self._at_once, self._steps = at_once, steps
        self._left, self._step = float(at_once), 0

    def take(self, step: int) -> bool:
        self._left = min(self._at_once, self._left + (step - self._step) / self._steps)
        self._step = step
        is_allowed = self._left >= 1
        self._left -= is_allowed
        return is_allowed


class Schedule:
    """Tells the core which calls to inspect, and after which steps to wake the probes."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._core = recorder.core
        self._last_inspected_step = self._wake_step = 0
        self._calls_left = _MAX_INSPECTED_CALLS
        self._holders: set[str] = set()
        self.has_peers = False
        self._core.on_step = recorder.callback(WRITER_PROBE, self._begin_step)
        self._update()

    @property
    def small_sample_interval(self) -> int:
        is_dense = self.has_peers or self._core.step < _STEPS_BETWEEN_FULL_SAMPLES
        return STEPS_BETWEEN_SMALL_SAMPLES if is_dense else _STEPS_BETWEEN_SMALL_SAMPLES_ALONE

    def inspect(self, steps: int = 0) -> None:
        """Inspect the rest of this step, and `steps` more."""
        self._last_inspected_step = max(self._last_inspected_step, self._core.step + steps)
        self._update()

    def hold(self, probe: str, is_held: bool = True) -> None:
        """Inspect every call until this probe lets go, or is switched off."""
        (self._holders.add if is_held else self._holders.discard)(probe)
        self._update()

    def wake_at(self, step: int) -> None:
        """Publish `StepEnded` when this step begins."""
        self._wake_step = step
        self._update()

    def count_inspected_call(self) -> None:
        self._calls_left -= 1
        if not self._calls_left:
            self._update()

    def _begin_step(self, step: int) -> None:
        self._recorder.writer.note_written(StepEnd)
        self._calls_left = _MAX_INSPECTED_CALLS
        if is_due(step):
            self._last_inspected_step = max(self._last_inspected_step, step)
        self._recorder.publish(notices.StepEnded(step))
        self._update()

    def _update(self) -> None:
        core, step = self._core, self._core.step
        is_requested = step <= self._last_inspected_step
        is_held = not self._holders.issubset(self._recorder.off)
        core.inspecting = is_held or (is_requested and self._calls_left > 0)
        interval = 1 if is_requested or step < FIRST_STEPS else self.small_sample_interval
        core.wake_step = (step // interval + 1) * interval
        if step < self._wake_step < core.wake_step:
            core.wake_step = self._wake_step
