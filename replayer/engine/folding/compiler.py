"""Turns the tape of one cycle into a function that runs any number of them.

The function loads the state into local variables, and returns None unless it has the shape and the
constants that the tape was made with. It then loops over the numbers of the repeats, until one
would take another branch. Last, it stores the variables. The source holds only the names of
variables and of the program's own attributes, and nothing from the trace.
"""

import copy
import functools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from types import CodeType
from typing import Any, NamedTuple

from .attribute_log import AttributeLog
from .state_graph import HAS_IDENTITY, MUTABLE, Node, Role, StateGraph, fill
from .symbols import AccumulatorCall, Tape, concrete

# An accumulator, the name of its method, and what a call of that has returned.
MadeCall = tuple[Any, str, Any]


class Outcome(NamedTuple):
    """The number of repeats that were skipped.

    Of the next, the numbers have been taken from the iterator, and some calls may have been made.
    """

    skipped: int
    calls: list[MadeCall]


Skip = Callable[[Iterator[tuple[Any, ...]]], Outcome | None]


def compile_cycle(
    tape: Tape,
    log: AttributeLog,
    before: StateGraph,
    after: StateGraph,
    varying: set[int],
    inputs: int,
) -> Skip | None:
    """Return the function, or None if the cycle does more than change numbers and renew objects.

    The graphs have one shape. `varying` has the indices of the numbers that were symbols.
    """
    if (renewed := _renewed(before, after)) is None:
        return None
    nodes = _used(before, log, renewed, varying)
    if not all(_is_kept(node, before.values[n], after.values[n]) for n, node in nodes.items()):
        return None
    varying = varying & nodes.keys()
    body = [
        *_load(tape, before, nodes, varying),
        *_loop(tape, after, varying, inputs),
        "if skipped:",
        *_indented(_store(tape, nodes, varying, renewed) or ["pass"]),
        "return Outcome(skipped, calls)",
    ]
    names = {**tape.constants, **_FUNCTIONS}
    exec(_compiled("\n".join(["def skip(repeats):", *_indented(body)])), names)
    skip: Skip = names["skip"]
    return skip


@functools.lru_cache(16)  # since the ranks of a job give the same source
def _compiled(source: str) -> CodeType:
    return compile(source, "<folded cycle>", "exec")


def _renewed(before: StateGraph, after: StateGraph) -> set[int] | None:
    """Return where the objects are that each cycle makes, and that later ones pass along."""
    mutable = before.having(*MUTABLE)
    earlier = {id(before.values[n]): n for n in mutable}
    sources = {n: earlier.get(id(after.values[n])) for n in mutable}
    moved = {n for n in mutable if sources[n] != n}
    following = {source: n for n, source in sources.items() if n in moved}
    renewed: set[int] = set()
    for n in (n for n in moved if sources[n] is None):
        position: int | None = n
        while position is not None:
            renewed.add(position)
            position = following.get(position)
    return renewed if renewed == moved else None


def _used(
    graph: StateGraph, log: AttributeLog, renewed: set[int], varying: set[int]
) -> dict[int, Node]:
    """Return the part of the graph that the cycle has used, with parents before their children."""
    order = [n for n in range(graph.roots) if id(graph.values[n]) in log.by_object]
    nodes, seen = {}, set(order)

    def is_constant(n: int) -> bool:
        return graph.nodes[n].role in (Role.ATOM, Role.NUMBER) and n not in varying

    for n in order:
        node = graph.nodes[n]
        if node.role is Role.OBJECT and n not in renewed:
            names = log.by_object.get(id(graph.values[n]), ())
            used = {a: c for a, c in zip(node.attributes, node.children, strict=True) if a in names}
            node = node._replace(attributes=tuple(used), children=tuple(used.values()))
        elif node.role is Role.TUPLE and all(map(is_constant, node.children)):
            node = Node(Role.ATOM, node.kind)
        nodes[n] = node
        order += dict.fromkeys(child for child in node.children if child not in seen)
        seen.update(node.children)
    return nodes


def _is_kept(node: Node, old: Any, new: Any) -> bool:
    if node.role is Role.ATOM:
        return old is new or bool(old == new)
    return concrete(new) is old if node.role is Role.ACCUMULATOR else node.role is not Role.UNKNOWN


def _load(
    tape: Tape, graph: StateGraph, nodes: dict[int, Node], varying: set[int]
) -> Iterator[str]:
    values = graph.values
    roots = [n for n in nodes if n < graph.roots]
    lines = [f"{_names(roots)} = {tape.constant([values[n] for n in roots])}"]
    loaded, same = set(roots), []
    for n, (role, kind, attributes, children) in nodes.items():
        targets = []
        for child in children:
            if child in loaded:
                same.append(child)
            targets.append(f"a{len(same)}, " if child in loaded else f"n{child}, ")
            loaded.add(child)
        parts = [f"n{n}.{name}, " for name in attributes]
        if role in (Role.TUPLE, Role.CONTAINER):
            parts.append(f"*flat(n{n}.items()), " if issubclass(kind, dict) else f"*n{n}, ")
        if parts:
            lines.append(f"({''.join(targets)}) = {''.join(parts)}")
    yield "try:"
    yield from _indented(lines)
    yield "except (AttributeError, TypeError, ValueError): return None"

    def require(expression: str, value: Any) -> str:
        return f"if {expression} != {tape.constant(value)}: return None"

    def having(*roles: Role) -> list[int]:
        return [n for n, node in nodes.items() if node.role in roles and n not in varying]

    fixed, distinct = having(Role.NUMBER, Role.ATOM), having(*HAS_IDENTITY)
    with_dict = [n for n in having(Role.OBJECT) if hasattr(values[n], "__dict__")]
    queues = [n for n in having(Role.CONTAINER) if isinstance(values[n], deque)]
    yield require(f"list(map(type, {_names(nodes)}))", [node.kind for node in nodes.values()])
    yield require(_names(fixed), tuple(values[n] for n in fixed))
    yield require(f"len(set(map(id, {_names(distinct)})))", len(distinct))
    # A new attribute that hides one of its class would go unnoticed otherwise.
    sizes = [len(vars(values[n])) for n in with_dict]
    yield require(f"list(map(len, map(vars, {_names(with_dict)})))", sizes)
    yield require(f"[each.maxlen for each in {_names(queues)}]", [values[n].maxlen for n in queues])
    yield from (f"if a{k} is not n{n}: return None" for k, n in enumerate(same, 1))


def _loop(tape: Tape, after: StateGraph, varying: set[int], inputs: int) -> Iterator[str]:
    yield "skipped, calls, result = 0, [], None"
    yield from (f"m{k} = n{call.target}.{call.method}" for k, call in enumerate(tape.calls))
    yield f"for {''.join(f'i{k}, ' for k in range(inputs))} in repeats:"
    yield from _indented([tape.key_guards[f"n{n}"] for n in varying if f"n{n}" in tape.key_guards])
    yield from _indented(tape.lines)
    # The calls come last, so that only one of them can end the loop after another was made.
    targets = _names(call.target for call in tape.calls)
    for k, call in enumerate(tape.calls):
        yield f"    if (result := m{k}{call.arguments}) is not None:"
        yield f"        last = {k}; break"
    moves = {n: tape.source(after.values[n]) for n in sorted(varying)}
    moves = {n: source for n, source in moves.items() if source != f"n{n}"}
    yield f"    {_names(moves)} = ({''.join(f'{source}, ' for source in moves.values())})"
    yield "    skipped += 1"
    yield "if result is not None:"
    yield f"    calls = made({targets}, {tape.constant(tape.calls)}, last, result)"


def _store(tape: Tape, nodes: dict[int, Node], varying: set[int], renewed: set[int]) -> list[str]:
    """Renewed objects are made anew, since evidence may still refer to the old ones."""
    lines, changed = [], varying | renewed
    for n in sorted(renewed):
        role, kind, _, _ = nodes[n]
        if role is Role.OBJECT:
            lines.append(f"n{n} = object.__new__({tape.constant(kind)})")
        elif kind not in (list, dict, Counter):
            lines.append(f"n{n} = {tape.constant(copy.copy)}(n{n})")
        else:
            lines.append(f"n{n} = {tape.constant(kind)}()")
    for n, (role, kind, _, children) in reversed(nodes.items()):
        if role is Role.TUPLE and not changed.isdisjoint(children):
            lines.append(f"n{n} = tuple.__new__({tape.constant(kind)}, {_names(children)})")
            changed.add(n)
    for n, (role, kind, attributes, children) in nodes.items():
        pairs = zip(attributes, children, strict=False)
        if role is Role.OBJECT and not any("__setattr__" in vars(c) for c in kind.__mro__[:-1]):
            lines += [f"n{n}.{name} = n{c}" for name, c in pairs if n in renewed or c in changed]
        elif (
            kind in (dict, Counter)
            and not attributes
            and (n in renewed or changed.isdisjoint(children[::2]))
        ):
            items = zip(children[::2], children[1::2], strict=True)
            lines += [f"n{n}[n{key}] = n{c}" for key, c in items if n in renewed or c in changed]
        elif kind is list and children and (n in renewed or not changed.isdisjoint(children)):
            lines.append(f"n{n}[:] = {_names(children)}")
        elif role in MUTABLE and children and (n in renewed or not changed.isdisjoint(children)):
            lines.append(f"fill(n{n}, {tape.constant(attributes)}, {_names(children)})")
    return lines


def _made_calls(
    targets: tuple[Any, ...], calls: list[AccumulatorCall], last: int, result: Any
) -> list[MadeCall]:
    return [(targets[k], calls[k].method, result if k == last else None) for k in range(last + 1)]


def _names(indices: Iterable[int]) -> str:
    return f"({''.join(f'n{index}, ' for index in indices)})"


def _indented(lines: list[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


_FUNCTIONS = {"Outcome": Outcome, "fill": fill, "made": _made_calls, "flat": chain.from_iterable}
