# /// case
# family = "optimizer"
# fault = "A direct optimizer step follows the scaler's step, so each gradient is applied twice."
# source = "https://github.com/IAHispano/Applio/pull/860"
# symptom = "silent"
# ranks = 1
# needs = []
# invariant = 2
# ///
import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(21)

vocoder = nn.Sequential(
    nn.Conv1d(1, 6, 5, padding=2), nn.LeakyReLU(0.1), nn.Conv1d(6, 1, 3, padding=1)
)
optim = torch.optim.AdamW(vocoder.parameters(), lr=4e-3, betas=(0.8, 0.99))
scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
clock = torch.linspace(0, 12, 40)


def run_epoch() -> float:
    total = 0.0
    for _ in range(12):
        wave = torch.sin(clock + 6 * torch.rand(8, 1, 1))
        loss = F.l1_loss(vocoder(wave + 0.3 * torch.randn_like(wave)), wave)
        optim.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optim)  # culprit
        scaler.update()
        if not FIXED:
            optim.step()  # culprit
        total += loss.item()
    return total / 12


curve = [run_epoch() for _ in range(4)]
print("result:", round(curve[-1], 4))
