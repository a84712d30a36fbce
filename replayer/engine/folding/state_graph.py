"""Lists the values in a replay's state that some code can reach, and replaces numbers in it."""

import enum
import functools
from collections import deque
from collections.abc import Callable, Container, Iterable
from itertools import chain
from types import FunctionType, MappingProxyType, MethodType
from typing import Any, NamedTuple, get_args

from ....traces.records.definitions import Site
from ....traces.records.events import CallEvent
from ...foldable import Accumulator
from ...state.definitions import DefinitionTable, Ranks
from ...state.op_window import Window
from ...state.ops import Op, Use
from ..observer import Broadcast
from .symbols import CallRecorder, Symbol


class Role(enum.IntEnum):
    """What a value is to the graph. Those from `TUPLE` on have children."""

    UNKNOWN = enum.auto()  # it may hide state, as a generator, a closure or an array does
    ATOM = enum.auto()  # no step changes it, so it is compared and not looked into
    NUMBER = enum.auto()
    ACCUMULATOR = enum.auto()
    TUPLE = enum.auto()
    CONTAINER = enum.auto()
    OBJECT = enum.auto()


MUTABLE = (Role.CONTAINER, Role.OBJECT)
HAS_IDENTITY = (Role.ACCUMULATOR, *MUTABLE)

# An op window is never open while steps are folded.
_ATOMS = (
    *(type(None), bool, str, bytes, range, frozenset, type, enum.Enum, MappingProxyType),
    *(*get_args(CallEvent), Site, Ranks, DefinitionTable, Broadcast, Window, Op, Use),
)
_CONTAINERS = (list, dict, set, deque)
_IMMUTABLE_TYPE = 1 << 8  # the flag that Python gives the types that are written in C
_ENGINE = Broadcast.__module__.rpartition(".")[0]


class Node(NamedTuple):
    """`children` are indices into the graph: those of the `attributes`, and then of any items.

    A dictionary's items are its keys and values, in turn.
    """

    role: Role
    kind: type
    attributes: tuple[str, ...] = ()
    children: tuple[int, ...] = ()


class StateGraph:
    """The values behind `roots`, through the attributes that `names` gives for each object.

    An object with an identity occurs once, after its first parent. Two graphs with equal `nodes`
    have the same shape. `paths` identifies a value also among graphs of other shapes.
    """

    def __init__(self, roots: Iterable[Any], names: Callable[[Any], Container[str]]) -> None:
        self.values: list[Any] = list(roots)
        self.roots = len(self.values)
        self.paths = list(range(self.roots))
        self.nodes: list[Node] = []
        values, paths = self.values, self.paths
        indices = {id(root): index for index, root in enumerate(values)}
        for value, path in zip(values, paths, strict=True):
            if (node := _childless(value)).role < Role.TUPLE:
                self.nodes.append(node)
                continue
            attributes = attributes_of(value)
            if node.role is Role.OBJECT:
                attributes = tuple(filter(names(value).__contains__, attributes))
            parts: Iterable[tuple[Any, Any]] = [(a, getattr(value, a)) for a in attributes]
            children = []
            for key, part in parts if node.role is Role.OBJECT else chain(parts, _items(value)):
                index = len(values)
                if _node_of_type(_type(part)).role in HAS_IDENTITY:
                    index = indices.setdefault(id(part), index)
                if index == len(values):
                    values.append(part)
                    paths.append(hash((path, key)))
                children.append(index)
            self.nodes.append(Node(node.role, node.kind, attributes, tuple(children)))

    def having(self, *roles: Role) -> list[int]:
        return [index for index, node in enumerate(self.nodes) if node.role in roles]

    def replace(self, replacements: dict[int, Any]) -> None:
        """Put other values in place of some numbers and accumulators, in the state itself."""
        new, changed = list(self.values), set(replacements)
        for index, value in replacements.items():
            new[index] = value
        for index in reversed(self.having(Role.TUPLE)):
            if not changed.isdisjoint((node := self.nodes[index]).children):
                new[index] = tuple.__new__(node.kind, [new[child] for child in node.children])
                changed.add(index)
        for index in self.having(*MUTABLE):
            if not changed.isdisjoint((node := self.nodes[index]).children):
                fill(new[index], node.attributes, [new[child] for child in node.children])


def fill(target: Any, attributes: tuple[str, ...], children: list[Any]) -> None:
    """Set the children of an object or a container."""
    for name, child in zip(attributes, children, strict=False):
        object.__setattr__(target, name, child)  # also of a frozen dataclass
    if isinstance(target, _CONTAINERS):
        items = children[len(attributes) :]
        target.clear()
        if isinstance(target, dict):
            for key, value in zip(items[::2], items[1::2], strict=True):
                target[key] = value
        else:
            (target.update if isinstance(target, set) else target.extend)(items)


def attributes_of(value: Any) -> tuple[str, ...]:
    return (*_slots(_type(value)), *getattr(value, "__dict__", ()))


def _items(value: Any) -> Iterable[tuple[int, Any]]:
    return enumerate(chain.from_iterable(value.items()) if isinstance(value, dict) else value)


def _childless(value: Any) -> Node:
    kind = _type(value)
    if kind is Symbol or kind is CallRecorder:
        return _node_of_type(_type(value.value))
    is_stack = kind is tuple and (not value or type(value[0]) is type(value[-1]) is Site)
    is_plain_function = kind is FunctionType and value.__closure__ is None
    is_handler = kind is MethodType and value.__module__.startswith(_ENGINE)
    if is_stack or is_plain_function or is_handler:
        return Node(Role.ATOM, kind)
    return _node_of_type(kind)


@functools.cache
def _node_of_type(kind: type) -> Node:
    roles = {
        Role.ATOM: issubclass(kind, _ATOMS),
        Role.NUMBER: kind in (int, float, Symbol),
        Role.ACCUMULATOR: issubclass(kind, Accumulator | CallRecorder),
        Role.TUPLE: issubclass(kind, tuple),
        Role.CONTAINER: issubclass(kind, _CONTAINERS),
        Role.OBJECT: not any(base.__flags__ & _IMMUTABLE_TYPE for base in kind.__mro__[:-1]),
    }
    role = next((role for role, fits in roles.items() if fits), Role.UNKNOWN)
    return Node(Role.ATOM if kind is object else role, kind)


@functools.cache
def _slots(kind: type) -> tuple[str, ...]:
    declared = (vars(base).get("__slots__", ()) for base in reversed(kind.__mro__))
    return tuple(dict.fromkeys(n for names in declared for n in names if not n.endswith("__")))


_type: Callable[[Any], type] = type  # mypy does not take `type[Any]` to be hashable
