# /// case
# family = "optimizer"
# fault = "Clipping follows each micro-batch, so it shrinks partial sums again and again."
# source = "https://github.com/facebookresearch/lingua/pull/59"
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
torch.manual_seed(17)


class NextToken(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(20, 16)
        self.rnn = nn.GRU(16, 16, batch_first=True)
        self.out = nn.Linear(16, 20)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.out(self.rnn(self.embed(tokens))[0])


WINDOW = 4
lm = NextToken()
optimizer = torch.optim.SGD(lm.parameters(), lr=1.0, momentum=0.8)
for micro in range(1, 97):
    text = (torch.randint(20, (4, 1)) + 3 * torch.arange(7)) % 20
    loss = F.cross_entropy(lm(text[:, :-1]).transpose(1, 2), text[:, 1:])
    (loss / WINDOW).backward()
    boundary = micro % WINDOW == 0
    if boundary or not FIXED:  # culprit
        nn.utils.clip_grad_norm_(lm.parameters(), 0.1)  # culprit
    if boundary:
        optimizer.step()
        optimizer.zero_grad()

print("result:", round(loss.item(), 4))
