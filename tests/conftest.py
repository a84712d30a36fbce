import signal

import pytest
from harness.runner import ProgramRunner
from harness.snapshots import TextSnapshot
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts a background command with Ctrl-C ignored, and the jobs under test would inherit it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def recorder(tmp_path_factory):
    with ProgramRunner(tmp_path_factory.mktemp("journals")) as recording:
        yield recording


@pytest.fixture(scope="session")
def bare():
    with ProgramRunner() as unrecorded:
        yield unrecorded


@pytest.fixture
def snapshot(snapshot):
    return snapshot.use_extension(TextSnapshot)
