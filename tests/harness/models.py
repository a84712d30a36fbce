"""Small models and data for the tests' programs."""

from collections import OrderedDict

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from harness.devices import IS_HOST


def mlp(inputs=4, outputs=1, dropout=0.0, norm=False):
    layers = OrderedDict(body=nn.Linear(inputs, 8), act=nn.Tanh())
    if norm:
        layers["norm"] = nn.BatchNorm1d(8)
    if dropout:
        layers["drop"] = nn.Dropout(dropout)
    layers["head"] = nn.Linear(8, outputs)
    return nn.Sequential(layers)


def deep(layers=40):
    return nn.Sequential(*[nn.Linear(4, 4) for _ in range(layers)], nn.Linear(4, 1))


def sgd(model, lr=0.05, **options):
    return torch.optim.SGD(model.parameters(), lr=lr, **options)


def adam(model, lr=0.01, **options):
    return torch.optim.Adam(model.parameters(), lr=lr, **options)


def trainable(make_optimizer=sgd, **options):
    model = mlp(**options)
    return model, make_optimizer(model)


def batch(rows=8):
    x = torch.randn(rows, 4)
    return x, x.sum(1, keepdim=True)


def batches(count=12):
    return [batch() for _ in range(count)]


def device_batches(count):
    return [(x.cuda(), y.cuda()) for x, y in batches(count)]


def loader(count=6, **options):
    return DataLoader(TensorDataset(*batch(8 * count)), batch_size=8, **options)


mse = nn.functional.mse_loss


def clip(model, limit=0.1):
    return nn.utils.clip_grad_norm_(model.parameters(), limit)


def fit(model, optimizer, data=None):
    """A correct loop, for programs whose point lies elsewhere."""
    for x, y in batches(6) if data is None else map(_on_default_device, data):
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()


def _on_default_device(pair):
    """A loader's workers stay on the host, wherever the test runs."""
    is_host = IS_HOST or torch.get_default_device().type == "cpu"
    return pair if is_host else [tensor.cuda() for tensor in pair]


def show(model):
    """The weights and the state of the random generator, for a comparison of two runs."""
    tensors = [getattr(t, "_local_tensor", t) for t in model.state_dict().values()]
    print([tensor.tolist() for tensor in tensors], torch.rand((), device=tensors[0].device).item())
