"""Runs a replay in a process of its own.

With values, real kernels run, and a forged capture could make one crash or take all memory.
"""

import contextlib
import multiprocessing
import os
import resource
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from ...traces.errors import TracerecError
from .outcome import Outcome
from .selection import Selection


def replay(selection: Selection, with_script: bool) -> Outcome:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        try:
            return child.submit(_in_child, selection, with_script).result()
        except BrokenProcessPool:
            raise TracerecError(
                "the replay crashed: the step needs more memory than this machine has, or the "
                "capture is forged; try a larger machine, or record it again"
            ) from None


def _in_child(selection: Selection, with_script: bool) -> Outcome:
    from . import verdict

    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    return verdict.replay(selection, with_script)
