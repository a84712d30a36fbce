"""Records a PyTorch training run, and finds the faulty line offline.

`record` is the only public name here. `tracerec.traces`, `tracerec.replayer` and
`tracerec.analyzers` read what it writes.
"""

# Every Python process under `tracerec run` may import this, so it imports next to nothing itself.
import os
from contextlib import AbstractContextManager
from typing import Any

__all__ = ["record"]


def record(path: "str | os.PathLike[str]" = "trace.zst") -> AbstractContextManager[None]:
    """Record a block of this process into a trace file, with the processes that it starts.

    torch may be imported and models built already. Every patch is taken off again as the block
    ends. Raises `tracerec.traces.TracerecError` if the file cannot be created.
    """
    from tracerec.recorder.block import recording

    return recording(os.fspath(path))


def load_ipython_extension(shell: Any) -> None:
    """Add the `%%tracerec` cell magic. IPython calls this for `%load_ext tracerec`."""
    from tracerec.cli.notebook import register

    register(shell)
