import os
import signal

import pytest
from hypothesis import settings

# Without cached bytecode, each of the hundreds of processes below would compile tracerec again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
pytest.register_assert_rewrite("harness.expect", "harness.snapshots")

from harness import captures, devices  # noqa: E402
from harness.runner import LIBRARIES, ProgramRunner  # noqa: E402
from harness.snapshots import TextSnapshot  # noqa: E402
from standin import build, gaps  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts a background command with Ctrl-C ignored, and the jobs under test would inherit it.
signal.signal(signal.SIGINT, signal.default_int_handler)

RARER_SERVERS = (
    *("python_recorder", "either_recorder", "capturer", "asking"),
    *("full", "in_full", "full_recorder"),
)


def pytest_configure():
    if devices.IS_STAND_IN:
        os.environ[build.VARIABLE] = str(build.library())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep the tests that share a rarer fork server on one worker, which starts it once."""
    for item in items:
        if item.get_closest_marker("libraries"):
            item.add_marker(pytest.mark.xdist_group("libraries"))
            item.add_marker(pytest.mark.slow)
        elif not item.get_closest_marker("xdist_group"):
            for name in [name for name in RARER_SERVERS if name in item.fixturenames][:1]:
                item.add_marker(pytest.mark.xdist_group(name.replace("either", "python")))
        if devices.IS_STAND_IN and (gap := gaps.GAPS.get(f"{item.path.stem}::{item.name}")):
            item.add_marker(pytest.mark.skip(reason=f"the stand-in lacks {gap}"))


@pytest.fixture(scope="session")
def recorder(tmp_path_factory):
    """Runs a program under the recorder."""
    with ProgramRunner(tmp_path_factory.mktemp("journals")) as runner:
        yield runner


@pytest.fixture(scope="session")
def python_recorder(tmp_path_factory):
    """Runs a program under the recorder with its Python core."""
    with ProgramRunner(tmp_path_factory.mktemp("journals"), core="python") as runner:
        yield runner


@pytest.fixture(params=["recorder", "python_recorder"], ids=["c", "python"])
def either_recorder(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def bare():
    """Runs a program without the recorder."""
    with ProgramRunner() as runner:
        yield runner


@pytest.fixture(scope="session")
def recorder_with_libraries(tmp_path_factory):
    with ProgramRunner(tmp_path_factory.mktemp("journals"), LIBRARIES) as runner:
        yield runner


@pytest.fixture(scope="session")
def bare_with_libraries():
    with ProgramRunner(preload=LIBRARIES) as runner:
        yield runner


@pytest.fixture
def snapshot(snapshot):
    return snapshot.use_extension(TextSnapshot)


@pytest.fixture(scope="session")
def capturer(tmp_path_factory):
    """Runs a program with `--capture`."""
    yield from captures.capturer(tmp_path_factory)


@pytest.fixture(scope="session")
def capturer_with_libraries(tmp_path_factory):
    yield from captures.capturer(tmp_path_factory, LIBRARIES)
