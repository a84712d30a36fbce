import itertools

import pytest
import torch
from harness.commands import as_json, tracerec, write
from harness.models import adam, batch, clip, mlp, mse
from harness.recorder_internals import call_with
from torch.utils.data import DataLoader, TensorDataset


def job(
    seed, dropout=0.1, scale=1, precision="highest", clipped_epochs=9, decay=0.9, validates=True
):
    torch.manual_seed(seed)
    torch.set_float32_matmul_precision(precision)
    model = mlp(dropout=dropout)
    model.offset = torch.rand(()).item()
    optimizer = adam(model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: decay**epoch)
    data = DataLoader(TensorDataset(*batch(160)), 8, shuffle=True)
    for epoch in range(5):
        model.train()
        for x, y in data:
            optimizer.zero_grad()
            for _ in range(1 + (torch.rand(()) < 0.2)):  # a path that depends on the seed
                (loss := mse(model(x * scale), y)).backward()
            if epoch < clipped_epochs:
                clip(model, 1.0)
            if loss > 3:
                torch.nn.utils.clip_grad_value_(model.parameters(), 5)
            optimizer.step()
        scheduler.step()
        model.eval()
        with torch.no_grad():
            validates and model(batch()[0])


@pytest.fixture
def record(recorder, tmp_path):
    numbers = itertools.count()
    return lambda *settings: call_with(recorder, job, tmp_path / str(next(numbers)), *settings).path


def differences(good, bad):
    found = as_json(good.parent, "diff", good, bad, "--any-seed")["differences"]
    return [(each["kind"], each["what"], each["good"], each["bad"]) for each in found]


@pytest.mark.slow
def test_ten_pairs_that_differ_only_by_seed(record):
    for good, bad in itertools.combinations(map(record, range(5)), 2):
        result = tracerec(good.parent, "diff", good, bad, "--any-seed")
        assert result.returncode == 0, result.stdout
    assert "--any-seed" in tracerec(good.parent, "diff", good, bad).stdout


def test_four_changes_at_once(record):
    found = differences(record(0), record(1, 0.5, 255, "medium", 1))
    assert ("model", "Dropout's p in model.drop", "0.1", "0.5") in found
    assert ("flag", "float32_matmul_precision", "highest", "medium") in found
    assert ("calls", "calls of clip_grad_norm_(1) in each step, from step 20", "1", "0") in found
    assert {kind for kind, *_ in found} - {"loss"} == {"model", "flag", "calls", "inputs"}


def test_a_schedule_and_a_validation_that_is_dropped(record):
    found = differences(record(0), record(1, 0.1, 1, "highest", 9, 0.8, False))
    assert [what for _, what, *_ in found] == [
        "the learning rate, from step 20",
        "calls of Sequential.forward() in eval mode, without grad in 4 steps, from step 20",
    ]


SCRIPT = """
    import torch
    {}
    torch.manual_seed({})
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(8):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).{}().mean().backward()
        optimizer.step()
"""


def test_the_lines_of_the_code(tmp_path, recorder):
    def record(name, *edits):
        write(tmp_path, SCRIPT.format(*edits))
        return recorder.run(tmp_path / "train.py", None, tmp_path / name).path

    good, seeded = record("a", "", 1, "square"), record("b", "\n    # moved down", 2, "square")
    assert differences(good, seeded) == []
    ((kind, _, before, after),) = differences(good, record("c", "", 2, "abs"))
    assert (kind, "square" in before, "abs" in after) == ("code", True, True)
