import copy

import torch
from harness.expect import finds, notes, passes
from harness.models import adam, batches, fit, mlp, mse, sgd
from torch import nn

RULE = "optimizer/unoptimized-parameters"


@finds(RULE, "log_variance", "Weighted")
def test_loss_module_with_a_parameter():
    class Weighted(nn.Module):
        def __init__(self):
            super().__init__()
            self.log_variance = nn.Parameter(torch.zeros(()))

        def forward(self, output, y):
            return mse(output, y) * (-self.log_variance).exp() + self.log_variance

    model, criterion = mlp(), Weighted()
    optimizer = torch.optim.Adam(model.parameters())  # here
    for x, y in batches():
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()


@finds(RULE, "weight")
def test_layers_in_a_plain_list():
    class Tower(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = [nn.Linear(4, 4) for _ in range(3)]
            self.head = nn.Linear(4, 1)

        def forward(self, x):
            for layer in self.layers:
                x = layer(x).tanh()
            return self.head(x)

    model = Tower()
    optimizer = torch.optim.Adam(model.parameters())  # here
    fit(model, optimizer)


@finds(RULE, "nn.Parameter of shape [1]")
def test_temperature_outside_any_module():
    model, temperature = mlp(), nn.Parameter(torch.ones(1))
    optimizer = torch.optim.Adam(model.parameters())  # here
    for x, y in batches():
        optimizer.zero_grad()
        mse(model(x) / temperature, y).backward()
        optimizer.step()


@notes(RULE, "supply targets")
def test_teacher():
    student, teacher = mlp(), nn.Linear(4, 1)
    optimizer = torch.optim.Adam(student.parameters())  # here
    for x, _ in batches():
        optimizer.zero_grad()
        mse(student(x), teacher(x)).backward()
        optimizer.step()


@notes(RULE, "loaded")
def test_loaded_backbone():
    model = mlp()
    model.load_state_dict(mlp().state_dict())
    optimizer = torch.optim.Adam(model.head.parameters())  # here
    fit(model, optimizer)


@notes(RULE, "eval mode")
def test_perceptual_loss_in_eval_mode():
    model, judge = mlp(), mlp(inputs=1).eval()
    optimizer = torch.optim.Adam(model.parameters())  # here
    for x, y in batches():
        optimizer.zero_grad()
        mse(judge(model(x)), judge(y)).backward()
        optimizer.step()


@passes(RULE)
def test_hand_written_update():
    model, scale = mlp(), nn.Parameter(torch.ones(1))
    optimizer = sgd(model.body)
    for x, y in batches():
        model.zero_grad()
        mse(model(x) * scale, y).backward()
        optimizer.step()
        with torch.no_grad():
            for parameter in (*model.head.parameters(), scale):
                parameter -= 0.01 * parameter.grad


@passes(RULE)
def test_target_network_that_follows_the_model():
    model = mlp()
    target, optimizer = copy.deepcopy(model), adam(model)
    for x, y in batches():
        optimizer.zero_grad()
        mse(model(x), y + target(x)).backward()
        optimizer.step()
        for slow, fast in zip(target.parameters(), model.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.1)


@passes(RULE)
def test_joins_the_optimizer_later():
    model = mlp()
    optimizer = adam(model.head)
    fit(model, optimizer)
    optimizer.add_param_group({"params": model.body.parameters()})
    fit(model, optimizer)


@finds(RULE, "body.weight")
def test_unfrozen_but_never_added():
    model = mlp()
    model.body.requires_grad_(False)
    optimizer = torch.optim.Adam(p for p in model.parameters() if p.requires_grad)  # here
    for epoch in range(4):
        model.body.requires_grad_(epoch >= 2)
        fit(model.train(), optimizer)
