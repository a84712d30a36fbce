"""Decides which occurrences of a recurring event get the expensive checks."""

from collections.abc import Hashable

from ..traces.records.events import DENSE_STEPS

_MAX_KEYS = 4096
_LAST_DENSE_STEP = max(DENSE_STEPS)


def is_due(count: int) -> bool:
    """Return whether an occurrence is checked: numbers 0 to 4, 8, 16, 128 and every 1,024th."""
    return count in DENSE_STEPS or count % 1024 == 0


class Backoff:
    """Applies `is_due` to a separate count for each key, so that a new key starts densely."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, int] = {}
        self._last_steps: dict[Hashable, int] = {}

    def is_due(self, key: Hashable, step: int = 0) -> bool:
        """Count an occurrence of `key`, and return whether to check it.

        Calls that take their routine never get here and are not counted. A caller that has a
        routine therefore passes the current `step`, which can make an occurrence due as well.
        """
        if len(self._counts) >= _MAX_KEYS and key not in self._counts:
            key = None
        count = self._counts.get(key, 0)
        self._counts[key] = count + 1
        if step != self._last_steps.get(key, 0) and step >= _LAST_DENSE_STEP and is_due(step):
            self._last_steps[key] = step
            return True
        return is_due(count)
