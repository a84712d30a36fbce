"""Which parameters other ranks hold copies of, and how that is known."""

import enum
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from ...traces.records import definitions, events
from .. import frameworks
from .calls import Call, Location
from .clipping import Clipping
from .collectives import POINT_TO_POINT, elements
from .definitions import DefinitionTable, Mask, mask_of, members, union
from .op_window import BackwardPass
from .optimizers import Update
from .parameters import Parameters
from .reductions import Reduction
from .rolling_hash import RollingHash
from .weight_digests import Digests, WeightDigests

Ranks = tuple[int, ...]

_MAX_FIRST_VALUES = 8
_MAX_GRADIENT_SETS = 64


class Basis(enum.IntEnum):
    """Why some parameters should be equal on some ranks, from the most certain reason down."""

    DECLARED = enum.auto()  # by a wrapper, or by a placement on a mesh
    REDUCED = enum.auto()  # the job all-reduces their gradients
    # The others hold only for a parameter that started equal.
    KEPT_EQUAL = enum.auto()  # and then stayed so in training, on ranks that reduce gradients
    UNKNOWN_TO_WRAPPER = enum.auto()  # it trains along with parameters that the ranks share
    BROADCAST = enum.auto()
    LEFT_LOCAL = enum.auto()  # the wrapper was told to ignore it


class Copies(NamedTuple):
    ranks: Ranks
    basis: Basis
    parameters: Mask


@dataclass(eq=False)
class Wrapper:
    """A `DistributedDataParallel` module. `syncs` is false inside `no_sync`."""

    built: Location
    parameters: Mask
    finds_unused: bool
    ranks: Ranks
    syncs: bool = True
    has_trained: bool = False
    is_dropped: bool = False


class Replicas:
    """This rank's side of a parallel job, for comparison with the other ranks.

    The ranks of a `data_parallel` group train the same weights, or shards of them, on other data.
    `meshes` has the parameters that are distributed over each group, in whatever way.
    `learning_rates` hashes the rates of every update of those. `copies` and `digests` are set when
    the replay ends.
    """

    def __init__(self, table: DefinitionTable, parameters: Parameters) -> None:
        self.wrappers: dict[int, Wrapper] = {}  # by module
        self.data_parallel: set[Ranks] = set()
        self.meshes: dict[Ranks, Mask] = defaultdict(int)
        self.copies: list[Copies] = []
        self.digests: dict[int, Digests] = {}
        self.learning_rates = RollingHash()
        self.losses: list[float] = []  # the first few
        self.local_clips: list[Clipping] = []  # the first few, of gradients that are shards
        self.first_backward: Location | None = None
        self.left_local: dict[Mask, Location] = {}
        # For each tensor-parallel group: where it was declared to take one batch, if it was.
        self.shares_batch: dict[Ranks, Location | None] = {}
        self.passes_batches = False  # by a collective between a batch and a forward
        self.averagings = 0  # collectives, between steps, on tensors the size of weights
        # Whether the job's own code passes activations around, so that equal names prove nothing.
        self.gathers_by_hand = self.sends_by_hand = False
        self._replay: _Replay | None = _Replay(parameters)
        for each in table.all(definitions.Parameter):
            for group, is_replicated in each.placements:
                found = table.get(definitions.ProcessGroup, group)
                if found is not None and len(found.ranks) > 1:
                    self.meshes[found.ranks] |= (bit := mask_of([each.id]))
                    self._now.known[found.ranks, Basis.DECLARED] |= bit * is_replicated
        self._distributed = union(self.meshes.values())

    @property
    def _now(self) -> "_Replay":
        assert self._replay is not None
        return self._replay

    def on_wrapper(self, module: int, wrapper: Wrapper) -> None:
        if len(ranks := wrapper.ranks) > 1:
            self.wrappers[module] = wrapper
            self.data_parallel.add(ranks)
            self._distributed |= wrapper.parameters
            self._now.released &= ~wrapper.parameters
            self._now.known[ranks, Basis.DECLARED] |= wrapper.parameters

    def on_layouts(self) -> None:
        """A job that drops a wrapper which it has trained with means its ranks to go on alone."""
        for wrapper in self.wrappers.values():
            layout = self._now.parameters.layout(next(members(wrapper.parameters), -1))
            if wrapper.has_trained and layout and not frameworks.has_ddp(layout):
                self._now.released |= wrapper.parameters
                self._distributed &= ~wrapper.parameters
                wrapper.is_dropped = True

    def on_plan(self, event: events.TensorParallel, ranks: Ranks, at: Location) -> None:
        if ranks:
            self.shares_batch.setdefault(
                ranks, at if event.input_dimensions[:1] == (None,) else None
            )
            if 0 in event.input_dimensions:
                self.shares_batch[ranks] = None

    def on_collective(
        self, call: Call[events.Collective], ranks: Ranks, last: BackwardPass | None
    ) -> None:
        now, event = self._now, call.event
        if len(ranks) < 2 or (size := elements(event)) < 2:
            return
        awaits_step = last is not None and not last.stepped_by
        reduces = "reduce" in event.operation
        if (issuer := now.issuers.get(event.stack)) is None:
            issuer = now.issuers[event.stack] = frameworks.issuer_of_collective(call.stack)
        if reduces and (awaits_step or call.enclosing(events.Backward)):
            now.reduction_groups.add(ranks)
        if issuer is frameworks.Issuer.SHARDING_ENGINE and reduces:
            self.data_parallel.add(ranks)
        self.passes_batches |= now.has_new_batch and not reduces
        if issuer is not frameworks.Issuer.JOB:
            return
        is_sent = event.operation in POINT_TO_POINT
        if last is None and event.operation == "broadcast":
            now.broadcast_shapes[ranks].update(event.shapes)
        elif last is not None and call.parent is None and (now.has_unsynced or not awaits_step):
            can_average = is_sent or event.operation.startswith(("allreduce", "broadcast"))
            if can_average and size in now.weight_sizes(last.written):
                # One exchange after the last step is more likely a check, or an export.
                now.has_exchanged = True
                self.averagings += now.has_unsynced and reduces
        self.sends_by_hand |= is_sent
        is_in_graph = now.has_graph and not is_sent and event.operation != "broadcast"
        self.gathers_by_hand |= is_in_graph or event.operation.startswith("alltoall")

    def on_batch(self, is_drawn: bool) -> None:
        self._now.has_new_batch = is_drawn

    def on_forward(self, event: events.Forward) -> None:
        self._now.has_graph, self._now.has_new_batch = event.grad_enabled, False

    def on_reductions(self, reductions: list[Reduction], ranks_of: dict[int, Ranks]) -> None:
        reduced: dict[tuple[BackwardPass, Ranks], Mask] = defaultdict(int)
        for each in reductions:
            if len(ranks := ranks_of.get(each.group, ())) > 1 and each.backward.stepped_by:
                reduced[each.backward, ranks] |= each.parameters
        for (backward, ranks), parameters in reduced.items():
            self._now.known[ranks, Basis.REDUCED] |= parameters & ~self._distributed
            # A scalar's gradient cannot be told from a norm.
            rest = map(self._now.parameters.shape, members(backward.written & ~parameters))
            if all(math.prod(shape) == 1 for shape in rest):
                self.data_parallel.add(ranks)

    def on_backward(self, backward: BackwardPass) -> None:
        now = self._now
        now.has_graph = False
        for wrapper in self.wrappers.values():
            wrapper.has_trained |= backward.reduced
        self.first_backward = self.first_backward or backward.call
        if backward.loss is not None and len(self.losses) < _MAX_FIRST_VALUES:
            self.losses.append(backward.loss)
        if len(now.gradient_sets) < _MAX_GRADIENT_SETS:
            now.gradient_sets.add(backward.written)

    def on_update(self, update: Update, has_rates: bool) -> None:
        now, optimizer = self._now, update.optimizer
        self.averagings += now.has_exchanged
        now.has_exchanged = False
        now.has_unsynced |= any(update.unreduced(w.parameters) for w in self.wrappers.values())
        if has_rates and (optimizer.parameters & self._distributed or now.parameters.engine):
            self.learning_rates.add(optimizer.learning_rates)
        if self.data_parallel and len(self.local_clips) < _MAX_FIRST_VALUES:
            self.local_clips += filter(self._may_be_of_shards, update.clippings[-1:])

    def _may_be_of_shards(self, clipping: Clipping) -> bool:
        """An engine's parameters are shards, and so may be copies that belong to no module."""
        parameters, event = self._now.parameters, clipping.call.event
        is_plain = parameters.engine or not clipping.parameters & parameters.in_modules
        is_sharded = parameters.engine or self.meshes.keys() & self.data_parallel
        return bool(is_plain and is_sharded and event.tensors and clipping.norm is not None)

    def on_weights(self, step: int, values: events.Values) -> None:
        self._now.samples.on_sample(step, values, self._now.released)

    def close(self, trained: Mask) -> None:
        """Work out `copies`, and release what a process's summary does not need."""
        now, known = self._now, self._now.known
        plain = trained & ~self._distributed
        shared: dict[Ranks, Mask] = defaultdict(int, self.meshes)
        for (ranks, _), parameters in known.items():
            shared[ranks] |= parameters
        ignored = union(self.left_local)
        for ranks, parameters in shared.items():
            along = union(each for each in now.gradient_sets if each & parameters) & plain
            known[ranks, Basis.UNKNOWN_TO_WRAPPER] = along & ~parameters & ~ignored
            known[ranks, Basis.LEFT_LOCAL] = along & ~parameters & ignored
        for ranks in now.reduction_groups | self.data_parallel:
            known[ranks, Basis.KEPT_EQUAL] = plain & ~shared[ranks]
        for ranks, shapes in now.broadcast_shapes.items():
            sent = mask_of(
                p for p in members(plain & ~ignored) if now.parameters.shape(p) in shapes
            )
            known[ranks, Basis.BROADCAST] = sent
        self.copies = [Copies(*key, parameters) for key, parameters in known.items() if parameters]
        self.digests = now.samples.by_key(trained | self._distributed, now.parameters)
        self._replay = None


class _Replay:
    """What `Replicas` needs only while the replay lasts."""

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        self.known: dict[tuple[Ranks, Basis], Mask] = defaultdict(int)
        self.samples = WeightDigests()
        self.issuers: dict[int, frameworks.Issuer] = {}  # by stack
        self.reduction_groups: set[Ranks] = set()
        self.broadcast_shapes: dict[Ranks, set[tuple[int, ...]]] = defaultdict(set)
        self.gradient_sets: set[Mask] = set()  # what each backward pass wrote
        self.has_unsynced = False  # whether a wrapped model has stepped on this rank's gradients
        self.has_exchanged = False  # weights, since the last update
        self.released: Mask = 0  # by a wrapper that no longer exists
        self.has_graph = False  # whether a training forward has begun, and no backward has ended
        self.has_new_batch = False  # whether one was drawn since the last forward
        self._sizes: tuple[Mask, tuple[int, ...]] = (0, ())

    def weight_sizes(self, weights: Mask) -> tuple[int, ...]:
        """Return sizes that an exchange of these weights must have, one by one or all at once."""
        if self._sizes[0] != weights:
            sizes = [math.prod(self.parameters.shape(p)) for p in members(weights)]
            self._sizes = (weights, (max(sizes, default=0), sum(sizes)))
        return self._sizes[1]
