import torch
from harness.expect import finds, passes
from harness.models import adam, sgd
from torch import nn

RULE = "memory/spike"

MIB = 1 << 18  # float32 elements


class Attention(nn.Linear):
    def forward(self, x):
        return (super().forward(x) @ x.mT).softmax(-1).square().mean()


@finds(RULE, "[4000, 4]", "[40, 4]", step=7)
def test_one_long_sequence():
    model = Attention(4, 4)
    optimizer = sgd(model)
    for step in range(12):
        optimizer.zero_grad()
        model(torch.randn(4000 if step == 7 else 40, 4)).backward()  # here
        optimizer.step()


@finds(RULE, "[2000000, 4]", "allocate", severity="error", crashes=True)
def test_one_long_sequence_does_not_fit():
    model = Attention(4, 4)
    optimizer = sgd(model)
    for step in range(12):
        optimizer.zero_grad()
        model(torch.randn(2_000_000 if step == 7 else 40, 4)).backward()  # here
        optimizer.step()


@passes(RULE)
def test_optimizer_state_and_a_curriculum():
    model, table = Attention(4, 4), nn.Embedding(30, MIB)
    optimizer = adam(nn.ModuleList([model, table]))
    for step in range(9):
        optimizer.zero_grad()
        (model(torch.randn(4000 if step >= 6 else 40, 4)) + table.weight[0, 0]).backward()
        optimizer.step()
