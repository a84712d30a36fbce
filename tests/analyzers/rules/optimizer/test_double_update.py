import warnings

import torch
from harness.expect import finds, passes
from harness.models import adam, batches, fit, mlp, mse
from torch import nn

RULE = "optimizer/double-update"


@finds(RULE, "body.weight", "two optimizers")
def test_a_trunk_in_both_optimizers():
    model = mlp()
    trunk = adam(model.body)
    whole = torch.optim.SGD(model.parameters(), lr=0.01)  # here
    for x, y in batches():
        model.zero_grad()
        mse(model(x), y).backward()
        trunk.step()
        whole.step()


@finds(RULE, "lists a parameter twice")
def test_a_layer_that_is_listed_twice():
    warnings.simplefilter("ignore")
    model = mlp()
    optimizer = torch.optim.SGD([*model.parameters(), *model.head.parameters()], lr=0.01)  # here
    fit(model, optimizer, batches())


@passes(RULE)
def test_a_shared_trunk_with_a_gradient_for_each_task():
    trunk, heads = nn.Linear(4, 4), [nn.Linear(4, 1), nn.Linear(4, 1)]
    models = [nn.Sequential(trunk, head) for head in heads]
    optimizers = list(map(adam, models))
    for pair in batches():
        for model, optimizer in zip(models, optimizers, strict=True):
            fit(model, optimizer, [pair])


@passes(RULE)
def test_one_loss_for_two_parts():
    model = mlp()
    optimizers = adam(model.body), adam(model.head)
    for x, y in batches():
        model.zero_grad()
        mse(model(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()
