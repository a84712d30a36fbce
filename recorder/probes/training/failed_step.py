"""Finds the parameter that a failed optimizer step was working on, in its traceback's frames."""

import dis
import inspect
import traceback
from types import CodeType, FrameType, TracebackType
from typing import Any

import torch

from ....traces.records.events import StepFailure

_MAX_PARAMETERS = 4


def describe(
    error: BaseException, closure: Any, parameters: list[tuple[int, torch.Tensor]]
) -> StepFailure:
    """Return whether the closure raised, or else the parameters in the innermost frame with any."""
    # The first frame is the recorder's own wrapper. It is still live, and reading a live frame's
    # locals would keep them.
    entries: list[TracebackType] = []
    entry = error.__traceback__.tb_next if error.__traceback__ else None
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    closure_code = _code_of(closure)
    if any(frame.f_code is closure_code for frame, _ in traceback.walk_tb(error.__traceback__)):
        return StepFailure(True, ())
    ids = {id(tensor): parameter for parameter, tensor in parameters}
    ids |= {id(tensor.grad): p for p, tensor in parameters if tensor.grad is not None}
    for entry in reversed(entries):
        values = _current_values(entry.tb_frame, entry.tb_lasti)
        if found := list(dict.fromkeys(ids[id(v)] for v in values if id(v) in ids)):
            return StepFailure(False, tuple(found[:_MAX_PARAMETERS]))
    return StepFailure(False, ())


def _code_of(closure: Any) -> CodeType | None:
    while hasattr(closure, "func"):  # a partial
        closure = closure.func
    function = closure if inspect.isroutine(closure) else type(closure).__call__
    return getattr(function, "__code__", None)


def _current_values(frame: FrameType, offset: int) -> list[Any]:
    """Return a frame's locals, except those last assigned in a loop that has ended.

    An optimizer loops over its parameters several times, and an earlier loop's variable would
    wrongly point at the last parameter.
    """
    instructions = list(dis.get_instructions(frame.f_code))
    loops = [range(i.offset, i.argval) for i in instructions if i.opname == "FOR_ITER"]
    ended = [loop for loop in loops if offset not in loop]
    left_behind: set[str] = set()
    for instruction in instructions:
        if instruction.offset < offset and instruction.opname.startswith(("STORE_F", "STORE_D")):
            stored = instruction.argval
            names = stored if isinstance(stored, tuple) else (stored,)
            names = names[:1] if "LOAD" in instruction.opname else names
            if any(instruction.offset in loop for loop in ended):
                left_behind.update(names)
            else:
                left_behind.difference_update(names)
    return [value for name, value in frame.f_locals.items() if name not in left_behind]
