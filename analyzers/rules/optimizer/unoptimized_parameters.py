from collections.abc import Iterator

from ....replayer import frameworks
from ....replayer.locations import is_built_by_library
from ....replayer.state.calls import Location
from ....replayer.state.definitions import Mask, mask_of, members
from ....replayer.state.op_window import BackwardPass, Window
from ....replayer.state.ops import Op, descendants
from ....replayer.state.optimizers import Update
from ....traces.records import ops
from ...engine import messages
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

_MIN_STEPS = 3

_LAYERS = frozenset({"addmm", "mm", "bmm", "convolution", "embedding", "mkldnn_rnn_layer"})


class UnoptimizedParameters(Rule):
    """Parameters keep receiving gradients, but no optimizer holds them.

    `model.parameters()` misses whatever is not registered under that model: a loss module with a
    classifier of its own, layers in a plain list, a learned temperature. They stay as they were
    initialised, and the rest of the model trains against random weights.

    ## Example

    ```python
    criterion = ArcFace(features, classes)
    optimizer = torch.optim.Adam(model.parameters())
    ```

    Use instead:

    ```python
    criterion = ArcFace(features, classes)
    optimizer = torch.optim.Adam([*model.parameters(), *criterion.parameters()])
    ```

    ## Limits

    Parameters that were loaded, copied, built by a library or put in eval mode may be fixed on
    purpose, and get a note. So does a network that only supplies targets. `requires_grad_(False)`
    says that it is meant, and saves the work.
    """

    probes = ("optimizers", "backward", "modules", "samples")
    needs_whole_run = True

    def prepare(self) -> None:
        self._seen: list[Mask] = [0] * _MIN_STEPS  # written in at least 1, 2, ... steps
        self._written: Mask = 0  # since the last update
        self._witnesses: list[tuple[Mask, BackwardPass, Update]] = []
        self._in_eval: Mask = 0
        self._steps = 0
        self._observed: Mask = 0  # by a window
        self._teachers: Mask = 0
        self._bare: dict[tuple[int, ...], tuple[Op, BackwardPass]] = {}  # by shape

    def on_backward(self, backward: BackwardPass) -> None:
        self._written |= backward.written

    def on_update(self, update: Update) -> None:
        unheld, self._written = self._written & ~self.state.optimizers.ever_held, 0
        sources = [source for source in update.sources if source.written & unheld]
        if not sources:
            return
        self._steps += 1
        self._in_eval |= unheld & self.state.parameters.in_eval
        if new := unheld & ~self._seen[0]:
            self._witnesses.append((new, sources[-1], update))
        below = [unheld, *self._seen]
        self._seen = [seen | unheld & fewer for seen, fewer in zip(self._seen, below, strict=False)]

    def on_window(self, window: Window) -> None:
        held = self.state.optimizers.ever_held
        feeding = window.feeding()
        self._find_bare(window, feeding)
        unheld = ~held & self.state.gradients.ever_written
        for group in self._by_model(unheld & ~self._observed):
            own = [op for op in feeding if op.ancestry & group]
            apart = [op for op in own if not op.ancestry & held]
            self._observed |= group if own else 0
            is_network = any(op.name in _LAYERS for op in apart)
            trained_after = any(op.parameters & held for op in descendants(apart) & feeding)
            if is_network and not trained_after:
                self._teachers |= group

    def conclude(self) -> Iterator[RawFinding]:
        state, parameters = self.state, self.state.parameters
        stuck = self._seen[-1] & ~state.optimizers.ever_held & parameters.compared
        for group in self._by_model(stuck):
            if not group & parameters.changed:
                yield self._describe(group)
        held_shapes = set(map(parameters.shape, members(state.optimizers.ever_held)))
        for shape, (op, backward) in self._bare.items():
            if shape not in held_shapes or state.optimizers.updates == self._all_steps(backward):
                yield self._describe_bare(shape, op, backward)

    def _all_steps(self, backward: BackwardPass) -> int:
        return sum(self.state.optimizers[optimizer].updates for optimizer in backward.stepped_by)

    def _by_model(self, parameters: Mask) -> list[Mask]:
        groups: dict[int, Mask] = {}
        for parameter in members(parameters):
            layout = self.state.parameters.layout(parameter)
            key = layout.module if layout is not None else 0
            groups[key] = groups.get(key, 0) | 1 << parameter
        return list(groups.values())

    def _find_bare(self, window: Window, feeding: set[Op]) -> None:
        """An `nn.Parameter` that is in no module, and that two steps in a row left as it was."""
        trained = [backward for backward in window.passes if backward.stepped_by]
        readers: dict[ops.Tensor, list[Op]] = {}
        for op in sorted(feeding, key=lambda op: op.number):
            for use in op.inputs:
                is_bare = use.tensor.type_name == "Parameter" and use.tensor.parameter is None
                if is_bare and use.autograd_state == ops.LEAF and op.event.grad_enabled:
                    readers.setdefault(use.tensor, []).append(op)
        for tensor, found in readers.items():
            is_sharded = any(frameworks.is_sharding(op.stack) for op in found)
            steps = {op.step for op in found}
            if trained and len(steps) > 1 and not window.writers(tensor) and not is_sharded:
                self._bare.setdefault(tensor.shape, (found[0], trained[0]))

    def _excuse(self, group: Mask) -> str | None:
        parameters, first = self.state.parameters, next(members(group))
        if group & parameters.loaded:
            return "they were loaded"
        if not group & ~self._in_eval:
            return "they are in eval mode"
        if not self.state.optimizers.ever_held & parameters.called:
            return "what is optimized is their input"
        is_cloned = frameworks.is_deep_copy(parameters.made_at(first))
        if parameters.is_copy(first) and not (is_cloned and group & self._observed):
            return "their model is a copy"
        if is_built_by_library(parameters.made_at(first)):
            return "a library built them"
        held = members(self.state.optimizers.ever_held)
        names = {parameters.with_shape(parameter) for parameter in held}
        is_twin = all(parameters.with_shape(parameter) in names for parameter in members(group))
        if group & self._teachers or (is_twin and not group & self._observed):
            return "they only supply targets"
        return None

    def _describe(self, group: Mask) -> RawFinding:
        state, first = self.state, next(members(group))
        backward, update = next((b, u) for new, b, u in self._witnesses if new & group)
        optimizer, names = update.optimizer, state.parameters.names(group)
        layout = state.parameters.layout(first)
        owner = f" of {state.module_name(layout.module)}" if layout else ""
        built = optimizer.built or update.call
        clues = [
            RawEvidence(
                messages.made_at(state, first), f"{state.parameters.with_shape(first)} was made"
            ),
            RawEvidence(built, f"the {optimizer.name} was built without {names}"),
            RawEvidence(backward.call, "backward wrote their gradients"),
            RawEvidence(update.call, f"{messages.step(optimizer)} left them as they were"),
        ]
        message = f"no optimizer holds {names}{owner}, so their gradients are never used"
        if excuse := self._excuse(group):
            message += f"; that may be meant, since {excuse}"
        severity = Severity.NOTE if excuse else Severity.WARNING
        at = Location(built.stack, update.call.step, built.order)
        return RawFinding(severity, message, at, clues, _FIX, group, count=self._steps)

    def _describe_bare(self, shape: tuple[int, ...], op: Op, backward: BackwardPass) -> RawFinding:
        optimizer = self.state.optimizers[next(iter(backward.stepped_by))]
        built, what = optimizer.built or op, f"an nn.Parameter of shape {list(shape)}"
        clues = [
            RawEvidence(built, f"the {optimizer.name} was built without it"),
            RawEvidence(op, f"{what}, which is in no module, went into the loss"),
            RawEvidence(backward.call, "backward wrote its gradient"),
        ]
        message = f"no optimizer holds {what}, so its gradient is never used"
        return RawFinding(Severity.WARNING, message, built, clues, _FIX, mask_of([]))


_FIX = (
    "give them to an optimizer (layers in a plain list belong in an nn.ModuleList), "
    "or freeze them with requires_grad_(False)"
)
