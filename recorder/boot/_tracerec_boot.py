"""Loads the recorder from the supervisor's own files, on import.

The job's environment need not have tracerec installed, and may have another version or a module of
the same name, so the package is loaded by path and under a private name.
"""

import importlib
import json
import os
import sys
import types

_PACKAGE = "_tracerec"


def _boot() -> None:
    encoded = os.environ.get("TRACEREC_RECORDING")
    if not encoded or _PACKAGE in sys.modules:
        return
    package = sys.modules[_PACKAGE] = types.ModuleType(_PACKAGE)
    try:
        package.__path__ = [json.loads(encoded)["package"]]
        importlib.import_module(f"{_PACKAGE}.recorder.boot.startup").start()
    except Exception as error:
        print(f"tracerec: not recording this process: {error!r}", file=sys.stderr)


_boot()
