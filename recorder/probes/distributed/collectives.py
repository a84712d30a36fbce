"""Records process groups and collectives.

Patching the functions of `torch.distributed` would miss the collectives that matter most: DDP's
reducer issues its own from C++, and compiled code calls the ops directly. But all of them pass
through the dispatcher as `c10d::` ops. So this probe registers a kernel for each op at the
`BackendSelect` key, which every call passes just before the backend's own kernel. Ours writes the
event and redispatches with the same arguments, so results do not change.

The kernel sees a collective being issued, and not its completion. With NCCL or `async_op` the call
returns at once; `backend_progress` reports what has completed.
"""

import functools
import itertools
import operator
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ....traces.records import events
from ...core import notices
from ...core.guard import Recorder
from ...core.plans import Plan, Reader, argument, result_of
from ...core.python_core import Call
from ...torch_compat import DispatchKey, all_op_names, keys_after, never_compile, require
from ...tracking import safe_inspect
from ...tracking.model_registry import ModelRegistry
from ...tracking.patching import Probe, before
from ...tracking.planner import Description
from ...tracking.process_groups import ProcessGroups
from .wrappers import Wrappers

_NAMESPACE = "c10d::"
_PEER_ARGUMENTS = ("root_rank", "src", "dst")
_MAX_SHAPES = 8

# gloo's threads release a collective's tensors just after it completes. That needs the GIL for a
# tensor with a Python object, which every tensor has once it has passed through our kernel. If
# Python is shutting down by then, the process aborts; if torch 2.6 is destroying the group, it
# hangs. This pause lets the threads finish first.
_GLOO_WAIT_SECONDS = 0.1

_METADATA = operator.attrgetter("shape", "dtype")
_HANDLED_TYPE = result_of(sys.exc_info).then(0)


class CollectiveProbe:
    def __init__(
        self, probe: Probe, recorder: Recorder, models: ModelRegistry, groups: ProcessGroups
    ) -> None:
        self._recorder = recorder
        self._writer = recorder.writer
        self._groups = groups
        self._has_issued = False
        self._sleep = time.sleep
        if not dist.is_available():
            return
        require(DispatchKey, keys_after, all_op_names)
        c10d = dist.distributed_c10d
        # `init_device_mesh` starts the default group through a copy that it imported with torch.
        device_mesh = sys.modules.get("torch.distributed.device_mesh")
        probe.patch(c10d, "init_process_group", self._describe_init, dist, device_mesh)
        probe.patch(c10d, "destroy_process_group", before(self._before_destroy), dist)
        Wrappers(probe, recorder, models, groups)
        probe.subscribe(notices.Exiting, lambda notice: self._wait_for_gloo())
        probe.subscribe(notices.Forked, self._after_fork)
        probe.subscribe(notices.JoinedLate, self._record_rank)
        self._library = torch.library.Library("c10d", "IMPL")
        probe.on_removal(self._library._destroy)
        for qualified in all_op_names():
            if qualified.startswith(_NAMESPACE) and "." not in qualified:
                self._register_kernel(probe, qualified.removeprefix(_NAMESPACE))

    def _register_kernel(self, probe: Probe, name: str) -> None:
        op = getattr(torch.ops.c10d, name).default
        # The kernel's first argument is the set of dispatch keys.
        readers = {a.name: argument(n, a.name) for n, a in enumerate(op._schema.arguments, 1)}
        if "process_group" in readers:
            describe = functools.partial(self._describe, name.strip("_"), readers)
            kernel = probe.wrap(_redispatch(op), probe.site(describe, is_method=False, cached=True))
            self._library.impl(name, kernel, "BackendSelect", with_keyset=True)

    def _describe(
        self, operation: str, readers: dict[str, Reader], description: Description
    ) -> Plan:
        read = description.read
        inputs = readers[next((a for a in readers if a.startswith("input")), next(iter(readers)))]
        tensors = safe_inspect.tensors_in(description.call.read(inputs), _MAX_SHAPES)
        read(_metadata_reader(inputs, description.call.read(inputs)))
        group = readers["process_group"].then(dist.ProcessGroup.unbox)
        read(group.then("group_name"))
        group_id = self._groups.id(description.call.read(group))
        # The dispatcher leaves out an argument that has its default value.
        peer = next((read(readers[a]) or 0 for a in _PEER_ARGUMENTS if a in readers), None)
        is_synchronous = "async_op" in readers and read(readers["async_op"]) is False
        description.is_cacheable &= read(_HANDLED_TYPE) is None and bool(group_id)
        self._has_issued = True
        return Plan(
            events.Collective(
                description.stack,
                group_id,
                operation,
                tuple(map(safe_inspect.shape_of, tensors)),
                safe_inspect.dtype_of(tensors[0]) if tensors else "",
                peer,
                not is_synchronous,
                self._failure_being_handled(),
                (read(readers["tag"]) or 0) if "tag" in readers else None,
            )
        )

    def _describe_init(self, description: Description) -> Plan:
        self._forget_groups()  # names start again with each default group
        ended = (self._record_rank,)
        return Plan(events.InitProcessGroup(description.stack), returned=ended, raised=ended)

    def _record_rank(self, cause: object) -> None:
        if dist.is_initialized():
            self._writer.emit(events.Rank(dist.get_rank(), dist.get_world_size()))

    def _before_destroy(self, call: Call) -> None:
        if self._has_issued:
            self._has_issued = False
            self._recorder.core.forget_plans()  # so that the next collective sets it again
            self._wait_for_gloo()

    def _forget_groups(self) -> None:
        self._groups.forget_names()
        self._recorder.core.forget_plans()

    def _wait_for_gloo(self) -> None:
        if self._groups.uses_gloo:
            self._sleep(_GLOO_WAIT_SECONDS)

    def _after_fork(self, notice: notices.Forked) -> None:
        self._groups.uses_gloo = False

    def _failure_being_handled(self) -> int:
        """Return the id of the exception that this thread is handling, or 0.

        A rank that cleans up after an error often calls a barrier that its peers never reach.
        """
        error = sys.exc_info()[1]
        is_failure = isinstance(error, Exception) and not isinstance(error, StopIteration)
        return self._recorder.failures.record(error) if error and is_failure else 0


def _metadata_reader(inputs: Reader, value: Any) -> Reader:
    """Return a reader for the shapes and dtypes of a tensor, a list of them, or a list of lists."""
    if safe_inspect.is_a(value, torch.Tensor):
        return inputs.then(_METADATA)
    if type(value) is not list:  # a barrier may have no tensor
        return inputs.then(type)
    if value and type(value[0]) is list:
        inputs = inputs.then(itertools.chain.from_iterable)
    return inputs.then(functools.partial(map, _METADATA), tuple)


def _redispatch(op: Any) -> Callable[..., Any]:
    """Return a kernel that only passes the call on to the keys below `BackendSelect`."""
    below = keys_after(DispatchKey.BackendSelect)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return op._handle.redispatch_boxed(keys & below, *args, **kwargs)

    never_compile(kernel, skip_callees=True)
    return kernel


install = CollectiveProbe
