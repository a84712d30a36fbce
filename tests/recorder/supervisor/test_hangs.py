import os
import signal
import subprocess
import time

import pytest
from harness.commands import (
    TIMEOUT_SECONDS,
    TORCHRUN,
    as_json,
    call,
    free_port,
    places,
    start,
    tracerec,
    wait_until,
    write,
)


@pytest.mark.slow
def test_a_hung_rank_among_four_on_two_nodes(tmp_path):
    line = write(
        tmp_path,
        """
        import threading
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        torch.manual_seed(dist.get_rank())
        for step in range(9):
            if (dist.get_rank(), step) == (2, 5):
                threading.Event().wait()  # here
            optimizer.zero_grad()
            model(torch.randn(3, 2)).square().sum().backward()
            optimizer.step()
        """,
    )
    launcher = ["torchrun", "--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launcher += [f"--master-port={free_port()}", "--local-addr=127.0.0.1"]
    recorder = ["run", "-o", "traces/{host}-{pid}.zst", "--stall-after=1", "--"]
    nodes = [
        start(
            tmp_path,
            *recorder,
            *launcher,
            f"--node-rank={n}",
            "train.py",
            stderr=subprocess.DEVNULL,
        )
        for n in range(2)
    ]
    try:
        wait_until(lambda: "ranks 0-1, 3 issued" in tracerec(tmp_path, "analyze", "traces").stdout)
    finally:
        for node in nodes:
            node.terminate()
        for node in nodes:
            node.wait(TIMEOUT_SECONDS)
    call(tmp_path, "sh", "-c", "cat traces/*.zst > both.zst", check=True)
    for trace in ("traces", "both.zst"):
        report = as_json(tmp_path, "analyze", trace)
        assert places(report) == [("distributed/collective-mismatch", "train.py", line)]
        assert report["findings"][0]["message"].startswith("rank 2 never arrived at the all_reduce")
        assert report["complete"]
    alone = as_json(tmp_path, "analyze", next((tmp_path / "traces").iterdir()))
    assert not alone["complete"]
    assert "2 of 4 ranks" in alone["warnings"][0]


@pytest.mark.slow
def test_a_timeout_ends_a_job_whose_worker_is_stuck(tmp_path):
    line = write(
        tmp_path,
        """
        import time
        import torch

        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 9

            def __getitem__(self, index):
                time.sleep(1000 * (index == 5))  # here
                return torch.full((2,), float(index))

        model = torch.nn.Linear(2, 1)
        for x in torch.utils.data.DataLoader(Rows(), num_workers=2):
            model(x)
        """,
    )
    result = tracerec(tmp_path, "run", "--timeout=20", "--", "sh", "-c", "python train.py; true")
    assert result.returncode == 124
    assert "no progress for 20 s" in result.stderr.splitlines()[-1]
    report = as_json(tmp_path, "analyze")
    assert places(report) == [("run/stalled", "train.py", line)]
    notes = [evidence["note"] for evidence in report["findings"][0]["evidence"]]
    assert notes[0] == "worker 1 was at this line"
    assert "rank 0 was at this line, in data loading" in notes


def test_a_stall_that_passes_is_no_finding(tmp_path):
    write(
        tmp_path,
        """
        import time
        import torch

        model = torch.nn.Linear(2, 1)
        model(torch.ones(2))
        time.sleep(1.5)
        model(torch.ones(2))
        """,
    )
    assert (
        tracerec(tmp_path, "run", "--stall-after=0.5", "--", "python", "train.py").returncode == 0
    )
    report = as_json(tmp_path, "analyze")
    assert report["findings"] == []
    assert "run/stalled" in report["checks"]["passed"]


@pytest.mark.slow
def test_a_suspended_job_is_not_timed_out(tmp_path):
    write(
        tmp_path,
        """
        import os
        import time
        import torch

        model = torch.nn.Linear(2, 1)
        model(torch.ones(2))
        open("started", "w").close()
        while not os.path.exists("resumed"):
            time.sleep(0.1)
        time.sleep(1)
        model(torch.ones(2))
        """,
    )
    job = start(tmp_path, "run", "--timeout=12", "--", "python", "train.py", start_new_session=True)
    wait_until((tmp_path / "started").exists)
    time.sleep(0.5)
    os.killpg(job.pid, signal.SIGSTOP)
    time.sleep(13)
    (tmp_path / "resumed").touch()
    os.killpg(job.pid, signal.SIGCONT)
    assert job.wait(TIMEOUT_SECONDS) == 0
    assert as_json(tmp_path, "analyze")["findings"] == []


@pytest.mark.slow
def test_an_elastic_restart_is_another_attempt(tmp_path):
    line = write(
        tmp_path,
        """
        import os
        import torch
        import torch.distributed as dist

        attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["RANK"])
        store = "file://" + os.path.abspath(f"store{attempt}")
        dist.init_process_group("gloo", store, rank=rank, world_size=2)
        for step in range(6):
            assert (attempt, rank, step) != ("0", 1, 3)  # here
            dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
        """,
    )
    tracerec(tmp_path, "run", "--", *TORCHRUN, "--max-restarts=2", "train.py")
    assert places(as_json(tmp_path, "analyze")) == [("run/crashed", "train.py", line)]


def test_traces_of_different_runs_are_refused_by_name(tmp_path):
    for name in ("first", "second"):
        tracerec(tmp_path, "run", "-o", f"traces/{name}.zst", "--run-id", name, "--", "true")
    result = tracerec(tmp_path, "analyze", "traces")
    assert result.returncode == 2
    assert "run ids first, second" in result.stderr
