"""Writes an output file atomically, so that it is either complete or left as it was."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from ..traces.errors import TracerecError
from ..traces.sources.trace import is_trace


@contextlib.contextmanager
def writing(path: Path, inputs: Sequence[Path]) -> Iterator[BinaryIO]:
    """Open a command's `-o` file for writing. Refuse to replace a trace or one of `inputs`."""
    try:
        if path.is_file():
            if is_trace(path) or any(os.path.exists(i) and path.samefile(i) for i in inputs):
                raise TracerecError(
                    f"{path} is a trace, and -o would overwrite it; choose another name"
                )
        elif path.exists():  # a pipe or a device, which cannot be replaced
            with path.open("wb") as file:
                yield file
            return
        with replacing(path) as file:
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise TracerecError(
            f"cannot write to {path}: {error.strerror}; choose another place"
        ) from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file, which replaces `path` and takes its mode if the block succeeds."""
    path = Path(os.path.realpath(path))  # replace a symlink's target, and not the link
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".tracerec-{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
