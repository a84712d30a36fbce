"""Starts the recorder in any Python that has this folder on its PYTHONPATH, then leaves the path.

Every Python under the job runs this file, however old, so it keeps to syntax that all accept.
"""

import os
import sys

if sys.version_info >= (3, 10):  # noqa: UP036
    __import__("_tracerec_boot")

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]

# This file hides any other sitecustomize, so run that one in its place.
_this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as _error:
    if getattr(_error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this)
