"""Everything else about the build is in pyproject.toml."""

import setuptools


class Distribution(setuptools.Distribution):
    def has_data(self) -> bool:
        """An editable install asks for this name, and without it leaves out `tracerec.pth`."""
        return True


setuptools.setup(distclass=Distribution)
