# /// case
# family = "optimizer"
# fault = "An eval forward stores 0 as the dropout rate, so later training has no dropout."
# source = "https://github.com/NVIDIA/Megatron-LM/pull/411"
# symptom = "silent"
# ranks = 1
# needs = []
# invariant = 7
# ///
import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(35)


class Attention(nn.Module):
    def __init__(self, width: int, rate: float) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, 1)
        self.rate = rate

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if FIXED:
            rate = self.rate if self.training else 0.0
        else:
            if not self.training:
                self.rate = 0.0  # culprit
            rate = self.rate
        q, k, v = self.qkv(x).chunk(3, -1)
        return self.out(F.scaled_dot_product_attention(q, k, v, dropout_p=rate))  # culprit


def error_on(x: torch.Tensor) -> torch.Tensor:
    return F.mse_loss(attention(x), x[..., :1].mean(1, keepdim=True).expand(-1, 6, -1))


attention = Attention(8, 0.3)
optimizer = torch.optim.AdamW(attention.parameters(), lr=0.01)
held_out = torch.randn(64, 6, 8)
for iteration in range(1, 61):
    error_on(torch.randn(16, 6, 8)).backward()
    optimizer.step()
    optimizer.zero_grad()
    if iteration % 15 == 0:
        attention.eval()
        with torch.no_grad():
            score = error_on(held_out).item()
        attention.train()

print("result:", attention.rate, round(score, 5))
