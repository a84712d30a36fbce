"""Passes an op on to the dispatcher's next layer, from a kernel that is written in Python.

The arguments have been converted to Python objects, and must convert back exactly. All do but one.
The 2 in `x * 2` travels as a tensor with a flag that changes type promotion. It arrives here as a
plain number, and torch turns a number into such a tensor only while it is running one of a few ops,
which include all of the `prims` namespace. So such a call is made from inside an empty op of ours.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from ...torch_compat import (
    DispatchKey,
    find_op,
    find_overload,
    never_compile,
    no_torch_function,
    require,
)

_NUMBERS = (bool, int, float, complex)
_SCOPE_OP = "tracerec_allow_numbers"


class _Pending(threading.local):
    run: Callable[[], None]


class Redispatcher:
    """There can be only one, since it defines an op. `shared` returns it."""

    def __init__(self) -> None:
        require(find_op, find_overload)
        self._pending = _Pending()
        self._library = torch.library.Library("prims", "FRAGMENT")
        self._library.define(f"{_SCOPE_OP}() -> ()")
        self._library.impl(_SCOPE_OP, self._run_pending, "CPU")
        # This calls the op's kernel directly, so that no transform or tracer sees it.
        _, call_for_key, _ = find_overload(f"prims::{_SCOPE_OP}", "")
        self._scope = functools.partial(call_for_key, DispatchKey.CPU)

    def bind(
        self, name: str, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[], Any]:
        """Return a function that runs the op with these dispatch keys."""
        run = functools.partial(_handle(name).redispatch_boxed, keys, *args, **kwargs)
        for position in _tensor_positions(name):
            if position < len(args) and type(args[position]) in _NUMBERS:
                return functools.partial(self._allowing_numbers, run)
        return run

    def _allowing_numbers(self, run: Callable[[], Any]) -> Any:
        # The job's `__torch_function__` modes must not see our op, but must apply again inside it.
        results, hidden = [], no_torch_function()

        def run_as_before() -> None:
            hidden.__exit__(None, None, None)
            try:
                results.append(run())
            finally:
                hidden.__enter__()

        self._pending.run = run_as_before
        with hidden:
            self._scope()
        return results.pop()

    def _run_pending(self) -> None:
        vars(self._pending).pop("run")()


never_compile(Redispatcher._run_pending, skip_callees=True)


shared = functools.cache(Redispatcher)


def schema_of(name: str) -> Any:
    return _handle(name).schema()


@functools.cache
def _handle(name: str) -> Any:
    """Return the dispatcher's handle for a name such as `aten::add.Tensor`."""
    operator, _, overload = name.partition(".")
    return find_op(operator, overload)


@functools.cache
def _tensor_positions(name: str) -> list[int]:
    types = (str(argument.type) for argument in schema_of(name).arguments)
    return [n for n, type in enumerate(types) if type in ("Tensor", "Optional[Tensor]")]
