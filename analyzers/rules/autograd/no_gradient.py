from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from ....replayer import frameworks
from ....replayer.locations import is_built_by_library
from ....replayer.opgraph import detach_points
from ....replayer.opgraph.detach_points import DetachKind, DetachPoint
from ....replayer.state.calls import Location
from ....replayer.state.definitions import Mask, Stack, mask_of, members, union
from ....replayer.state.op_window import BackwardPass, Window
from ....replayer.state.ops import Op, descendants
from ....replayer.state.optimizers import Optimizer, Update
from ...engine import messages
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule
from . import _messages

_MIN_UPDATES = 3

# From where a parameter is registered out to the constructor that asked for its layer.
_OWN_FRAMES = 4

_CHECKPOINT = "torch.utils.checkpoint"


@dataclass(eq=False)
class _Record:
    """Of one optimizer's updates that had gradients."""

    first: Update
    count: int = 0
    trainable: deque[Mask] = field(default_factory=lambda: deque(maxlen=_MIN_UPDATES))
    varies: bool = False  # in which parameters had gradients


class NoGradient(Rule):
    """Trainable parameters that an optimizer holds never get a gradient.

    A layer that the forward skips, or whose output is cut from the graph, stays as it was
    initialised, and nothing says so. Reentrant checkpointing does the same to every layer inside
    it when its input needs no gradient, as after a frozen embedding.

    ## Example

    ```python
    hidden = checkpoint(block, frozen_stem(x), use_reentrant=True)
    ```

    Use instead:

    ```python
    hidden = checkpoint(block, frozen_stem(x), use_reentrant=False)
    ```

    ## Limits

    These may be idle on purpose, and get a note: a part of a library's model, one of several
    experts or heads, a model that is never called, and layers that were loaded, are in eval mode or
    run under `no_grad`.
    """

    probes = ("optimizers", "backward", "modules", "samples")
    needs_whole_run = True

    def prepare(self) -> None:
        self._records: dict[Optimizer, _Record] = {}
        self._cuts: dict[int, DetachPoint] = {}  # by parameter
        self._read: Mask = 0
        self._targets: set[Op] = set()  # cuts with nothing that trains before or after them
        self._is_second_order = False
        self._in_eval: Mask = 0

    def on_backward(self, backward: BackwardPass) -> None:
        self._is_second_order |= backward.call.event.create_graph

    def on_update(self, update: Update) -> None:
        if update.skipped or not update.sources or update.optimizer.is_dp_optimizer:
            return
        record = self._records.setdefault(update.optimizer, _Record(update))
        trainable = update.optimizer.parameters & self.state.parameters.trainable
        is_same = not record.trainable or trainable == record.trainable[0]
        record.varies |= is_same and update.parameters != record.first.parameters
        record.trainable.append(trainable)
        record.count += 1
        self._in_eval = self.state.parameters.in_eval

    def on_window(self, window: Window) -> None:
        state = self.state
        starved = state.optimizers.held & state.parameters.trainable & ~state.gradients.ever_written
        for parameter, cut in detach_points.find_for_parameters(
            starved & ~self._read, window.feeding()
        ).items():
            self._read |= 1 << parameter
            self._cuts[parameter] = cut
            held = state.optimizers.held & ~starved
            if cut.op.ancestry & held == 0 and not any(
                op.parameters & held for op in descendants([cut.op])
            ):
                self._targets.add(cut.op)

    def conclude(self) -> Iterator[RawFinding]:
        parameters = self.state.parameters
        untouched = ~self.state.gradients.ever_written & ~parameters.changed
        for record in self._records.values():
            starved = untouched if record.count >= _MIN_UPDATES else 0
            for trainable in record.trainable:
                starved &= trainable
            untouched &= ~starved
            groups: dict[tuple[Stack, str | None], Mask] = {}
            trained = self._construction_sites()
            for parameter in members(starved):
                key = (self._place(parameter, trained), self._excuse(parameter, record))
                groups[key] = groups.get(key, 0) | 1 << parameter
            for excused in (False, True):
                alike = {k: mask for k, mask in groups.items() if bool(k[1]) == excused}
                if alike:
                    (stack, excuse), group = next(iter(alike)), union(alike.values())
                    yield self._describe(record, group, Location(stack, 0, 0), excuse)

    def _construction_sites(self) -> set[tuple[str, int]]:
        made_at = map(self.state.parameters.made_at, members(self.state.gradients.ever_written))
        return {(site.file, site.line) for stack in set(made_at) for site in stack}

    def _place(self, parameter: int, trained: set[tuple[str, int]]) -> Stack:
        """The cut, or else the line that built this parameter and none of those that train."""
        if (cut := self._cuts.get(parameter)) is not None:
            return _checkpoint_call(cut) or _messages.place(cut).stack
        stack = self.state.parameters.made_at(parameter)
        own = (
            depth
            for depth, site in enumerate(stack)
            if not site.installed and (site.file, site.line) not in trained
        )
        return stack[next(own, 0) :]

    def _excuse(self, parameter: int, record: _Record) -> str | None:
        parameters, cut, bit = self.state.parameters, self._cuts.get(parameter), 1 << parameter
        if cut is not None and _checkpoint_call(cut):
            return None
        if is_built_by_library(parameters.made_at(parameter)):
            return "a library built them"
        if cut is not None:
            is_fixed = bit & (parameters.loaded | self._in_eval) or parameters.is_copy(parameter)
            is_target = cut.is_explicit and (is_fixed or cut.op in self._targets)
            is_sampled = any(s.module.startswith("torch.distributions") for s in cut.op.stack)
            is_meant = (cut.kind is DetachKind.NO_GRAD or is_target) and not is_sampled
            return "they are used as fixed weights" if is_meant else None
        if bit & parameters.in_modules and not self._relatives(parameter, ""):
            return "nothing in their model trains"
        if record.varies or self._has_trained_sibling(parameter):
            return "the forward chooses among several parts"
        if self._has_trained_clone(parameter) or self._trains_elsewhere(parameter):
            return "copies of them train"
        if self._is_second_order and len(parameters.shape(parameter)) == 1:
            return "a loss on derivatives does not depend on the last bias"
        return "they were loaded" if bit & parameters.loaded else None

    def _relatives(self, parameter: int, prefix: str) -> list[int]:
        """The parameters that train in the same model, under this path."""
        layout, written = self.state.parameters.layout(parameter), self.state.gradients.ever_written
        pairs = zip(layout.paths, layout.parameters, strict=False) if layout else ()
        return [p for path, p in pairs if path.startswith(prefix) and mask_of([p]) & written]

    def _has_trained_sibling(self, parameter: int) -> bool:
        """Whether a whole member of a container is idle beside one that is not."""
        layout, path = (
            self.state.parameters.layout(parameter),
            self.state.parameters.path(parameter),
        )
        for container in layout.containers if layout else ():
            prefix = f"{container}." if container else ""
            if path.startswith(prefix):
                member = prefix + path.removeprefix(prefix).partition(".")[0]
                if self._relatives(parameter, prefix) and not self._relatives(
                    parameter, f"{member}."
                ):
                    return True
        return False

    def _trains_elsewhere(self, parameter: int) -> bool:
        """In another instance of its model, as in an earlier phase."""
        parameters = self.state.parameters
        path, made = parameters.path(parameter), parameters.made_at(parameter)[:_OWN_FRAMES]
        others = members(self.state.gradients.ever_written)
        return any(
            (parameters.path(p), parameters.made_at(p)[:_OWN_FRAMES]) == (path, made)
            for p in others
        )

    def _has_trained_clone(self, parameter: int) -> bool:
        """`nn.TransformerEncoder` trains deep copies of the layer that it is given."""
        parameters = self.state.parameters
        tail, shape = parameters.path(parameter).split(".")[-2:], parameters.shape(parameter)
        return any(
            frameworks.is_deep_copy(parameters.made_at(other))
            and (parameters.path(other).split(".")[-2:], parameters.shape(other)) == (tail, shape)
            for other in self._relatives(parameter, "")
        )

    def _describe(
        self, record: _Record, group: Mask, at: Location, excuse: str | None
    ) -> RawFinding:
        state, update, first = self.state, record.first, next(members(group))
        optimizer, names, cut = (
            update.optimizer,
            state.parameters.names(group),
            self._cuts.get(first),
        )
        clues = [
            RawEvidence(
                messages.made_at(state, first), f"{state.parameters.with_shape(first)} was made"
            )
        ]
        if cut is None:
            why, fix = "the loss does not depend on them", "use them in the forward, or remove them"
        elif _checkpoint_call(cut):
            why = "reentrant checkpointing builds no graph when its inputs need no gradient"
            fix = "pass use_reentrant=False to checkpoint"
        elif any(site.module.startswith("torch.distributions") for site in cut.op.stack):
            why, fix = "sample() has no gradient", "use rsample(), or train on log_prob()"
        else:
            why, fix = _messages.what(cut), _messages.fix(cut.kind, cut.op)
        clues += [RawEvidence(at, why)] if cut is not None else []
        clues += [
            RawEvidence(
                update.sources[-1].call, "backward reached other parameters, but not these"
            ),
            RawEvidence(update.call, f"{messages.step(optimizer)} skipped them every time"),
        ]
        message = f"{names} never {messages.agree(group, 'gets', 'get')} a gradient: {why}"
        message += f"; that may be meant, since {excuse}" if excuse else ""
        at = at if at.stack else optimizer.built or update.call
        severity = Severity.NOTE if excuse else Severity.WARNING
        return RawFinding(severity, message, at, clues, fix, group, count=record.count)


def _checkpoint_call(cut: DetachPoint) -> Stack:
    """The stack of the reentrant checkpoint that ran the op, if one did."""
    stack = cut.op.stack
    inside = [depth for depth, site in enumerate(stack) if site.module == _CHECKPOINT]
    is_cause = inside and cut.kind is DetachKind.NO_GRAD
    return stack[inside[0] :] if is_cause else ()
