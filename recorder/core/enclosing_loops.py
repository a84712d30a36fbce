"""Finds the loops of a piece of code in its bytecode, which is there when its source is not."""

import dis
import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from types import CodeType
from typing import Any

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_NEVER_FALL_THROUGH = (
    *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"),
    *("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "JUMP_ABSOLUTE"),
)


def around(code: CodeType, offset: int) -> tuple[int, ...]:
    """The first line of each loop that holds the instruction, outermost first."""
    return tuple(line for line, body in _loops(code) if offset in body)


@functools.lru_cache(256)
def _loops(code: CodeType) -> list[tuple[int, set[int]]]:
    """Each loop's first line and its offsets.

    A jump backwards need not close a loop: from Python 3.12, the handlers of `with` and `try`
    lie at the end of the code, and return by one.
    """
    instructions = list(dis.get_instructions(code))
    guarded = getattr(dis.Bytecode(code), "exception_entries", ())
    handlers = {entry.target for entry in guarded}
    before = _predecessors(code, instructions, guarded)
    lines = {at: line for start, end, line in code.co_lines() if line for at in range(start, end)}
    bodies: dict[int, set[int]] = defaultdict(set)
    for head in instructions:
        jumps_back = [offset for offset in before[head.offset] if offset >= head.offset]
        if head.opname == "SEND" or not (body := _cycle(head.offset, jumps_back, before)):
            continue  # SEND heads the wait of an `await` or a `yield from`
        first_line = min((lines[offset] for offset in body if offset in lines), default=0)
        # A branch that ends in `break` is on no cycle, but lies between the loop's other parts.
        for start, end in itertools.pairwise(sorted(body)):
            if end not in handlers:
                body.update(range(start, end, 2))
        if head.opname == "FOR_ITER":
            body.update(range(head.offset, head.argval, 2))
        bodies[first_line] |= body
    return sorted(bodies.items())


def _predecessors(
    code: CodeType, instructions: list[dis.Instruction], guarded: Sequence[Any]
) -> dict[int, list[int]]:
    """For each offset, those that can lead to it."""
    before: dict[int, list[int]] = defaultdict(list)
    ends = [*(instruction.offset for instruction in instructions[1:]), len(code.co_code)]
    for instruction, end in zip(instructions, ends, strict=True):
        if instruction.opcode in _JUMPS:
            before[instruction.argval].append(instruction.offset)
        if instruction.opname not in _NEVER_FALL_THROUGH:
            for offset in range(instruction.offset, end, 2):  # a frame may stand on a cache entry
                before[offset + 2].append(offset)
    for entry in guarded:
        before[entry.target] += range(entry.start, entry.end, 2)
    return before


def _cycle(head: int, jumps_back: list[int], before: dict[int, list[int]]) -> set[int]:
    """The offsets between the head and each jump back that cannot be reached without it."""
    body: set[int] = set()
    for jump in jumps_back:
        found, pending = {head, *body}, [jump]
        while pending:
            if (offset := pending.pop()) not in found:
                found.add(offset)
                pending += before[offset]
        if head == 0 or 0 not in found:
            body = found
    return body
