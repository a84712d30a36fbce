# /// case
# family = "optimizer"
# fault = "An initializer called after weight norm fills a temporary, not the real weights."
# source = "https://github.com/pytorch/pytorch/issues/180968"
# symptom = "silent"
# ranks = 1
# needs = []
# invariant = 3
# ///
import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(23)


def normed_conv(channels: int, dilation: int) -> nn.Module:
    conv = nn.Conv1d(channels, channels, 3, padding=dilation, dilation=dilation)
    if FIXED:
        nn.init.normal_(conv.weight, std=0.01)
    conv = nn.utils.parametrizations.weight_norm(conv)  # culprit
    if not FIXED:
        nn.init.normal_(conv.weight, std=0.01)  # culprit
    return conv


class DilatedStack(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.ModuleList(normed_conv(4, d) for d in (1, 2, 4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for conv in self.convs:
            x = x + conv(torch.tanh(x))
        return x


stack = DilatedStack()
optimizer = torch.optim.NAdam(stack.parameters(), lr=2e-3)
for _ in range(40):
    signal = torch.randn(8, 4, 20)
    loss = F.mse_loss(stack(signal), signal + 0.1 * signal.roll(1, 2))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

print("result:", round(loss.item(), 4))
