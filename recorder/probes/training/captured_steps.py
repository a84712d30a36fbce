"""Reaches the closures in which torch keeps an optimizer's `step`.

torch decorates a class's `step` when its first optimizer is built, and a scheduler replaces its
optimizer's with a closure over the function that it found. So an optimizer from before the recorder
may never call the class's wrapper, and one from its time may call it for ever.
"""

import gc
import inspect
from collections.abc import Iterator
from types import CellType
from typing import Any

import torch

from ...tracking.wrappers import is_wrapped


def use_wrappers() -> None:
    """Make the closures over a class's original `step` call its wrapper."""
    wrappers = [step for step in _steps() if is_wrapped(step)]
    own = {id(cell) for wrapper in wrappers for cell in wrapper.__closure__}
    _replace({id(w.__wrapped__): (w.__wrapped__, w) for w in wrappers}, own)


def use_originals(wrappers: list[Any]) -> None:
    """Make every closure over one of these wrappers call what it wraps."""
    steps = (wrapper for wrapper in wrappers if wrapper and wrapper.__name__ == "step")
    _replace({id(wrapper): (wrapper, wrapper.__wrapped__) for wrapper in steps}, set())


def _steps() -> Iterator[Any]:
    classes: list[type] = [torch.optim.Optimizer]
    for cls in classes:
        classes += type.__subclasses__(cls)
        if inspect.isfunction(step := vars(cls).get("step")):
            yield step


def _replace(pairs: dict[int, tuple[Any, Any]], skipped: set[int]) -> None:
    """Scan the heap for cells that hold the first of a pair, and give them the second."""
    for cell in gc.get_referrers(*[old for old, _ in pairs.values()]) if pairs else ():
        if type(cell) is CellType and id(cell) not in skipped:
            cell.cell_contents = pairs[id(cell.cell_contents)][1]
