"""Follows each gradient from the backward that wrote it to the step or clear that ends it.

A trace holds no gradient values, only which `.grad` tensors were written or removed, and inside
which call. But `.grad` is a sum, so it can be modelled as a list of *contributions*, each saying
"this backward added to these parameters". A backward appends one, and `zero_grad` removes them. A
clip, an unscale or an optimizer step leaves them in place and marks them. Ordering faults are then
simple questions, whatever framework made the calls: a step that finds a contribution which it has
already used has a stale gradient, and a clear that removes an unused one has discarded it.

A contribution covers a set of parameters, so that the cost of a step does not grow with the model.
When a call touches only a part of that set, the contribution is first split in two. The list stays
short because repeated passes from one line are merged, and because a step drops the contributions
that later ones cover.

One thing is invisible: `p.grad.data.zero_()` does not change the tensor's version, so the recorder
sees no write, and a correct loop would look as if it never cleared. The recorder therefore samples
digests of a few gradients that are carried past a step, and a used contribution counts as having
`survived` only while those samples confirm it.
"""

from dataclasses import dataclass, field
from typing import Any

from ...traces.records import events
from .calls import Call
from .clipping import Clipping
from .definitions import Mask, mask_of, union
from .op_window import BackwardPass

# In a mixture of experts, each backward may write a different set of parameters. Beyond this many
# contributions, the oldest are merged.
_MAX_CONTRIBUTIONS = 256


@dataclass(eq=False)
class Contribution:
    """What `count` backward passes from one line added to the gradients of some parameters.

    `source` is the last of those passes, or None if the job assigned the gradient itself. `used`
    maps the id of each optimizer that has stepped on the contribution to that step. `edited` means
    that the job has since written to the gradient itself, so the contribution may be gone.
    """

    parameters: Mask
    source: BackwardPass | None
    count: int = 1
    used: dict[int, Call[Any]] = field(default_factory=dict)
    edited: bool = False
    clipping: Clipping | None = None
    unscaled_by: Call[events.ScalerCall] | None = None
    unscaled_again_by: Call[events.ScalerCall] | None = None
    # Whether the gradient was sampled at every backward and step since it was used, and was still
    # there each time. None until the first such backward or step.
    survived: bool | None = None
    identical: bool = False  # whether its digests equal those that the step left
    added_to: bool = False  # whether a backward has added to it since it was used

    def part(self, parameters: Mask) -> "Contribution":
        """Return a copy that covers only these parameters."""
        part = object.__new__(Contribution)  # every step needs one, and `replace` is slow
        part.__dict__.update(self.__dict__, parameters=parameters, used=dict(self.used))
        return part


class Gradients:
    """The contributions that are now in some `.grad`, in `live`, oldest first."""

    def __init__(self) -> None:
        self.live: list[Contribution] = []
        self.present: Mask = 0  # `.grad` is not None, though it may have been zeroed
        self.ever_written: Mask = 0
        self.cleared_unseen: Mask = 0  # cleared through `.data`, as a sample showed
        self.edited_unseen: Mask = 0  # those of them that were changed, and not to zero
        self._digests_after_step: dict[int, int] = {}  # by parameter
        self._sampled: Mask = 0  # sampled since the last backward or step began

    def on(self, parameters: Mask) -> list[Contribution]:
        """Return the live contributions to any of these parameters."""
        return [c for c in self.live if c.parameters & parameters]

    def accumulate(self, parameters: Mask, source: BackwardPass | None) -> None:
        """Add a contribution, merging it with an earlier one from the same line."""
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
        """Record that the job's own code wrote to these gradients."""
        for contribution in self.split(parameters):
            contribution.edited = True
            # Take the write as a clear if a step has used the contribution and no backward has
            # added to it since, or if the job had also set that contribution itself.
            if contribution.used and (not contribution.added_to or contribution.source is None):
                self.live.remove(contribution)
        self.accumulate(parameters, None)

    def clear(self, parameters: Mask) -> list[Contribution]:
        """Remove the contributions to these parameters, and return them."""
        cleared = self.split(parameters)
        self.live = [c for c in self.live if not c.parameters & parameters]
        return cleared

    def use(self, parameters: Mask, optimizer: int, step: Call[Any]) -> list[Contribution]:
        """Mark the contributions as used by a step, and return copies from before that."""
        used = self.split(parameters)
        self._distrust_unsampled([c for c in used if not c.added_to])
        found = [contribution.part(contribution.parameters) for contribution in used]
        later = edited = 0
        for contribution in reversed(used):
            # Drop a contribution that later ones cover. It tells nothing more, and such
            # contributions would pile up in a job that never clears.
            if not contribution.parameters & ~(later if contribution.source else later | edited):
                self.live.remove(contribution)
            if contribution.source is None:  # scaling a gradient keeps what a backward put there
                edited |= contribution.parameters
            else:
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
        self._distrust_unsampled(self.live)

    def _distrust_unsampled(self, contributions: list[Contribution]) -> None:
        """Stop trusting the used contributions that no sample has just confirmed."""
        for contribution in contributions:
            if contribution.used and not contribution.parameters & self._sampled:
                contribution.survived = False
        self._sampled = 0

    def on_used_sample(self, values: events.Values) -> None:
        """Record the digests of some gradients as a step left them."""
        self._digests_after_step.update(zip(values.keys, values.digests, strict=False))

    def drop_used_sample(self, parameters: Mask) -> None:
        """Drop the digests of gradients that are about to change."""
        if self._digests_after_step:
            kept = self._digests_after_step.items()
            self._digests_after_step = {
                p: digest for p, digest in kept if not mask_of([p]) & parameters
            }

    def on_carried_sample(self, values: events.Values) -> None:
        """Check the used contributions against a sample, to detect a clear through `.data`."""
        sampled, zero = mask_of(values.keys), mask_of(values.zero)
        digests = dict(zip(values.keys, values.digests, strict=False))
        self._sampled |= sampled
        for contribution in [c for c in self.on(sampled) if c.used]:
            checked = contribution.parameters & sampled
            if not checked & ~zero:
                self.cleared_unseen |= contribution.parameters
                self.clear(contribution.parameters)
                continue
            comparable = [
                p for p in digests if mask_of([p]) & checked and p in self._digests_after_step
            ]
            if comparable and not contribution.added_to:
                contribution.identical = all(
                    digests[p] == self._digests_after_step[p] for p in comparable
                )
                if not contribution.identical:
                    self.cleared_unseen |= contribution.parameters
                    self.edited_unseen |= contribution.parameters
                    contribution.survived = False
            # Passes that went unsampled prove nothing against it, if none of them added to it.
            is_untouched = not contribution.added_to and not checked & self.cleared_unseen
            if contribution.survived is None or is_untouched:
                contribution.survived = True

    def split(self, parameters: Mask) -> list[Contribution]:
        """Return the contributions to these parameters, after splitting off their other parts."""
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
    """Whether two contributions come from successive iterations of one accumulation loop."""
    if earlier.parameters != new.parameters or earlier.used or earlier.clipping:
        return False
    if earlier.source is None or new.source is None:
        return earlier.source is new.source
    same_line = earlier.source.call.event.stack == new.source.call.event.stack
    return same_line and earlier.unscaled_by is None
