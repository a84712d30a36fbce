"""The few samples of each weight that are enough to compare it with its copies on other ranks."""

import zlib
from collections import Counter
from typing import NamedTuple

from ...traces.records import events
from .definitions import Mask, mask_of, members
from .parameters import Parameters

# Every rank samples a new parameter as each of so many steps begins.
_FIRST_STEPS = 3

# Before this many steps, an optimizer that follows the gradient's sign can make equal weights from
# different gradients.
_STEPS_UNTIL_TRAINED = 4


class Sample(NamedTuple):
    step: int
    digest: int


class Digests:
    """One parameter's samples. `shared` are the last two that all ranks take at the same point."""

    __slots__ = ("first", "last", "parameter", "shared", "trained")

    def __init__(self, parameter: int, first: Sample) -> None:
        self.parameter = parameter
        self.first = self.last = first
        self.shared: tuple[Sample, ...] = (first,)
        self.trained: Sample | None = None

    def add(self, sample: Sample) -> None:
        age = sample.step - self.first.step
        if sample.step > self.last.step:  # a step's later samples depend on what the rank does
            if age <= _FIRST_STEPS or events.is_scheduled(sample.step):
                self.shared = (self.shared[-1], sample)
                if self.trained is None and age >= _STEPS_UNTIL_TRAINED:
                    self.trained = sample
            self.last = sample

    def last_shared_with(self, other: "Digests") -> tuple[Sample, Sample] | None:
        pairs = ((a, b) for a in self.shared for b in other.shared if a.step == b.step)
        return max(pairs, default=None)


class WeightDigests:
    def __init__(self) -> None:
        self.by_parameter: dict[int, Digests] = {}

    def on_sample(self, step: int, values: events.Values, ignored: Mask) -> None:
        for parameter, digest in zip(values.keys, values.digests, strict=False):
            if (known := self.by_parameter.get(parameter)) is None:
                self.by_parameter[parameter] = Digests(parameter, Sample(step, digest))
            elif not (ignored and mask_of([parameter]) & ignored):
                known.add(Sample(step, digest))

    def by_key(self, wanted: Mask, parameters: Parameters) -> dict[int, Digests]:
        """Key these parameters in the same way on every rank. Their ids are local to a process."""
        found, seen = {}, Counter[tuple[object, ...]]()
        for parameter in members(wanted):
            line = next((s.line for s in parameters.made_at(parameter) if not s.installed), 0)
            kind = (parameters.path(parameter), parameters.shape(parameter), line)
            seen[kind] += 1
            if (digests := self.by_parameter.get(parameter)) is not None:
                found[zlib.crc32(repr((kind, seen[kind])).encode())] = digests
        return found
