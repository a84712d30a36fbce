"""Processes of other hosts and containers may share the journals' folder, but not its pids."""

import subprocess

import pytest
from harness.commands import as_json, places, tracerec, write

pytestmark = pytest.mark.slow

CONTAINER = ("unshare", "--pid", "--fork", "--mount-proc")

TRAIN = """
    import time
    import torch

    loss = torch.nn.Linear(2, 1)(torch.randn(3, 2)).square().sum()
    loss.backward()
    time.sleep(1)  # long enough for the supervisor to take it for dead
    try:
        loss.backward()  # here
    except RuntimeError:
        pass
"""


def test_a_process_in_a_container_is_followed_to_its_end(tmp_path):
    if subprocess.run([*CONTAINER, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a pid namespace")
    line = write(tmp_path, TRAIN)
    # Its pid is one that no process has outside.
    script = "echo 29999 > /proc/sys/kernel/ns_last_pid; python train.py; true"
    assert tracerec(tmp_path, "run", "--", *CONTAINER, "sh", "-c", script).returncode == 0
    report = as_json(tmp_path, "analyze")
    assert places(report) == [("autograd/freed-graph-reused", "train.py", line)]
    assert report["complete"]


def launch(tmp_path, edit):
    """Run the program through a launcher that edits the environment, as a remote one does."""
    write(tmp_path, TRAIN)
    launcher = f"""
        import json, os, subprocess

        settings = json.loads(os.environ.pop("TRACEREC_RECORDING"))
        {edit}
        subprocess.run(["python", "train.py"], check=True)
    """
    write(tmp_path, launcher, "launch.py")
    return tracerec(tmp_path, "run", "--", "python", "launch.py")


def test_a_launcher_that_passes_every_variable_to_another_host(tmp_path):
    edit = "os.environ['TRACEREC_RECORDING'] = json.dumps({**settings, 'kernel': 'another'})"
    result = launch(tmp_path, edit)
    assert result.returncode == 0
    assert "not recording this process, which is on another host" in result.stderr
    assert "the job ran on other hosts" in tracerec(tmp_path, "analyze", "trace.zst").stderr


def test_a_launcher_that_passes_only_pythons_variables(tmp_path):
    result = launch(tmp_path, "")
    assert result.returncode == 0
    assert "start one `tracerec run` on each host" in result.stderr
