"""Finds parameters that an optimizer holds but that no backward ever reaches."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ....replayer.opgraph import detach_points
from ....replayer.opgraph.detach_points import DetachKind, DetachPoint
from ....replayer.state.calls import Location
from ....replayer.state.definitions import Mask, Stack, mask_of, members
from ....replayer.state.op_window import BackwardPass, Window
from ....replayer.state.ops import Op, descendants
from ....replayer.state.optimizers import Optimizer, Update
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.recurrence import MIN_OCCASIONS, ParameterTally
from ...engine.roles import Role, Roles
from ...engine.rule import RawEvidence, RawFinding, Rule
from . import _messages

_CHECKPOINT_MODULE = "torch.utils.checkpoint"
_UNUSED_ON_PURPOSE = (Role.IDLE_MODEL, Role.ALTERNATIVE, Role.TEMPLATE, Role.PRETRAINED)


@dataclass(eq=False)
class _UpdateHistory:
    """A summary of one optimizer's updates that had gradients."""

    first: Update
    count: int = 0
    trainable: Mask = 0  # at the last
    unreached: ParameterTally = field(default_factory=ParameterTally)
    has_phases: bool = False  # whether the trainable parameters have changed
    gradient_set_varies: bool = False  # while the trainable parameters stay the same


class NoGradient(Rule):
    """Trainable parameters that an optimizer holds never get a gradient.

    A layer that the forward skips, or whose output is detached from the graph, silently stays as it
    was initialized. Reentrant checkpointing does the same to every layer inside it when its input
    does not require a gradient, as after a frozen embedding.

    ## Example

    ```python
    hidden = checkpoint(block, frozen_stem(x), use_reentrant=True)
    ```

    Use instead:

    ```python
    hidden = checkpoint(block, frozen_stem(x), use_reentrant=False)
    ```

    ## Limits

    - Parameters that may be unused on purpose get only a note: one of several experts or heads, a
      model in which nothing trains, a layer whose copies train, and layers that run under `no_grad`
      or are detached to serve as fixed weights. After any backward with `create_graph=True`, so do
      unused 1-D parameters, since a loss on derivatives does not depend on the last bias.
    - Layers that an installed library built get only a note, unless reentrant checkpointing is the
      cause. That covers every layer of a transformers model, for example.
    - So does a layer that was loaded apart from the ones that train. Loading a whole model, as
      fine-tuning does, is no such sign.
    - A parameter that got a gradient even once is not reported.
    """

    needs = (Fact.UPDATES, Fact.BACKWARDS, Fact.GRADIENTS, Fact.WEIGHTS)
    min_updates = MIN_OCCASIONS
    is_about_layers = True
    needs_whole_run = True

    def prepare(self) -> None:
        self._histories: dict[Optimizer, _UpdateHistory] = {}
        self._detach_points: dict[int, DetachPoint] = {}  # by parameter id
        self._detached: Mask = 0  # the keys of `_detach_points`
        self._target_ops: set[Op] = set()  # detaching ops with no trained layer before or after
        self._uses_create_graph = False
        self._in_eval: Mask = 0

    def on_backward(self, backward: BackwardPass) -> None:
        self._uses_create_graph |= backward.call.event.create_graph

    def on_update(self, update: Update) -> None:
        if update.skipped or not update.sources or update.optimizer.is_dp_optimizer:
            return
        if (history := self._histories.get(update.optimizer)) is None:
            history = self._histories[update.optimizer] = _UpdateHistory(update)
        trainable = update.optimizer.parameters & self.state.parameters.trainable
        if trainable == history.trainable and not history.has_phases:
            history.gradient_set_varies |= update.parameters != history.first.parameters
        history.has_phases |= history.count > 0 and trainable != history.trainable
        history.trainable = trainable
        history.unreached.add(trainable & ~update.parameters)
        history.count += 1
        self._in_eval = self.state.parameters.in_eval

    def on_window(self, window: Window) -> None:
        held = self.state.optimizers.held
        unreached = held & self.state.parameters.trainable & ~self.state.gradients.ever_written
        others = held & ~unreached
        points = detach_points.find_for_parameters(unreached & ~self._detached, window.feeding())
        for parameter, point in points.items():
            self._detached |= 1 << parameter
            self._detach_points[parameter] = point
            if point.op.ancestry & others:
                continue
            if not any(op.parameters & others for op in descendants([point.op])):
                self._target_ops.add(point.op)

    def conclude(self) -> Iterator[RawFinding]:
        unreported = ~self.state.gradients.ever_written & ~self.state.parameters.changed
        for history in self._histories.values():
            if unreached := unreported & history.trainable & history.unreached.recurring:
                unreported &= ~unreached
                yield from self._findings(history, unreached)

    def _findings(self, history: _UpdateHistory, unreached: Mask) -> Iterator[RawFinding]:
        """Yield a warning for the unexplained parameters, and a note for all the others."""
        roles = Roles(self.state)
        reasons = {
            p: self._likely_intentional_reason(p, history, roles) for p in members(unreached)
        }
        explained = mask_of(parameter for parameter, reason in reasons.items() if reason)
        for group in (unreached & ~explained, explained):
            if group:
                first = next(members(group))
                at = Location(self._stack_to_blame(first), 0, 0)
                yield self._describe(history, group, at, reasons[first])

    def _stack_to_blame(self, parameter: int) -> Stack:
        """Return the detach point, or else a line that built this parameter and no trained one."""
        if (point := self._detach_points.get(parameter)) is not None:
            return _reentrant_checkpoint_stack(point) or _messages.locate(point).stack
        made_at = self.state.parameters.made_at
        trained_stacks = set(map(made_at, members(self.state.gradients.ever_written)))
        trained_lines = {(site.file, site.line) for stack in trained_stacks for site in stack}
        stack = made_at(parameter)
        for depth, site in enumerate(stack):
            if not site.installed and (site.file, site.line) not in trained_lines:
                return stack[depth:]
        return stack

    def _likely_intentional_reason(
        self, parameter: int, history: _UpdateHistory, roles: Roles
    ) -> str | None:
        """Return why this parameter may be without a gradient on purpose, if it may."""
        point = self._detach_points.get(parameter)
        if point is not None and _reentrant_checkpoint_stack(point):
            return None
        if role := roles.first(parameter, Role.FROM_LIBRARY):
            return role.value
        if point is not None:
            is_fixed = self._is_used_as_fixed_weight(parameter, point, roles)
            return "they are used as fixed weights" if is_fixed else None
        if role := roles.first(parameter, *_UNUSED_ON_PURPOSE):
            return role.value
        if history.count <= MIN_OCCASIONS:
            return "the run may be too short to have used them"
        if history.gradient_set_varies:
            return Role.ALTERNATIVE.value
        is_bias = self._uses_create_graph and len(self.state.parameters.shape(parameter)) == 1
        return "a loss on derivatives does not depend on the last bias" if is_bias else None

    def _is_used_as_fixed_weight(self, parameter: int, point: DetachPoint, roles: Roles) -> bool:
        if _is_distribution_sample(point):
            return False  # `sample()` uses `no_grad` internally, which the job did not ask for
        if point.kind is DetachKind.NO_GRAD:
            return True
        looks_fixed = roles.first(parameter, Role.PRETRAINED, Role.COPY) is not None
        looks_fixed |= bool(self._in_eval >> parameter & 1)
        return point.is_explicit and (looks_fixed or point.op in self._target_ops)

    def _describe(
        self, history: _UpdateHistory, group: Mask, at: Location, reason: str | None
    ) -> RawFinding:
        state, update, first = self.state, history.first, next(members(group))
        point = self._detach_points.get(first)
        why, fix = _cause_and_fix(point)
        made = f"{state.parameters.with_shape(first)} was made"
        evidence = [RawEvidence(messages.made_at(state, first), made)]
        if point is not None:
            evidence.append(RawEvidence(at, why))
        backward = update.sources[-1]
        evidence += [
            RawEvidence(backward.call, "backward reached other parameters, but not these"),
            RawEvidence(update.call, f"{messages.step(update.optimizer)} skipped them every time"),
        ]
        names = state.parameters.names(group)
        message = f"{names} never {messages.agree(group, 'gets', 'get')} a gradient: {why}"
        if reason:
            message += f"; this may be intentional, since {reason}"
        if not at.stack:
            at = update.optimizer.built or update.call
        severity = Severity.NOTE if reason else Severity.WARNING
        return RawFinding(severity, message, at, evidence, fix, group, count=history.count)


def _cause_and_fix(point: DetachPoint | None) -> tuple[str, str]:
    if point is None:
        return "the loss does not depend on them", "use them in the forward, or remove them"
    if _reentrant_checkpoint_stack(point):
        cause = "reentrant checkpointing builds no graph when its inputs need no gradient"
        return cause, "pass use_reentrant=False to checkpoint"
    if _is_distribution_sample(point):
        return "sample() has no gradient", "use rsample(), or train on log_prob()"
    return _messages.describe(point), _messages.fix(point.kind, point.op)


def _is_distribution_sample(point: DetachPoint) -> bool:
    return any(site.module.startswith("torch.distributions") for site in point.op.stack)


def _reentrant_checkpoint_stack(point: DetachPoint) -> Stack:
    """Return the stack of the reentrant checkpoint that ran the op, or () if none did."""
    stack = point.op.stack
    inside = [depth for depth, site in enumerate(stack) if site.module == _CHECKPOINT_MODULE]
    is_cause = inside and point.kind is DetachKind.NO_GRAD
    return stack[inside[0] :] if is_cause else ()
