"""What the recorder may ask of the job's accelerator. Nothing here starts one."""

from types import ModuleType
from typing import Any

import torch

# These run ops eagerly, on streams, with events and pinned memory. ROCm's type is `cuda` too. On
# any other type, a read could wait for the device or cut a lazy graph.
STREAMED_TYPES = ("cuda", "xpu")

# The classes that capture kernels and replay them, as far as this torch has them.
GRAPH_CLASSES: tuple[type, ...] = tuple(
    getattr(module, name)
    for module, name in (
        (torch.cuda, "CUDAGraph"),
        (torch.xpu, "XPUGraph"),
        (torch.accelerator, "Graph"),
    )
    if hasattr(module, name)
)


def module_of(device_type: str) -> Any:
    """Return the module with the streams, events and statistics for a type of device."""
    module: ModuleType = getattr(torch, device_type if is_streamed(device_type) else "accelerator")
    return module


def is_streamed(device_type: str) -> bool:
    return device_type in STREAMED_TYPES


def started_type() -> str | None:
    """Return the streamed type of device that the job has begun to use, if any."""
    return next((name for name in STREAMED_TYPES if module_of(name).is_initialized()), None)


def is_accelerator(device_type: str) -> bool:
    """Return whether `torch.accelerator` stands for this type. Ask only of one that is in use."""
    try:
        current = torch.accelerator.current_accelerator()
    except RuntimeError:  # torch 2.6 raises if there is none
        return False
    return current is not None and current.type == device_type


def is_capturing() -> bool:
    """Return whether this thread's stream is being captured into a graph."""
    started = started_type()
    ask = getattr(module_of(started), "is_current_stream_capturing", None) if started else None
    return ask is not None and bool(ask())
