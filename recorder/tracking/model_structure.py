"""Reads the structure of modules and optimizers from their attributes, without calling them."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import nn

from . import safe_inspect

_MAX_WRAPPED = 1024


def walk(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield each submodule with its path, like `named_modules`, which the job may override."""
    seen = set()
    pending = [("", root)]
    while pending:
        path, module = pending.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield path, module
            below = [(f"{path}.{n}" if path else n, child) for n, child in children_of(module)]
            pending += reversed(below)


def has_no_parameters(module: nn.Module) -> bool:
    """Return whether a module has neither parameters nor children, like a loss function."""
    fields = safe_inspect.attributes(module)
    return not fields.get("_parameters") and not fields.get("_modules")


def _members(module: nn.Module, table: str, cls: type) -> list[tuple[str, Any]]:
    members = safe_inspect.attributes(module).get(table)
    items = list(members.items()) if members is not None else []
    return [(str(name), member) for name, member in items if safe_inspect.is_a(member, cls)]


def children_of(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return _members(module, "_modules", nn.Module)


def own_parameters(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    # functional_call puts tensors with a history in the parameters' places.
    return [(n, p) for n, p in _members(module, "_parameters", torch.Tensor) if p.is_leaf]


def parameter_lists(optimizer: Any) -> list[list[torch.Tensor]]:
    """Return the list of parameters of each of an optimizer's groups."""
    found = [group.get("params") for group in getattr(optimizer, "param_groups", None) or ()]
    return [tensors for tensors in found if safe_inspect.is_a(tensors, (list, tuple))]


def inner_optimizers(optimizer: Any) -> list[torch.optim.Optimizer]:
    """Return the optimizers among a wrapper's attributes, also inside lists and dictionaries."""
    found = {}
    for name, value in safe_inspect.attributes(optimizer).copy().items():
        if name == "state":
            continue
        members = list(islice(value.values(), _MAX_WRAPPED)) if type(value) is dict else value
        for member in members[:_MAX_WRAPPED] if type(members) in (list, tuple) else [value]:
            if safe_inspect.is_a(member, torch.optim.Optimizer) and member is not optimizer:
                found[id(member)] = member
    return list(found.values())
