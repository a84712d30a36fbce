"""The C core. Everything else about the build is in pyproject.toml."""

from glob import glob

import setuptools


class Distribution(setuptools.Distribution):
    def has_data(self) -> bool:
        """An editable install asks for this name, and without it leaves out `tracerec.pth`."""
        return True


# Optional, so that the package installs without a compiler and then uses the Python core.
CORE = setuptools.Extension(
    "tracerec.recorder.core._core",
    sources=sorted(glob("recorder/core/native/*.c")),
    depends=["recorder/core/native/core.h"],
    define_macros=[("Py_LIMITED_API", "0x030A0000")],
    extra_compile_args=["-O2", "-flto", "-fno-plt"],  # less code for a step to touch
    extra_link_args=["-O2", "-flto"],
    py_limited_api=True,
    optional=True,
)

setuptools.setup(
    distclass=Distribution,
    ext_modules=[CORE],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
