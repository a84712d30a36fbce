"""Records what a job declares with DDP, `fully_shard` and `parallelize_module`."""

import gc
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ....traces.records import events
from ...core import notices
from ...core.guard import Recorder
from ...core.python_core import Call
from ...tracking import safe_inspect
from ...tracking.model_registry import ModelRegistry
from ...tracking.patching import Probe, after
from ...tracking.planner import given
from ...tracking.process_groups import ProcessGroups


class Wrappers:
    """A part of the collectives probe."""

    def __init__(
        self, probe: Probe, recorder: Recorder, models: ModelRegistry, groups: ProcessGroups
    ) -> None:
        self._writer = recorder.writer
        self._current_stack = recorder.stacks.current_stack
        self._models = models
        self._groups = groups

        def patch(package: str, name: str, action: Callable[[Call], None]) -> None:
            module = f"{dist.__name__}.{package}"
            probe.when_imported(
                module, lambda: probe.patch(sys.modules[module], name, after(action))
            )

        probe.patch(DistributedDataParallel, "__init__", after(self._after_ddp))
        probe.subscribe(notices.JoinedLate, self._find_earlier)
        patch("fsdp", "fully_shard", self._after_fsdp)
        patch("tensor.parallel", "parallelize_module", self._after_parallelize)

    def _after_ddp(self, call: Call) -> None:
        self._record_ddp(call.args[0], self._current_stack())

    def _find_earlier(self, notice: notices.JoinedLate) -> None:
        for wrapper in gc.get_objects() if dist.is_initialized() else ():
            if safe_inspect.is_a(wrapper, DistributedDataParallel):
                self._models.module(wrapper)
                self._models.invalidate()
                self._record_ddp(wrapper, self._current_stack())

    def _record_ddp(self, wrapper: Any, stack: int) -> None:
        self._models.update()
        ids = set(map(self._models.parameter_id, wrapper._module_parameters))
        self._record_ignored(set(self._models.parameters_under(wrapper)) - ids)
        self._writer.emit(
            events.Replicated(
                stack,
                self._models.module_id(wrapper),
                self._writer.parameter_set(sorted(known for known in ids if known is not None)),
                self._groups.id(wrapper.process_group),
                bool(wrapper.find_unused_parameters or wrapper.static_graph),
            )
        )

    def _after_fsdp(self, call: Call) -> None:
        if type(ignored := call.kwargs.get("ignored_params")) in (set, list, tuple) and ignored:
            self._models.update()
            self._record_ignored(set(map(self._models.parameter_id, ignored)) - {None})

    def _record_ignored(self, ids: set[Any]) -> None:
        if ids:
            ignored = self._writer.parameter_set(sorted(ids))
            self._writer.emit(events.LeftLocal(self._current_stack(), ignored))

    def _after_parallelize(self, call: Call) -> None:
        mesh, plan = given(call, 1, "device_mesh"), given(call, 2, "parallelize_plan")
        if mesh is not None and (group := self._groups.along(mesh, 0)):
            styles = plan.values() if type(plan) is dict else [plan]
            dimensions = tuple(map(_input_dimension, styles))
            self._writer.emit(events.TensorParallel(self._current_stack(), group, dimensions))


def _input_dimension(style: Any) -> int | None:
    layouts = safe_inspect.attributes(style).get("input_layouts")
    first = layouts[0] if type(layouts) is tuple and layouts else None
    if not type(first).__module__.startswith("torch."):
        return -1
    return None if first.is_replicate() else getattr(first, "dim", -1)  # type: ignore[union-attr]
