"""The `TorchDispatchMode` behind op windows, and the measures that keep it from changing results.

A dispatch mode sees every op, but torch behaves differently while any mode is active, in ways that
this file has to undo. A mode's handler runs with some dispatch keys excluded, so lazily conjugated
tensors would be mishandled, and foreach ops would stop bumping version counters, which hides
in-place errors; the handler turns those keys back on. A few composite ops choose another algorithm
and round differently; temporary kernels run them with the mode off the stack. Several backward
formulas change too, which `window` avoids by leaving the mode for backward passes. And
`torch.compile` would fall back to eager, unless `ignore_compile_internals` says otherwise.

Modes form a stack for each thread. Ours enters only an empty stack and leaves only from the top,
since otherwise it and the job's own mode would pop each other.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from ...torch_compat import (
    DispatchKey,
    TorchDispatchMode,
    excluded_keys,
    force_keys,
    has_kernel,
    in_functorch_transform,
    included_keys,
    is_jit_tracing,
    is_key_excluded,
    is_profiling,
    mode_at,
    mode_stack_depth,
    never_compile,
    pop_mode,
    push_mode,
    require,
)

# Runs an op for the window: (function, args, kwargs, call) -> what `call()` returned.
Observer = Callable[[Any, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]

# Keys that are excluded inside a mode's handler, though kernels rely on them for the lazily
# conjugated, negated and zero tensors that they make.
_LAZY_TENSOR_KEYS = (DispatchKey.Conjugate, DispatchKey.Negative, DispatchKey.ZeroTensor)


def _always(*args: Any, **kwargs: Any) -> bool:
    return True


def _broadcasts_batch(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left.dim() == right.dim() == 3 and left.shape[0] != right.shape[0]


# The composite ops that pick another algorithm while any mode is active, each with a test of its
# arguments for when it does. `benchmarks/mode_sweep.py` finds them, by comparing every op that
# torch tests.
_MODE_SENSITIVE: dict[str, Callable[..., bool]] = {
    "linalg_svdvals": _always,
    "linalg_eigvalsh": _always,
    "linalg_eigvals": _always,
    "ctc_loss.IntList": _always,
    "ctc_loss.Tensor": _always,
    "matmul": _broadcasts_batch,
}
_COMPOSITE_KEYS = ("AutogradCPU", "AutogradCUDA")


class _InferenceDepth(threading.local):
    """How many `inference_mode` contexts this thread has been seen to enter and not leave.

    Leaving inference mode restores the earlier dispatch keys, so the mode must not stay on the
    stack across that. It may enter only inside a context whose exit the probe will see.
    """

    depth = 0


class WindowMode(TorchDispatchMode):  # type: ignore[misc]
    """Passes every op to an observer.

    It is pushed and popped directly, and not as a context manager, so that torch's Python code
    never learns of it.
    """

    supports_higher_order_operators = True

    def __init__(self, observer: Observer) -> None:
        # The mode uses these outside the guard, where an exception would reach the job.
        require(mode_stack_depth, mode_at, push_mode, pop_mode)
        require(included_keys, excluded_keys, force_keys)
        super().__init__()
        self._observer = observer
        self._library: torch.library.Library | None = None
        self._retired_kernels: deque[Any] = deque(maxlen=256)
        self.inference = _InferenceDepth()
        self._entered_in_inference = False
        self.thread: int | None = None  # the one that it is pushed on

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_compile` does that, without importing dynamo

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def may_enter(self) -> bool:
        """Return False under another mode, the profiler, a tracer, a transform or a capture."""
        return not (
            mode_stack_depth()
            or (torch.is_inference_mode_enabled() and not self.inference.depth)
            or is_profiling()
            or is_jit_tracing()
            or in_functorch_transform()
            or is_key_excluded(DispatchKey.Python)
            or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
        )

    def enter(self) -> None:
        self._override_composites()
        push_mode(self)
        self.thread = threading.get_ident()
        self._entered_in_inference = torch.is_inference_mode_enabled()

    def leave(self) -> bool:
        """Pop the mode. Return False if that is not possible here, as inside an op or another
        thread.
        """
        if self.thread is None:
            return True
        if not self._is_on_top() or torch.is_inference_mode_enabled() != self._entered_in_inference:
            return False
        pop_mode(None)
        self.thread = None
        return True

    def release_composites(self) -> None:
        """Unregister the kernels of `_override_composites`."""
        if self._library is not None:
            self._library._destroy()
            self._library = None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}

        def call() -> Any:
            excluded = excluded_keys()
            for key in _LAZY_TENSOR_KEYS:
                excluded = excluded.remove(key)
            # A foreach op bumps versions through the ops that it calls.
            if func.__name__.startswith("_foreach_"):
                excluded = excluded.remove(DispatchKey.ADInplaceOrView)
            included = included_keys()
            with force_keys(included, excluded):
                return func(*args, **kwargs)

        return self._observer(func, args, kwargs, call)

    def _is_on_top(self) -> bool:
        depth = mode_stack_depth()
        on_top = depth > 0 and mode_at(depth - 1) is self
        return on_top and self.thread == threading.get_ident()

    def _override_composites(self) -> None:
        """Register kernels that run the mode-sensitive composites with the mode popped."""
        if self._library is not None:
            return
        self._library = torch.library.Library("aten", "IMPL")
        for name, is_sensitive in _MODE_SENSITIVE.items():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            for key in _COMPOSITE_KEYS:
                if has_kernel(f"aten::{name}", key):
                    continue  # the job has registered its own
                self._library.impl(name, self._composite_kernel(op, is_sensitive), key)
                # Keep the kernel alive: another thread may be about to call it when it is
                # unregistered.
                with contextlib.suppress(AttributeError):  # before torch 2.9
                    self._retired_kernels.append(torch.library.get_kernel(op, key))

    def _composite_kernel(self, op: Any, is_sensitive: Callable[..., bool]) -> Callable[..., Any]:
        def kernel(*args: Any, **kwargs: Any) -> Any:
            def decompose() -> Any:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

            if not self._is_on_top() or not is_sensitive(*args, **kwargs):
                return decompose()
            pop_mode(None)
            try:
                return self._observer(op, args, kwargs, decompose)
            finally:
                push_mode(self)

        never_compile(kernel, skip_callees=True)
        return kernel


never_compile(WindowMode.__torch_dispatch__, skip_callees=True)
