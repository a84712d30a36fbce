import random

import numpy as np
import torch
from harness.expect import does_not_check, finds, passes
from harness.models import batches, fit, trainable

RULE = "sampler/reseeded"


@finds(RULE, "torch's global generator", count=2)
def test_a_fixed_seed_for_evaluation():
    (model, optimizer), data = trainable(dropout=0.3), batches(5)
    for _ in range(4):
        fit(model, optimizer, data)
        torch.manual_seed(0)  # here


@finds(RULE, "torch's global generator")
def test_in_every_step():
    model, optimizer = trainable(dropout=0.3)
    for pair in batches():
        torch.manual_seed(3)  # here
        fit(model, optimizer, [pair])


@finds(RULE, "numpy.random")
def test_numpy_noise():
    (model, optimizer), data = trainable(), batches(5)
    for _ in range(3):
        np.random.seed(1)  # here
        fit(model, optimizer, ((x + np.random.rand(), y) for x, y in data))


@passes(RULE)
def test_the_state_is_restored_or_the_seed_moves_on():
    (model, optimizer), data = trainable(dropout=0.3), batches(5)
    for epoch in range(4):
        random.seed(epoch)
        fit(model, optimizer, ((x + random.random(), y) for x, y in data))
        with torch.random.fork_rng():
            torch.manual_seed(0)
            torch.randn(4)


@passes(RULE)
def test_training_draws_nothing():
    (model, optimizer), data = trainable(), batches(5)
    for _ in range(4):
        torch.manual_seed(0)
        torch.randn(4)
        fit(model, optimizer, data)


@does_not_check(RULE, "no line seeded a generator again")
def test_a_sweep_reuses_its_seed():
    data = batches(5)
    for _ in range(4):
        torch.manual_seed(0)
        fit(*trainable(dropout=0.3), data)


@passes(RULE)
def test_each_trial_resets_the_same_model():
    (model, optimizer), data = trainable(dropout=0.3), batches(5)
    for _ in range(3):
        torch.manual_seed(0)
        model.body.reset_parameters()
        model.head.reset_parameters()
        fit(model, optimizer, data)


@does_not_check(RULE, "only the first 16 seeds")
def test_a_line_repeats_its_seed_only_after_it_is_no_longer_followed():
    model, optimizer = trainable(dropout=0.3)
    for step, pair in enumerate(batches(30)):
        torch.manual_seed(min(step, 20))
        fit(model, optimizer, [pair])
