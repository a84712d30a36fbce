"""Records process groups and collectives.

Patching the functions of `torch.distributed` would miss the collectives that matter most: DDP's
reducer issues its own from C++, and compiled code calls the ops directly. But all of them pass
through the dispatcher as `c10d::` ops. So this probe registers a kernel for each op at the
`BackendSelect` key, which every call passes just before the backend's own kernel. Ours writes the
event and redispatches with the same arguments, so results do not change.

The kernel sees a collective being issued, and not its completion. With NCCL or `async_op` the call
returns at once; `backend_progress` reports what has completed.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ....traces.records import definitions, events
from ...torch_compat import DispatchKey, all_op_names, keys_after, never_compile, require
from ...tracking import safe_inspect
from ...tracking.job import Job
from ...tracking.patching import Handling, Invocation, Probe

_NAMESPACE = "c10d::"
_PEER_ARGUMENTS = ("root_rank", "src", "dst")
_MAX_SHAPES = 8

# gloo's threads release a collective's tensors just after it completes. That needs the GIL for a
# tensor with a Python object, which every tensor has once it has passed through our kernel. If
# Python is shutting down by then, the process aborts; if torch 2.6 is destroying the group, it
# hangs. This pause lets the threads finish first.
_GLOO_WAIT_SECONDS = 0.1


class _CollectiveProbe:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._groups: dict[str, int] = {}
        self._uses_gloo = self._has_issued = False
        self._sleep = time.sleep
        # The kernels are unregistered when this object is collected.
        self.library = torch.library.Library("c10d", "IMPL")

    def on_init(self, invocation: Invocation) -> Handling:
        invocation.begin(events.InitProcessGroup(self._job.current_stack()))
        self._groups.clear()  # names start again with each default group
        yield
        if dist.is_initialized():
            self._job.writer.emit(events.Rank(dist.get_rank(), dist.get_world_size()))

    def on_destroy(self, invocation: Invocation) -> Handling:
        if self._has_issued:
            self._has_issued = False
            self.wait_for_gloo()
        yield from ()

    def on_ddp_init(self, invocation: Invocation) -> Handling:
        yield
        if invocation.error is None:
            job, wrapper = self._job, invocation.args[0]
            job.models.update()
            parameters = job.models.known_among(list(wrapper._module_parameters)).ids
            job.writer.emit(
                events.Replicated(
                    job.current_stack(),
                    job.models.module_id(wrapper),
                    job.writer.parameter_set(parameters),
                    self._group(wrapper.process_group),
                    bool(wrapper.find_unused_parameters or wrapper.static_graph),
                )
            )

    def handler(self, name: str, arguments: list[str]) -> Callable[[Invocation], Handling]:
        """Return the handler for the op `name`, given the names of its arguments."""
        operation = name.strip("_")
        inputs = next((a for a in arguments if a.startswith("input")), arguments[0])

        def on_collective(invocation: Invocation) -> Handling:
            given = dict(zip(arguments, invocation.args[1:], strict=False)) | invocation.kwargs
            tensors = safe_inspect.tensors_in(given[inputs], _MAX_SHAPES)
            self._has_issued = True
            invocation.begin(
                events.Collective(
                    self._job.current_stack(),
                    self._group(dist.ProcessGroup.unbox(given["process_group"])),
                    operation,
                    tuple(map(safe_inspect.shape_of, tensors)),
                    safe_inspect.dtype_of(tensors[0]) if tensors else "",
                    next((given.get(a, 0) for a in _PEER_ARGUMENTS if a in arguments), None),
                    bool(given.get("async_op", True)),
                    self._failure_being_handled(),
                )
            )
            yield

        return on_collective

    def wait_for_gloo(self) -> None:
        if self._uses_gloo:
            self._sleep(_GLOO_WAIT_SECONDS)

    def reset(self) -> None:
        self._uses_gloo = False

    def _failure_being_handled(self) -> int:
        """Return the id of the exception that this thread is handling, or 0.

        A rank that cleans up after an error often calls a barrier that its peers never reach.
        """
        error = sys.exc_info()[1]
        is_failure = isinstance(error, Exception) and not isinstance(error, StopIteration)
        return self._job.recorder.failures.record(error) if error and is_failure else 0

    def _group(self, group: Any) -> int:
        """Return a process group's id, defining it if it is new, or 0 if it cannot be described."""
        try:
            name = group.group_name
        except RuntimeError:  # built by hand, outside `new_group`
            return 0
        if name not in self._groups:
            try:
                backend, ranks = str(dist.get_backend(group)), dist.get_process_group_ranks(group)
            except (KeyError, ValueError):  # not registered yet, or no longer
                return 0
            self._uses_gloo |= "gloo" in backend or backend == "undefined"
            self._groups[name] = group_id = self._job.writer.new_id()
            self._job.writer.define(definitions.ProcessGroup(group_id, name, backend, tuple(ranks)))
        return self._groups[name]


def _redispatch(op: Any) -> Callable[..., Any]:
    """Return a kernel that only passes the call on to the keys below `BackendSelect`."""
    below = keys_after(DispatchKey.BackendSelect)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return op._handle.redispatch_boxed(keys & below, *args, **kwargs)

    never_compile(kernel, skip_callees=True)
    return kernel


def install(job: Job, probe: Probe) -> None:
    if not dist.is_available():
        return
    require(DispatchKey, keys_after, all_op_names)
    collectives = _CollectiveProbe(job)
    probe.patch(dist.distributed_c10d, "init_process_group", collectives.on_init, dist)
    probe.patch(dist.distributed_c10d, "destroy_process_group", collectives.on_destroy, dist)
    probe.patch(torch.nn.parallel.DistributedDataParallel, "__init__", collectives.on_ddp_init)
    for qualified in all_op_names():
        if qualified.startswith(_NAMESPACE) and "." not in qualified:
            name = qualified.removeprefix(_NAMESPACE)
            op = getattr(torch.ops.c10d, name).default
            arguments = [argument.name for argument in op._schema.arguments]
            if "process_group" in arguments:
                kernel = probe.wrap(_redispatch(op), collectives.handler(name, arguments))
                collectives.library.impl(name, kernel, "BackendSelect", with_keyset=True)
    probe.at_exit(collectives.wait_for_gloo)
    probe.at_fork(collectives.reset)
