"""The dispatch mode behind op windows, and all that keeps it from changing a result."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from ...torch_compat import never_compile

# Runs an op for the window: (function, args, kwargs, call) -> what `call()` returned.
Observer = Callable[[Any, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]

# A mode's handler runs with these switched off, though kernels rely on them for the lazily
# conjugated, negated and zero tensors that they make.
_LAZY_TENSOR_KEYS = (DispatchKey.Conjugate, DispatchKey.Negative, DispatchKey.ZeroTensor)


def _always(*args: Any, **kwargs: Any) -> bool:
    return True


def _broadcasts_batch(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left.dim() == right.dim() == 3 and left.shape[0] != right.shape[0]


# Composites that pick another algorithm while any mode is active, and when they do. They run with
# ours set aside. `benchmarks/mode_sweep.py` finds them by comparing every op that torch tests.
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
    """Leaving inference mode restores the dispatch keys, so a window must not cross its edge.

    `depth` counts the contexts that are open, whose ends the probe will therefore see.
    """

    depth = 0


class WindowMode(TorchDispatchMode):
    """Pushed and popped directly, so that torch's Python code never learns of it."""

    supports_higher_order_operators = True

    def __init__(self, observer: Observer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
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
        """Above another mode, its exit would pop ours."""
        return not (
            torch._C._len_torch_dispatch_stack()
            or (torch.is_inference_mode_enabled() and not self.inference.depth)
            or torch.autograd._profiler_enabled()
            or torch._C._is_tracing()
            or torch._C._are_functorch_transforms_active()
            or torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.Python)
            or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
        )

    def enter(self) -> None:
        self._override_composites()
        torch._C._push_on_torch_dispatch_stack(self)
        self.thread = threading.get_ident()
        self._entered_in_inference = torch.is_inference_mode_enabled()

    def leave(self) -> bool:
        """False if this is not the thread or the moment, as inside an op."""
        if self.thread is None:
            return True
        if not self._is_on_top() or torch.is_inference_mode_enabled() != self._entered_in_inference:
            return False
        torch._C._pop_torch_dispatch_stack(None)
        self.thread = None
        return True

    def release_composites(self) -> None:
        if self._library is not None:
            self._library._destroy()
            self._library = None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}

        def call() -> Any:
            excluded = torch._C._dispatch_tls_local_exclude_set()
            for key in _LAZY_TENSOR_KEYS:
                excluded = excluded.remove(key)
            # A foreach op bumps versions through the ops that it calls.
            if func.__name__.startswith("_foreach_"):
                excluded = excluded.remove(DispatchKey.ADInplaceOrView)
            included = torch._C._dispatch_tls_local_include_set()
            with torch._C._ForceDispatchKeyGuard(included, excluded):
                return func(*args, **kwargs)

        return self._observer(func, args, kwargs, call)

    def _is_on_top(self) -> bool:
        depth = torch._C._len_torch_dispatch_stack()
        on_top = depth > 0 and torch._C._get_dispatch_stack_at(depth - 1) is self
        return on_top and self.thread == threading.get_ident()

    def _override_composites(self) -> None:
        if self._library is not None:
            return
        self._library = torch.library.Library("aten", "IMPL")
        for name, is_sensitive in _MODE_SENSITIVE.items():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            for key in _COMPOSITE_KEYS:
                if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key):
                    continue  # the job's own
                self._library.impl(name, self._composite_kernel(op, is_sensitive), key)
                # Another thread may be about to call the kernel when it is unregistered.
                with contextlib.suppress(AttributeError):  # before torch 2.9
                    self._retired_kernels.append(torch.library.get_kernel(op, key))

    def _composite_kernel(self, op: Any, is_sensitive: Callable[..., bool]) -> Callable[..., Any]:
        def kernel(*args: Any, **kwargs: Any) -> Any:
            def decompose() -> Any:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

            if not self._is_on_top() or not is_sensitive(*args, **kwargs):
                return decompose()
            torch._C._pop_torch_dispatch_stack(None)
            try:
                return self._observer(op, args, kwargs, decompose)
            finally:
                torch._C._push_on_torch_dispatch_stack(self)

        never_compile(kernel, skip_callees=True)
        return kernel


never_compile(WindowMode.__torch_dispatch__, skip_callees=True)
