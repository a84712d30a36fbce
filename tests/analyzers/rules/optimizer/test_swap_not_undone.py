import copy

import torch
from harness.expect import notes, passes
from harness.models import batch, batches, fit, mse, trainable

RULE = "optimizer/swap-not-undone"


@torch.no_grad()
def validate(model):
    x, y = batch()
    mse(model.eval()(x), y).item()
    model.train()


@notes(RULE, "no restore")
def test_an_average_that_stays_in():
    model, optimizer = trainable()
    average = torch.optim.swa_utils.AveragedModel(model)
    for step, (x, y) in enumerate(batches(60), 1):
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()  # here
        average.update_parameters(model)
        if step % 10 == 0:
            model.load_state_dict(average.module.state_dict())
            validate(model)


def swaps_back():
    model, optimizer = trainable()
    other = copy.deepcopy(model.state_dict())
    for _ in range(5):
        fit(model, optimizer, batches(25))
        trained = copy.deepcopy(model.state_dict())
        model.load_state_dict(other)
        validate(model)
        model.load_state_dict(trained)


def clamps_in_each_step():
    model, optimizer = trainable()
    for step, pair in enumerate(batches(80), 1):
        fit(model, optimizer, [pair])
        with torch.no_grad():
            model.head.bias.clamp_(-1, 1)
        if step % 20 == 0:
            validate(model)


def test_other_writes_get_no_note(recorder, tmp_path):
    for program in (swaps_back, clamps_in_each_step):
        report = recorder.call(program, tmp_path / program.__name__).report
        assert (report.findings, RULE in report.passed) == ([], True)


@passes(RULE)
def test_plain_validation():
    model, optimizer = trainable()
    for _ in range(3):
        fit(model, optimizer)
        validate(model)
