"""Records how a program ends: by an uncaught exception, through `sys.exit`, or normally.

`sys.excepthook` is left alone, since libraries act differently when it is not the default.
"""

import functools
import sys
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from ...traces.records.events import Exit, ExitCall, Uncaught
from ..core import notices
from ..core.guard import WRITER_PROBE, Recorder
from ..core.stand_ins import BuiltinStandIn
from .stall_listener import record_other_threads


class ExitRecorder:
    """Writes the `Uncaught`, `ExitCall` and `Exit` events of a process."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._failed = False

    def install(self) -> None:
        self.recorder.patches.set(sys, "exit", self._wrap_exit(sys.exit))
        self.recorder.patches.set(BaseProcess, "run", self._wrap_run(BaseProcess.run))

    def on_block_exit(self, error: BaseException | None) -> None:
        """End the stream of a block, after which the process goes on."""
        if isinstance(error, Exception | KeyboardInterrupt) and self.recorder.writer.is_open:
            self.recorder.guard(WRITER_PROBE, self._record_uncaught, error)
        self.recorder.guard(WRITER_PROBE, self._record_exit)

    def on_interpreter_exit(self) -> None:
        self.check_for_uncaught()
        self.recorder.guard(WRITER_PROBE, self._record_exit)

    def check_for_uncaught(self) -> None:
        error = getattr(sys, "last_value", None)
        if isinstance(error, BaseException) and not hasattr(sys, "ps1"):
            self.recorder.guard(WRITER_PROBE, self._record_uncaught, error)

    def _wrap_exit(self, exit: Callable[[Any], NoReturn]) -> Callable[[Any], NoReturn]:
        """Wrap `sys.exit` to record a failing status, and the exception being handled.

        Launchers and frameworks often catch an exception, print it and call `sys.exit(1)`.
        """

        def watched_exit(status: Any = None, /) -> NoReturn:
            is_success = status is None or (isinstance(status, int) and status == 0)
            if not is_success:
                self.recorder.guard(WRITER_PROBE, self._record_exit_call, status, sys.exc_info()[1])
            exit(status)

        return BuiltinStandIn(exit, watched_exit, "sys")

    def _wrap_run(self, run: Callable[[BaseProcess], None]) -> Callable[[BaseProcess], None]:
        """Wrap `Process.run` to record how a multiprocessing child ends.

        Such a child catches its own exception, and a forked one does not run `atexit` functions.
        """

        @functools.wraps(run)
        def watched_run(process: BaseProcess) -> None:
            try:
                run(process)
            except (Exception, KeyboardInterrupt) as error:
                self.recorder.guard(WRITER_PROBE, self._record_uncaught, error)
                raise
            finally:
                self.recorder.guard(WRITER_PROBE, self._record_exit)

        return watched_run

    def _record_uncaught(self, error: BaseException) -> None:
        if not self._failed:
            self._failed = True
            self.recorder.writer.emit(Uncaught(self.recorder.failures.record(error)))
            record_other_threads(self.recorder.writer, self.recorder.stacks, threading.get_ident())
            self._publish_failure(error)

    def _record_exit_call(self, status: object, error: BaseException | None) -> None:
        recorder = self.recorder
        if error is not None or recorder.writer.is_open:
            failure = recorder.failures.record(error) if error is not None else 0
            code = int(status) % 256 if isinstance(status, int) else 1
            recorder.writer.emit(ExitCall(recorder.stacks.current_stack(), code, failure))
            self._publish_failure(error)

    def _publish_failure(self, error: BaseException | None) -> None:
        if not isinstance(error, KeyboardInterrupt):
            self.recorder.publish(notices.Failed())

    def _record_exit(self) -> None:
        if self.recorder.writer.is_open:
            self.recorder.publish(notices.Exiting())
            self.recorder.writer.emit(Exit())
