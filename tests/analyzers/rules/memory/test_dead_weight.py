import copy

import torch
from harness.devices import DEVICE_TYPE
from harness.expect import finds, notes, passes
from harness.models import batches, fit, mlp, sgd
from torch import nn

RULE = "memory/dead-weight"

MIB = 1 << 18  # float32 elements


def checkpointed(rows):
    model = nn.ModuleList([mlp(), nn.Embedding(rows, MIB).requires_grad_(False)])
    torch.save({"model": model.state_dict(), "average": torch.ones(rows, MIB)}, "saved.pt")
    return model


@finds(RULE, "280 MiB")
def test_checkpoint_is_kept():
    model = checkpointed(140)
    saved = torch.load("saved.pt")  # here
    model.load_state_dict(saved["model"])
    fit(model[0], sgd(model[0]), batches())


@notes(RULE, "20 MiB")
def test_the_rest_of_an_assigned_checkpoint_is_kept():
    model = checkpointed(20)
    saved = torch.load("saved.pt", map_location="cpu")  # here
    model.load_state_dict(saved["model"], assign=True)
    fit(model[0].to(DEVICE_TYPE), sgd(model[0]), batches())


@passes(RULE)
def test_snapshots_of_the_best_weights():
    model = checkpointed(140)
    best = torch.load("saved.pt")["model"]
    model.load_state_dict(best)
    latest = copy.deepcopy(model.state_dict())
    fit(model[0], sgd(model[0]), batches())
    model.load_state_dict(best or latest)
