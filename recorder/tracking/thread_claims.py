"""Keeps a thread's scans and samples away from the parameters that another thread trains.

torch releases the GIL in the middle of `p.grad = None`, so reading that `.grad` from another thread
can crash the process. The other thread's gradients would also be attributed to the wrong call. A
thread claims parameters before it first uses them, and from then on only claimants look at them.
"""

import sys
import threading
from collections.abc import Iterable

from ..core.python_core import Core, ThreadState


class ThreadClaims:
    """The core gets the claims as byte strings, indexed by parameter id."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._claims: dict[int, tuple[ThreadState, set[int]]] = {}  # by thread identifier

    def claim(self, parameters: Iterable[int]) -> None:
        ident, thread = threading.get_ident(), self._core.thread
        if ident not in self._claims or self._claims[ident][0] is not thread:
            self._claims[ident] = (thread, set())
        own = self._claims[ident][1]
        count = len(own)
        own.update(parameters)
        if self._drop_ended_threads() or len(own) > count:
            thread.claims = _flags(own)
            claimed = set().union(*(ids for _, ids in self._claims.values()))
            self._core.claims = thread.claims if claimed == own else _flags(claimed)

    def of_other_threads(self, with_shared: bool) -> set[int]:
        """Return the parameters that other threads have claimed, perhaps along with this one."""
        self.claim(())
        others = {ident: ids for ident, (_, ids) in self._claims.items()}
        own = others.pop(threading.get_ident(), set())
        claimed: set[int] = set().union(*others.values())
        return claimed if with_shared else claimed - own

    def _drop_ended_threads(self) -> bool:
        others = self._claims.keys() - {threading.get_ident()}
        ended = others and others - sys._current_frames().keys()
        for ident in ended:
            del self._claims[ident]
        return bool(ended)


def _flags(parameters: set[int]) -> bytes:
    flags = bytearray(max(parameters, default=-1) + 1)
    for parameter in parameters:
        flags[parameter] = 1
    return bytes(flags)
