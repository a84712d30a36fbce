"""Finds parameters that receive gradients but are in no optimizer."""

from collections.abc import Iterator

from ....replayer import frameworks
from ....replayer.state.calls import Location
from ....replayer.state.definitions import Mask, mask_of, members, union
from ....replayer.state.op_window import BackwardPass, Window
from ....replayer.state.ops import Op, descendants
from ....replayer.state.optimizers import Update
from ....traces.records import ops
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.recurrence import MIN_OCCASIONS, ParameterTally
from ...engine.roles import Role, Roles
from ...engine.rule import RawEvidence, RawFinding, Rule

# The ops of real layers, which tell a network from a few loose parameters.
_LAYER_OPS = frozenset({"addmm", "mm", "bmm", "convolution", "embedding", "mkldnn_rnn_layer"})

_FIX = (
    "give them to an optimizer (layers in a plain list belong in an nn.ModuleList), "
    "or freeze them with requires_grad_(False)"
)


class UnoptimizedParameters(Rule):
    """Parameters keep receiving gradients, but no optimizer holds them.

    `model.parameters()` misses whatever is not registered under that model: a loss module with its
    own classifier, layers in a plain list, a learned temperature. Those stay as they were
    initialized, and the rest of the model trains against random weights.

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

    - Parameters that may be fixed on purpose get only a note: those that were copied, built by an
      installed library or put in eval mode, a network that only supplies targets, and a model whose
      input is what is optimized. `requires_grad_(False)` says that it is meant, and saves the work.
    - So do those that were loaded apart from the ones that train, and the first layers or the
      larger part of a loaded model, as under a linear probe.
    - The parameters must get gradients in several steps, and samples must show that they never
      change. An `nn.Parameter` that is in no module is seen only inside an op window.
    """

    needs = (Fact.UPDATES, Fact.GRADIENTS, Fact.WEIGHTS)
    min_updates = MIN_OCCASIONS
    is_about_layers = True
    needs_whole_run = True

    def prepare(self) -> None:
        self._unused = ParameterTally()  # a probe or a warm-up may write gradients once or twice
        self._written_since_update: Mask = 0
        self._first_occurrences: list[tuple[Mask, BackwardPass, Update]] = []
        self._affected_steps = 0
        self._seen_in_window: Mask = 0
        self._teachers: Mask = 0
        # Parameters that are in no module have no id, so they are kept by shape.
        self._standalone: dict[tuple[int, ...], tuple[Op, BackwardPass]] = {}

    def on_backward(self, backward: BackwardPass) -> None:
        self._written_since_update |= backward.written

    def on_update(self, update: Update) -> None:
        unoptimized = self._written_since_update & ~self.state.optimizers.ever_held
        self._written_since_update = 0
        sources = [source for source in update.sources if source.written & unoptimized]
        if sources and (new := unoptimized & ~self._unused.ever):
            self._first_occurrences.append((new, sources[-1], update))
        self._affected_steps += bool(sources)
        self._unused.add(unoptimized if sources else 0)

    def on_window(self, window: Window) -> None:
        feeding = window.feeding()
        self._find_standalone(window, feeding)
        self._find_teachers(feeding)

    def conclude(self) -> Iterator[RawFinding]:
        optimizers, parameters = self.state.optimizers, self.state.parameters
        unoptimized = self._unused.recurring & ~optimizers.ever_held & parameters.compared
        for group in self._group_by_model(unoptimized):
            if not group & parameters.changed:
                yield self._describe(group, Roles(self.state))
        for shape, (op, backward) in self._standalone.items():
            # An optimizer that stepped only outside the window may hold one of the same shape.
            later = (o for o in optimizers.all() if o.last_step and o.last_step.order > op.order)
            unobserved = union(o.parameters for o in later if o.id not in backward.stepped_by)
            if shape not in map(parameters.shape, members(unobserved)):
                yield self._describe_standalone(shape, op, backward)

    def _group_by_model(self, parameters: Mask) -> list[Mask]:
        groups: dict[int, Mask] = {}
        for parameter in members(parameters):
            layout = self.state.parameters.layout(parameter)
            key = layout.module if layout is not None else 0
            groups[key] = groups.get(key, 0) | 1 << parameter
        return list(groups.values())

    def _find_teachers(self, feeding: set[Op]) -> None:
        """Record the networks that reach the loss with no trained layer before or after them."""
        held = self.state.optimizers.ever_held
        unoptimized = ~held & self.state.gradients.ever_written
        for group in self._group_by_model(unoptimized & ~self._seen_in_window):
            dependent = [op for op in feeding if op.ancestry & group]
            if dependent:
                self._seen_in_window |= group
            untrained = [op for op in dependent if not op.ancestry & held]
            is_network = any(op.name in _LAYER_OPS for op in untrained)
            feeds_trained = any(op.parameters & held for op in descendants(untrained) & feeding)
            if is_network and not feeds_trained:
                self._teachers |= group

    def _find_standalone(self, window: Window, feeding: set[Op]) -> None:
        """Record each `nn.Parameter` that is in no module and that two steps left unchanged."""
        trained = [backward for backward in window.passes if backward.stepped_by]
        readers: dict[ops.Tensor, list[Op]] = {}
        for op in sorted(feeding, key=lambda op: op.number):
            for use in op.inputs:
                is_standalone = use.tensor.type_name == "Parameter" and use.tensor.parameter is None
                if is_standalone and use.autograd_state == ops.LEAF and op.event.grad_enabled:
                    readers.setdefault(use.tensor, []).append(op)
        for tensor, reading_ops in readers.items():
            is_sharded = any(frameworks.is_sharding(op.stack) for op in reading_ops)
            steps = {op.step for op in reading_ops}
            if trained and len(steps) > 1 and not window.writers(tensor) and not is_sharded:
                self._standalone.setdefault(tensor.shape, (reading_ops[0], trained[0]))

    def _likely_intentional_reason(self, group: Mask, roles: Roles) -> str | None:
        """Return why these parameters may be left out of the optimizer on purpose, if they may."""
        parameters, first = self.state.parameters, next(members(group))
        held, seen_in_window = self.state.optimizers.ever_held, bool(group & self._seen_in_window)
        # Layers are often cloned with `deepcopy`. If a window saw them, it can tell a teacher.
        is_cloned_layer = frameworks.is_deep_copy(parameters.made_at(first)) and seen_in_window
        copy = () if is_cloned_layer else (Role.COPY,)
        loaded = (Role.PRETRAINED, Role.BACKBONE)
        if role := roles.first(first, *loaded, Role.IN_EVAL_MODE, *copy, Role.FROM_LIBRARY):
            return role.value
        if not held & parameters.called:
            return "what is optimized is their input"
        held_names = {parameters.with_shape(parameter) for parameter in members(held)}
        mirrors_trained_model = all(parameters.with_shape(p) in held_names for p in members(group))
        if group & self._teachers or (mirrors_trained_model and not seen_in_window):
            return "they only supply targets"
        return None

    def _describe(self, group: Mask, roles: Roles) -> RawFinding:
        state, first = self.state, next(members(group))
        backward, update = next((b, u) for new, b, u in self._first_occurrences if new & group)
        optimizer, names = update.optimizer, state.parameters.names(group)
        layout = state.parameters.layout(first)
        owner = f" of {state.module_name(layout.module)}" if layout else ""
        built = optimizer.built or update.call
        evidence = [
            RawEvidence(
                messages.made_at(state, first), f"{state.parameters.with_shape(first)} was made"
            ),
            RawEvidence(built, f"the {optimizer.name} was built without {names}"),
            RawEvidence(backward.call, "backward wrote their gradients"),
            RawEvidence(update.call, f"{messages.step(optimizer)} did not update them"),
        ]
        message = f"no optimizer holds {names}{owner}, so their gradients are never used"
        if reason := self._likely_intentional_reason(group, roles):
            message += f"; this may be intentional, since {reason}"
        severity = Severity.NOTE if reason else Severity.WARNING
        at = Location(built.stack, update.call.step, built.order)
        return RawFinding(severity, message, at, evidence, _FIX, group, count=self._affected_steps)

    def _describe_standalone(
        self, shape: tuple[int, ...], op: Op, backward: BackwardPass
    ) -> RawFinding:
        optimizer = self.state.optimizers[next(iter(backward.stepped_by))]
        built, what = optimizer.built or op, f"an nn.Parameter of shape {list(shape)}"
        evidence = [
            RawEvidence(built, f"the {optimizer.name} was built without it"),
            RawEvidence(op, f"{what}, which is in no module, went into the loss"),
            RawEvidence(backward.call, "backward wrote its gradient"),
        ]
        message = f"no optimizer holds {what}, so its gradient is never used"
        return RawFinding(Severity.WARNING, message, built, evidence, _FIX, mask_of([]))
