"""Chooses between the C core and its Python twin."""

import importlib
import os
import sys
import sysconfig
from types import ModuleType
from typing import cast

from ..settings import CORE_VARIABLE
from .interface import core_settings
from .python_core import Core


def new_core() -> Core:
    """Return the C core, unless the user asked for the twin or the extension cannot be loaded."""
    wanted = os.environ.get(CORE_VARIABLE, "")
    try:
        if wanted != "python":
            return cast(Core, _import_extension().Core(core_settings()))
    except ImportError as error:
        if wanted == "c":
            print(f"tracerec: using the Python core, since {error}", file=sys.stderr)
    return Core(core_settings())


def _import_extension() -> ModuleType:
    # Such a Python has another object layout, and loading the extension could crash it.
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise ImportError("the C core does not support free-threaded Python")
    return importlib.import_module("._core", __package__)
