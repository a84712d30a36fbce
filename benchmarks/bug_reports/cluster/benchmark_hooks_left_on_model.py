# /// case
# family = "memory"
# fault = "Each benchmark leaves its recording hooks on, and they keep every later activation."
# source = "https://github.com/NeuroBench/neurobench/issues/184"
# symptom = "silent"
# ranks = 1
# needs = []
# ///
import sys
import weakref

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
torch.manual_seed(59)
probes = weakref.WeakSet()


class Probe:
    def __init__(self, layer: nn.Module) -> None:
        self.outputs: list[torch.Tensor] = []
        self.handle = layer.register_forward_hook(self.record)  # culprit
        probes.add(self)

    def record(self, layer: nn.Module, args: tuple, output: torch.Tensor) -> None:
        self.outputs.append(output.detach().clone())  # culprit


@torch.no_grad()
def sparsity(model: nn.Module, x: torch.Tensor) -> float:
    attached = [Probe(m) for m in model.modules() if isinstance(m, nn.ReLU)]  # culprit
    model.eval()
    model(x)
    model.train()
    share = sum((probe.outputs[0] == 0).float().mean().item() for probe in attached)
    if FIXED:
        for probe in attached:
            probe.handle.remove()
    return share / len(attached)


audio = torch.randn(528, 4, 128)
words = audio.mean(2).argmax(1)
loader = DataLoader(TensorDataset(audio[:512], words[:512]), batch_size=32, shuffle=True)
net = nn.Sequential(
    nn.Conv1d(4, 24, 3, padding=1),
    nn.ReLU(),
    nn.AdaptiveAvgPool1d(1),
    nn.Flatten(),
    nn.Linear(24, 4),
)
opt = torch.optim.Adam(net.parameters(), lr=0.02)
report = []
for _ in range(6):
    for x, y in loader:
        opt.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        opt.step()
    report.append(sparsity(net, audio[512:]))
held = sum(output.nbytes for probe in probes for output in probe.outputs)
print("result:", held // 2**20, "MB of activations held")
