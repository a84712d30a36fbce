"""How hard the tests of the guarantees try. `make proof` sets THOROUGH."""

import os

import pytest

THOROUGH = bool(os.environ.get("THOROUGH"))

thorough = pytest.mark.skipif(not THOROUGH, reason="runs in `make proof`")
