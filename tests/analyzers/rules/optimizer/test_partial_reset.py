import copy

import torch
from harness.expect import finds, passes
from harness.models import adam, fit, mlp, sgd, trainable

RULE = "optimizer/partial-reset"


@finds(RULE, "the state of 6 earlier steps")
def test_trials_that_share_their_moments():
    model, optimizer = trainable(adam)
    initial = copy.deepcopy(model.state_dict())
    for _ in range(3):
        model.load_state_dict(initial)  # here
        fit(model, optimizer)


@finds(RULE, "where it had begun at 0.05")
def test_folds_that_share_a_decayed_rate():
    model, optimizer = trainable()
    initial = copy.deepcopy(model.state_dict())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(2):
        model.load_state_dict(initial)  # here
        fit(model, optimizer)
        schedule.step()


@passes(RULE)
def test_both_are_reset():
    model, optimizer = trainable(adam)
    weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    for _ in range(3):
        optimizer.load_state_dict(state)
        model.load_state_dict(weights)
        fit(model, optimizer)


@passes(RULE)
def test_the_state_is_cleared_by_hand():
    model, optimizer = trainable(adam)
    initial = copy.deepcopy(model.state_dict())
    for _ in range(3):
        model.load_state_dict(initial)
        optimizer.state.clear()
        fit(model, optimizer)


@passes(RULE)
def test_an_optimizer_with_nothing_to_reset():
    optimizer = sgd(model := mlp())
    initial = copy.deepcopy(model.state_dict())
    for _ in range(3):
        model.load_state_dict(initial)
        fit(model, optimizer)


@passes(RULE)
def test_a_rollback_to_the_best_weights():
    model, optimizer = trainable(adam)
    fit(model, optimizer)
    best = copy.deepcopy(model.state_dict())
    fit(model, optimizer)
    model.load_state_dict(best)
    fit(model, optimizer)


@passes(RULE)
def test_the_first_weights_are_only_evaluated():
    model, optimizer = trainable(adam)
    initial = copy.deepcopy(model.state_dict())
    for _ in range(3):
        fit(model, optimizer)
        trained = copy.deepcopy(model.state_dict())
        model.load_state_dict(initial)
        model.load_state_dict(trained)
