import torch
from harness.expect import finds, notes, passes
from harness.models import adam, batches, clip, mlp, mse, trainable
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

RULE = "optimizer/clip-misplaced"


@finds(RULE, "after the step")
def test_after_the_step():
    model, optimizer = trainable()
    for x, y in batches():
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()
        clip_grad_norm_(model.parameters(), 0.1)  # here


@finds(RULE, "before backward")
def test_before_backward():
    model, optimizer = trainable(adam)
    for x, y in batches():
        optimizer.zero_grad(set_to_none=False)
        loss = mse(model(x), y)
        clip_grad_norm_(model.parameters(), 0.1)  # here
        loss.backward()
        optimizer.step()


@finds(RULE, "clip_grad_value_")
def test_by_value_after_the_step():
    model, optimizer = trainable()
    for x, y in batches():
        mse(model(x), y).backward()
        optimizer.step()
        clip_grad_value_(model.parameters(), 0.1)  # here
        optimizer.zero_grad()


@finds(RULE, "no tensors")
def test_exhausted_generator():
    model = mlp()
    parameters = model.parameters()
    optimizer = torch.optim.Adam(parameters)
    for x, y in batches():
        optimizer.zero_grad()
        mse(model(x), y).backward()
        clip_grad_norm_(parameters, 0.1)  # here
        optimizer.step()


@finds(RULE, "last micro-batch")
def test_before_the_last_micro_batch():
    model, optimizer = trainable()
    for i, (x, y) in enumerate(batches(), 1):
        clip_grad_norm_(model.parameters(), 0.1)  # here
        mse(model(x), y).backward()
        if i % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()


@notes(RULE, "each micro-batch")
def test_after_each_micro_batch():
    model, optimizer = trainable()
    for i, (x, y) in enumerate(batches(), 1):
        mse(model(x), y).backward()
        clip_grad_norm_(model.parameters(), 1000)  # here
        if i % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()


@passes(RULE)
def test_measuring_with_no_limit():
    model, optimizer = trainable()
    for x, y in batches():
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()
        clip(model, float("inf"))


@passes(RULE)
def test_skipped_batches():
    model, optimizer = trainable()
    for i, (x, y) in enumerate(batches(30)):
        optimizer.zero_grad()
        mse(model(x), y * 1000 if i % 5 < 3 else y).backward()
        if clip(model) < 50:
            optimizer.step()


@passes(RULE)
def test_one_clip_covers_two_networks_that_step_in_turn():
    both = torch.nn.ModuleList([mlp(outputs=4), mlp()])
    first, second = adam(both[0]), adam(both[1])
    for x, y in batches():
        both.zero_grad()
        both[1](both[0](x)).mean().backward()
        clip(both)
        first.step()
        both.zero_grad()
        mse(both[1](x), y).backward()
        second.step()


@finds(RULE, "each micro-batch")
def test_partial_sums_that_exceed_the_limit():
    model, optimizer = trainable()
    for i, (x, y) in enumerate(batches(), 1):
        mse(model(x), y).backward()
        clip_grad_norm_(model.parameters(), 0.1)  # here
        if i % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()


def diverges_unclipped():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(spent := model.parameters(), lr=2.0)
    for x, y in batches(30):
        optimizer.zero_grad()
        mse(model(x), y).backward()
        clip_grad_norm_(spent, 0.1)
        optimizer.step()


def test_the_missing_clip_comes_before_the_nan(recorder, tmp_path):
    findings = recorder.call(diverges_unclipped, tmp_path).report.findings
    assert [finding.rule for finding in findings] == [RULE, "autograd/non-finite"]
