"""Lets a gloo group take the stand-in's tensors, and behave as NCCL does.

A collective returns before it has finished, and the host blocks at its next kernel instead. If one
fails or times out, no exception is raised: the process is aborted, as by NCCL's watchdog.
"""

import ctypes
import os
import warnings
from collections import deque

import torch
import torch.distributed as dist

from standin.device import shared

_pending = deque()
_library = torch.library.Library("c10d", "IMPL")


def install():
    warnings.filterwarnings("ignore", "Warning only once for all operators")
    dist.Backend.default_device_backend_map["cuda"] = "gloo"
    dist.BackendConfig.get_device_backend_map = lambda config: {"cpu": "gloo", "cuda": "gloo"}
    dist.Work.wait = _wait_or_abort
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and "." not in name:
            op = getattr(torch.ops.c10d, short_name := name.removeprefix("c10d::")).default
            _library.impl(short_name, _through_gloo(op), "CUDA", allow_override=True)


def _through_gloo(op):
    on_cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    names = [argument.name for argument in op._schema.arguments]

    def kernel(*args, **kwargs):
        _finish()
        with torch._C._DisableTorchDispatch():
            hosted = list(map(_on_host, args))
        result = op._handle.redispatch_boxed(on_cpu, *hosted, **kwargs)
        if "tag" in names:  # a send or a receive, whose partner may come much later
            return result
        has_outputs = isinstance(result, tuple)
        _pending.append(dist.Work.unbox(result[-1] if has_outputs else result))
        shared.finish_collectives = ctypes.cast(_finish_from_kernel, ctypes.c_void_p)
        # Whoever asks for the handle may read the result through it.
        if dict(zip(names, args, strict=False)).get("async_op", True):
            _finish()
            return result
        return (*result[:-1], _finished_work()) if has_outputs else _finished_work()

    return kernel


def _finished_work():
    future = torch.futures.Future()
    future.set_result([])
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def _finish():
    shared.finish_collectives = None
    while _pending:
        _pending.popleft().wait()


def _wait_or_abort(work, *args, wait=dist.Work.wait):
    try:
        return wait(work, *args)
    except RuntimeError:
        os.abort()


_finish_from_kernel = ctypes.CFUNCTYPE(None)(_finish)


def _on_host(value):
    """Return a CPU tensor over the same memory, which keeps the device's tensor alive."""
    if isinstance(value, list):
        return list(map(_on_host, value))
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    storage = value.untyped_storage()
    memory = (ctypes.c_byte * storage.nbytes()).from_address(storage.data_ptr())
    memory.owner = storage
    flat = torch.frombuffer(memory, dtype=value.dtype)
    return flat.as_strided(value.shape, value.stride(), value.storage_offset())
