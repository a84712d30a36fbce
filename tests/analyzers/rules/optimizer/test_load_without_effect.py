import copy

import torch
from harness.expect import finds, passes
from harness.models import adam, fit, mlp, trainable
from torch import nn

RULE = "optimizer/load-without-effect"


def prefixed(prefix):
    return {prefix + key: value for key, value in mlp().state_dict().items()}


@finds(RULE, "matched no key", "module.body.weight")
def test_keys_from_a_wrapper():
    model = mlp()
    model.load_state_dict(prefixed("module."), strict=False)  # here
    fit(model, adam(model))


@finds(RULE, "0.body.weight", "differ by a prefix")
def test_a_backbone_that_the_model_nests():
    model = nn.Sequential(mlp(), nn.Linear(1, 1))
    saved = {**prefixed(""), "1.weight": torch.ones(1, 1), "1.bias": torch.ones(1)}
    model.load_state_dict(saved, strict=False)  # here
    fit(model, adam(model))


@finds(RULE, "restores nothing", "6 steps later")
def test_best_weights_that_are_no_copy():
    model, optimizer = trainable()
    fit(model, optimizer)
    best = model.state_dict()  # here
    fit(model, optimizer)
    torch.save(model.state_dict(), "last.pt")
    model.load_state_dict(best)


@finds(RULE, "initialized again")
def test_an_initializer_after_the_load():
    model = mlp()
    model.load_state_dict(prefixed(""))  # here
    for layer in (model.body, model.head):
        layer.weight.data.normal_(std=0.1)
        layer.bias.data.zero_()
    fit(model, adam(model))


@passes(RULE)
def test_a_new_head_that_is_initialized_after_the_load():
    model, saved = mlp(), prefixed("")
    model.load_state_dict({k: v for k, v in saved.items() if "head" not in k}, strict=False)
    nn.init.normal_(model.head.weight)
    nn.init.zeros_(model.head.bias)
    fit(model, adam(model))


@passes(RULE)
def test_a_second_try_without_the_prefix():
    model = mlp()
    if model.load_state_dict(prefixed("module."), strict=False).missing_keys:
        model.load_state_dict(prefixed(""))
    fit(model, adam(model))


@passes(RULE)
def test_a_dictionary_that_is_edited_and_loaded_at_once():
    model, optimizer = trainable()
    fit(model, optimizer)
    state = model.state_dict()
    state["head.bias"].mul_(0.5)
    model.load_state_dict(state)
    fit(model, optimizer)


@passes(RULE)
def test_a_target_network_and_a_real_copy():
    model, optimizer = trainable()
    target, latest = mlp().requires_grad_(False), model.state_dict()
    for _ in range(3):
        fit(model, optimizer)
        best = copy.deepcopy(model.state_dict())
        target.load_state_dict(latest)
    fit(model, optimizer)
    model.load_state_dict(best)
