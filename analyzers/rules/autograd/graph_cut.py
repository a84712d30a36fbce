import math
from collections.abc import Iterator

from ....replayer import formatting, torch_errors
from ....replayer.opgraph import detach_points
from ....replayer.opgraph.detach_points import DetachKind, DetachPoint, Term
from ....replayer.state.calls import Location
from ....replayer.state.definitions import Mask
from ....replayer.state.op_window import BackwardPass, Window, behind
from ....replayer.state.ops import Op, Use, ancestors
from ....replayer.state.optimizers import Optimizer, Update
from ....traces.records import events
from ...engine import messages
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule
from . import _messages

_OTHER_CUTS_SHOWN = 2

# The sum of an empty mask is a common way to write a term of 0.
_THRESHOLDS = ("gt", "ge", "lt", "le")

# A Python number in a loss is taken for a read-out value times a weight if that weight has so few
# digits, to this precision. By chance, that happens about once in ten million.
_WEIGHT_DIGITS = 2
_WEIGHT_PRECISION = 1e-9


class GraphCut(Rule):
    """The loss, or a whole term of it, was computed from parameters but has no path back to them.

    `detach`, `item`, `numpy`, `argmax`, `no_grad`, a collective or a freshly built tensor each keep
    a value and drop its history. If that happens to the whole loss, backward raises an error far
    from the cut. If it happens to one term, or `requires_grad_()` papers over it, nothing is raised
    and that part of the objective is never trained.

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

    The cut's own line is known when the loss is computed inside an op window, as it is on the first
    trips through any path. Otherwise the finding says which `--ops` would record it. Only a scalar
    that is added into the loss counts as a term, so targets and stop-gradients are left alone. A
    detached scalar that is subtracted may be a baseline, and gets a note.
    """

    probes = ("backward",)
    reads_gradients = False
    explains = (
        "autograd/no-gradient",
        "optimizer/clip-misplaced",
        "optimizer/discarded-gradient",
        "optimizer/step-without-gradient",
    )

    def prepare(self) -> None:
        # Passes that reached only the parameters of other optimizers than the one that followed.
        self._misdirected: dict[Optimizer, BackwardPass] = {}

    def conclude(self) -> Iterator[RawFinding]:
        yield from super().conclude()
        for optimizer, backward in self._misdirected.items():
            feeding = behind(backward)
            found = detach_points.find_for_parameters(optimizer.parameters, feeding).values()
            if found and not optimizer.parameters & self.state.gradients.ever_written:
                cut = max(found, key=lambda cut: cut.op.number)
                names = self.state.parameters.names(optimizer.parameters)
                clues = [
                    *_cut_clues([cut]),
                    RawEvidence(backward.call, f"backward did not reach {names}"),
                ]
                at, harmed = _messages.place(cut), optimizer.parameters | backward.written
                message = f"the loss has no path to what it should train: {_messages.what(cut)}"
                fix = _messages.fix(cut.kind, at)
                yield RawFinding(
                    Severity.ERROR, message, at, clues, fix, harmed, count=optimizer.updates
                )

    def on_backward(self, backward: BackwardPass) -> None:
        failure = backward.call.failure
        if (
            failure
            and not backward.call.event.requires_grad
            and torch_errors.is_missing_graph(failure)
        ):
            self.report((backward.call.event.stack, "raised"), self._describe_loss(backward))

    def on_update(self, update: Update) -> None:
        """A loss that is a new leaf raises nothing, and the step then finds no gradient."""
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
            found = self._cuts(backward)
            if any(_depends_on(cut, update.optimizer.parameters) for cut in found):
                self.report(key, self._describe_loss(backward))

    def on_window(self, window: Window) -> None:
        terms = {
            backward: [term for root in backward.roots for term in detach_points.terms_of(root)]
            for backward in window.passes
        }
        for backward, own in terms.items():
            trained: Mask = 0
            for optimizer in backward.stepped_by:
                trained |= self.state.optimizers[optimizer].parameters
            for term, cut in _dead_terms(own, [t for ts in terms.values() for t in ts], window):
                if _depends_on(cut, trained):
                    key = (cut.op.event.stack, "term")
                    self.report(key, self._describe_term(backward, term, cut))

    @staticmethod
    def _cuts(backward: BackwardPass) -> list[DetachPoint]:
        window = backward.window
        loose = [root for root in backward.roots if not root.attached]
        return detach_points.find_behind(loose[0], window) if loose and window is not None else []

    def _describe_loss(self, backward: BackwardPass) -> RawFinding:
        failure, found = backward.call.failure, self._cuts(backward)
        clues = [
            RawEvidence(forward, self._built_graph(forward.event))
            for forward in backward.forwards[-1:]
        ]
        if found:
            at, cause = _messages.place(found[0]), _messages.what(found[0])
            clues += _cut_clues(found)
            fix = _messages.fix(found[0].kind, at)
        else:
            at, cause, fix = self._guess(backward)
            clues = [*clues, RawEvidence(at, cause)] if at is not backward.call else clues
        outcome = (
            f"found no grad_fn and raised {failure.name}" if failure else "reached no parameter"
        )
        clues.append(RawEvidence(backward.call, f"backward {outcome}"))
        message = f"the loss has no path to any parameter: {cause}"
        return RawFinding(Severity.ERROR, message, at, clues, fix, failure=failure)

    def _built_graph(self, forward: events.Forward) -> str:
        name = self.state.module_name(forward.module)
        if self.state.contents.get(forward.module, 0) & self.state.parameters.trainable:
            return f"the forward of {name} ran with gradients enabled"
        return f"the forward of {name} ran with all its parameters frozen"

    def _guess(self, backward: BackwardPass) -> tuple[Location, str, str]:
        """From the calls since the last backward, when no window shows the cut."""
        state, call = self.state, backward.call
        since = state.last_backward.call.order if state.last_backward else 0
        forward, collective = state.last.get(events.Forward), state.last.get(events.Collective)
        if forward is not None and forward.order > since:
            if not backward.forwards:
                cause = "the forward ran with gradients disabled"
                return forward, cause, _messages.fix(DetachKind.NO_GRAD, forward)
            if _is_frozen(backward):
                cause = "every parameter that it was computed from is frozen"
                return (
                    forward,
                    cause,
                    "call requires_grad_(True) on the parameters that should train",
                )
            gathers = collective is not None and "gather" in collective.event.operation
            if collective is not None and gathers and collective.order > forward.order:
                name = formatting.collective(collective.event.operation)
                cause = f"{name} ran after the forward, and its copies have no graph"
                return collective, cause, _messages.fix(DetachKind.COLLECTIVE, collective)
        if backward.roots and backward.roots[0].sources:
            cause = "no trainable parameter went into it"
            return call, cause, "compute the loss from the model's output, or skip this backward"
        return call, "its graph was cut outside any op window", messages.rerun_with_ops(call.step)

    @staticmethod
    def _describe_term(backward: BackwardPass, term: Term, cut: DetachPoint) -> RawFinding:
        at, clues = _messages.place(cut), _cut_clues([cut])
        if term.added_by is not None:
            clues.append(RawEvidence(term.added_by, "it joined the loss as a constant"))
        clues.append(RawEvidence(backward.call, "backward trained on the other terms only"))
        is_baseline = cut.is_explicit and term.weight < 0
        return RawFinding(
            Severity.NOTE if is_baseline or cut.op.name in _THRESHOLDS else Severity.WARNING,
            f"a term of the loss has no path to any parameter: {_messages.what(cut)}",
            at,
            clues,
            _messages.fix(cut.kind, at),
            _ancestry(cut),
        )


def _cut_clues(found: list[DetachPoint]) -> list[RawEvidence]:
    first = found[0]
    clues = {_line(first): RawEvidence(_messages.place(first), _messages.what(first))}
    for other in found[1:]:
        if len(clues) <= _OTHER_CUTS_SHOWN:
            note = f"on another path to the loss, {_messages.what(other)}"
            clues.setdefault(_line(other), RawEvidence(_messages.place(other), note))
    rebuilt = (
        [RawEvidence(first.rebuilt, "a new tensor was made, with no history")]
        if first.rebuilt
        else []
    )
    return [*clues.values(), *rebuilt]


def _line(cut: DetachPoint) -> tuple[str, int]:
    own = (site for site in _messages.place(cut).stack if not site.installed)
    return next(((site.file, site.line) for site in own), ("", 0))


def _ancestry(cut: DetachPoint) -> Mask:
    """A new tensor's values came from the parameters by a way that no op shows."""
    return -1 if cut.kind is DetachKind.NEW_TENSOR else cut.op.ancestry


def _depends_on(cut: DetachPoint, parameters: Mask) -> bool:
    return bool(_ancestry(cut) & parameters)


def _is_frozen(backward: BackwardPass) -> bool:
    sources = [source for root in backward.roots for source in root.sources]
    return any(source.ancestry for source in sources)


def _dead_terms(
    terms: list[Term], in_window: list[Term], window: Window
) -> Iterator[tuple[Term, DetachPoint]]:
    live = [t.value for t in in_window if isinstance(t.value, Use) and t.value.attached]
    live_ids = {use.tensor.id for use in live}
    live_sources = {source for use in live for source in use.sources}
    found = []
    for term in terms[1:]:
        if isinstance(term.value, float):
            found_cuts = _read_out_of(term.value, window)
        else:
            found_cuts = (
                [] if term.value.attached else detach_points.find_behind(term.value, window)
            )
        for cut in found_cuts:
            # Straight-through and surrogate losses add a detached copy of what they train on.
            copies_live = any(use.tensor.id in live_ids for use in cut.op.inputs)
            is_copy = copies_live or not live_sources.isdisjoint(ancestors([cut.op]))
            if is_copy and cut.kind is not DetachKind.FIRST_ORDER:
                return
        if (
            found_cuts
            and term.weight
            and (found_cuts[0].kind is not DetachKind.NEW_TENSOR or found_cuts[0].call)
        ):
            found.append((term, found_cuts[0]))
    for term, cut in found:
        if cut.call or not _feeds_live_part(cut.op, terms):
            yield term, cut


def _feeds_live_part(op: Op, terms: list[Term]) -> bool:
    """A target may give a constant term, such as its entropy, beside the one that trains."""
    adders = {term.added_by for term in terms}
    summands = [
        source
        for term in terms
        if isinstance(term.value, Use) and term.value.attached
        for source in term.value.sources
        if adders.isdisjoint(ancestors([source]))
    ]
    return op in ancestors(summands)


def _read_out_of(number: float, window: Window) -> list[DetachPoint]:
    """The `item()` whose value this is, times a round weight."""
    for op in detach_points.item_calls(window):
        assert op.value is not None
        if _is_round(number / op.value) and not _is_round(op.value):
            return [DetachPoint(DetachKind.ITEM, op)]
    return []


def _is_round(number: float) -> bool:
    rounded = float(f"{number:.{_WEIGHT_DIGITS}g}")
    return number != 0 and math.isclose(number, rounded, rel_tol=_WEIGHT_PRECISION)
