import pytest
import torch
from harness.commands import as_json, places, tracerec, write
from harness.devices import DEVICE_TYPE
from harness.expect import finds, notes, passes
from harness.models import adam, batches, fit, mlp, mse, trainable
from torch.optim.lr_scheduler import CosineAnnealingLR, ExponentialLR, LambdaLR

RULE = "optimizer/partial-resume"


def build(make_schedule=lambda optimizer: CosineAnnealingLR(optimizer, 24)):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    return {"model": model, "optimizer": optimizer, "schedule": make_schedule(optimizer)}


def train_and_save(parts, file="last.pt"):
    for pair in batches(12):
        fit(parts["model"], parts["optimizer"], [pair])
        parts["schedule"].step()
    torch.save({name: part.state_dict() for name, part in parts.items()}, file)


def warm_up(start=0):
    return lambda optimizer: LambdaLR(optimizer, lambda step: min(1, (start + step + 1) / 8))


@finds(RULE, "the Adam's state and schedule start anew")
def test_the_weights_alone():
    train_and_save(build())
    parts = build()
    parts["model"].load_state_dict(torch.load("last.pt")["model"])  # here
    train_and_save(parts)


@finds(RULE, "CosineAnnealingLR starts again")
def test_all_but_the_schedule():
    train_and_save(build())
    parts, saved = build(), torch.load("last.pt")
    parts["model"].load_state_dict(saved["model"])
    parts["optimizer"].load_state_dict(saved["optimizer"])  # here
    train_and_save(parts)


@finds(RULE, "LambdaLR starts again")
def test_a_warm_up_that_runs_twice():
    train_and_save(build(warm_up()))
    parts, saved = build(warm_up()), torch.load("last.pt")
    for name in ("model", "optimizer"):
        parts[name].load_state_dict(saved[name])  # here
    train_and_save(parts)


@finds(RULE, "the loss scale has to be found again")
def test_all_but_the_loss_scale():
    for is_resumed in (False, True):
        (model, optimizer), scaler = trainable(adam), torch.amp.GradScaler(DEVICE_TYPE, 2.0**20)
        if is_resumed:
            saved = torch.load("last.pt")
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])  # here
        for x, y in batches(20):
            optimizer.zero_grad()
            scaler.scale(mse(model(x).half().float(), y)).backward()
            scaler.step(optimizer)
            scaler.update()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")


@notes(RULE, "holds an optimizer's state")
def test_fine_tuning_from_a_whole_checkpoint_with_the_same_settings():
    train_and_save(build())
    model = mlp()
    model.load_state_dict(torch.load("last.pt")["model"])  # here
    fit(model, torch.optim.Adam(model.parameters(), lr=0.01))


@passes(RULE)
def test_fine_tuning_at_another_rate():
    train_and_save(build())
    model = mlp()
    model.load_state_dict(torch.load("last.pt")["model"])
    fit(model, adam(model, lr=0.001))


def resume(parts, *names):
    saved = torch.load("last.pt")
    for name in names:
        parts[name].load_state_dict(saved[name])
    return parts


@passes(RULE)
def test_everything():
    train_and_save(build())
    train_and_save(resume(build(), "model", "optimizer", "schedule"))


@passes(RULE)
def test_a_schedule_that_knows_where_it_starts():
    train_and_save(build(warm_up()))
    train_and_save(resume(build(warm_up(start=12)), "model", "optimizer"))


@passes(RULE)
def test_a_schedule_that_is_caught_up():
    train_and_save(build())
    parts = build()
    for _ in range(12):
        parts["schedule"].step()
    train_and_save(resume(parts, "model", "optimizer"))


@passes(RULE)
def test_a_schedule_that_is_the_same_from_any_step():
    def decay(optimizer):
        return ExponentialLR(optimizer, 0.9)

    train_and_save(build(decay))
    train_and_save(resume(build(decay), "model", "optimizer"))


@pytest.mark.slow
def test_a_checkpoint_of_weights_across_the_traces_of_one_run(tmp_path):
    line = write(
        tmp_path,
        """
        import os
        import torch

        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters())
        if os.path.exists("last.pt"):
            model.load_state_dict(torch.load("last.pt"))  # here
        for step in range(5):
            optimizer.zero_grad()
            model(torch.randn(3, 2)).square().sum().backward()
            optimizer.step()
        torch.save(model.state_dict(), "last.pt")
        """,
    )
    for name in ("first.zst", "second.zst"):
        tracerec(tmp_path, "run", "--run-id=one", "-o", name, "--", "python", "train.py")
    both = as_json(tmp_path, "analyze", "first.zst", "second.zst")
    assert places(both) == [(RULE, "train.py", line)]
    assert as_json(tmp_path, "analyze", "second.zst")["findings"] == []


def a_second_stage_from_the_same_function():
    train_and_save(build())
    train_and_save(resume(build(), "model"), "second.pt")


def test_a_second_stage_in_one_process(recorder, tmp_path):
    assert not recorder.call(a_second_stage_from_the_same_function, tmp_path).errors_and_warnings
