"""Reads what autograd's nodes have saved, and never runs one of the job's unpack hooks.

Such a hook may run checkpointed code again, or fetch a tensor from another device.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch

from ...torch_compat import PUSH_SAVED_TENSOR_HOOKS, SavedTensor, no_modes
from ...tracking import safe_inspect
from ...tracking.patching import Probe, before

_RAW_PREFIX = "_raw_saved_"
_OVERWRITE_ERROR_TEXT = "inplace operation"

Node = Any


class Saved(NamedTuple):
    """A tensor that a node has saved for its backward formula, under `name`."""

    node: Node
    name: str
    tensor: torch.Tensor


class SavedTensors:
    """Reads saved tensors from their raw entries, which torch 2.10 and later expose."""

    def of(self, nodes: Iterable[Node]) -> Iterator[Saved]:
        for node in nodes:
            for name in _names(node.__class__):
                for tensor in self._read(node, name):
                    if safe_inspect.is_a(tensor, torch.Tensor):
                        yield Saved(node, name, tensor)

    def outdated(self, nodes: Iterable[Node]) -> list[Saved]:
        """Return the overwritten tensors, which fail autograd's check. Only for post-mortems."""
        return [saved for saved in self.of(nodes) if _overwrite_error(saved.node, saved.name)]

    def is_freed(self, node: Node) -> bool:
        """Return whether a node has slots for saved tensors, and all of them are empty."""
        return bool(_names(node.__class__)) and next(self.of([node]), None) is None

    def is_hidden(self, node: Node) -> bool:
        """Return whether a node has saved something that cannot be read."""
        entries = (entry for name in _names(node.__class__) for entry in _entries(node, name))
        return any(entry.unpack_hook is not None for entry in entries)

    def _read(self, node: Node, name: str) -> list[Any]:
        return [entry.data for entry in _entries(node, name) if entry.unpack_hook is None]


class _UnpackingSavedTensors(SavedTensors):
    """Reads saved tensors on torch 2.9 and earlier.

    There an entry shows neither its tensor nor whether it has hooks. It has to be unpacked, which
    is safe only until the job first sets a hook.
    """

    def __init__(self, probe: Probe) -> None:
        self._is_safe = True
        probe.patch(*PUSH_SAVED_TENSOR_HOOKS, before(self._on_hooks))
        probe.patch(SavedTensor, "register_hooks", before(self._on_hooks))

    def _on_hooks(self, call: object) -> None:
        self._is_safe = False

    def outdated(self, nodes: Iterable[Node]) -> list[Saved]:
        return [
            Saved(node, name, tensor)
            for node in nodes
            for name in _names(node.__class__)
            if self._is_safe and (message := _overwrite_error(node, name))
            for entry in _entries(node, name)
            for tensor in _extract_outdated(entry, message)
        ]

    def is_hidden(self, node: Node) -> bool:
        return not self._is_safe and bool(_names(node.__class__))

    def _read(self, node: Node, name: str) -> list[Any]:
        try:
            return _unpack(node, name) if self._is_safe else []
        except RuntimeError:  # freed, or outdated
            return []


def reader(probe: Probe) -> SavedTensors:
    shows_hooks = hasattr(SavedTensor, "unpack_hook")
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
    with no_modes():
        return _listed(getattr(node, "saved_tensors" if is_custom else f"_saved_{name}"))


def _overwrite_error(node: Node, name: str) -> str | None:
    """Return torch's error message, if what the node saved as `name` was overwritten."""
    try:
        _unpack(node, name)
    except RuntimeError as error:
        return str(error) if _OVERWRITE_ERROR_TEXT in str(error) else None
    return None


def _extract_outdated(entry: Any, message: str) -> list[torch.Tensor]:
    """Return the tensor of an overwritten entry, which only a pack hook can get at.

    The unpack hook that comes with it makes the entry go on raising the same error.
    """
    extracted: list[torch.Tensor] = []

    def refuse(_: None) -> NoReturn:
        raise RuntimeError(message)

    with contextlib.suppress(RuntimeError):  # it holds None, or was taken before
        entry.register_hooks(extracted.append, refuse)
    return extracted
