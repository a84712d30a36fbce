# /// case
# family = "memory"
# fault = "A memory report names tensors in a dict keyed by them, so old gradients stay alive."
# source = "https://github.com/Stonesjtu/pytorch_memlab/issues/17"
# symptom = "silent"
# ranks = 1
# needs = []
# ///
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.weak import WeakIdKeyDictionary

FIXED = "--fixed" in sys.argv
torch.manual_seed(61)


class SizeReport:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.labels = WeakIdKeyDictionary() if FIXED else {}  # culprit

    def largest(self) -> str:
        current = []
        for name, weight in self.model.named_parameters():
            self.labels[weight] = name
            self.labels[weight.grad] = name + ".grad"  # culprit
            current += [weight, weight.grad]
        return self.labels[max(current, key=torch.numel)]


spectra = torch.randn(640, 512)
loader = DataLoader(TensorDataset(spectra, spectra[:, :8].argmax(1)), batch_size=16, shuffle=True)
net = nn.Sequential(nn.Linear(512, 768), nn.ReLU(), nn.Linear(768, 8))
opt = torch.optim.SGD(net.parameters(), lr=0.02, momentum=0.9)
report = SizeReport(net)
notes = []
step = 0
for _ in range(4):
    for x, y in loader:
        opt.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        opt.step()
        step += 1
        if step % 4 == 0:
            notes.append(report.largest())  # culprit
print("result:", sum(tensor.nbytes for tensor in report.labels) // 2**20, "MB of tensors alive")
