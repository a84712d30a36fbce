import json

import pytest
from harness.commands import tracerec, write
from harness.streams import line, trace_bytes
from tracerec.analyzers.diff.compare import compare
from tracerec.analyzers.diff.compared_call import DifferenceKind
from tracerec.replayer.locations import Locator
from tracerec.traces import open_trace
from tracerec.traces.records import events

PROGRAM = """
import torch
from harness import models

def main():
    torch.manual_seed(0)
    data = models.loader(4, shuffle=True, num_workers=0)
    model = models.mlp(dropout=0.1)
    optimizer = models.sgd(model, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    for epoch in range(3):
        for x, y in data:
            optimizer.zero_grad()
            loss = models.mse(model(x), y)
            loss.backward()
            optimizer.step()
        scheduler.step()
"""

RANKS = """
from harness import models
from harness.ranks import on_ranks, replicate

@on_ranks()
def main(rank):
    model = replicate(models.mlp())
    data = models.batches(6)
    models.fit(model, models.sgd(model), data)
"""

RETURN = events.Return()
BACKWARD = events.Backward(10, True, False, False, False, True)


def record(recorder, folder, source, name="train.py"):
    write(folder, source, name)
    return recorder.run(folder / name, "main", folder).path


def compared(good, bad, tolerance=0.0):
    return compare(open_trace(good), open_trace(bad), Locator(), tolerance)


@pytest.fixture(scope="module")
def good(recorder, tmp_path_factory):
    return record(recorder, tmp_path_factory.mktemp("good"), PROGRAM)


@pytest.mark.parametrize(
    "source",
    [
        PROGRAM,
        "\n\n# moved down\n" + PROGRAM,
        PROGRAM.replace("    data =", "    models.loader(0), torch.nn.Identity()\n    data ="),
        PROGRAM.replace("        for x", "        model.train()\n        for x"),
    ],
    ids=["again", "shifted lines", "shifted ids", "a train() that changes nothing"],
)
def test_the_same_training_matches(recorder, tmp_path, good, source):
    comparison = compared(good, record(recorder, tmp_path, source, "renamed.py"))
    assert (comparison.difference, comparison.missing_data, comparison.steps) == (None, [], 12)


@pytest.mark.parametrize(
    ("old", "new", "kind", "step", "source"),
    [
        (
            "optimizer.zero_grad()",
            "epoch or optimizer.zero_grad()",
            DifferenceKind.CALLS,
            4,
            "model(x)",
        ),
        ("gamma=0.5", "gamma=0.1", DifferenceKind.LEARNING_RATE, 4, "scheduler.step()"),
        ("shuffle=True", "shuffle=False", DifferenceKind.DATA, 0, "in data"),
        (
            "    model =",
            "    data.dataset.tensors[1].mul_(2)\n    model =",
            DifferenceKind.DATA,
            0,
            "in data",
        ),
        ("model(x), y", "model(x[:4]), y[:4]", DifferenceKind.SHAPES, 0, "model(x[:4])"),
        (
            "loss.backward()",
            "(loss + (epoch == 2)).backward()",
            DifferenceKind.LOSS,
            8,
            "backward()",
        ),
        ("momentum=0.5", "momentum=0.9", DifferenceKind.WEIGHTS, 1, "optimizer.step()"),
        ("sgd(model,", "sgd(model.head,", DifferenceKind.PARAMETERS, 0, "SGD("),
        ("range(3)", "range(2)", DifferenceKind.ENDING, 8, "scheduler.step()"),
    ],
)
def test_the_first_difference_is_found(recorder, tmp_path, good, old, new, kind, step, source):
    found = compared(good, record(recorder, tmp_path, PROGRAM.replace(old, new))).difference
    assert (found.kind, found.step) == (kind, step)
    assert source in found.bad.site.source


def test_another_seed_is_named(recorder, tmp_path, good):
    source = PROGRAM.replace("    model =", "    torch.manual_seed(1)\n    model =")
    assert "random generator" in compared(good, record(recorder, tmp_path, source)).difference.note


def test_the_rank_that_diverges_first_is_named(recorder, tmp_path):
    changed = RANKS.replace("    models.fit", "    data[3][1].add_(rank)\n    models.fit")
    sources = {"good": RANKS, "again": RANKS, "bad": changed}
    good, again, bad = (record(recorder, tmp_path / name, text) for name, text in sources.items())
    assert (compared(good, again).difference, compared(good, again).ranks) == (None, 2)
    found = compared(good, bad).difference
    assert (found.kind, found.step, found.ranks) == (DifferenceKind.LOSS, 3, (1,))


def test_the_command_reports_and_exits(recorder, tmp_path, good):
    bad = record(recorder, tmp_path, PROGRAM.replace("gamma=0.5", "gamma=0.1"))
    same, different = tracerec(tmp_path, "diff", good, good), tracerec(tmp_path, "diff", good, bad)
    assert (same.returncode, same.stdout) == (0, "The runs match: 12 steps on 1 rank.\n")
    assert different.returncode == 1
    assert different.stdout.startswith("step 4: the runs differ in SGD's learning rate\n")
    document = json.loads(tracerec(tmp_path, "diff", good, bad, "--format", "json").stdout)
    assert (document["match"], document["difference"]["good"]["what"]) == (False, "0.025")
    assert {"name": "scheduler gamma", "good": "0.5", "bad": "0.1"} in document["settings"]


def training(losses, late=False, between=()):
    """If `late`, each loss arrives during the next step, as from a GPU."""
    records, arriving = [*line(10)], []
    for step, loss in enumerate(losses, 1):
        sample = events.Scalar(step if late else 0, events.LOSS, loss)
        records += [BACKWARD, events.Placeholder(step) if late else sample, RETURN, *arriving]
        records += [events.Step(10, 1, False), RETURN, events.StepEnd(step), *between]
        arriving = [sample] if late else []
    return records


def pair(tmp_path, good, bad):
    for name, records in (("good.zst", good), ("bad.zst", bad)):
        (tmp_path / name).write_bytes(trace_bytes(records, per_frame=10))
    return tmp_path / "good.zst", tmp_path / "bad.zst"


def test_an_asynchronous_value_counts_where_it_was_requested(tmp_path):
    losses = [1.0, float("nan"), 3.0, 4.0]
    # The last never arrives, which is no difference either.
    assert compared(*pair(tmp_path, training(losses), training(losses, True))).difference is None
    found = compared(*pair(tmp_path, training(losses), training([*losses[:2], 9.0, 4.0], True)))
    assert (found.difference.step, found.difference.bad.what) == (2, "9.0")


def test_when_a_prefetching_thread_ran_is_no_difference(tmp_path):
    fetch = [events.Thread(1, "prefetch"), events.Batch(10, 1), RETURN, events.Thread(0, "")]
    paths = pair(tmp_path, training([1.0, 2.0]) + fetch * 2, training([1.0, 2.0], between=fetch))
    assert compared(*paths).difference is None


def test_a_tolerance_passes_rounding(tmp_path):
    paths = pair(tmp_path, training([1.0, 2.0]), training([1.000001, 2.1]))
    assert [compared(*paths, tolerance).difference.step for tolerance in (0, 1e-4)] == [0, 1]


@pytest.mark.parametrize("damage", ["cut", "gap"])
def test_what_is_missing_is_no_difference(tmp_path, damage):
    whole = training([1.0] * 30)
    with_gap = [*whole[:50], events.Gap("the ring buffer was full"), *whole[70:]]
    good, bad = pair(tmp_path, whole, with_gap if damage == "gap" else whole)
    if damage == "cut":
        bad.write_bytes(bad.read_bytes()[: bad.stat().st_size // 2])
    result = tracerec(tmp_path, "diff", good, bad)
    assert result.returncode == 2
    assert result.stdout.startswith("No difference in the intact part")
    assert "rank 0 is compared only up to step" in result.stderr


def test_a_gradient_that_goes_missing_late(recorder, tmp_path):
    source = PROGRAM.replace("model(x), y)", "model(x), y); model.head.bias.requires_grad_(WANTED)")
    traces = [
        record(recorder, tmp_path / name, source.replace("WANTED", wanted))
        for name, wanted in (("good", "True"), ("bad", "epoch < 2"))
    ]
    result = tracerec(tmp_path, "diff", *traces)
    assert result.returncode == 1
    assert "step 8" in result.stdout
    assert "how many gradients backward wrote" in result.stdout
