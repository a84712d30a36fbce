"""What an op window shows of the collectives that the job's own code issues."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...traces.records import events, ops
from .definitions import Mask
from .op_window import BackwardPass, Window, memory_key
from .ops import Op

_PYTHON_API = "torch.distributed.distributed_c10d"


class Reduction(NamedTuple):
    """An all-reduce of these parameters' gradients. It `is_lost` if nothing takes the result."""

    backward: BackwardPass
    op: Op
    group: int
    parameters: Mask
    is_lost: bool


class EarlyUse(NamedTuple):
    """`op` read or wrote a tensor that an asynchronous `collective` was still to fill."""

    collective: Op
    op: Op


def of_gradients(window: Window) -> list[Reduction]:
    """Return the all-reduces that gradients reached whole, before any step used them."""
    if not any(op.collective for op in window.ops):
        return []
    found = []
    for backward, gradients in window.gradient_tensors.items():
        readers: dict[tuple[str, int], list[Op]] = {}
        for op in window.readers.get(backward, []):
            for key in {memory_key(use.tensor) for use in op.inputs}:
                readers.setdefault(key, []).append(op)
        reached: dict[Op, Mask] = {}
        for parameter, gradient in gradients.items():
            for op in _all_reduces(readers.get(memory_key(gradient), []), gradient, backward):
                reached[op] = reached.get(op, 0) | 1 << parameter
        own = set(map(memory_key, gradients.values()))
        for op, parameters in reached.items():
            assert op.collective is not None
            is_in_place = any(memory_key(use.tensor) in own for use in op.inputs)
            is_lost = not is_in_place and not op.consumers and bool(backward.stepped_by)
            found.append(Reduction(backward, op, op.collective.group, parameters, is_lost))
    return found


def _all_reduces(readers: list[Op], gradient: ops.Tensor, backward: BackwardPass) -> Iterator[Op]:
    """A gradient's norm does not count, so only the ops that keep its size are followed."""
    size, pending, seen = math.prod(gradient.shape), list(readers), set(readers)
    for op in pending:
        if op.step != backward.call.step or op.within(events.Step):
            continue
        if op.collective is not None:
            if op.name.startswith("allreduce"):
                yield op
        elif any(math.prod(tensor.shape) >= max(size, 2) for tensor in op.outputs):
            pending += [later for later in op.consumers if later not in seen]
            seen.update(op.consumers)


def early_uses(window: Window) -> Iterator[EarlyUse]:
    """Yield the first use of each collective's result that came before any wait at all."""
    pending: list[tuple[ops.Tensor, Op]] = []
    for op in window.ops if window.shows_waits else ():
        if op.number in window.waits_before or op.name == "wait_tensor":
            pending.clear()
        if op.collective is None:
            for written, collective in pending if _touches_values(op) else ():
                if any(_overlap(use.tensor, written) for use in op.inputs):
                    yield EarlyUse(collective, op)
                    pending.clear()
                    break
        elif not op.collective.asynchronous:  # on a device, it runs after the earlier ones
            pending.clear()
        elif is_issued_by_job(op):
            pending += [(u.tensor, op) for u in op.inputs if u.tensor.id in op.event.writes]


def is_issued_by_job(op: Op) -> bool:
    """Whether the op came through `torch.distributed`'s functions, and not from C++."""
    return bool(op.stack) and op.stack[0].module == _PYTHON_API


def _touches_values(op: Op) -> bool:
    if op.event.writes:
        return True
    inputs = {memory_key(use.tensor) for use in op.inputs}
    is_view = bool(op.outputs) and all(memory_key(tensor) in inputs for tensor in op.outputs)
    takes_only_shape = op.name.endswith("_like") or op.name.startswith("new_")
    return not (is_view or takes_only_shape or op.name == "record_stream")


def _overlap(one: ops.Tensor, other: ops.Tensor) -> bool:
    """Buckets are often slices of one buffer."""

    def end(tensor: ops.Tensor) -> int:
        steps = zip(tensor.shape, tensor.stride, strict=False)
        return tensor.offset + sum((length - 1) * stride for length, stride in steps)

    is_same_memory = memory_key(one) == memory_key(other)
    return is_same_memory and one.offset <= end(other) and other.offset <= end(one)
