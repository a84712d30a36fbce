"""Lists the torch functions and modules that behave differently while an op window is open.

It runs the samples of torch's own operator and module tests twice, bare and observed, in each of
several ways. Outputs, gradients, version counters, graph nodes and exceptions must be the same, bit
for bit. Run it for each new torch. Pass `N M` to run only the Nth of M parts.
"""

import contextlib
import copy
import functools
import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.modules.lazy import LazyModuleMixin
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint
from tracerec.recorder.probes.ops.observer import UPPER_KEY, OpObserver

_SAMPLES_OF_EACH = 5

_Run = Callable[[], Any]
_observed_ops = itertools.count()


def _on_op(name: str, args: Any, kwargs: Any, run: _Run) -> Any:
    next(_observed_ops)
    return run()


_OBSERVER = OpObserver(UPPER_KEY, _on_op, lambda reason: None, lambda: None)


@contextlib.contextmanager
def _window() -> Iterator[None]:
    _OBSERVER.start()
    try:
        yield
    finally:
        _OBSERVER.stop()


class _Subclass(torch.Tensor):
    pass


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _plain(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _with_backward(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    leaves = [tensor for tensor in _tensors((args, kwargs)) if tensor.requires_grad]
    leaves += function.parameters() if isinstance(function, torch.nn.Module) else ()
    losses = [tensor.abs().sum() for tensor in _tensors(result) if tensor.requires_grad]
    return result, torch.autograd.grad(losses, leaves, allow_unused=True) if losses else ()


def _checkpointed(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The backward pass is not observed, as in a default window."""
    result = checkpoint(function, *args, use_reentrant=False, **kwargs)
    _OBSERVER.pause()
    return _with_backward(lambda *args, **kwargs: result, args, kwargs)


def _with_out(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with torch.no_grad():
        out = tree_map_only(torch.Tensor, torch.zeros_like, function(*args, **kwargs))
        return function(*args, **kwargs, out=out), out


def _in_place(function: Any, args: Any, kwargs: Any) -> Any:
    return function.inplace_variant(args[0].clone(), *args[1:], **kwargs)


def _forward_mode(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    def dual(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.requires_grad:
            return tensor
        return forward_ad.make_dual(tensor.detach(), torch.ones_like(tensor))

    with forward_ad.dual_level():
        result = function(*tree_map_only(torch.Tensor, dual, args), **kwargs)
        return [tuple(forward_ad.unpack_dual(tensor)) for tensor in _tensors(result)]


def _traced(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    traced = torch.jit.trace(lambda x: function(x, *args[1:], **kwargs), args[0], check_trace=False)
    return str(traced.graph).count("observer.py"), [node.kind() for node in traced.graph.nodes()]


def _on_subclass(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args = tree_map_only(torch.Tensor, lambda tensor: tensor.as_subclass(_Subclass), args)
    return function(*args, **kwargs)


def _vmapped(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return torch.vmap(lambda x: function(x, *args[1:], **kwargs))(torch.stack([args[0]] * 2))


def _func_grad(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if isinstance(function, LazyModuleMixin):
        return None  # torch itself crashes on this

    def loss(x: torch.Tensor) -> Any:
        return 1 - _tensors(function(x * 2, *args[1:], **kwargs))[0].sum()

    return torch.func.grad(loss)(args[0])


def _inside(context: Callable[[], Any]) -> Callable[..., Any]:
    def run(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with context():
            return function(*args, **kwargs)

    return run


_WAYS: dict[str, tuple[Callable[..., Any], torch.dtype]] = {
    "backward": (_with_backward, torch.float32),
    "complex": (_with_backward, torch.complex64),
    "integer": (_plain, torch.int64),
    "checkpoint": (_checkpointed, torch.float32),
    "out": (_with_out, torch.float32),
    "in-place": (_in_place, torch.float32),
    "forward AD": (_forward_mode, torch.float32),
    "trace": (_traced, torch.float32),
    "subclass": (_on_subclass, torch.float32),
    "func.grad": (_func_grad, torch.float32),
    "vmap": (_vmapped, torch.float32),
    "autocast": (_inside(functools.partial(torch.autocast, "cpu")), torch.float32),
    "inference": (_inside(torch.inference_mode), torch.float32),
}


def _describe(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    version = None if value.is_inference() else value._version
    layout = value.stride() if value.layout is torch.strided else value.layout
    node = type(value.grad_fn).__name__
    return repr((type(value), value.dtype, layout, version, node, value.to_dense().tolist()))


def _outcome(way: Callable[..., Any], function: Any, given: Any, around: Any) -> list[str]:
    """Return what running a sample gives or raises, as text."""
    args, kwargs = tree_map_only(
        torch.Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), given
    )
    function = copy.deepcopy(function) if isinstance(function, torch.nn.Module) else function
    torch.manual_seed(0)
    try:
        with around():
            result = way(function, args, kwargs)
        return list(map(_describe, tree_leaves((result, _tensors(args)))))
    except Exception as error:
        return [type(error).__name__, str(error).partition("\n")[0]]


def _is_repeatable(outcome: Callable[[Any], list[str]], bare: list[str]) -> bool:
    """Return whether a difference stays. Some of LAPACK's results depend on where memory lies."""
    return all(outcome(contextlib.nullcontext) == bare != outcome(_window) for _ in range(20))


def _operator_samples(op: Any, dtype: torch.dtype) -> Iterator[tuple[Any, Any]]:
    if "empty" in op.name or "resize" in op.name or not op.supports_dtype(dtype, "cpu"):
        return  # the first two return uninitialised memory
    requires_grad = op.supports_autograd and dtype is not torch.int64
    samples = list(
        itertools.islice(op.sample_inputs("cpu", dtype, requires_grad), _SAMPLES_OF_EACH)
    )
    if op.error_inputs_func and dtype is torch.int64:
        samples += [error.sample_input for error in op.error_inputs("cpu")]
    for sample in samples:
        yield op, ((sample.input, *sample.args), sample.kwargs)


def _module_samples(info: Any, dtype: torch.dtype) -> Iterator[tuple[Any, Any]]:
    for training in (True, False) if dtype is torch.float32 else ():
        samples = info.module_inputs_func(info, "cpu", dtype, requires_grad=True, training=training)
        for sample in itertools.islice(samples, _SAMPLES_OF_EACH):
            built, called = sample.constructor_input, sample.forward_input
            module = info.module_cls(*built.args, **built.kwargs).train(training)
            yield module, (called.args, called.kwargs)


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    part, parts = map(int, sys.argv[1:] or (1, 1))
    subjects = [(op.full_name, functools.partial(_operator_samples, op)) for op in op_db]
    subjects += [(info.name, functools.partial(_module_samples, info)) for info in module_db]
    compared, differing = 0, set()
    for (name, samples), (label, (way, dtype)) in itertools.product(
        subjects[part - 1 :: parts], _WAYS.items()
    ):
        for function, given in samples(dtype):
            outcome = functools.partial(_outcome, way, function, given)
            compared += 1
            bare, observed = outcome(contextlib.nullcontext), outcome(_window)
            if bare != observed and _is_repeatable(outcome, bare):
                differing.add(name)
                print(f"{name} ({label}): {str(bare)[:150]} != {str(observed)[:150]}", flush=True)
    count = len(subjects[part - 1 :: parts])
    print(f"{len(differing)} of {count} differ, in {compared} runs with {next(_observed_ops)} ops")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
