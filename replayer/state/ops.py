"""The nodes of an op window's dataflow graph: ops, and the tensors that they read."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...traces.records import events, ops
from .calls import Call, Failure, Location
from .definitions import Mask, mask_of


class Use(NamedTuple):
    """A tensor at the time that an op or a backward read it.

    `sources` made its value: the op that returned it, and the last op that wrote to its storage.
    `attached` means that a gradient would flow from it to some parameter.
    """

    tensor: ops.Tensor
    autograd_state: int
    sources: tuple["Op", ...]
    attached: bool


@dataclass(eq=False, slots=True)
class Op(Location):
    """One ATen op in a window.

    `name` has no namespace or overload, as in `add_`. `ancestry` holds the parameters that the
    result depends on. Dataflow ends at an op that `updates_weights`, so a weight is a new start in
    every step. That flag and `reads_attached` are stored rather than computed, since each of a
    foreach op's thousands of tensors asks for them.
    """

    number: int
    namespace: str
    name: str
    event: ops.Op
    call: Call[Any] | None
    inputs: list[Use]
    ancestry: Mask
    reads_attached: bool
    updates_weights: bool
    outputs: list[ops.Tensor] = field(default_factory=list)
    consumers: list["Op"] = field(default_factory=list)
    value: float | None = None
    failure: Failure | None = None
    collective: events.Collective | None = None  # the collective that the op issued
    # before and after a write through `.data`
    digests: dict[str, int] = field(default_factory=dict)

    @property
    def parents(self) -> list["Op"]:
        return [source for use in self.inputs for source in use.sources]

    @property
    def parameters(self) -> Mask:
        """The parameters that the op reads directly."""
        return mask_of(use.tensor.parameter for use in self.inputs)

    def within(self, kind: type[Any]) -> Call[Any] | None:
        """Return the outermost call of this kind that the op ran inside, if any."""
        return self.call.enclosing(kind) if self.call is not None else None


def ancestors(start: Iterable[Op]) -> set[Op]:
    """Return these ops and all the ops that they depend on."""
    return set(_reach(start, upwards=True))


def descendants(start: Iterable[Op]) -> set[Op]:
    """Return these ops and all the ops that depend on them."""
    return set(_reach(start, upwards=False))


def _reach(start: Iterable[Op], upwards: bool) -> Iterator[Op]:
    pending = list(start)
    seen = set(pending)
    while pending:
        yield (op := pending.pop())
        for neighbour in op.parents if upwards else op.consumers:
            if neighbour not in seen:
                seen.add(neighbour)
                pending.append(neighbour)
