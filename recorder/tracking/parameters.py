"""A short-lived view of some parameters together with their ids."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch


class Parameters(NamedTuple):
    """Parameter ids, and the tensors in the same order. Never keep one beyond a call.

    `groups` may be an optimizer's own lists, since copying would cost a cache miss for each tensor.
    """

    ids: list[int]
    groups: list[list[torch.Tensor]]

    def tensors(self) -> Iterator[torch.Tensor]:
        return itertools.chain.from_iterable(self.groups)

    def pairs(self) -> Iterator[tuple[int, torch.Tensor]]:
        return zip(self.ids, self.tensors(), strict=False)

    def at(self, positions: list[int]) -> list[torch.Tensor]:
        """Return the tensors at these positions of `ids`."""
        found: list[torch.Tensor] = []
        start = 0
        for group in self.groups:
            end = start + len(group)
            found += [group[position - start] for position in positions if start <= position < end]
            start = end
        return found
