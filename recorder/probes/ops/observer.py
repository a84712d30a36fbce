"""Shows a thread's dispatcher ops to a function, without changing how they are dispatched.

A `TorchDispatchMode` would be the usual tool, but torch behaves differently while one is active:
many ops choose another algorithm, and everything below the mode runs with autograd off. So this
observer uses a dispatch key that torch sets aside for tests, and gives no meaning. While a thread
includes that key, each op first reaches our kernel, which passes it on with the very keys that it
came with. Nothing in torch asks whether the key is set.

Composite ops have no kernel here, so they run as ever, and the ops that they call are seen. The key
is excluded while an observed op runs, which hides that op's own insides.

One effect remains: a tensor that has passed through Python has a Python object, whose class is then
fixed. That matters to the three functions that return a new tensor as an instance of a subclass.
`as_subclass` and `_make_subclass` run `alias` and `detach`, so those two ops have no kernel here.
`Tensor.__new__` may run several, so it is wrapped to run unobserved. The job's own detaching calls
are seen through descriptors on `Tensor` instead. Missing one loses evidence, and changes nothing.

A `torch.func` transform wraps tensors in ways that cannot all pass through Python, and the tracer
notes the Python stack of each op. So the observer is interrupted when either begins.
"""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch

from ...core.patches import Patches
from ...torch_compat import (
    START_PROFILER,
    TRACE_STARTS,
    TRANSFORM_STARTS,
    WAITS,
    DispatchKeySet,
    TorchDispatchMode,
    all_op_names,
    dispatch_library,
    exclude_keys,
    in_functorch_transform,
    is_jit_tracing,
    is_key_excluded,
    is_key_included,
    is_profiling,
    keys_after,
    mode_stack_depth,
    never_compile,
    ops_with_kernel,
    parse_key,
    require,
    set_key_included,
)
from ...tracking.accelerator import GRAPH_CLASSES, is_capturing
from . import redispatch

# Runs an op for the window: (qualified name, args, kwargs, run) -> what `run()` returned.
OnOp = Callable[[str, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]

# torch has two such keys, so two observers can run at once.
UPPER_KEY, LOWER_KEY = "TESTING_ONLY_GenericMode", "TESTING_ONLY_GenericWrapper"

# Observing must end before these calls. Leaving inference mode restores the dispatch keys from
# before it. Under the other three, ops have stand-ins for tensors, or are timed or captured.
INTERRUPTING_CALLS = (
    (torch.inference_mode, "__enter__", "inference mode"),
    (torch.inference_mode, "__exit__", "inference mode"),
    (TorchDispatchMode, "__enter__", "another mode"),
    (*START_PROFILER, "the profiler"),
    *((graph, "capture_begin", "CUDA graph capture") for graph in GRAPH_CLASSES),
)

_DETACH = "aten::detach"
_WITHOUT_KERNEL = {_DETACH, "aten::alias"}

# Autocast lies below our key. It casts the arguments and dispatches the op afresh, and that second
# call is the one to record.
_AUTOCAST_KEYS = [
    f"Autocast{device}" for device in ("CPU", "CUDA", "XPU", "MPS", "HPU", "PrivateUse1")
]


def is_busy() -> bool:
    """Return True under a dispatch mode, the profiler, a tracer, a transform or a capture."""
    return bool(
        mode_stack_depth()
        or is_profiling()
        or is_jit_tracing()
        or in_functorch_transform()
        or is_capturing()
    )


def _only_run(name: str, args: object, kwargs: object, run: Callable[[], Any]) -> Any:
    return run()


class _Kernels:
    """The kernels at one key. They outlast a recorder, and the next one takes them over."""

    def __init__(self, key_name: str) -> None:
        self.on_op: OnOp = _only_run
        self._key_name, key = key_name, parse_key(key_name)
        self._redispatcher = redispatch.shared()
        self._own_keys, self._keys_below = DispatchKeySet(key), keys_after(key)
        self._autocast_keys = functools.reduce(
            DispatchKeySet.__or__, (DispatchKeySet(parse_key(name)) for name in _AUTOCAST_KEYS)
        )
        self._seen_ops = set(_WITHOUT_KERNEL)
        self._module_count = 0
        self._libraries: dict[str, Any] = {}

    def register_new_ops(self) -> None:
        if not self._libraries:
            self._library("_").fallback(self._key_name, torch.library.fallthrough_kernel, False)
        # Listing the ops takes milliseconds. New ones nearly always come with an import.
        if len(sys.modules) == self._module_count:
            return
        self._module_count = len(sys.modules)
        new = set(all_op_names()) - self._seen_ops
        self._seen_ops |= new
        with_own_kernel = {*ops_with_kernel("CPU"), *ops_with_kernel("CUDA")}
        for name in new - (set(ops_with_kernel("CompositeImplicitAutograd")) - with_own_kernel):
            namespace, _, rest = name.partition("::")
            self._library(namespace).impl(
                rest, self._key_name, MethodType(self._kernel, name), True
            )

    def _library(self, namespace: str) -> Any:
        if namespace not in self._libraries:
            library = self._libraries[namespace] = dispatch_library(
                "IMPL", namespace, "", __file__, 0
            )
            # Never freed: unregistering a kernel is not safe while another thread runs ops.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
        return self._libraries[namespace]

    def _kernel(self, name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = self._redispatcher.bind(name, keys & self._keys_below, args, kwargs)
        if (keys & self._autocast_keys).raw_repr():
            return run()
        with exclude_keys(self._own_keys):
            return self.on_op(name, args, kwargs, run)


_kernels_at = functools.cache(_Kernels)


class OpObserver:
    """Observes one thread at a time, from `start` to `stop`, except while it is paused.

    Only one with `on_wait` is shown waits, and the calls that detach.
    """

    def __init__(
        self,
        key_name: str,
        on_op: OnOp,
        on_interruption: Callable[[str], Any],
        on_wait: Callable[[], Any] | None = None,
    ) -> None:
        # These are used outside the guard, where an exception would reach the job.
        require(exclude_keys, is_key_included, is_key_excluded, set_key_included)
        self._on_op = on_op
        self._on_wait = on_wait
        self._on_interruption = on_interruption
        self._kernels, self._key = _kernels_at(key_name), parse_key(key_name)
        self._own_keys = DispatchKeySet(self._key)
        self._patches: Patches | None = None
        self.thread: int | None = None

    @property
    def is_paused(self) -> bool:
        return not is_key_included(self._key)

    def start(self) -> None:
        self._kernels.register_new_ops()
        self._kernels.on_op = self._on_op
        if self._patches is None:
            self._patches = Patches()
            for replacement in self._replacements():
                self._patches.set(*replacement)
        self.thread = threading.get_ident()
        self.resume()

    def pause(self) -> None:
        set_key_included(self._key, False)

    def resume(self) -> None:
        set_key_included(self._key, True)

    def stop(self, at_once: bool = False) -> None:
        """Stop observing. If that is another thread, it must call this too, at its next op.

        `Tensor` keeps its replaced attributes until then, unless `at_once` is set.
        """
        self.pause()
        if at_once or self.thread == threading.get_ident():
            self.thread, patches, self._patches = None, self._patches, None
            if patches is not None:
                self._kernels.on_op = _only_run
                patches.remove()

    def _replacements(self) -> Iterator[tuple[Any, str, Any]]:
        tensor, variable = torch.Tensor, torch.autograd.Variable
        yield tensor, "__new__", staticmethod(functools.partial(self._new_tensor, tensor.__new__))
        for starts, reason in ((TRANSFORM_STARTS, "torch.func"), (TRACE_STARTS, "torch.jit.trace")):
            for owner, name in starts:
                yield owner, name, self._interrupting(getattr(owner, name), reason)
        if self._on_wait is None:
            return
        new_variable = functools.partial(self._new_variable, variable.__new__)
        yield variable, "__new__", staticmethod(new_variable)
        yield tensor, "data", _DetachingProperty(tensor.data, self._detach)
        yield tensor, "detach", _DetachingMethod(tensor.detach, self._detach)
        yield tensor, "numpy", _DetachingMethod(tensor.numpy, self._detach)
        for owner, name in WAITS:
            yield owner, name, _preceded_by(self._on_wait, getattr(owner, name))

    def _interrupting(self, original: Callable[..., Any], reason: str) -> Callable[..., Any]:
        def interrupting(*args: Any, **kwargs: Any) -> Any:
            if not self.is_paused:
                self._on_interruption(reason)
                self.pause()  # even if that could do nothing
            return original(*args, **kwargs)

        return interrupting

    def _new_tensor(self, new: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if cls is torch.Tensor:
            return new(cls, *args, **kwargs)
        with exclude_keys(self._own_keys):
            return new(cls, *args, **kwargs)

    def _new_variable(
        self, new: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any
    ) -> Any:
        run = functools.partial(new, cls, *args, **kwargs)
        return self._detach(args[0], run) if args and isinstance(args[0], torch.Tensor) else run()

    def _detach(self, tensor: torch.Tensor, run: Callable[[], Any]) -> Any:
        is_hidden = self.is_paused or is_key_excluded(self._key)
        return run() if is_hidden else self._on_op(_DETACH, (tensor,), {}, run)


def _preceded_by(note: Callable[[], Any], wait: Callable[..., Any]) -> Callable[..., Any]:
    def noting(*args: Any, **kwargs: Any) -> Any:
        note()
        return wait(*args, **kwargs)

    return noting


class _DetachingMethod:
    """Stands in for a method of `Tensor` that detaches.

    Read from the class, it gives torch's own, by whose identity `__torch_function__` overrides
    recognise the call.
    """

    def __init__(self, original: Any, detach: Callable[[Any, Callable[[], Any]], Any]) -> None:
        self._original = original
        self._detach = detach

        @functools.wraps(original, assigned=("__name__", "__qualname__", "__doc__"), updated=())
        def method(tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
            return detach(tensor, functools.partial(original, tensor, *args, **kwargs))

        never_compile(method, skip_callees=True)
        self._method = method

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        return self._original if tensor is None else MethodType(self._method, tensor)


class _DetachingProperty(_DetachingMethod):
    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        if tensor is None:
            return self._original
        return self._detach(tensor, functools.partial(self._original.__get__, tensor))

    def __set__(self, tensor: Any, value: Any) -> None:
        self._original.__set__(tensor, value)


for _entry in (
    _Kernels._kernel,
    OpObserver._new_tensor,
    OpObserver._new_variable,
    _DetachingMethod.__get__,
    _DetachingProperty.__get__,
    _DetachingProperty.__set__,
):
    never_compile(_entry, skip_callees=True)
