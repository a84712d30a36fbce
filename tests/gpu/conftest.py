import pytest
from harness import devices


@pytest.fixture(autouse=True)
def _needs_a_device():
    if devices.IS_HOST:
        pytest.skip("runs in `make test-stand-in` and `make gpu-check`")
