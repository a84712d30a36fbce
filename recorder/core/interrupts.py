"""Tells the job's own exceptions from the recorder's.

Python raises the exception of a signal handler, such as a timeout, wherever the main thread happens
to be. If that is in the recorder, it must pass through, since swallowing it would change the run.
"""

import os
import signal
import sys
import traceback
from types import CodeType, FrameType

OWN_FILES = os.path.dirname(os.path.dirname(__file__)) + os.sep

# The packages whose exception classes the recorder's own code can raise.
_OWN_EXCEPTIONS = {*sys.stdlib_module_names, "torch", "msgpack", "numpy"}


def is_the_jobs(error: BaseException) -> bool:
    """Return whether an exception that surfaced in the recorder came from outside it."""
    if not isinstance(error, Exception):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    foreign = [frame for frame in frames if not frame.f_code.co_filename.startswith(OWN_FILES)]
    if not foreign:
        # Another thread may have set it, through `PyThreadState_SetAsyncExc`.
        return type(error).__module__.partition(".")[0] not in _OWN_EXCEPTIONS
    handlers = _installed_handlers()
    return any(frame.f_code in handlers or _was_given_its_caller(frame) for frame in foreign)


def _was_given_its_caller(frame: FrameType) -> bool:
    """Return whether a frame's arguments include the frame below it, as only a handler's do.

    This also recognises a handler that has uninstalled itself.
    """
    values = list(frame.f_locals.values())
    values += [item for value in values if type(value) is tuple for item in value[:3]]
    return frame.f_back is not None and any(value is frame.f_back for value in values)


def _installed_handlers() -> set[CodeType | None]:
    found = set()
    for number in signal.valid_signals():
        handler = signal.getsignal(number)
        handler = getattr(handler, "func", handler)  # a partial
        for function in (handler, type(handler).__call__):
            found.add(getattr(function, "__code__", None))
    return found
