# /// case
# family = "optimizer"
# fault = "Backward calls that craft adversarial inputs add weight gradients to the training step."
# source = "https://github.com/BorealisAI/advertorch/issues/113"
# symptom = "silent"
# ranks = 1
# needs = []
# invariant = 2
# ///
import sys

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
torch.manual_seed(22)


def perturb(
    net: nn.Module, inputs: torch.Tensor, labels: torch.Tensor, radius: float = 0.2, rounds: int = 3
) -> torch.Tensor:
    shift = torch.zeros_like(inputs)
    for _ in range(rounds):
        shift.requires_grad_()
        damage = F.cross_entropy(net(inputs + shift), labels)
        if FIXED:
            (slope,) = torch.autograd.grad(damage, shift)
        else:
            damage.backward()  # culprit
            slope = shift.grad
        shift = (shift.detach() + radius / 2 * slope.sign()).clamp(-radius, radius)
    return inputs + shift


points = torch.randn(192, 8)
classes = (points[:, 0] + points[:, 1] > 0).long()
batches = DataLoader(TensorDataset(points, classes), batch_size=24, shuffle=True)
net = nn.Sequential(nn.Linear(8, 20), nn.ELU(), nn.Linear(20, 2))
sgd = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9, nesterov=True)
for _ in range(5):
    for inputs, labels in batches:
        sgd.zero_grad()  # culprit
        hard = perturb(net, inputs, labels)  # culprit
        loss = F.cross_entropy(net(hard), labels)
        loss.backward()  # culprit
        sgd.step()  # culprit

print("result:", round(net[0].weight.norm().item(), 4))
