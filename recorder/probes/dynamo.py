"""Keeps torch.compile away from the recorder's own frames."""

from collections.abc import Callable
from typing import Any

import torch


def never_compile(function: Callable[..., Any], *, nor_callees: bool) -> None:
    """Between graph breaks, dynamo compiles every frame that it is not told to skip."""
    frames: Any = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):  # torch 2.6
        frames.skip_code(function.__code__)
        return
    action = frames._FrameAction
    callees = action.SKIP if nor_callees else action.DEFAULT
    strategy = frames._FrameExecStrategy(action.SKIP, callees)
    frames.set_code_exec_strategy(function.__code__, strategy)
