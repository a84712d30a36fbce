"""Runs at the start of every Python process under `tracerec run`.

Most such processes never train, so the rest of the recorder is loaded only when a process imports
torch or dies of an exception.
"""

import atexit
import functools
import importlib.util
import os
import sys
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING

from ..core import process_ids, status_files
from ..core.import_hooks import when_imported
from ..core.stand_ins import BuiltinStandIn
from ..settings import Settings

if TYPE_CHECKING:
    from ..process.exit import ExitRecorder
    from ..process.stall_listener import StallListener


def start() -> None:
    settings = Settings.from_environment()
    kernel = process_ids.this_kernel()
    if kernel and settings.kernel and kernel != settings.kernel:
        # srun and mpirun pass the settings on, but two hosts cannot share a mapped file.
        when_imported("torch", functools.partial(_refuse_other_host, settings))
        return
    status_files.post(settings.buffer_dir, status_files.STARTED_PYTHON)
    _report_children(settings.buffer_dir)
    when_imported("torch", functools.partial(_install_probes, settings))
    atexit.register(_at_exit, settings)


def _refuse_other_host(settings: Settings) -> None:
    status_files.post(settings.buffer_dir, status_files.ON_OTHER_HOST)
    print(
        "tracerec: not recording this process, which is on another host than `tracerec run`; "
        "start one `tracerec run` on each host, inside srun or mpirun",
        file=sys.stderr,
    )


def _install_probes(settings: Settings) -> None:
    # A script named torch.py is not the library.
    if not hasattr(sys.modules["torch"], "Tensor"):
        return
    status_files.post(settings.buffer_dir, status_files.IMPORTED_TORCH)
    try:
        exit_recorder, stall_listener = _load(settings)
        exit_recorder.install()
        from ..probes import install

        install(exit_recorder.recorder, stall_listener)
    except Exception as error:
        print(f"tracerec: not recording this process: {error!r}", file=sys.stderr)


def _at_exit(settings: Settings) -> None:
    is_loaded = _load.cache_info().currsize > 0
    has_uncaught_exception = hasattr(sys, "last_value")
    if is_loaded or has_uncaught_exception:
        try:
            exit_recorder, _ = _load(settings)
        except Exception:
            # Already reported, or not worth a message on top of the job's own traceback.
            return
        exit_recorder.on_interpreter_exit()


@functools.cache
def _load(settings: Settings) -> "tuple[ExitRecorder, StallListener]":
    _ensure_msgpack(settings.libraries)
    from ..core.guard import Recorder
    from ..process.exit import ExitRecorder
    from ..process.stall_listener import StallListener

    recorder = Recorder(settings)
    return ExitRecorder(recorder), StallListener(recorder)


def _ensure_msgpack(libraries: str) -> None:
    """Import the supervisor's msgpack if the job's environment has none.

    Under another Python version its extension does not load, and msgpack falls back on pure Python.
    """
    if "msgpack" in sys.modules or importlib.util.find_spec("msgpack"):
        return
    spec = PathFinder.find_spec("msgpack", [libraries])
    if spec is not None and spec.loader is not None:
        module = sys.modules["msgpack"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _report_children(buffer_dir: str) -> None:
    """Patch `os.waitpid` to pass the exit status of each child on to the supervisor.

    Launchers reap their ranks through this function, whichever library they start them with.
    """
    waitpid = os.waitpid

    def reporting_waitpid(pid: int, options: int, /) -> tuple[int, int]:
        child, status = waitpid(pid, options)
        # Finalizers call this during shutdown, when any module may already be gone.
        try:
            if child > 0:
                status_files.post_status(buffer_dir, child, os.waitstatus_to_exitcode(status))
        except (ValueError, TypeError, AttributeError, NameError):
            pass
        return child, status

    os.waitpid = BuiltinStandIn(waitpid, reporting_waitpid, "os")
