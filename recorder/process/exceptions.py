"""Records an exception once, however many calls it passes through."""

import re
from collections.abc import Callable

from ...traces.records.events import DEVICE_ERROR_PATTERN, OUT_OF_MEMORY_PATTERN, Failure
from ..core.event_writer import Ledger
from ..core.stacks import Stacks

_LONGEST_MESSAGE = 4000
_LONGEST_CHAIN = 8
_REMEMBERED = 32


class Failures:
    def __init__(self, ledger: Ledger, stacks: Stacks) -> None:
        self._ledger = ledger
        self._stacks = stacks
        self._recent: dict[tuple[int, int, type, str], int] = {}
        # After a CUDA error, every use of the device raises again.
        self.device_failed = False
        self.on_out_of_memory: Callable[[], object] = lambda: None

    def forget(self) -> None:
        self._recent.clear()

    def record(self, error: BaseException, depth: int = 0) -> int:
        message = _message(error)
        self.device_failed |= bool(re.search(DEVICE_ERROR_PATTERN, message))
        # An exception takes no weak reference, and a strong one would keep its frames' tensors.
        key = (id(error), _origin(error), type(error), message)
        if key in self._recent:
            return self._recent[key]
        earlier = error.__cause__ or error.__context__
        cause = self.record(earlier, depth + 1) if earlier and depth < _LONGEST_CHAIN else 0
        stack = self._stacks.of_traceback(error.__traceback__)
        failure = Failure(self._ledger.new_id(), stack, type_name(type(error)), message, cause)
        self._ledger.emit(failure)
        if len(self._recent) >= _REMEMBERED:
            del self._recent[next(iter(self._recent))]
        self._recent[key] = failure.id
        if isinstance(error, MemoryError) or re.search(OUT_OF_MEMORY_PATTERN, message):
            self.on_out_of_memory()
        return failure.id


def type_name(cls: type) -> str:
    return cls.__name__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__name__}"


def _origin(error: BaseException) -> int:
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_next is not None:
        traceback = traceback.tb_next
    return id(traceback)


def _message(error: BaseException) -> str:
    try:
        return str(error)[:_LONGEST_MESSAGE]
    except Exception:
        return ""
