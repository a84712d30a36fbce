import copy

import torch
from harness.expect import finds, passes
from harness.models import adam, batches, fit, mlp, mse, sgd, trainable
from torch import nn

RULE = "optimizer/orphaned-parameters"


@finds(RULE, "head.weight", severity="error")
def test_head_replaced():
    model = mlp(outputs=3)
    optimizer = torch.optim.Adam(model.parameters())  # here
    model.head = nn.Linear(8, 1)
    fit(model, optimizer)


@finds(RULE, "body.weight")
def test_a_deep_copy_is_trained():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  # here
    fit(model, optimizer)
    best = copy.deepcopy(model)
    fit(best, optimizer)


@finds(RULE, "assign=True")
def test_loaded_with_assign():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())  # here
    model.load_state_dict(mlp().state_dict(), assign=True)
    fit(model, optimizer)


@finds(RULE, "head.0.weight")
def test_layer_rebuilt_inside_a_wrapper_late_in_the_run():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())  # here
    fit(model, optimizer, batches(300))
    model.head = nn.Sequential(nn.Linear(8, 1))
    fit(model, optimizer)


@finds(RULE, "body.weight")
def test_one_weight_resized():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())  # here
    fit(model, optimizer)
    model.body.weight = nn.Parameter(model.body.weight.detach() / 2)
    for x, y in batches():
        model.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()


@passes(RULE)
def test_optimizer_rebuilt_after_the_change():
    model, optimizer = trainable(adam)
    fit(model, optimizer)
    model.head = nn.Linear(8, 1)
    fit(model, adam(model))


@passes(RULE)
def test_frozen_and_idle_parameters_beside_a_teacher():
    student, teacher = nn.ModuleList([mlp(), mlp()]), mlp().eval()
    student[0].body.requires_grad_(False)
    optimizer = sgd(student)
    for x, _ in batches():
        optimizer.zero_grad()
        mse(student[0](x), teacher(x)).backward()
        optimizer.step()


@passes(RULE)
def test_master_weights():
    model = mlp().bfloat16()
    masters = [parameter.detach().float().requires_grad_() for parameter in model.parameters()]
    optimizer = torch.optim.SGD(masters, lr=0.1)
    for master in masters:
        master.grad = torch.zeros_like(master)
    for x, y in batches(20):
        model.zero_grad()
        mse(model(x.bfloat16()).float(), y).backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad.data.copy_(parameter.grad)
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)


@passes(RULE)
def test_optimizer_holds_a_flat_shard():
    model = mlp()
    flat = nn.Parameter(nn.utils.parameters_to_vector(model.parameters()).detach())
    nn.utils.vector_to_parameters(flat.data, model.parameters())
    optimizer = torch.optim.Adam([flat])
    for x, y in batches():
        mse(model(x), y).backward()
        flat.grad = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        model.zero_grad()
        optimizer.step()


@passes(RULE)
def test_pruning_keeps_the_parameter():
    from torch.nn.utils import prune

    model, optimizer = trainable(adam)
    fit(model, optimizer)
    prune.l1_unstructured(model.body, "weight", 0.5)
    fit(model, optimizer)
