# /// case
# family = "optimizer"
# fault = "Gradients are cleared outside the L-BFGS closure, so its evaluations add up."
# source = "https://github.com/skorch-dev/skorch/issues/636"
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
torch.manual_seed(20)


class CountRegression:
    def __init__(self, inputs: int) -> None:
        self.net = nn.Linear(inputs, 1)
        self.solver = torch.optim.LBFGS(self.net.parameters(), lr=0.2, max_iter=4)

    def objective(self, x: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        return F.huber_loss(self.net(x).squeeze(1), counts.log1p())

    def partial_fit(self, x: torch.Tensor, counts: torch.Tensor) -> None:
        def evaluate() -> torch.Tensor:
            if FIXED:
                self.solver.zero_grad()
            loss = self.objective(x, counts)
            loss.backward()  # culprit
            return loss

        if not FIXED:
            self.solver.zero_grad()  # culprit
        self.solver.step(evaluate)  # culprit


exposure = torch.randn(200, 6)
claims = torch.poisson((1 + 0.4 * exposure[:, 0] - 0.3 * exposure[:, 1]).exp())
regression = CountRegression(6)
for _ in range(8):
    regression.partial_fit(exposure, claims)

with torch.no_grad():
    print("result:", round(regression.objective(exposure, claims).item(), 5))
