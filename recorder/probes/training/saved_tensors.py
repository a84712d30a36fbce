"""Reads what autograd's nodes have saved, and never runs one of the job's unpack hooks.

Such a hook may run checkpointed code again, or fetch a tensor from another device.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ...tracking import safe_inspect
from ...tracking.patching import Handling, Invocation, Probe

_RAW_PREFIX = "_raw_saved_"
_OVERWRITE_ERROR_TEXT = "inplace operation"

Node = Any


class Saved(NamedTuple):
    node: Node
    name: str
    tensor: torch.Tensor


class SavedTensors:
    def of(self, nodes: Iterable[Node]) -> Iterator[Saved]:
        for node in nodes:
            for name in _names(node.__class__):
                for tensor in self._read(node, name):
                    if safe_inspect.is_a(tensor, torch.Tensor):
                        yield Saved(node, name, tensor)

    def outdated(self, nodes: Iterable[Node]) -> list[Saved]:
        """Those that were overwritten, and so fail autograd's check. For after a failure only."""
        return [saved for saved in self.of(nodes) if _overwrite_error(saved.node, saved.name)]

    def is_freed(self, node: Node) -> bool:
        """Whether it has places for saved tensors, and nothing in any of them."""
        return bool(_names(node.__class__)) and next(self.of([node]), None) is None

    def _read(self, node: Node, name: str) -> list[Any]:
        return [entry.data for entry in _entries(node, name) if entry.unpack_hook is None]


class _UnpackingSavedTensors(SavedTensors):
    """Up to torch 2.9, an entry shows neither its tensor nor whether it has hooks.

    It has to be unpacked, which is safe only until the job first sets a hook.
    """

    def __init__(self, probe: Probe) -> None:
        self._is_safe = True
        autograd = torch._C._autograd
        probe.patch(autograd, "_push_saved_tensors_default_hooks", self._on_hooks)
        probe.patch(autograd.SavedTensor, "register_hooks", self._on_hooks)

    def _on_hooks(self, invocation: Invocation) -> Handling:
        self._is_safe = False
        yield

    def outdated(self, nodes: Iterable[Node]) -> list[Saved]:
        return [
            Saved(node, name, tensor)
            for node in nodes
            for name in _names(node.__class__)
            if self._is_safe and (message := _overwrite_error(node, name))
            for entry in _entries(node, name)
            for tensor in _extract_outdated(entry, message)
        ]

    def _read(self, node: Node, name: str) -> list[Any]:
        try:
            return _unpack(node, name) if self._is_safe else []
        except RuntimeError:  # freed, or outdated
            return []


def reader(probe: Probe) -> SavedTensors:
    shows_hooks = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
    return SavedTensors() if shows_hooks else _UnpackingSavedTensors(probe)


@functools.lru_cache(1024)
def _names(node_type: type) -> list[str]:
    return [n.removeprefix(_RAW_PREFIX) for n in dir(node_type) if n.startswith(_RAW_PREFIX)]


def _listed(found: Any) -> list[Any]:
    return [each for each in (found if isinstance(found, tuple) else (found,)) if each is not None]


def _entries(node: Node, name: str) -> list[Any]:
    try:
        return _listed(getattr(node, _RAW_PREFIX + name))
    except RuntimeError:  # freed
        return []


def _unpack(node: Node, name: str) -> list[Any]:
    is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    if is_custom and getattr(node._forward_cls, "clear_saved_tensors_on_access", False):
        return []
    with _disable_current_modes():
        return _listed(getattr(node, "saved_tensors" if is_custom else f"_saved_{name}"))


def _overwrite_error(node: Node, name: str) -> str | None:
    """torch's message, if what the node saved under this name has been overwritten."""
    try:
        _unpack(node, name)
    except RuntimeError as error:
        return str(error) if _OVERWRITE_ERROR_TEXT in str(error) else None
    return None


def _extract_outdated(entry: Any, message: str) -> list[torch.Tensor]:
    """An outdated entry gives its tensor to a pack hook alone. It goes on raising as it did."""
    extracted: list[torch.Tensor] = []

    def refuse(_: None) -> NoReturn:
        raise RuntimeError(message)

    with contextlib.suppress(RuntimeError):  # it holds None, or was taken before
        entry.register_hooks(extracted.append, refuse)
    return extracted
