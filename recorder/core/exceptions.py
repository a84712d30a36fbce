"""Records an exception once, however many calls it passes through."""

import re
from collections.abc import Callable

from ...traces.records.events import DEVICE_ERROR_PATTERN, OUT_OF_MEMORY_PATTERN, Failure
from . import limits, notices
from .event_writer import EventWriter
from .interrupts import is_the_jobs
from .stacks import StackTable

_MAX_MESSAGE_LENGTH = 4000
_MAX_CAUSE_DEPTH = 8


class FailureRecorder:
    """Writes `Failure` events, and notices device errors and lack of memory."""

    def __init__(
        self, writer: EventWriter, stacks: StackTable, publish: Callable[[object], None]
    ) -> None:
        self._writer = writer
        self._stacks = stacks
        self._publish = publish
        self._recent: dict[tuple[int, int, type, str], int] = {}

    def reset(self) -> None:
        self._recent.clear()

    def record(self, error: BaseException, depth: int = 0) -> int:
        """Return the id of the exception's `Failure`, first writing it and its causes if new."""
        message = _message(error)
        # An exception cannot be weakly referenced, and a strong reference would keep the tensors in
        # its frames alive. Its address can be reused, so the key holds more than that.
        key = (id(error), _innermost_traceback_id(error), type(error), message)
        if key in self._recent:
            return self._recent[key]
        earlier = error.__cause__ or error.__context__
        cause = self.record(earlier, depth + 1) if earlier and depth < _MAX_CAUSE_DEPTH else 0
        stack = self._stacks.of_traceback(error.__traceback__)
        failure = Failure(self._writer.new_id(), stack, type_name(type(error)), message, cause)
        self._writer.emit(failure)
        limits.put_bounded(self._recent, key, failure.id, limits.MAX_RECENT_FAILURES)
        if re.search(DEVICE_ERROR_PATTERN, message):
            self._publish(notices.DeviceFailed())
        if isinstance(error, MemoryError) or re.search(OUT_OF_MEMORY_PATTERN, message):
            self._publish(notices.OutOfMemory())
        return failure.id


def type_name(cls: type) -> str:
    """Return a class's name, with its module unless it is a builtin."""
    return cls.__name__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__name__}"


def _innermost_traceback_id(error: BaseException) -> int:
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_next is not None:
        traceback = traceback.tb_next
    return id(traceback)


def _message(error: BaseException) -> str:
    try:
        return str(error)[:_MAX_MESSAGE_LENGTH]
    except Exception as failure:
        if is_the_jobs(failure):
            raise
        return ""
