"""Programs that a careless recorder would change. Each must print the same, under either core."""

from pathlib import Path

import pytest
from harness.commands import call, tracerec
from harness.effort import tiered

PROGRAMS = Path(__file__).parent / "programs"
NAMES = sorted(path.stem for path in PROGRAMS.glob("*.py"))

# These depend on how the process starts or exits, so they also run as real ones. The first two
# import dynamo inside an op window.
WHOLE_PROCESS = ["checkpoint_in_window", "small_differences", "shared_memory_weights"]


@pytest.mark.parametrize("name", list(tiered(NAMES, quick=3)))
def test_in_a_fork(bare, recorder, python_recorder, tmp_path, name):
    expected = bare.run(PROGRAMS / f"{name}.py", None, tmp_path / "bare")
    assert expected.status == 0, expected.stderr
    for core, runner in (("c", recorder), ("python", python_recorder)):
        run = runner.run(PROGRAMS / f"{name}.py", None, tmp_path / core)
        assert (run.status, run.stdout) == (0, expected.stdout), run.stderr
        assert "tracerec:" not in run.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", WHOLE_PROCESS)
def test_as_a_process(tmp_path, name):
    command = ("python", PROGRAMS / f"{name}.py")
    expected, run = call(tmp_path, *command), tracerec(tmp_path, "run", "--", *command)
    assert (run.returncode, run.stdout) == (0, expected.stdout), run.stderr
