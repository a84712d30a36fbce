import torch
from harness.expect import finds, passes
from harness.models import adam, batches, fit, mlp, mse, trainable
from harness.modes import FunctionalDropout, score
from torch import nn

RULE = "optimizer/train-in-eval-mode"


@finds(RULE, "eval()", count=18, step=6)
def test_train_is_called_only_once():
    model, optimizer = trainable(dropout=0.5)
    model.train()
    for _ in range(4):
        fit(model, optimizer)
        model.eval()  # here
        score(model)


@finds(RULE)
def test_one_part_is_left_in_eval_mode_after_a_probe():
    encoder, head = mlp(outputs=4, norm=True), mlp(dropout=0.2)
    model = nn.Sequential(encoder, head)
    optimizer = adam(model)
    for step, (x, y) in enumerate(batches(20)):
        fit(model, optimizer, [(x, y)])
        if step == 9:
            encoder.eval()  # here
            with torch.inference_mode():
                encoder(x)


@finds(RULE)
def test_validation_with_gradients_enabled():
    model, optimizer = trainable(norm=True)
    for _ in range(3):
        fit(model, optimizer)
        model.eval()  # here
        for x, y in batches(2):
            mse(model(x), y).item()


@passes(RULE)
def test_backbone_kept_in_eval_mode():
    model = nn.Sequential(mlp(outputs=4, norm=True), mlp(dropout=0.2))
    optimizer = adam(model)
    for _ in range(3):
        model.train()
        model[0].eval()
        fit(model, optimizer)
        model.eval()
        score(model)


@passes(RULE)
def test_batch_norm_is_frozen_for_the_last_epochs():
    model, optimizer = trainable(norm=True)
    for epoch in range(6):
        model.train()
        if epoch >= 3:
            model.norm.eval()
        fit(model, optimizer)
        model.eval()
        score(model)


@passes(RULE)
def test_dropout_is_switched_off_for_a_last_phase():
    model, optimizer = trainable(dropout=0.5)
    for epoch in range(6):
        model.train(epoch < 3)
        fit(model, optimizer)
        model.eval()
        score(model)


@passes(RULE)
def test_mode_makes_no_difference():
    model, optimizer = trainable()
    for _ in range(3):
        fit(model, optimizer)
        model.eval()
        score(model)


@finds(RULE)
def test_functional_dropout_is_left_off():
    model = FunctionalDropout(4, 1)
    optimizer = adam(model)
    for _ in range(3):
        fit(model, optimizer)
        model.eval()  # here
        score(model)


@finds(RULE, "trains in eval mode")
def test_a_baseline_score_before_the_first_step():
    def baseline():
        model.eval()  # here
        with torch.no_grad():
            model(batches(1)[0][0])

    model, optimizer = trainable(dropout=0.2)
    baseline()
    fit(model, optimizer)


@passes(RULE)
def test_eval_mode_for_the_whole_run_and_a_baseline_score():
    model, optimizer = trainable(dropout=0.2)
    model.eval()
    with torch.no_grad():
        model(batches(1)[0][0])
    fit(model, optimizer)
