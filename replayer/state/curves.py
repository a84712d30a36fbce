"""The shape of a learning-rate schedule, from the rates that it really set."""

from dataclasses import dataclass, field

_FIRST_RATES = 3

# A curve has turned round only if it first fell below this fraction of its peak.
_TROUGH_FRACTION = 0.5

# Its first rise, as a fraction of its mean fall. That of a zigzag is 1, and a restart's is more.
_SMOOTH_FRACTION = 0.8


@dataclass(eq=False)
class Curve:
    """A summary of the highest rate among an optimizer's groups, by the scheduler's step number.

    `first` has the rate before the first step, and those after the next two. `trough` is the step
    after which the rate first rose again from a deep fall. `is_smooth` says that it did so gently,
    as a cosine does past its end. `period` is the one gap that all changes have had, or else 0.
    """

    first: list[float] = field(default_factory=list)
    steps: int = 0
    rate: float = 0.0
    peak: float = 0.0
    peak_step: int = 0
    lowest_since_peak: float = 0.0
    changes: int = 0
    last_change: int = 0
    period: int = 0
    trough: int = 0
    is_smooth: bool = False
    is_geometric: bool = True  # each step has multiplied the rate by the same factor

    def add(self, before: float, after: float) -> None:
        """Follow one step of the scheduler."""
        if not self.steps:
            self.first, self.peak, self.lowest_since_peak = [before], before, before
        self.steps += 1
        if len(self.first) < _FIRST_RATES:
            self.first.append(after)
        error = after * self.first[0] - before * self.first[1]
        self.is_geometric &= abs(error) <= 1e-6 * before * self.first[0]
        if after != before:
            gap = self.steps - self.last_change
            self.period = gap if not self.changes or gap == self.period else 0
            self.changes, self.last_change = self.changes + 1, self.steps
        if not self.trough and after > before and before < _TROUGH_FRACTION * self.peak:
            self.trough = self.steps - 1
            mean_fall = (self.peak - before) / max(1, self.trough - self.peak_step)
            self.is_smooth = after - before < _SMOOTH_FRACTION * mean_fall
        if after > self.peak and not self.trough:
            self.peak, self.peak_step, self.lowest_since_peak = after, self.steps, after
        self.rate, self.lowest_since_peak = after, min(self.lowest_since_peak, after)

    @property
    def decays(self) -> bool:
        return self.lowest_since_peak < self.peak

    @property
    def is_stepwise(self) -> bool:
        """Whether the rate stood still between its changes."""
        return self.changes < self.last_change

    @property
    def length(self) -> int:
        """The step at which the decay was over, or 0 if it still went on as the run ended."""
        if self.trough or not self.decays:
            return self.trough
        return self.last_change if 2 * self.last_change <= self.steps else 0
