import random
import time

import pytest
from harness import timed
from harness.expect import notes
from harness.models import loader, mlp, mse, sgd
from harness.ranks import on_ranks, replicate
from torch.utils.data import DataLoader, DistributedSampler, default_collate
from tracerec.analyzers import analyze

RULE = "time/slow-rank"


@notes(RULE, "rank 1 comes", "data loading")
@on_ranks()
def test_slow_storage_on_one_rank(rank):
    def collate(records):
        time.sleep(0.08 * rank)
        return default_collate(records)

    model, data = replicate(mlp()), loader(80).dataset
    optimizer = sgd(model)
    for x, y in DataLoader(data, 8, sampler=DistributedSampler(data), collate_fn=collate):  # here
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()


def report_of(folder, changes, steps=400, **options):
    report = analyze(timed.timed_trace(folder, steps, changes, ranks=3, **options))
    return report, [finding for finding in report.findings if finding.rule.startswith("time/")]


@pytest.mark.parametrize("skew", [0, 5000, -5000])
@pytest.mark.parametrize(
    ("phase", "line", "said"),
    [
        ("data", timed.BATCH, "data loading"),
        ("forward", timed.FORWARD, "the forward"),
        ("other", timed.FORWARD, "the job's own code after"),
        ("backward", timed.BACKWARD, "the backward"),
    ],
)
def test_the_phase_and_its_line(tmp_path, phase, line, said, skew):
    _, (finding,) = report_of(tmp_path, lambda rank, step: rank == 2 and {phase: 40}, skew=skew)
    assert (finding.rule, finding.severity.label, finding.location.line) == (RULE, "note", line)
    assert finding.message.startswith("rank 2 comes")
    assert said in finding.message


@pytest.mark.parametrize(("device", "severity"), [("cpu", "warning"), ("cuda:0", "note")])
def test_a_large_and_steady_loss(tmp_path, device, severity):
    _, (finding,) = report_of(
        tmp_path, lambda rank, step: rank == 1 and {"data": 200}, device=device
    )
    assert (finding.rule, finding.severity.label) == (RULE, severity)


@pytest.mark.parametrize(
    "changes",
    [
        lambda rank, step: {"forward": random.Random(3 * step + rank).uniform(4, 90)},
        lambda rank, step: rank == 0 and step % 16 == 0 and {"other": 900},
        lambda rank, step: rank == 0 and {"other": 3},
    ],
    ids=["noise", "checkpoints", "logging"],
)
def test_no_rank_is_always_late(tmp_path, changes):
    report, found = report_of(tmp_path, changes)
    assert (found, RULE in report.passed) == ([], True)


def test_a_host_that_waits_for_its_device_proves_nothing(tmp_path):
    report, found = report_of(
        tmp_path, lambda rank, step: not rank and {"other": 90}, device="cuda"
    )
    assert found == []
    assert "host's times" in report.not_checked[RULE]
