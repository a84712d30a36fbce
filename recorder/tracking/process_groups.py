"""Gives ids to process groups, and reads how a distributed tensor is laid out over them."""

from typing import Any

import torch
import torch.distributed as dist

from ...traces.records import definitions
from ..core.event_writer import EventWriter
from . import safe_inspect
from .safe_inspect import IdentityMap


class ProcessGroups:
    def __init__(self, writer: EventWriter) -> None:
        self._writer = writer
        self._ids: dict[str, int] = {}
        # A mesh's groups cannot be looked up once they are destroyed.
        self._meshes: IdentityMap[list[int]] = IdentityMap()
        self.uses_gloo = False

    def forget_names(self) -> None:
        """Names start again with each default group."""
        self._ids.clear()

    def id(self, group: Any) -> int:
        """Return a process group's id, defining it if it is new, or 0 if it cannot be described."""
        try:
            name = group.group_name
        except RuntimeError:  # built by hand, outside `new_group`
            return 0
        if name not in self._ids:
            try:
                backend, ranks = str(dist.get_backend(group)), dist.get_process_group_ranks(group)
            except (KeyError, ValueError):  # not registered yet, or no longer
                return 0
            self.uses_gloo |= "gloo" in backend or backend == "undefined"
            self._ids[name] = group_id = self._writer.new_id()
            timeout = _watchdog_seconds(group) if "nccl" in backend else 0
            self._writer.define(
                definitions.ProcessGroup(group_id, name, backend, tuple(ranks), timeout)
            )
        return self._ids[name]

    def placements(self, tensor: Any) -> tuple[tuple[int, bool], ...]:
        """Return the value of `definitions.Parameter.placements`."""
        if not safe_inspect.is_distributed(tensor):
            return ()
        mesh, placements = tensor._spec.mesh, tensor._spec.placements
        groups = self._meshes.get(mesh) or self._meshes.add(
            mesh, [self.along(mesh, dimension) for dimension in range(len(placements))]
        )
        return tuple(zip(groups, (each.is_replicate() for each in placements), strict=False))

    def along(self, mesh: Any, dimension: int) -> int:
        try:
            return self.id(mesh.get_group(dimension))
        except (RuntimeError, LookupError, ValueError, AssertionError):  # this rank is not in it
            return 0


def _watchdog_seconds(group: Any) -> float:
    try:
        return float(group._get_backend(torch.device("cuda")).options._timeout.total_seconds())
    except (RuntimeError, AttributeError):  # a debugging wrapper has no options
        return 0
