"""Lists the torch functions whose results differ while an op window is open.

It runs every sample of torch's own operator tests twice, bare and under the window's mode, and
compares outputs and gradients bit for bit. Run it for each new torch; it needs `expecttest`.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only
from tracerec.recorder.probes.ops.dispatch_mode import WindowMode

_SAMPLES_OF_EACH = 12


@contextlib.contextmanager
def _window() -> Iterator[None]:
    """Run the enclosed ops under the window's mode, without recording them."""
    mode = WindowMode(lambda function, args, kwargs, call: call())
    mode.enter()
    try:
        yield
    finally:
        mode.leave()
        mode.release_composites()


def _results(op: Any, sample: Any, around: Any) -> list[bytes] | None:
    """Return an op's outputs and gradients as text, or None if it raises.

    The op runs inside the context manager `around`. The backward pass runs outside it, as it does
    in a default window.
    """
    given = tree_map_only(
        torch.Tensor,
        lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad),
        (sample.input, sample.args, sample.kwargs),
    )
    leaves = [t for t in tree_leaves(given) if isinstance(t, torch.Tensor) and t.requires_grad]
    torch.manual_seed(0)
    try:
        with around():
            result = op(given[0], *given[1], **given[2])
        tensors = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        if losses := [t.abs().sum() for t in tensors if t.requires_grad]:
            gradients = torch.autograd.grad(losses, leaves, allow_unused=True)
            tensors += [gradient for gradient in gradients if gradient is not None]
        return [repr(tensor.to_dense().tolist()).encode() for tensor in tensors]
    except Exception:  # a sample that this build cannot run must fail both ways
        return None


def _differs(op: Any, requires_grad: bool) -> bool:
    """Return whether any deterministic sample of an op has another result under the mode."""
    samples = op.sample_inputs("cpu", torch.float32, requires_grad=requires_grad)
    for sample, _ in zip(samples, range(_SAMPLES_OF_EACH), strict=False):
        bare = [_results(op, sample, contextlib.nullcontext) for _ in range(3)]
        is_deterministic = bare[0] == bare[1] == bare[2]
        if is_deterministic and _results(op, sample, _window) != bare[0]:
            return True
    return False


def main() -> None:
    warnings.simplefilter("ignore")
    ops = [op for op in op_db if op.supports_dtype(torch.float32, "cpu") and "empty" not in op.name]
    differing = [op for op in ops if any(_differs(op, g) for g in {False, op.supports_autograd})]
    print(f"{len(differing)} of {len(ops)} functions differ:", *(op.full_name for op in differing))


if __name__ == "__main__":
    main()
