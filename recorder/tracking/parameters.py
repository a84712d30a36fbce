"""Some parameters and their ids, for the length of one look at them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch


class Parameters(NamedTuple):
    """`groups` may be an optimizer's own lists. Copying those would cost a cache miss for each."""

    ids: list[int]
    groups: list[list[torch.Tensor]]

    def tensors(self) -> Iterator[torch.Tensor]:
        return itertools.chain.from_iterable(self.groups)

    def pairs(self) -> Iterator[tuple[int, torch.Tensor]]:
        return zip(self.ids, self.tensors(), strict=False)

    def at(self, positions: list[int]) -> list[torch.Tensor]:
        found: list[torch.Tensor] = []
        start = 0
        for group in self.groups:
            end = start + len(group)
            found += [group[position - start] for position in positions if start <= position < end]
            start = end
        return found
