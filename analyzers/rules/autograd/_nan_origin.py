"""Decides which op made a NaN or an infinity, from the graph's search and from op windows."""

from dataclasses import dataclass, field

from ....replayer import frameworks
from ....replayer.bounded_dict import BoundedDict
from ....replayer.state.calls import Location
from ....replayer.state.definitions import Mask
from ....replayer.state.op_window import BackwardPass, Window, behind
from ....replayer.state.ops import Op, ancestors
from ....replayer.state.training_state import State
from ....traces.records import events, ops
from ...engine import messages
from ...engine.rule import RawEvidence

_EPSILON = "add an epsilon to it, or clamp it"
_MASKED_ROW = "leave at least one position of each row unmasked, or mask with a finite number"
_OVERFLOW = "lower the learning rate or, under float16, use bfloat16"

# The ops that give no finite result for some ordinary inputs, by their names without underscores.
# Any other has to overflow. Each has what such an input is, and what to do.
_PARTIAL_OPS = {
    **dict.fromkeys(
        ("log", "log2", "log10", "log1p", "xlogy", "logit", "sqrt", "rsqrt", "pow"),
        f"its input may be zero or negative: {_EPSILON}",
    ),
    **dict.fromkeys(
        ("div", "reciprocal", "addcdiv", "fmod", "remainder"),
        f"its divisor may be zero: {_EPSILON}",
    ),
    **dict.fromkeys(("acos", "asin", "atanh", "acosh"), "its input may be out of range: clamp it"),
    **dict.fromkeys(("exp", "expm1", "exp2", "sinh", "cosh"), "its input may be large: clamp it"),
    **dict.fromkeys(("softmax", "logsoftmax", "logsumexp"), _MASKED_ROW),
    **dict.fromkeys(("std", "var"), "it may have had a single element"),
    **dict.fromkeys(("nllloss", "nllloss2d"), "every target may have been ignored"),
}

# These only move values, or pick among them.
_NEUTRAL_OPS = frozenset(
    "view unsafeview reshapealias t transpose permute expand squeeze unsqueeze slice select "  # noqa: SIM905
    "index cat stack split clone alias neg relu where maskedfill".split()
)

# Ops whose result can be finite where their derivative is not.
_SINGULAR_OPS = frozenset(
    {"sqrt", "acos", "asin", "acosh", "atan2", "std", "_linalg_svd", "_linalg_eigh"}
)
# These hide a non-finite result from the forward, and not its derivative from backward.
_MASKING_OPS = frozenset({"where", "masked_fill", "masked_fill_", "nan_to_num", "index"})

# These are only candidates, so a long list would bury the facts.
_MAX_CANDIDATES = 3
_MAX_PLACES = 4096


@dataclass
class Origin:
    """Where a value began, as in "in the input". `at` is the line to change, if that is known."""

    where: str
    fix: str
    at: Location | None = None
    evidence: list[RawEvidence] = field(default_factory=list)


@dataclass(frozen=True)
class _Candidate:
    """An op that may be to blame, without its links to the rest of its window."""

    name: str
    module: str
    at: Location
    parameters: Mask = 0
    is_in_model: bool = False  # and so after the inputs that the recorder checks

    def __str__(self) -> str:
        return f"{self.name} in {self.module}" if self.module else self.name

    @property
    def fix(self) -> str:
        advice = _PARTIAL_OPS.get(self.name.replace("_", ""), _OVERFLOW)
        return f"look at {self.name}; {advice}"


class OriginFinder:
    """Learns from op windows what a graph does not hold, and explains a backward's values."""

    def __init__(self, state: State) -> None:
        self._state = state
        # By the place of an op of the graph: the partial ops before it that are outside the graph.
        self._outside: BoundedDict[tuple[int, str], list[_Candidate]] = BoundedDict(_MAX_PLACES)
        # The stacks and names of the partial ops that a constant makes safe.
        self._safe: BoundedDict[tuple[int, str], None] = BoundedDict(_MAX_PLACES)
        self._singular: dict[int, list[_Candidate]] = {}  # by the backward's stack id

    def on_window(self, window: Window) -> None:
        for backward in window.passes:
            in_order = sorted(behind(backward), key=lambda op: op.number)
            singular = {_place(op): _candidate(op) for op in in_order if _is_singular(op)}
            self._singular[backward.call.event.stack] = list(singular.values())
            for op in in_order:
                if op.name in _PARTIAL_OPS and not _is_partial(op):
                    self._safe[op.event.stack, op.name] = None
                data = [use for use in op.inputs if use.autograd_state == ops.NO_GRAD]
                if op.reads_attached and data and _place(op) not in self._outside:
                    before = ancestors(source for use in data for source in use.sources)
                    partial = sorted(filter(_is_partial, before), key=lambda op: -op.number)
                    self._outside[_place(op)] = list(map(_candidate, partial[:_MAX_CANDIDATES]))

    def of_loss(self, backward: BackwardPass) -> Origin | None:
        """Return where a non-finite loss began, if its graph was searched."""
        if (tensor := backward.non_finite) is None:
            return None
        if tensor.parameter is not None:
            name = self._state.parameters.name(tensor.parameter)
            return Origin(f"in the weight {name}", f"find what wrote to {name} before this step")
        suspects = [self._from_node(node, backward) for node in backward.suspects]
        held = f"{'NaN' if tensor.has_nan else 'an infinity'}{_in_rows(tensor)}"
        if not suspects:
            return Origin("in the input", "check that batch's records")
        if tensor.is_input or tensor.finite_inputs is False:
            return self._before_graph(backward, suspects[0], held)
        computing = [each for each in suspects if each.name not in _NEUTRAL_OPS] or suspects
        safe = self._safe.keys()
        blamed = [
            each
            for each, node in zip(suspects, backward.suspects, strict=True)
            if each.name in _PARTIAL_OPS and (node.stack, each.name) not in safe
        ] or computing
        first = suspects[0]
        note = f"the result of {first} is the first known to hold {held}"
        evidence = [RawEvidence(first.at, note)]
        if blamed[0] is not first or len(blamed) > 1:
            evidence[:0] = [
                RawEvidence(each.at, f"{each} may have made it")
                for each in blamed[:_MAX_CANDIDATES]
            ]
        where = f"in the forward, {'at' if len(blamed) == 1 else 'at or before'} {blamed[0]}"
        is_located = blamed[0].at.stack != backward.call.stack
        return Origin(where, blamed[0].fix, blamed[0].at if is_located else None, evidence)

    def singular_ops(self, backward: BackwardPass, ruined: Mask) -> list[RawEvidence]:
        """Return the ops of such a pass that could give these parameters a non-finite gradient."""
        known = self._singular.get(backward.call.event.stack, [])
        return [
            RawEvidence(
                Location(each.at.stack, backward.call.step, 0),
                f"possible cause: the derivative of {each} need not be finite where the loss is",
            )
            for each in known
            if each.parameters & ruined or not each.parameters
        ][:_MAX_CANDIDATES]

    def _before_graph(self, backward: BackwardPass, reader: _Candidate, held: str) -> Origin:
        """Explain a tensor that no op of the graph made: it is data, or was computed from data."""
        tensor, node = backward.non_finite, backward.suspects[0]
        assert tensor is not None
        role = "was given" if tensor.is_input else "returned"
        evidence = [RawEvidence(reader.at, f"{reader} {role} {held}")]
        outside = self._outside.get((node.stack, node.module))
        if tensor.finite_inputs is False or outside == []:
            fix = "check that batch's records, and the code that prepares them"
            return Origin("in the input", fix, evidence=evidence)
        if outside is None:
            where = f"in the input, or in an op without gradients before {reader}"
            return Origin(where, "check that batch, and what is computed from it", None, evidence)
        places = [Location(each.at.stack, backward.call.step, 0) for each in outside]
        evidence[:0] = [
            RawEvidence(at, f"{each} may have made it")
            for at, each in zip(places, outside, strict=True)
        ]
        where = f"in the forward, {'at' if len(outside) == 1 else 'at or before'} {outside[0]}"
        if tensor.finite_inputs and outside[0].is_in_model:
            return Origin(f"{where}, on finite inputs", outside[0].fix, places[0], evidence)
        return Origin(f"in the input, or else {where}", outside[0].fix, places[0], evidence)

    def _from_node(self, node: events.GraphNode, backward: BackwardPass) -> _Candidate:
        stack = self._state.definitions.stack(node.stack)
        module = frameworks.without_wrappers(node.module)
        if not stack and node.parameter is not None:
            module = f"or after the layer of {self._state.parameters.name(node.parameter)}"
        at = Location(stack or backward.call.stack, backward.call.step, 0)
        return _Candidate(messages.node_name(node.name), module, at)


def _in_rows(tensor: events.NonFiniteTensor) -> str:
    if not tensor.shape:
        return ""
    shape = f"a tensor {list(tensor.shape)}"
    if not tensor.rows or len(tensor.rows) >= min(tensor.shape[0], events.MAX_NON_FINITE_ROWS):
        return f", in {shape}"
    rows = ", ".join(map(str, tensor.rows))
    return f", in {'row' if len(tensor.rows) == 1 else 'rows'} {rows} of {shape}"


def _place(op: Op) -> tuple[int, str]:
    return op.event.stack, op.event.layer or op.event.module


def _candidate(op: Op) -> _Candidate:
    module = frameworks.without_wrappers(_place(op)[1])
    at = Location(op.stack, op.step, op.order)
    return _Candidate(op.name.strip("_"), module, at, op.ancestry, bool(op.within(events.Forward)))


def _is_partial(op: Op) -> bool:
    """Whether an op can make a non-finite value. With a constant, a division or square cannot."""
    name, constant = op.name.replace("_", ""), [*op.event.arguments[1:2], None][0]
    if name == "div" and isinstance(constant, int | float):
        return not constant
    if name == "pow" and isinstance(constant, int | float):
        return constant < 0 or bool(constant % 1)
    return name in _PARTIAL_OPS


def _is_singular(op: Op) -> bool:
    exponents = [a for a in op.event.arguments[1:] if type(a) is float] if op.name == "pow" else []
    is_root = any(0 < exponent < 1 for exponent in exponents)
    is_masked = any(consumer.name in _MASKING_OPS for consumer in op.consumers) and _is_partial(op)
    return op.reads_attached and (op.name in _SINGULAR_OPS or is_root or is_masked)
