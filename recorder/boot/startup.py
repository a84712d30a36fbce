"""What runs at the start of every Python process under `tracerec run`.

Most such processes never train, so the recorder proper is loaded only when one imports torch or
dies of an exception.
"""

import atexit
import functools
import importlib.util
import os
import sys
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING

from ..core.import_hooks import when_imported
from ..process import status_files
from ..settings import Settings

if TYPE_CHECKING:
    from ..process.exit import Endings


def start() -> None:
    settings = Settings.from_environment()
    status_files.post(settings.journals, status_files.STARTED_PYTHON)
    _report_children(settings.journals)
    when_imported("torch", functools.partial(_install_probes, settings))
    atexit.register(_at_exit, settings)


def _install_probes(settings: Settings) -> None:
    # A script named torch.py is not the library.
    if not hasattr(sys.modules["torch"], "Tensor"):
        return
    status_files.post(settings.journals, status_files.IMPORTED_TORCH)
    try:
        endings = _load(settings)
        endings.install()
        from ..probes import install

        install(endings.recorder)
    except Exception as error:
        print(f"tracerec: not recording this process: {error!r}", file=sys.stderr)


def _at_exit(settings: Settings) -> None:
    if _load.cache_info().currsize or hasattr(sys, "last_value"):
        try:
            endings = _load(settings)
        except Exception:
            return  # said once already, or not worth a word on top of the job's own traceback
        endings.interpreter_exits()


@functools.cache
def _load(settings: Settings) -> "Endings":
    _ensure_msgpack(settings.libraries)
    from ..core.guard import Recorder
    from ..process.exit import Endings

    return Endings(Recorder(settings))


def _ensure_msgpack(libraries: str) -> None:
    """Borrow the supervisor's copy if the job has none. It falls back on pure Python if need be."""
    if "msgpack" in sys.modules or importlib.util.find_spec("msgpack"):
        return
    spec = PathFinder.find_spec("msgpack", [libraries])
    if spec is not None and spec.loader is not None:
        module = sys.modules["msgpack"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _report_children(journals: str) -> None:
    """Launchers reap their ranks through `os.waitpid`, whichever library they start them with."""
    waitpid = os.waitpid

    @functools.wraps(waitpid)
    def reporting_waitpid(pid: int, options: int, /) -> tuple[int, int]:
        child, status = waitpid(pid, options)
        # Finalizers call this during shutdown, when any module may already be gone.
        try:
            if child > 0:
                status_files.post_status(journals, child, os.waitstatus_to_exitcode(status))
        except (ValueError, TypeError, AttributeError, NameError):
            pass
        return child, status

    os.waitpid = reporting_waitpid
