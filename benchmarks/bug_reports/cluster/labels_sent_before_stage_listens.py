# /// case
# family = "distributed"
# fault = "Stage 0 blocks sending labels while stage 1 first waits for activations, so both hang."
# source = "https://github.com/tdrussell/diffusion-pipe/issues/409"
# symptom = "hang"
# ranks = 2
# needs = []
# ///
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo", timeout=timedelta(seconds=8))
rank = dist.get_rank()

torch.manual_seed(29)
BATCH, WIDTH = 16, 24
ACTIVATION, LABEL, GRADIENT = 1, 2, 3
clips = torch.randn(192, 10)
loader = DataLoader(TensorDataset(clips, clips.roll(1, 1)), batch_size=BATCH, shuffle=True)
stage = [nn.Sequential(nn.Linear(10, WIDTH), nn.GELU()), nn.Linear(WIDTH, 10)][rank]
opt = torch.optim.Adam(stage.parameters(), lr=0.01)


def first_stage(x: torch.Tensor, y: torch.Tensor) -> None:
    if FIXED:
        pending = dist.isend(y, dst=1, tag=LABEL)
    else:
        dist.send(y, dst=1, tag=LABEL)  # culprit
    hidden = stage(x)
    dist.send(hidden.detach(), dst=1, tag=ACTIVATION)
    if FIXED:
        pending.wait()
    gradient = torch.empty_like(hidden)
    dist.recv(gradient, src=1, tag=GRADIENT)
    hidden.backward(gradient)


def last_stage() -> None:
    hidden, y = torch.empty(BATCH, WIDTH), torch.empty(BATCH, 10)
    dist.recv(hidden, src=0, tag=ACTIVATION)  # culprit
    prediction = stage(hidden.requires_grad_())
    dist.recv(y, src=0, tag=LABEL)
    nn.functional.mse_loss(prediction, y).backward()
    dist.send(hidden.grad, dst=0, tag=GRADIENT)


steps = 0
for _ in range(3):
    batches = iter(loader) if rank == 0 else None
    for _ in range(len(loader)):
        opt.zero_grad()
        if rank == 0:
            first_stage(*next(batches))
        else:
            last_stage()
        opt.step()
        steps += 1
dist.barrier()
if rank == 0:
    print("result: finished", steps, "steps")
dist.destroy_process_group()
time.sleep(0.3)  # let gloo's threads finish before the interpreter exits
