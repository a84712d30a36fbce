"""Follows each gradient from the backward that wrote it to the step or clear that ends it."""

from dataclasses import dataclass, field
from typing import Any

from ...traces.records import events
from .calls import Call
from .clipping import Clipping
from .definitions import Mask, mask_of, union
from .op_window import BackwardPass

# With experts, every backward may write another set. Past this, the oldest are merged.
_MAX_CONTRIBUTIONS = 256


@dataclass(eq=False)
class Contribution:
    """What `count` passes from one line added to some gradients. No `source`: it was set by hand.

    `used` maps each optimizer that has stepped on it to that step. `edited` means that the job has
    since written to the gradient itself, so the contribution may be gone.
    """

    parameters: Mask
    source: BackwardPass | None
    count: int = 1
    used: dict[int, Call[Any]] = field(default_factory=dict)
    edited: bool = False
    clipping: Clipping | None = None
    unscaled_by: Call[events.ScalerCall] | None = None
    unscaled_again_by: Call[events.ScalerCall] | None = None
    # `.data` can clear a gradient unseen. Since the first use, has every sample found it there, and
    # was one taken at every backward and step? None until there has been one of those.
    survived: bool | None = None
    identical: bool = False  # to what the step left, by digest
    added_to: bool = False  # by a backward, since the first use

    def part(self, parameters: Mask) -> "Contribution":
        part = object.__new__(Contribution)  # every step needs one, and `replace` is slow
        part.__dict__.update(self.__dict__, parameters=parameters, used=dict(self.used))
        return part


class Gradients:
    """`live` holds the contributions now in some `.grad`, oldest first."""

    def __init__(self) -> None:
        self.live: list[Contribution] = []
        self.present: Mask = 0  # `.grad` is not None, though it may have been zeroed
        self.ever_written: Mask = 0
        self.cleared_unseen: Mask = 0  # through `.data`, as a sample showed
        self._left_by_step: dict[int, int] = {}  # digests
        self._sampled: Mask = 0  # since the last backward or step began

    def on(self, parameters: Mask) -> list[Contribution]:
        return [c for c in self.live if c.parameters & parameters]

    def accumulate(self, parameters: Mask, source: BackwardPass | None) -> None:
        self.ever_written |= parameters
        new = Contribution(parameters, source)
        for earlier in self.on(parameters):
            earlier.added_to |= bool(earlier.used) and source is not None
            if _continues(earlier, new):
                self.live.remove(earlier)
                new.count += earlier.count
        self.live.append(new)
        if len(self.live) > _MAX_CONTRIBUTIONS:
            oldest = self.live.pop(0)
            self.live[0].parameters |= oldest.parameters
            self.live[0].edited = True

    def write_by_hand(self, parameters: Mask) -> None:
        for contribution in self.split(parameters):
            contribution.edited = True
            # What a step has used, the job may zero or replace; what it set itself, too.
            if contribution.used and (not contribution.added_to or contribution.source is None):
                self.live.remove(contribution)
        self.accumulate(parameters, None)

    def clear(self, parameters: Mask) -> list[Contribution]:
        cleared = self.split(parameters)
        self.live = [c for c in self.live if not c.parameters & parameters]
        return cleared

    def use(self, parameters: Mask, optimizer: int, step: Call[Any]) -> list[Contribution]:
        """Returns the contributions as the step found them."""
        used = self.split(parameters)
        self._doubt_unsampled([c for c in used if not c.added_to])
        found = [contribution.part(contribution.parameters) for contribution in used]
        later: Mask = 0
        for contribution in reversed(used):
            # Older ones under it add nothing more to know, and would pile up if never cleared.
            if not contribution.parameters & ~later:
                self.live.remove(contribution)
            later |= contribution.parameters
            if contribution.clipping is not None and optimizer not in contribution.used:
                contribution.clipping.used = True
            contribution.used[optimizer] = step
            contribution.survived, contribution.identical = None, False
            contribution.added_to = contribution.edited = False
            if contribution.source is not None:
                contribution.source.stepped_by.setdefault(optimizer, step)
        return found

    def begin_backward(self) -> None:
        self._doubt_unsampled(self.live)

    def _doubt_unsampled(self, contributions: list[Contribution]) -> None:
        for contribution in contributions:
            if contribution.used and not contribution.parameters & self._sampled:
                contribution.survived = False
        self._sampled = 0

    def take_used_sample(self, values: events.Values) -> None:
        self._left_by_step.update(zip(values.keys, values.digests, strict=False))

    def forget_used_sample(self, parameters: Mask) -> None:
        if self._left_by_step:
            kept = self._left_by_step.items()
            self._left_by_step = {p: digest for p, digest in kept if not mask_of([p]) & parameters}

    def take_carried_sample(self, values: events.Values) -> None:
        sampled, zero = mask_of(values.keys), mask_of(values.zero)
        digests = dict(zip(values.keys, values.digests, strict=False))
        self._sampled |= sampled
        for contribution in [c for c in self.on(sampled) if c.used]:
            witnesses = contribution.parameters & sampled
            if not witnesses & ~zero:
                self.cleared_unseen |= contribution.parameters
                self.clear(contribution.parameters)
                continue
            comparable = [
                p for p in digests if mask_of([p]) & witnesses and p in self._left_by_step
            ]
            if comparable and not contribution.added_to:
                contribution.identical = all(
                    digests[p] == self._left_by_step[p] for p in comparable
                )
                if not contribution.identical:
                    self.cleared_unseen |= contribution.parameters
                    contribution.survived = False
            if contribution.survived is None:
                contribution.survived = True

    def split(self, parameters: Mask) -> list[Contribution]:
        """The contributions to these parameters, separated from their parts on others."""
        live, inside = [], []
        for contribution in self.live:
            overlap = contribution.parameters & parameters
            if overlap and overlap != contribution.parameters:
                live.append(contribution.part(contribution.parameters & ~parameters))
                contribution.parameters = overlap
            if overlap:
                inside.append(contribution)
            live.append(contribution)
        self.live = live
        return inside


def parameters_of(contributions: list[Contribution]) -> Mask:
    return union(contribution.parameters for contribution in contributions)


def _continues(earlier: Contribution, new: Contribution) -> bool:
    """Whether they differ only in which trip around one loop made them."""
    if earlier.parameters != new.parameters or earlier.used or earlier.clipping:
        return False
    if earlier.source is None or new.source is None:
        return earlier.source is new.source
    same_line = earlier.source.call.event.stack == new.source.call.event.stack
    return same_line and earlier.unscaled_by is None
