"""Decides which op made a NaN or an infinity, from the graph's search and from op windows."""

import re
from dataclasses import dataclass, field

from ....replayer import frameworks
from ....replayer.bounded_dict import BoundedDict
from ....replayer.state.calls import Location
from ....replayer.state.definitions import Mask, Stack
from ....replayer.state.op_window import BackwardPass, Window, behind
from ....replayer.state.ops import Op, ancestors
from ....replayer.state.training_state import State
from ....traces.records import events, ops
from ...engine import messages
from ...engine.rule import RawEvidence

_EPSILON = "add an epsilon to it, or clamp it"
_MASKED_ROW = "leave at least one position of each row unmasked, or mask with a finite number"
_OVERFLOW = "it may have overflowed: lower the learning rate or, under float16, use bfloat16"
_CHECK_RECORDS = "check that batch's records, and the code that prepares them"

# Partial ops give no finite result for some ordinary inputs. They are listed by their `_key`.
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
    "index cat stack split clone alias detach liftfresh tocopy neg relu where maskedfill".split()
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
    """An op that may be to blame, without its links to the rest of its window.

    `where` is as in "in blocks.4". It `is_risky` if ordinary inputs can give it no finite result.
    """

    name: str
    where: str
    stack: Stack
    is_risky: bool
    parameters: Mask = 0
    is_in_model: bool = False  # and so after the inputs that the recorder checks

    def __str__(self) -> str:
        return f"{self.name} {self.where}".strip()

    @property
    def fix(self) -> str:
        advice = _PARTIAL_OPS[_key(self.name)] if self.is_risky else _OVERFLOW
        return f"look at {self.name}; {advice}"


class OriginFinder:
    """Learns from op windows what a graph does not hold, and explains a backward's values."""

    def __init__(self, state: State) -> None:
        self._state = state
        # By the place of an op of the graph: the ops before it that are outside the graph.
        self._outside: BoundedDict[tuple[int, str], list[_Candidate]] = BoundedDict(_MAX_PLACES)
        # The stacks and keys of the partial ops that a constant made safe.
        self._safe: BoundedDict[tuple[int, str], None] = BoundedDict(_MAX_PLACES)
        self._singular: dict[int, list[_Candidate]] = {}  # by the backward's stack id

    def on_window(self, window: Window) -> None:
        for backward in window.passes:
            in_order = sorted(behind(backward), key=lambda op: op.number)
            singular = {_place(op): _candidate(op) for op in in_order if _is_singular(op)}
            self._singular[backward.call.event.stack] = list(singular.values())
            for op in in_order:
                if _key(op.name) in _PARTIAL_OPS and not _is_risky(op):
                    self._safe[op.event.stack, _key(op.name)] = None
                data = [use for use in op.inputs if use.autograd_state == ops.NO_GRAD]
                if op.reads_attached and data and _place(op) not in self._outside:
                    before = ancestors(source for use in data for source in use.sources)
                    computing = (o for o in before if o.inputs and _key(o.name) not in _NEUTRAL_OPS)
                    likeliest = sorted(computing, key=lambda o: (not _is_risky(o), -o.number))
                    self._outside[_place(op)] = list(map(_candidate, likeliest[:_MAX_CANDIDATES]))

    def of_loss(self, backward: BackwardPass) -> Origin | None:
        """Return where a non-finite loss began, if its graph was searched."""
        if (tensor := backward.non_finite) is None:
            return None
        if tensor.parameter is not None:
            name = self._state.parameters.name(tensor.parameter)
            return Origin(f"in the weight {name}", f"find what wrote to {name} before this step")
        if not (suspects := list(map(self._from_node, backward.suspects))):
            return Origin("in the input", _CHECK_RECORDS)
        held = f"{'NaN' if tensor.has_nan else 'an infinity'}{_in_rows(tensor)}"
        note = f"the result of {suspects[0]} is the first known to hold {held}"
        note = f"{suspects[0]} was given {held}" if tensor.is_input else note
        first_seen = RawEvidence(_locate(suspects[0], backward), note)
        is_computed = not tensor.is_input and any(each.is_risky for each in suspects)
        if tensor.finite_inputs is False and not is_computed:
            return Origin("in the input", _CHECK_RECORDS, evidence=[first_seen])
        pairs = zip(suspects, backward.suspects, strict=True)
        readers = [each for each, node in pairs if (node.stack, node.module) in self._outside]
        if not tensor.is_input and not is_computed and readers:
            where = f"in the input of {readers[0]}, or else by an overflow"
            return Origin(where, _CHECK_RECORDS, evidence=[first_seen])
        if not tensor.is_input:
            computing = [each for each in suspects if _key(each.name) not in _NEUTRAL_OPS]
            return _in_forward(computing or suspects, backward, first_seen)
        return self._before_graph(backward, suspects[0], first_seen, bool(tensor.finite_inputs))

    def singular_ops(self, backward: BackwardPass, ruined: Mask) -> list[RawEvidence]:
        """Return the ops of such a pass that could give these parameters a non-finite gradient."""
        return [
            RawEvidence(
                _locate(each, backward),
                f"possible cause: the derivative of {each} need not be finite where the loss is",
            )
            for each in self._singular.get(backward.call.event.stack, [])
            if each.parameters & ruined or not each.parameters
        ][:_MAX_CANDIDATES]

    def _before_graph(
        self, backward: BackwardPass, reader: _Candidate, first_seen: RawEvidence, is_finite: bool
    ) -> Origin:
        """Explain a tensor that no op of the graph made: it is data, or was computed from data."""
        node = backward.suspects[0]
        outside = self._outside.get((node.stack, node.module))
        if outside is None:
            where = f"in the input, or in an op without gradients before {reader}"
            fix = "check that batch, and what is computed from it"
            return Origin(where, fix, evidence=[first_seen])
        if not outside:
            return Origin(f"in the input of {reader}", _CHECK_RECORDS, evidence=[first_seen])
        origin = _in_forward(outside, backward, first_seen)
        if is_finite and all(each.is_in_model for each in outside):
            origin.where += ", on finite inputs"
        else:
            origin.where = f"in the input, or else {origin.where}"
            origin.fix = origin.fix if outside[0].is_risky else _CHECK_RECORDS
        return origin

    def _from_node(self, node: events.GraphNode) -> _Candidate:
        stack, name = self._state.definitions.stack(node.stack), _op_name(node.name)
        where = _in_module(node.module)
        if not stack and node.parameter is not None:
            where = f"after {self._state.parameters.name(node.parameter)}"
        is_risky = _key(name) in _PARTIAL_OPS and (node.stack, _key(name)) not in self._safe
        return _Candidate(name, where, stack, is_risky)


def _in_forward(
    candidates: list[_Candidate], backward: BackwardPass, first_seen: RawEvidence
) -> Origin:
    """Blame the first risky one of some ops. With none, any of them may have overflowed."""
    risky = [each for each in candidates if each.is_risky]
    blamed = (risky or candidates)[:_MAX_CANDIDATES]
    evidence = [RawEvidence(_locate(each, backward), f"{each} may have made it") for each in blamed]
    if (
        len(blamed) == 1
        and blamed[0].stack == first_seen.at.stack
        and str(blamed[0]) in first_seen.note
    ):
        evidence = []
    where = f"in the forward, {'at' if len(risky) == 1 else 'at or before'} {blamed[0]}"
    at = _locate(blamed[0], backward) if risky else None
    return Origin(where, blamed[0].fix, at, [*evidence, first_seen])


def _locate(candidate: _Candidate, backward: BackwardPass) -> Location:
    return Location(candidate.stack or backward.call.stack, backward.call.step, 0)


def _key(op_name: str) -> str:
    """Return the same for an op's own name, its in-place form's, and its autograd node's."""
    return op_name.replace("_", "").removesuffix("forward")


def _op_name(node: str) -> str:
    """Return `mse_loss` for `MseLossBackward0`."""
    return messages.node_name(re.sub("(?<=[a-z])(?=[A-Z])(?!Backward)", "_", node))


def _in_module(path: str) -> str:
    module = frameworks.without_wrappers(path)
    return f"in {module}" if module else ""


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
    where, is_in_model = _in_module(_place(op)[1]), op.within(events.Forward) is not None
    return _Candidate(op.name.strip("_"), where, op.stack, _is_risky(op), op.ancestry, is_in_model)


def _is_risky(op: Op) -> bool:
    """Whether an op is partial. With a constant, a division or a square is not."""
    name, constant = _key(op.name), next(iter(op.event.arguments[1:]), None)
    if name == "div" and isinstance(constant, int | float):
        return not constant
    if name == "pow" and isinstance(constant, int | float):
        return constant < 0 or bool(constant % 1)
    return name in _PARTIAL_OPS


def _is_singular(op: Op) -> bool:
    exponents = [a for a in op.event.arguments[1:] if type(a) is float] if op.name == "pow" else []
    is_root = any(0 < exponent < 1 for exponent in exponents)
    is_masked = any(consumer.name in _MASKING_OPS for consumer in op.consumers) and _is_risky(op)
    return op.reads_attached and (op.name in _SINGULAR_OPS or is_root or is_masked)
