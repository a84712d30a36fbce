"""Compiles `device.cpp`, once for each version of it and of torch."""

import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

import torch

VARIABLE = "STANDIN_LIBRARY"

_SOURCE = Path(__file__).with_name("device.cpp")
_FOLDER = _SOURCE.parents[2] / "build" / "standin"


def library():
    """Return the path of the library, which takes half a minute to build."""
    version = hashlib.sha256(_SOURCE.read_bytes() + torch.__file__.encode()).hexdigest()[:12]
    built = _FOLDER / f"device-{torch.__version__}-{version}.so"
    _FOLDER.mkdir(parents=True, exist_ok=True)
    with (_FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            _compile(draft := built.with_suffix(".draft"))
            draft.rename(built)
    return built


def _compile(output):
    root = Path(torch.__file__).parent
    options = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{root}/include", "-o", output]
    linking = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-ltorch_cpu", "-lc10"]
    subprocess.run([os.environ.get("CXX", "c++"), *options, _SOURCE, *linking], check=True)
