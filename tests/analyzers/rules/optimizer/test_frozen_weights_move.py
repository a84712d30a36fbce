import torch
from harness.expect import does_not_check, finds, passes
from harness.models import adam, batches, fit, mlp, mse, trainable

RULE = "optimizer/frozen-weights-move"


@finds(RULE, "body.weight", "only sets an attribute")
def test_a_flag_on_the_module():
    model = mlp()
    model.body.requires_grad = False
    optimizer = adam(model)
    for x, y in batches():
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()  # here


@finds(RULE, "body.weight", "momentum")
def test_a_layer_that_is_frozen_with_a_zeroed_gradient():
    model, optimizer = trainable(adam)
    for step, (x, y) in enumerate(batches(40)):
        model.body.requires_grad_(step < 5)
        optimizer.zero_grad(set_to_none=False)
        mse(model(x), y).backward()
        optimizer.step()  # here


@passes(RULE)
def test_a_layer_that_is_frozen_later():
    model, optimizer = trainable(adam)
    fit(model, optimizer)
    model.body.requires_grad_(False)
    fit(model, optimizer, batches(40))


@passes(RULE)
def test_a_flag_beside_a_real_freeze():
    model = mlp()
    model.body.requires_grad_(False).requires_grad = False
    fit(model, adam(model), batches(20))


@passes(RULE)
def test_master_weights_that_need_no_gradient():
    model = mlp()
    masters = [weight.detach().clone() for weight in model.parameters()]
    optimizer = torch.optim.Adam(masters)
    for x, y in batches(20):
        mse(model(x), y).backward()
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.grad, weight.grad = weight.grad, None
        optimizer.step()
        for master, weight in zip(masters, model.parameters(), strict=True):
            weight.data.copy_(master)


def networks_that_are_frozen_in_turn():
    parts = (model := mlp()).body, model.head
    optimizers = list(map(adam, parts))
    for x, y in batches(40):
        for part, optimizer in zip(parts, optimizers, strict=True):
            model.requires_grad_(False)
            part.requires_grad_(True)
            optimizer.zero_grad(set_to_none=False)
            mse(model(x), y).backward()
            optimizer.step()


def test_networks_that_are_frozen_in_turn(recorder, tmp_path):
    assert not recorder.call(networks_that_are_frozen_in_turn, tmp_path).errors_and_warnings


@does_not_check(RULE, "no optimizer holds a frozen weight")
def test_nothing_is_frozen():
    fit(*trainable())


def test_a_flag_that_is_left_after_a_real_freeze(recorder, tmp_path):
    assert not recorder.call(frozen_and_thawed, tmp_path).report.findings


def frozen_and_thawed():
    model, optimizer = trainable(adam)
    model.body.requires_grad_(False).requires_grad = False
    fit(model, optimizer)
    model.body.requires_grad_(True)
    fit(model, optimizer, batches(20))
