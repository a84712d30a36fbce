"""A two-rank job with one fault. Its traceback ends on a line that is not to blame.

tracerec run -- torchrun --standalone --nproc-per-node 2 examples/two_losses.py
tracerec analyze trace.zst
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
        self.decoder = nn.Linear(4, 16)

    def forward(self, x):
        code = self.encoder(x)
        return self.decoder(code), code


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(256, 16))
    loader = DataLoader(data, batch_size=16, sampler=DistributedSampler(data))
    model = nn.parallel.DistributedDataParallel(Autoencoder())
    optimizer = torch.optim.Adam(model.parameters())

    for (x,) in loader:
        rebuilt, code = model(x)
        reconstruction = nn.functional.mse_loss(rebuilt, x)
        sparsity = code.abs().mean()

        optimizer.zero_grad()
        reconstruction.backward(retain_graph=True)
        optimizer.step()
        sparsity.backward()
        optimizer.step()

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
