"""How often to look closer at something that keeps happening."""

from collections.abc import Hashable

from ..traces.records.events import DENSE_STEPS

_MAX_KEYS = 4096
_LAST_DENSE_STEP = max(DENSE_STEPS)


def is_due(count: int) -> bool:
    """Dense at first and then sparse: 0 to 4, 8, 16, 128, and every 1,024th."""
    return count in DENSE_STEPS or count % 1024 == 0


class Backoff:
    """Counts occurrences by key, so that anything new is looked at closely again."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, int] = {}
        self._last_steps: dict[Hashable, int] = {}

    def is_due(self, key: Hashable, step: int = 0) -> bool:
        """Occurrences that a routine took are not counted, so `step` may make one due as well."""
        if len(self._counts) >= _MAX_KEYS and key not in self._counts:
            key = None
        count = self._counts.get(key, 0)
        self._counts[key] = count + 1
        if step != self._last_steps.get(key, 0) and step >= _LAST_DENSE_STEP and is_due(step):
            self._last_steps[key] = step
            return True
        return is_due(count)
