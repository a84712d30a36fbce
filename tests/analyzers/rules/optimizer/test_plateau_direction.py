import torch
from harness.expect import notes
from harness.models import fit, trainable
from torch.optim.lr_scheduler import ReduceLROnPlateau

RULE = "optimizer/plateau-direction"


@notes(RULE, 'mode="max"')
def test_an_accuracy_in_the_default_mode():
    model, optimizer = trainable()
    schedule = ReduceLROnPlateau(optimizer, patience=2)
    for epoch in range(8):
        fit(model, optimizer)
        schedule.step(torch.tensor(0.5 + epoch / 20))  # here


@notes(RULE, 'mode="min"')
def test_a_loss_in_the_mode_for_accuracies():
    model, optimizer = trainable()
    schedule = ReduceLROnPlateau(optimizer, "max", patience=2)
    for epoch in range(8):
        fit(model, optimizer)
        schedule.step(2 / (epoch + 1))  # here


def a_loss_that_falls_and_then_rises():
    model, optimizer = trainable()
    schedule = ReduceLROnPlateau(optimizer, patience=1, factor=0.5)
    for epoch in range(12):
        fit(model, optimizer)
        schedule.step(abs(epoch - 3))


def test_a_real_plateau(recorder, tmp_path):
    assert RULE in recorder.call(a_loss_that_falls_and_then_rises, tmp_path).report.passed
