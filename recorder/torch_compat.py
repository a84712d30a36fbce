"""The private classes and functions of torch that the recorder uses, under plain names.

Any release of torch may drop one. A name that this torch lacks is bound to a placeholder that
raises when it is used, and since probes run behind the guard, that switches off only the probes
that need it. Code that uses a name outside the guard must `require` it when its probe is installed.
The names are aliases and not wrappers, so that they add no Python frame to a training step.

Private attributes of objects, such as a tensor's `_version`, a node's `_sequence_nr()` or a
module's `_parameters`, are read where they are needed, since an accessor would cost a call each.
"""

import importlib
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from .core.interface import TensorAccess


class _Missing:
    """Stands for a name that this torch lacks, and raises on any use."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise ImportError(f"this torch has no {self._path}")

    def __getattr__(self, name: str) -> NoReturn:
        self()


def _find(path: str) -> Any:
    """Return the object at `module:attribute`, or a placeholder if there is none."""
    module, _, attribute = path.partition(":")
    try:
        return operator.attrgetter(attribute)(importlib.import_module(module))
    except (ImportError, AttributeError):
        return _Missing(f"{module}.{attribute}")


def require(*names: object) -> None:
    """Raise ImportError if this torch lacks any of these objects."""
    for name in names:
        if isinstance(name, _Missing):
            name()


# What the calling thread is in the middle of.
is_profiling: Callable[[], bool] = _find("torch.autograd:_profiler_enabled")
is_jit_tracing: Callable[[], bool] = _find("torch._C:_is_tracing")
in_functorch_transform: Callable[[], bool] = _find("torch._C:_are_functorch_transforms_active")
current_backward_id: Callable[[], int] = _find("torch._C:_current_graph_task_id")  # -1 if none
# This is off inside the forward of a custom Function, and otherwise on.
is_forward_ad_enabled: Callable[[], bool] = _find("torch._C:_is_fwd_grad_enabled")

# Tensors.
no_torch_function = _find("torch._C:DisableTorchFunction")  # a context manager
has_storage: Callable[[Any], bool] = _find("torch._C:_has_storage")
norms_of = _find("torch:_foreach_norm")
is_functorch_wrapper: Callable[[Any], bool] = _find(
    "torch._C:_functorch.is_functorch_wrapped_tensor"
)

# Autograd. `next_sequence` returns the number that this thread's next node will get.
next_sequence: Callable[[], int] = _find("torch.autograd:_get_sequence_nr")
TENSOR_ACCESS = TensorAccess(
    torch.Tensor,
    torch.float32,
    torch.Tensor.grad,
    torch.Tensor._version,
    torch.Tensor.dtype,
    torch.Tensor.is_cpu,
    torch.Tensor.ndim,
    torch.Tensor.storage_offset,
    torch.Tensor.data_ptr,
    next_sequence,
    no_torch_function,
)
SavedTensor = _find("torch._C:_autograd.SavedTensor")

# Dispatch modes. `no_dispatch` and `no_modes` are context managers.
TorchDispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode")
mode_stack_depth: Callable[[], int] = _find("torch._C:_len_torch_dispatch_stack")
no_dispatch = _find("torch._C:_DisableTorchDispatch")
no_modes = _find("torch.utils._python_dispatch:_disable_current_modes")

# The dispatcher, and the keys that the calling thread includes and excludes.
DispatchKey = _find("torch._C:DispatchKey")
DispatchKeySet = _find("torch._C:DispatchKeySet")
parse_key = _find("torch._C:_dispatch_key_parse")
keys_after = _find("torch._C:_dispatch_keyset_full_after")
is_key_included = _find("torch._C:_dispatch_tls_is_dispatch_key_included")
is_key_excluded = _find("torch._C:_dispatch_tls_is_dispatch_key_excluded")
set_key_included = _find("torch._C:_dispatch_tls_set_dispatch_key_included")
exclude_keys = _find("torch._C:_ExcludeDispatchKeyGuard")  # a context manager
all_op_names = _find("torch._C:_dispatch_get_all_op_names")
ops_with_kernel = _find("torch._C:_dispatch_get_registrations_for_dispatch_key")
find_op = _find("torch._C:_dispatch_find_schema_or_throw")
find_overload = _find("torch._C:_get_operation_overload")
dispatch_library = _find("torch._C:_dispatch_library")

# Layers and data loading.
DropoutBase = _find("torch.nn.modules.dropout:_DropoutNd")
NormBase = _find("torch.nn.modules.batchnorm:_NormBase")
LoaderIterator = _find("torch.utils.data.dataloader:_BaseDataLoaderIter")
FetcherBase = _find("torch.utils.data._utils.fetch:_BaseDatasetFetcher")
MapFetcher = _find("torch.utils.data._utils.fetch:_MapDatasetFetcher")
IterableFetcher = _find("torch.utils.data._utils.fetch:_IterableDatasetFetcher")

# Functions that probes patch, each as its owner and its name there.
RUN_BACKWARD = (_find("torch:autograd"), "_engine_run_backward")
CLIP_WITH_NORM = (_find("torch.nn.utils:clip_grad"), "_clip_grads_with_norm_")
NEXT_INDEX = (LoaderIterator, "_next_index")
PUSH_SAVED_TENSOR_HOOKS = (_find("torch._C:_autograd"), "_push_saved_tensors_default_hooks")
START_PROFILER = (_find("torch.autograd.profiler:profile"), "_start_trace")

# Where a `torch.func` transform or a TorchScript trace begins. Newer releases have no TorchScript.
TRANSFORM_STARTS = (
    *(
        (_find("torch._functorch:eager_transforms"), f"_{transform}_increment_nesting")
        for transform in ("grad", "jvp", "func")
    ),
    (_find("torch._functorch:vmap"), "_vmap_increment_nesting"),
)
TRACE_STARTS = tuple(
    (owner, name)
    for owner in (torch._C, getattr(torch._C, "ScriptModule", None))
    for name in dir(owner)
    if name.startswith("_create_") and ("_from_trace" in name or "_by_tracing" in name)
)

# The ways in which a job can learn that a collective has finished.
WAITS = tuple(
    (owner, name)
    for owner, names in (
        (
            _find("torch._C:_distributed_c10d.Work"),
            ("wait", "synchronize", "block_current_stream", "is_completed", "get_future", "result"),
        ),
        (torch._C, ("_cuda_synchronize", "_xpu_synchronize", "_accelerator_synchronizeDevice")),
    )
    for name in names
    if name in vars(owner)
)

# Dynamo's modules take seconds to import, so they are patched only once the job has imported them.
DYNAMO = "torch._dynamo"
DYNAMO_EVAL_FRAME = "torch._dynamo.eval_frame"
DYNAMO_OUTPUT_GRAPH = "torch._dynamo.output_graph"

# The flight recorder's dump function for each backend that has one in this build.
FLIGHT_RECORDER_DUMPS = {
    backend: dump
    for backend, name in (("gloo", "_dump_fr_trace"), ("nccl", "_dump_nccl_trace"))
    if not isinstance(dump := _find(f"torch._C:_distributed_c10d.{name}"), _Missing)
}

# Every probe needs these two. Without them the recorder's own code would be compiled and would
# reach the job's `__torch_function__` overrides, so it is better not to record at all.
_eval_frame = _find("torch._C:_dynamo.eval_frame")
require(_eval_frame, no_torch_function)

# Torch 2.6 can tell dynamo to skip a frame, but not the frames that it calls.
_CAN_SKIP_CALLEES = hasattr(_eval_frame, "set_code_exec_strategy")


def never_compile(function: Callable[..., Any], *, skip_callees: bool) -> None:
    """Tell dynamo to skip a function, and optionally everything that the function calls.

    Between graph breaks, dynamo compiles every frame that it is not told to skip.
    """
    if not _CAN_SKIP_CALLEES:
        _eval_frame.skip_code(function.__code__)
        return
    action = _eval_frame._FrameAction
    callees = action.SKIP if skip_callees else action.DEFAULT
    strategy = _eval_frame._FrameExecStrategy(action.SKIP, callees)
    _eval_frame.set_code_exec_strategy(function.__code__, strategy)


class _WithoutDynamo:
    """Hides the code inside it from dynamo, and from `__torch_function__` overrides."""

    def __enter__(self) -> None:
        self._callback = _eval_frame.set_eval_frame(None)
        self._overrides = no_torch_function()
        self._overrides.__enter__()

    def __exit__(self, *error: object) -> None:
        self._overrides.__exit__(None, None, None)
        _eval_frame.set_eval_frame(self._callback)


never_compile(_WithoutDynamo.__enter__, skip_callees=False)

# The context manager that the guard enters around all recorder code.
isolation: Callable[[], Any] = no_torch_function if _CAN_SKIP_CALLEES else _WithoutDynamo
