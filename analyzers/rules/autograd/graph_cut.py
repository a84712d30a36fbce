"""Finds losses, and terms of losses, that are detached from the parameters they should train."""

from collections.abc import Iterator

from ....replayer import formatting, torch_errors
from ....replayer.opgraph import detach_points, item_terms
from ....replayer.opgraph.detach_points import DetachKind, DetachPoint, Term
from ....replayer.state.calls import Location
from ....replayer.state.definitions import Mask, union
from ....replayer.state.op_window import BackwardPass, Window, behind
from ....replayer.state.ops import Op, Use, ancestors
from ....replayer.state.optimizers import Optimizer, Update
from ....traces.records import events
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule
from . import _messages

# The likeliest detach point is always shown. More than a few others would bury it.
_MAX_OTHER_POINTS_SHOWN = 2

# The sum of an empty mask is a common way to write a term of 0, so these ops get only a note.
_COMPARISON_OPS = ("gt", "ge", "lt", "le")

_ALL_PARAMETERS: Mask = -1


class GraphCut(Rule):
    """The loss, or a whole term of it, was computed from parameters but has no path back to them.

    `detach`, `item`, `numpy`, `argmax`, `no_grad`, a collective and a newly built tensor each keep
    a value but drop its autograd history. If that happens to the whole loss, backward raises an
    error far from the cause. If it happens to one term, or `requires_grad_()` hides it, nothing is
    raised and that part of the objective is never trained.

    ## Example

    ```python
    dist.all_gather(copies, loss)
    torch.stack(copies).mean().backward()
    ```

    Use instead:

    ```python
    dist.all_gather(copies, loss)
    copies[dist.get_rank()] = loss
    torch.stack(copies).mean().backward()
    ```

    ## Limits

    - The line that detaches the value is known if the loss is computed inside an op window, as it
      is in the first iterations of any code path. Otherwise the finding says which `--ops` would
      record it.
    - Only a scalar that is added to the loss counts as a term, so targets and stop-gradients are
      not reported. A detached scalar that is subtracted may be a baseline, and gets a note.
    - A term that went through `item()` is recognized by its value, which is an inference. Its
      ratio to the result of `item()` must be the same in two steps, or else a round number.
    """

    needs = (Fact.BACKWARDS, Fact.OPS)
    explains = (
        "autograd/no-gradient",
        "optimizer/clip-misplaced",
        "optimizer/discarded-gradient",
        "optimizer/step-without-gradient",
        "optimizer/weights-stuck",
    )

    def prepare(self) -> None:
        # For an optimizer that stepped after it: a pass that reached only others' parameters.
        self._misdirected: dict[Optimizer, BackwardPass] = {}

    def on_backward(self, backward: BackwardPass) -> None:
        event, failure = backward.call.event, backward.call.failure
        if failure and not event.requires_grad and torch_errors.is_missing_graph(failure):
            self.report((event.stack, "raised"), self._describe_loss(backward))

    def on_update(self, update: Update) -> None:
        """Check a step that found no new gradient although a backward ran.

        That is the only sign of a loss that was made a new leaf tensor, which raises nothing.
        """
        backward = self.state.last_backward
        if backward is None or not update.backward_passes or update.fresh:
            return
        if backward.written:
            if backward.window is not None and not backward.stepped_by:
                self._misdirected.setdefault(update.optimizer, backward)
            return
        key = (backward.call.event.stack, "silent")
        if self.seen_again(key) or not backward.call.event.accumulates or backward.call.failure:
            return
        if backward.graph is not None and not backward.graph.weights:
            points = _detach_points_of_loss(backward)
            if any(_parameters_behind(point) & update.optimizer.parameters for point in points):
                self.report(key, self._describe_loss(backward))

    def on_window(self, window: Window) -> None:
        terms_by_pass = {
            backward: [term for root in backward.roots for term in detach_points.terms_of(root)]
            for backward in window.passes
        }
        all_terms = [term for terms in terms_by_pass.values() for term in terms]
        for backward, terms in terms_by_pass.items():
            trained = union(self.state.optimizers[id].parameters for id in backward.stepped_by)
            for term, point in _detached_terms(terms, all_terms, window):
                if _parameters_behind(point) & trained:
                    key = (point.op.event.stack, "term")
                    self.report(key, self._describe_term(backward, term, point))

    def conclude(self) -> Iterator[RawFinding]:
        yield from super().conclude()
        for optimizer, backward in self._misdirected.items():
            points = detach_points.find_for_parameters(optimizer.parameters, behind(backward))
            if points and not optimizer.parameters & self.state.gradients.ever_written:
                last = max(points.values(), key=lambda point: point.op.number)
                yield self._describe_misdirected(optimizer, backward, last)

    def _describe_misdirected(
        self, optimizer: Optimizer, backward: BackwardPass, point: DetachPoint
    ) -> RawFinding:
        at, names = _messages.locate(point), self.state.parameters.names(optimizer.parameters)
        missed = RawEvidence(backward.call, f"backward did not reach {names}")
        return RawFinding(
            Severity.ERROR,
            f"the loss has no path to what it should train: {_messages.describe(point)}",
            at,
            [*_detach_evidence([point]), missed],
            _messages.fix(point.kind, at),
            optimizer.parameters | backward.written,
            count=optimizer.updates,
        )

    def _describe_loss(self, backward: BackwardPass) -> RawFinding:
        failure, points = backward.call.failure, _detach_points_of_loss(backward)
        evidence = [
            RawEvidence(forward, self._describe_forward(forward.event))
            for forward in backward.forwards[-1:]
        ]
        if points:
            at, cause = _messages.locate(points[0]), _messages.describe(points[0])
            evidence += _detach_evidence(points)
            fix = _messages.fix(points[0].kind, at)
        else:
            at, cause, fix = self._guess_cause(backward)
            if at is not backward.call:
                evidence.append(RawEvidence(at, cause))
        outcome = (
            f"found no grad_fn and raised {failure.name}" if failure else "reached no parameter"
        )
        evidence.append(RawEvidence(backward.call, f"backward {outcome}"))
        message = f"the loss has no path to any parameter: {cause}"
        return RawFinding(Severity.ERROR, message, at, evidence, fix, failure=failure)

    def _describe_forward(self, forward: events.Forward) -> str:
        name = self.state.module_name(forward.module)
        if self.state.contents.get(forward.module, 0) & self.state.parameters.trainable:
            return f"the forward of {name} ran with gradients enabled"
        return f"the forward of {name} ran with all its parameters frozen"

    def _guess_cause(self, backward: BackwardPass) -> tuple[Location, str, str]:
        """Return a location, cause and fix from recent calls, when no op window shows the cause."""
        state, call = self.state, backward.call
        since = state.last_backward.call.order if state.last_backward else 0
        forward, collective = state.last.get(events.Forward), state.last.get(events.Collective)
        if forward is not None and forward.order > since:
            if not backward.forwards:
                cause = "the forward ran with gradients disabled"
                return forward, cause, _messages.fix(DetachKind.NO_GRAD, forward)
            trainable = state.contents.get(forward.event.module, 0) & state.parameters.trainable
            if not trainable or _comes_from_frozen_parameters(backward):
                cause = "every parameter that it was computed from has requires_grad=False"
                fix = "call requires_grad_(True) on the parameters that should train"
                return forward, cause, fix
            gathers = collective is not None and "gather" in collective.event.operation
            if collective is not None and gathers and collective.order > forward.order:
                name = formatting.collective(collective.event.operation)
                cause = f"{name} ran after the forward, and its copies have no graph"
                return collective, cause, _messages.fix(DetachKind.COLLECTIVE, collective)
        if backward.roots and backward.roots[0].sources:
            cause = "no trainable parameter went into it"
            return call, cause, "compute the loss from the model's output, or skip this backward"
        return call, "it was detached outside any op window", messages.rerun_with_ops(call.step)

    @staticmethod
    def _describe_term(backward: BackwardPass, term: Term, point: DetachPoint) -> RawFinding:
        at, evidence = _messages.locate(point), _detach_evidence([point])
        if term.added_by is not None:
            evidence.append(RawEvidence(term.added_by, "it was added to the loss as a constant"))
        evidence.append(RawEvidence(backward.call, "backward trained on the other terms only"))
        is_baseline = point.is_explicit and term.weight < 0
        return RawFinding(
            Severity.NOTE if is_baseline or point.op.name in _COMPARISON_OPS else Severity.WARNING,
            f"a term of the loss has no path to any parameter: {_messages.describe(point)}",
            at,
            evidence,
            _messages.fix(point.kind, at),
            _parameters_behind(point),
        )


def _detach_points_of_loss(backward: BackwardPass) -> list[DetachPoint]:
    detached = [root for root in backward.roots if not root.attached]
    if not detached or backward.window is None:
        return []
    return detach_points.find_behind(detached[0], backward.window)


def _detach_evidence(points: list[DetachPoint]) -> list[RawEvidence]:
    """Return evidence for the likeliest detach point, and for a few others on different lines."""
    first = points[0]
    by_line = {_user_line(first): RawEvidence(_messages.locate(first), _messages.describe(first))}
    for other in points[1:]:
        if len(by_line) <= _MAX_OTHER_POINTS_SHOWN:
            note = f"on another path to the loss, {_messages.describe(other)}"
            by_line.setdefault(_user_line(other), RawEvidence(_messages.locate(other), note))
    evidence = list(by_line.values())
    if first.rebuilt is not None:
        evidence.append(
            RawEvidence(first.rebuilt, "a new tensor was created, with no autograd history")
        )
    return evidence


def _user_line(point: DetachPoint) -> tuple[str, int]:
    user_frames = (site for site in _messages.locate(point).stack if not site.installed)
    return next(((site.file, site.line) for site in user_frames), ("", 0))


def _parameters_behind(point: DetachPoint) -> Mask:
    """Return the parameters that the detached value was computed from.

    No op shows where a new tensor's values came from, so any parameter may be behind them.
    """
    return _ALL_PARAMETERS if point.kind is DetachKind.NEW_TENSOR else point.op.ancestry


def _comes_from_frozen_parameters(backward: BackwardPass) -> bool:
    sources = [source for root in backward.roots for source in root.sources]
    return any(source.ancestry for source in sources)


def _detached_terms(
    terms: list[Term], all_terms: list[Term], window: Window
) -> Iterator[tuple[Term, DetachPoint]]:
    """Yield the terms of one loss that have no gradient, each with its likeliest detach point.

    `terms` begins with the loss itself. `all_terms` are those of every loss in the window.
    """
    attached = [t.value for t in all_terms if isinstance(t.value, Use) and t.value.attached]
    attached_ids = {use.tensor.id for use in attached}
    attached_sources = {source for use in attached for source in use.sources}
    detached = []
    for term in terms[1:]:
        points = _detach_points_of_term(term, all_terms, window)
        for point in points:
            # Straight-through and surrogate losses add a detached copy of what they train on.
            reads_attached_term = any(use.tensor.id in attached_ids for use in point.op.inputs)
            is_copy = reads_attached_term or not attached_sources.isdisjoint(ancestors([point.op]))
            if is_copy and point.kind is not DetachKind.FIRST_ORDER:
                return
        if points and term.weight != 0:
            is_plain_constant = points[0].kind is DetachKind.NEW_TENSOR and not points[0].call
            if not is_plain_constant:
                detached.append((term, points[0]))
    for term, point in detached:
        if point.call or not _feeds_attached_term(point.op, terms):
            yield term, point


def _detach_points_of_term(term: Term, all_terms: list[Term], window: Window) -> list[DetachPoint]:
    if isinstance(term.value, float):
        op = item_terms.source_of(term, all_terms, window)
        return [DetachPoint(DetachKind.ITEM, op)] if op else []
    return [] if term.value.attached else detach_points.find_behind(term.value, window)


def _feeds_attached_term(op: Op, terms: list[Term]) -> bool:
    """Return whether the op also feeds a term that has a gradient.

    Its result is then a target, which may add a constant term too, such as its entropy.
    """
    adders = {term.added_by for term in terms}
    summands = [
        source
        for term in terms
        if isinstance(term.value, Use) and term.value.attached
        for source in term.value.sources
        if adders.isdisjoint(ancestors([source]))
    ]
    return op in ancestors(summands)
