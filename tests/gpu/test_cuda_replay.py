"""Windows that were recorded on a GPU replay on meta tensors, and account for its memory."""

import pytest
import torch
from harness import devices
from harness.commands import as_json, tracerec
from harness.models import adam
from harness.runner import ProgramRunner
from torch import nn

# A GPU needs tensors that are large beside its libraries' workspaces.
SIDE, LENGTH = (12, 2) if devices.IS_STAND_IN else (96, 1024)


def train(model, loss_of, **options):
    optimizer = adam(model.cuda(), **options)
    for step in range(4):
        torch.cuda.reset_peak_memory_stats()
        optimizer.zero_grad()
        loss_of().backward()
        optimizer.step()
        if step == 2:
            print(torch.cuda.max_memory_allocated())


def convolutional():
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 8, 3))
    train(model, lambda: model(torch.randn(64, 3, SIDE, SIDE, device="cuda")).mean(), foreach=True)


def recurrent():
    model = nn.LSTM(32, 64, 2, dropout=0.1)
    train(model, lambda: model(torch.randn(20, 16, 32, device="cuda"))[0].mean())


def attention():
    model = nn.TransformerEncoderLayer(512, 8, batch_first=True)

    @torch.autocast("cuda", torch.bfloat16)
    def loss_of():
        return model(torch.randn(48, LENGTH, 512, device="cuda")).float().square().mean()

    train(model, loss_of, fused=True)


@pytest.fixture(scope="module")
def in_full(tmp_path_factory):
    with ProgramRunner(tmp_path_factory.mktemp("journals"), full_window=(2, 3)) as recorder:
        yield recorder


@pytest.mark.parametrize("program", [convolutional, recurrent, attention])
def test_a_full_step_executes_without_the_device(in_full, tmp_path, program):
    run = in_full.call(program, tmp_path)
    assert run.status == 0, run.stderr
    result = tracerec(
        tmp_path, "replay", "trace.zst", "--execute", env={"CUDA_VISIBLE_DEVICES": ""}
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_peak_is_the_allocators(in_full, tmp_path):
    """The allocator also counts cuBLAS's workspaces, which are no tensors."""
    allocated = int(in_full.call(attention, tmp_path).stdout)
    assert as_json(tmp_path, "memory")["peak_bytes"] == pytest.approx(allocated, rel=0.1)
