import time

import pytest
from harness import timed
from harness.expect import notes
from harness.models import batches, mse, trainable
from tracerec.analyzers import analyze

RULE = "time/slowing-down"


@notes(RULE, "ever slower", "the job's own code after")
def test_a_log_that_is_written_whole_in_each_step():
    model, optimizer = trainable()
    for step, (x, y) in enumerate(batches(50)):
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()  # here
        time.sleep(step * 0.003)


@pytest.mark.parametrize(
    ("changes", "severities"),
    [
        (lambda step: {"other": step / 2}, ["warning"]),
        (lambda step: {"forward": step / 2}, ["note"]),
        (lambda step: {"other": 200 * (step > 500)}, []),
        (lambda step: {"other": step / 200}, []),
        (lambda step: {"other": 200 - step / 5}, []),
    ],
    ids=["outside the model", "longer inputs", "one stair", "slight", "faster"],
)
def test_the_course_of_the_time(tmp_path, changes, severities):
    report = analyze(timed.timed_trace(tmp_path, 1000, lambda rank, step: changes(step)))
    assert [f.severity.label for f in report.findings if f.rule == RULE] == severities
    assert severities or RULE in report.passed


def test_only_the_rank_that_slows_is_named(tmp_path):
    trace = timed.timed_trace(tmp_path, 500, lambda rank, step: {"other": rank * step / 9}, ranks=2)
    assert [f.ranks for f in analyze(trace).findings if f.rule == RULE] == [[1]]
