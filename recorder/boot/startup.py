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
from ..settings import Settings

if TYPE_CHECKING:
    from ..installation import Installation


def start() -> None:
    settings = Settings.from_environment()
    kernel = process_ids.this_kernel()
    if kernel and settings.kernel and kernel != settings.kernel:
        # srun and mpirun pass the settings on, but two hosts cannot share a mapped file.
        when_imported("torch", functools.partial(_refuse_other_host, settings))
        return
    status_files.post(settings.buffer_dir, status_files.STARTED_PYTHON)
    os.waitpid = status_files.reporting_waitpid(settings.buffer_dir)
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
    if (block := _current()) is not None:  # `tracerec.record` has begun, and comes first
        block.resumes = settings
        return
    try:
        _load(settings).install_probes()
    except Exception as error:
        print(f"tracerec: not recording this process: {error!r}", file=sys.stderr)


def _at_exit(settings: Settings) -> None:
    has_uncaught_exception = hasattr(sys, "last_value")
    if _current() is not None or has_uncaught_exception:
        try:
            installation = _current() or _load(settings)
        except Exception:
            # Already reported, or not worth a message on top of the job's own traceback.
            return
        installation.exits.on_interpreter_exit()


def _current() -> "Installation | None":
    module = sys.modules.get(importlib.util.resolve_name("..installation", __package__))
    return module.Installation.current if module else None


def _load(settings: Settings) -> "Installation":
    _ensure_msgpack(settings.libraries)
    from ..installation import Installation

    return Installation(settings)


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
