"""Real CUDA and NCCL. These start their own processes, since a fork cannot use the device."""

import pytest
import torch
from harness.commands import TORCHRUN, as_json, call, places, tracerec, write

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SETUP = """
    import os
    import torch

    torch.manual_seed(0)
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    layers = torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def loss():
        return model(torch.randn(8, 64, device="cuda")).square().mean()
"""


def diagnose(folder, body, launcher=("python",), *options):
    line = write(folder, SETUP + body)
    tracerec(folder, "run", *options, "--", *launcher, "train.py")
    return line, as_json(folder, "analyze")


def test_recording_changes_nothing_and_never_waits_for_the_device(tmp_path):
    write(
        tmp_path,
        SETUP
        + """
    scaler = torch.amp.GradScaler()
    torch.cuda.set_sync_debug_mode("error")
    for _ in range(20):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            scaled = scaler.scale(loss())
        scaled.backward()
        scaler.step(optimizer)
        scaler.update()
    torch.cuda.set_sync_debug_mode("default")
    print([parameter.tolist() for parameter in model.parameters()])
    """,
    )
    recorded = tracerec(tmp_path, "run", "--", "python", "train.py")
    assert recorded.stdout == call(tmp_path, "python", "train.py", check=True).stdout
    assert len(recorded.stderr.splitlines()) == 1
    assert places(as_json(tmp_path, "analyze")) == []


def test_importing_torch_starts_no_context(tmp_path):
    job = "import torch; torch.nn.Linear(2, 2)(torch.ones(2)); print(torch.cuda.is_initialized())"
    assert tracerec(tmp_path, "run", "--", "python", "-c", job).stdout == "False\n"


def test_late_readings_confirm_a_stale_gradient(tmp_path):
    body = """
    for _ in range(20):
        loss().backward()
        optimizer.step()  # here
    """
    line, report = diagnose(tmp_path, body)
    assert places(report) == [("optimizer/stale-gradient", "train.py", line)]


def test_a_leak_runs_the_device_out_of_memory(tmp_path):
    body = """
    torch.cuda.set_per_process_memory_fraction(0.05)
    size, kept = torch.cuda.mem_get_info()[1] // 4000, []
    while True:
        kept.append(torch.ones(size, device="cuda"))  # here
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    """
    line, report = diagnose(tmp_path, body)
    assert places(report) == [("memory/growth", "train.py", line)]
    assert report["findings"][0]["severity"] == "error"


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_an_nccl_hang(tmp_path):
    body = """
    torch.distributed.init_process_group("nccl")
    model = torch.nn.parallel.DistributedDataParallel(model)
    for step in range(9):
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        if step == 4 and torch.distributed.get_rank() == 0:
            torch.distributed.all_reduce(value.detach())  # here
        value.item()
    """
    line, report = diagnose(tmp_path, body, TORCHRUN, "--timeout=60")
    assert places(report)[0] == ("distributed/collective-mismatch", "train.py", line)
