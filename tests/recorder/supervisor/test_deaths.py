"""The trace outlives the ranks."""

import os
import signal
import subprocess

import pytest
from harness.commands import (
    TIMEOUT_SECONDS,
    TORCHRUN,
    as_json,
    places,
    start,
    tracerec,
    wait_until,
    write,
)


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """A two-rank job, of which rank 1 was sent SIGKILL in the backward of step 3."""
    folder = tmp_path_factory.mktemp("killed")
    line = write(
        folder,
        """
        import os, pathlib, time
        import torch
        import torch.distributed as dist

        def linger(_):
            pathlib.Path("pid.new").write_text(str(os.getpid()))
            os.rename("pid.new", "pid")
            time.sleep(600)

        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(9):
            optimizer.zero_grad()
            loss = model(torch.randn(3, 2)).sum()
            if (step, dist.get_rank()) == (3, 1):
                loss.register_hook(linger)
            loss.backward()  # here
            optimizer.step()
        """,
    )
    with start(folder, "run", "--", *TORCHRUN, "train.py", stderr=subprocess.DEVNULL) as run:
        wait_until((folder / "pid").exists)
        os.kill(int((folder / "pid").read_text()), signal.SIGKILL)
        assert run.wait(TIMEOUT_SECONDS) == 1
    return folder, line


@pytest.mark.slow
@pytest.mark.xdist_group("killed")
def test_a_killed_ranks_last_call_is_on_record(killed):
    folder, line = killed
    report = as_json(folder, "analyze")
    assert places(report) == [("run/crashed", "train.py", line)]
    (finding,) = report["findings"]
    assert finding["message"] == "rank 1 was killed by SIGKILL in backward of step 3"
    assert "rank 0 then" in finding["evidence"][-1]["note"]
    assert report["complete"]


@pytest.mark.slow
@pytest.mark.xdist_group("killed")
def test_a_cut_trace_joined_to_a_whole_one_reads_as_both(killed, tmp_path):
    line = write(tmp_path, "import torch\ntorch.nn.Linear(2, 1)(torch.ones(3))  # here", "other.py")
    tracerec(tmp_path, "run", "--", "python", "other.py")
    cut = (killed[0] / "trace.zst").read_bytes()[:-30]
    (tmp_path / "both.zst").write_bytes(cut + (tmp_path / "trace.zst").read_bytes())
    info, report = (as_json(tmp_path, command, "both.zst") for command in ("info", "analyze"))
    assert [recording["command"][0] for recording in info["recordings"]] == ["torchrun", "python"]
    assert (info["ranks"], info["steps"]) == (2, 3)
    assert ("run/crashed", "other.py", line) in places(report)
    assert not report["complete"]


def test_ctrl_c_is_a_note_and_the_trace_is_readable_meanwhile(tmp_path):
    write(
        tmp_path,
        """
        import time
        import torch

        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        while True:
            optimizer.zero_grad()
            model(torch.randn(3, 2)).square().sum().backward()
            optimizer.step()
            time.sleep(0.01)
        """,
    )
    with start(tmp_path, "run", "--", "python", "train.py", stderr=subprocess.DEVNULL) as run:
        wait_until(lambda: "steps on 1 rank" in tracerec(tmp_path, "info", "trace.zst").stdout)
        run.send_signal(signal.SIGINT)
        assert run.wait(TIMEOUT_SECONDS) == 130
    report = as_json(tmp_path, "analyze")
    assert [(f["rule"], f["severity"]) for f in report["findings"]] == [("run/crashed", "note")]
