"""`tracerec memory` as a user meets it."""

import json
import sys

import pytest
import torch
from harness.commands import call, tracerec
from harness.ranks import on_ranks, replicate
from harness.streams import line, trace_bytes
from torch import nn
from tracerec.traces.records import definitions, events, ops


@on_ranks()
def uneven_ranks(rank):
    model = replicate(nn.Sequential(nn.Linear(16, 512), nn.Tanh(), nn.Linear(512, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model(torch.randn(100 * (rank + 1), 16)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.fixture(scope="module")
def folder(recorder, tmp_path_factory):
    return recorder.call(uneven_ranks, tmp_path_factory.mktemp("ranks")).folder


def report(folder, *arguments):
    result = tracerec(folder, "memory", "trace.zst", "--format", "json", *arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_each_breakdown_adds_up_to_the_peak(folder):
    found = report(folder, "--batch-size", 1000)
    assert found["predicted"]
    assert found["peak_bytes"] > found["recorded_peak_bytes"]
    assert sum(found["by_category"].values()) == found["peak_bytes"] == max(found["window_bytes"])
    for rows in (found["by_module"], found["by_line"]):
        assert sum(row["bytes"] for row in rows) == found["peak_bytes"]
    assert found["by_line"][0]["source"].startswith("model(torch.randn(")


def test_one_rank_predicts_the_other(folder):
    other = report(folder, "--rank", 1)
    assert (other["rank"], other["batch_size"]) == (1, 200)
    # gloo's threads free DDP's few bucket indices when they get to it.
    predicted = report(folder, "--batch-size", 200)["peak_bytes"]
    assert predicted == pytest.approx(other["peak_bytes"], abs=64)


@pytest.mark.parametrize(
    ("text", "size"), [("80GiB", 80 << 30), ("1.5 mb", 1_500_000), ("2G", 2 << 30)]
)
def test_capacities(folder, text, size):
    assert report(folder, "--capacity", text)["capacity_bytes"] == size


def test_text_labels_its_bounds_and_needs_no_torch(folder):
    program = "import sys; sys.modules['torch'] = None; from tracerec.cli.main import main; main()"
    result = call(
        folder, sys.executable, "-c", program, "memory", "trace.zst", "--capacity", "1GiB"
    )
    assert result.returncode == 0, result.stderr
    for phrase in ("peak: at least", "fits in 1.0 GiB: at most", "--ops 1:3", "not counted"):
        assert phrase in result.stdout


@pytest.mark.parametrize(
    "arguments", [("--capacity", "lots"), ("--capacity", "0"), ("--batch-size", 0), ("--rank", 2)]
)
def test_bad_input_gets_one_line(folder, arguments):
    result = tracerec(folder, "memory", "trace.zst", *arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "itself failed" not in result.stderr


def test_without_a_window_only_the_models_state_is_known(tmp_path):
    records = [events.Step(0, 1, False), events.Return(), events.MemoryUse("cpu", 10, 10, 20)]
    (tmp_path / "trace.zst").write_bytes(trace_bytes(records))
    found = report(tmp_path)
    assert (found["peak_bytes"], found["lower_bound"]) == (40, True)
    refusal = tracerec(tmp_path, "memory", "trace.zst", "--batch-size", 8)
    assert refusal.returncode == 2
    assert "no op window" in refusal.stderr


def test_a_truncated_window_on_a_gpu_with_escape_codes_in_its_text(tmp_path):
    records = [
        *line(7, "x = \x1b[2J"),
        definitions.Operator(1, "aten.mul.Tensor"),
        ops.WindowOpen("--ops", True),
        events.LiveStorage(0, 9000, "cpu", (9000,), "", None),
        events.Forward(7, 0, True, True, 0),
        ops.Tensor(0, 1, 400, (100,), (1,), 0, "float32", "cuda:0"),
        ops.Op(7, 1, "\x1b]0;title", True, (("tensor", 0), 2), (), ((0, ops.NO_GRAD),), ()),
        ops.Tensor(1, 2, 400, (100,), (1,), 0, "float32", "cuda:0"),
        ops.OpResult((1,)),
    ]
    (tmp_path / "trace.zst").write_bytes(trace_bytes(records))
    found = report(tmp_path, "--batch-size", 200)
    assert (found["device"], found["peak_bytes"], found["lower_bound"]) == ("cuda:0", 1600, True)
    text = tracerec(tmp_path, "memory", "trace.zst").stdout
    assert "\\x1b[2J" in text
    assert "\x1b" not in text
