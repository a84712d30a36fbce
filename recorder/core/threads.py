"""Starts a thread that the job cannot notice."""

import _thread
import signal
from collections.abc import Callable
from typing import Any


def start_hidden_thread(function: Callable[..., None], *args: Any) -> None:
    """Run `function` on a thread that gets no signal, is not listed, and delays no exit."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # it is inherited
    try:
        _thread.start_new_thread(function, args)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
