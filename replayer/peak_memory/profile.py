"""The live bytes on one device through one window, at the recorded batch size or another."""

from collections import defaultdict
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from .batch import Scaling, find_scaling
from .conv_workspace import scratch_bytes, takes_scratch
from .lifetimes import Block, Category, Lifetimes, Operation, Stage

# The search for the largest batch stops here, so that it ends even if nothing grows.
LARGEST_BATCH = 1 << 40


class Peak(NamedTuple):
    """The highest point of a profile.

    `sizes` holds the blocks that are alive then, and `operation` is the last op that had returned.
    """

    size: int
    stage: Stage
    operation: Operation | None
    sizes: dict[Block, int]


class Profile:
    """The memory use of the window's fullest accelerator or, if it has none, of the host."""

    def __init__(self, window: Lifetimes, stated_batch_size: int | None = None) -> None:
        self.window = window
        self._stated = stated_batch_size
        # A default window gives a lower bound, which an estimate could push too high.
        self._scratch = {
            _scratch_of(op): op for op in window.operations if window.full and takes_scratch(op)
        }
        by_device: dict[str, list[Block]] = defaultdict(list)
        for block in (*window.blocks, *self._scratch):
            if block.device != "meta" and block.size > 0:
                by_device[block.device].append(block)
        peaks = {device: max(self._live(blocks)) for device, blocks in by_device.items()}
        self.device = max(peaks, key=lambda device: (device != "cpu", peaks[device]), default="cpu")
        self.recorded_peak = peaks.get(self.device, 0)
        self._blocks = by_device[self.device]

    @cached_property
    def scaling(self) -> Scaling | None:
        return find_scaling(self.window, self._stated)

    @cached_property
    def _growing(self) -> set[int | None]:
        """The storages that grow with the batch."""
        powers = self.scaling.powers if self.scaling else {}
        return {block.storage for block, power in powers.items() if power}

    def curve(self, batch_size: int | None = None) -> list[int]:
        """Return the live bytes at each tick, by default at the recorded batch size."""
        return self._live(self._blocks, batch_size)

    def peak(self, batch_size: int | None = None) -> Peak:
        curve = self.curve(batch_size)
        tick = curve.index(max(curve))
        stage = next(s for s in reversed(self.window.stages) if s.tick <= tick)
        operation = next((op for op in reversed(self.window.operations) if op.tick <= tick), None)
        sizes = {b: self._size(b, batch_size) for b in self._blocks if b.is_alive(tick)}
        return Peak(curve[tick], stage, operation, sizes)

    def largest_batch(self, capacity: int) -> int:
        """Return the largest batch size that fits in `capacity` bytes, or 0 if none does."""
        fits, too_large = 0, 1
        while max(self.curve(too_large)) <= capacity:
            if too_large >= LARGEST_BATCH:
                return LARGEST_BATCH
            fits, too_large = too_large, 2 * too_large
        while too_large - fits > 1:
            middle = (fits + too_large) // 2
            if max(self.curve(middle)) <= capacity:
                fits = middle
            else:
                too_large = middle
        return fits

    def _size(self, block: Block, batch_size: int | None) -> int:
        if batch_size is None or self.scaling is None:
            return block.size
        if (op := self._scratch.get(block)) is not None:
            grows = op.inputs[0].storage in self._growing
            return scratch_bytes(op, batch_size / self.scaling.batch_size if grows else 1)
        power = self.scaling.powers.get(block, 0)
        return int(block.size * batch_size**power // self.scaling.batch_size**power)

    def _live(self, blocks: list[Block], batch_size: int | None = None) -> list[int]:
        changes = [0] * (self.window.ticks + 2)  # scratch is freed one tick after its op
        for block in blocks:
            size = self._size(block, batch_size)
            changes[block.allocated_at] += size
            if block.freed_at is not None:
                changes[block.freed_at] -= size
        return list(accumulate(changes))


def _scratch_of(op: Operation) -> Block:
    block = Block(None, scratch_bytes(op), "cpu", (), Category.SCRATCH, op.tick, op.tick + 1)
    block.module, block.stack = op.event.module, op.stack
    return block
