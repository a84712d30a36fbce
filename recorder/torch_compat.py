"""Keeps torch.compile away from the recorder's own frames."""

from collections.abc import Callable
from typing import Any

import torch

_FRAMES: Any = torch._C._dynamo.eval_frame

# Torch 2.6 can skip a frame, but not what that calls.
SKIPS_CALLEES = hasattr(_FRAMES, "set_code_exec_strategy")


def never_compile(function: Callable[..., Any], *, skip_callees: bool) -> None:
    """Between graph breaks, dynamo compiles every frame that it is not told to skip."""
    if not SKIPS_CALLEES:
        _FRAMES.skip_code(function.__code__)
        return
    action = _FRAMES._FrameAction
    callees = action.SKIP if skip_callees else action.DEFAULT
    strategy = _FRAMES._FrameExecStrategy(action.SKIP, callees)
    _FRAMES.set_code_exec_strategy(function.__code__, strategy)


class WithoutDynamo:
    """Hides what runs inside it from dynamo, and from torch function overrides."""

    def __enter__(self) -> None:
        self._callback = _FRAMES.set_eval_frame(None)
        self._overrides = torch._C.DisableTorchFunction()
        self._overrides.__enter__()

    def __exit__(self, *error: object) -> None:
        self._overrides.__exit__(None, None, None)
        _FRAMES.set_eval_frame(self._callback)


never_compile(WithoutDynamo.__enter__, skip_callees=False)
