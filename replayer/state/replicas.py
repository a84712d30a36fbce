"""Which parameters other ranks hold copies of, and enough of their history to compare."""

import math
import zlib
from dataclasses import dataclass

from ...traces.records import events
from .. import frameworks
from .calls import Call, Location
from .collectives import elements
from .definitions import Mask, mask_of, members
from .op_window import BackwardPass, Window
from .parameters import Parameters
from .rolling_hash import RollingHash

_MAX_SAMPLES = 256
_MAX_LOSSES = 8


@dataclass(eq=False)
class Wrapper:
    """A `DistributedDataParallel` module. `syncs` is false inside `no_sync`."""

    built: Location
    parameters: Mask
    finds_unused: bool
    syncs: bool = True


class Replicas:
    """This rank's side of data parallelism, for comparison with the other ranks.

    `peers` are the ranks that train the same weights on other data. This rank may hold only a shard
    of those weights. `parameters` should be equal on all peers, and `weights` maps some steps to
    their digest. `learning_rates` hashes the rates of every update.
    """

    def __init__(self) -> None:
        self.peers: tuple[int, ...] = ()
        self.parameters: Mask = 0
        self.wrappers: dict[int, Wrapper] = {}  # by module
        self.weights: dict[int, int] = {}
        self.learning_rates = RollingHash()
        self.losses: list[float] = []  # the first few
        self.first_backward: Location | None = None
        self.unsynced = 0  # updates on gradients that were not reduced
        self.averagings = 0  # collectives, outside any call, on tensors the size of weights

    def on_wrapper(
        self, event: events.Replicated, wrapper: Wrapper, ranks: tuple[int, ...]
    ) -> None:
        if len(ranks) > 1:
            self.wrappers[event.module] = wrapper
            self._add(wrapper.parameters, ranks)

    def on_collective(
        self, call: Call[events.Collective], ranks: tuple[int, ...], parameters: Parameters
    ) -> None:
        """Detect sharded training, and weights that the job averages by hand, as in local SGD."""
        event = call.event
        if "reduce_scatter" in event.operation and not self.peers and len(ranks) > 1:
            if frameworks.is_sharding(call.stack):
                self.peers = ranks
        elif self.unsynced and call.parent is None and event.operation.startswith("allreduce"):
            sizes = [math.prod(parameters.shape(p)) for p in members(self.parameters)]
            if elements(event) > 1 and elements(event) in (*sizes, sum(sizes)):
                self.averagings += 1

    def on_window(
        self, window: Window, ranks_of: dict[int, tuple[int, ...]], parameters: Parameters
    ) -> None:
        """Treat parameters as replicated if the job all-reduces their gradients itself.

        It may reduce them one by one or in one flat buffer, so only the total size is compared.
        """
        for backward in window.passes:
            sizes = [math.prod(parameters.shape(p)) for p in members(backward.written)]
            reductions = window.reductions_of(backward)
            reduced = sum(size for size in map(elements, reductions) if size > 1 or 1 in sizes)
            if reductions and backward.stepped_by and reduced >= sum(sizes):
                ranks = ranks_of.get(reductions[0].group, ())
                if len(ranks) > 1:
                    self._add(backward.written, ranks)

    def on_backward(self, backward: BackwardPass) -> None:
        self.first_backward = self.first_backward or backward.call
        if backward.loss is not None and len(self.losses) < _MAX_LOSSES:
            self.losses.append(backward.loss)

    def on_weights(self, step: int, values: events.Values) -> None:
        """Store a digest of the replicated weights.

        Only a step's first sample counts, since only that one is on the schedule that all ranks
        share.
        """
        digests = replicated_digests(values, self.parameters)
        if digests and step not in self.weights:
            self.weights[step] = zlib.crc32(repr(list(digests.values())).encode())
        if len(self.weights) >= _MAX_SAMPLES:
            # Thin by step number alone, so that every rank that got this far keeps the same steps.
            unit = 1 << max(0, step.bit_length() - 6)
            self.weights = {s: d for s, d in self.weights.items() if s <= 16 or s % unit == 0}

    def _add(self, parameters: Mask, ranks: tuple[int, ...]) -> None:
        if not self.parameters or ranks == self.peers:
            self.peers = ranks
            self.parameters |= parameters


def replicated_digests(values: events.Values, parameters: Mask) -> dict[int, int]:
    """Return the digests of these parameters in a sample, by parameter."""
    pairs = zip(values.keys, values.digests, strict=False)
    return {key: digest for key, digest in pairs if mask_of([key]) & parameters}
