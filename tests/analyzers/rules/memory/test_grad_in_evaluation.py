import torch
from harness.expect import finds, notes, passes
from harness.models import batches, fit, loader, mlp, mse, trainable

RULE = "memory/grad-in-evaluation"


@finds(RULE, "no_grad", "pile up")
def test_validation_losses_are_added_up():
    model, optimizer = trainable()
    for _ in range(2):
        fit(model.train(), optimizer)
        model.eval()
        sum(mse(model(x), y) for x, y in batches(5)).item()  # here


@finds(RULE)
def test_features_of_a_second_loader_are_collected():
    model, optimizer = trainable()
    fit(model, optimizer, loader())
    torch.cat([model(x) for x, _ in loader()])  # here


@notes(RULE, "nothing uses")
def test_graphs_that_are_freed_at_once():
    model, optimizer = trainable()
    fit(model, optimizer)
    model.eval()
    sum(mse(model(x), y).item() for x, y in batches(5))  # here


@passes(RULE)
def test_saliency():
    model, optimizer = trainable()
    fit(model, optimizer)
    model.eval()
    inputs = [x.requires_grad_() for x, _ in batches(6)]
    torch.autograd.grad(sum(model(x).sum() for x in inputs), inputs)


@passes(RULE)
def test_frozen_network_in_eval_mode_judges_several_crops():
    (model, optimizer), judge = trainable(), mlp(inputs=1).requires_grad_(False).eval()
    for x, y in batches():
        output = model(x)
        scores = sum(judge(crop).sum() for crop in output.chunk(4))
        optimizer.zero_grad()
        (scores + mse(model(-x), y)).backward()
        optimizer.step()
