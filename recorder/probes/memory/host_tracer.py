"""Runs tracemalloc for a few iterations, and makes sure that it stops.

tracemalloc slows every allocation in the process. The job may leave its loop at any time, and never
call torch again, so a thread stops the tracing once an iteration has taken far too long.
"""

import time
import tracemalloc
from collections import Counter

from ...core.threads import start_hidden_thread
from ...tracking.patching import Probe

_TRACEBACK_FRAMES = 12

# An iteration may use this many times the CPU time of the slowest untraced one, and a little more.
_MAX_SLOWDOWN = 8
_EXTRA_SECONDS = 0.01
_POLL_SECONDS = 0.005


class HostTracer:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        # Bound now, because a job may freeze or mock the time module.
        self._cpu_time, self._sleep = time.process_time, time.sleep
        self._is_tracing = False
        self.begin_timing()
        probe.on_removal(self.stop)

    def begin_timing(self) -> None:
        """Start to measure untraced iterations."""
        self._slowest, self._iteration_began = 0.0, self._cpu_time()

    def end_iteration(self) -> None:
        now = self._cpu_time()
        if not self._is_tracing:
            self._slowest = max(self._slowest, now - self._iteration_began)
        self._iteration_began = now

    def start(self) -> None:
        if tracemalloc.is_tracing():  # it is the job's own
            return
        self._is_tracing = True
        start_hidden_thread(self._watch)
        tracemalloc.start(_TRACEBACK_FRAMES)

    def stop(self) -> None:
        if self._is_tracing:
            self._is_tracing = False
            tracemalloc.stop()

    def traced(self) -> Counter[tracemalloc.Traceback]:
        """Return the bytes that tracemalloc attributes to each traceback, if it still runs."""
        if not self._is_tracing or not tracemalloc.is_tracing():
            return Counter()
        sites = tracemalloc.take_snapshot().statistics("traceback")
        self.end_iteration()
        return Counter({site.traceback: site.size for site in sites})

    def _watch(self) -> None:
        while self._is_tracing:
            self._sleep(_POLL_SECONDS)
            if not self._probe.is_on:
                self.stop()
            self._probe.guard(self._stop_if_late)

    def _stop_if_late(self) -> None:
        allowed = _MAX_SLOWDOWN * self._slowest + _EXTRA_SECONDS
        if self._cpu_time() - self._iteration_began > allowed:
            self.stop()
