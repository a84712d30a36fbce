import time

import pytest
from harness import timed
from harness.expect import notes
from harness.models import loader, mse, trainable
from torch.utils.data import default_collate
from tracerec.analyzers import analyze

RULE = "time/slow-loader"


@notes(RULE, "waiting for batches", "0 workers")
def test_records_are_decoded_in_the_loop():
    def decode(records):
        time.sleep(0.06)
        return default_collate(records)

    model, optimizer = trainable()
    for x, y in loader(45, collate_fn=decode):  # here
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("wait", "severities"),
    [
        (lambda step: 30, ["note"]),
        (lambda step: 160 * (step % 4 == 0), ["note"]),
        (lambda step: 300, ["warning"]),
        (lambda step: 10, []),
        (lambda step: 3000 * (step < 20), []),
    ],
    ids=["steady", "bursts", "large", "modest", "a cold cache"],
)
def test_the_share_of_the_time(tmp_path, wait, severities):
    report = analyze(timed.timed_trace(tmp_path, 400, lambda rank, step: {"data": wait(step)}))
    assert [f.severity.label for f in report.findings if f.rule == RULE] == severities
    assert severities or RULE in report.passed
