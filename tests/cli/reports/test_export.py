import json
import threading
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from harness.commands import ROOT, tracerec
from torch import nn

TWO_RANKS = ROOT / "traces" / "samples" / "two_losses.zst"


def diverges_and_dies_in_a_forward():
    import os

    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(5):
        optimizer.zero_grad()
        model(torch.full((2, 4), float("nan") if step == 3 else 1.0)).sum().backward()
        optimizer.step()
    thread = threading.Thread(target=model, args=[torch.ones(4)], name="preview")
    thread.start()
    thread.join()
    model.register_forward_pre_hook(lambda *_: os._exit(3))
    model(torch.ones(4))


@pytest.fixture(scope="module")
def run(recorder, tmp_path_factory):
    return recorder.call(diverges_and_dies_in_a_forward, tmp_path_factory.mktemp("export"))


def strictly(text):
    return json.loads(text, parse_constant=pytest.fail)


def timeline(path, *options):
    """The events, and each slice as the names from its track inwards. Checks that they nest."""
    events = strictly(tracerec(ROOT, "export", path, *options).stdout)["traceEvents"]
    stacks, times, slices = defaultdict(list), defaultdict(int), []
    for event in events:
        assert type(event["pid"]) is type(event["tid"]) is int
        stack = stacks[event["tid"]]
        if event["name" if event["ph"] == "M" else "ph"] == "thread_name":
            stack.append(event["args"]["name"])
        elif event["ph"] == "B":
            stack.append(event["name"])
            slices.append(tuple(stack))
        elif event["ph"] == "E":
            stack.pop()
        if "ts" in event:
            assert event["ts"] >= times[event["pid"]]
            times[event["pid"]] = event["ts"]
    assert all(len(stack) == 1 for stack in stacks.values() if stack)
    return events, slices


def test_the_timeline_has_ops_threads_counters_and_the_call_that_never_returned(run):
    events, slices = timeline(run.path)
    assert ("MainThread", "Linear.forward()", "aten.addmm.default") in slices
    assert ("preview", "Linear.forward()") in slices
    assert slices[-1][:2] == ("MainThread", "Linear.forward() (never returned)")
    assert any(event["ph"] == "C" and event["name"] == "loss" for event in events)
    assert any(event.get("name") == "loss is nan" for event in events)


def test_steps_limit_the_timeline_and_counters_carry_over(run):
    events, slices = timeline(run.path, "--steps", "2:4")
    assert [names[1] for names in slices if names[0] == "steps"] == ["step 2", "step 3"]
    assert slices.count(("MainThread", "SGD.step()")) == 2
    assert [e["args"]["value"] for e in events if e.get("name", "").startswith("learning")] == [0.1]


def test_ranks_are_processes():
    for options, expected in ((), ["rank 0", "rank 1"]), (("--rank", 1), ["rank 1"]):
        events, _ = timeline(TWO_RANKS, *options)
        names = [e["args"]["name"][:6] for e in events if e.get("name") == "process_name"]
        assert [name for name in names if name.startswith("rank")] == expected


def test_jsonl_is_strict_and_says_where_and_when(run, tmp_path):
    assert tracerec(tmp_path, "export", run.path, "-o", "all.jsonl").returncode == 0
    records = list(map(strictly, (tmp_path / "all.jsonl").read_text().splitlines()))
    steps = [record for record in records if record["kind"] == "Step"]
    assert [(record["rank"], record["step"]) for record in steps] == [(0, n) for n in range(5)]
    assert steps[0]["location"]["file"].endswith(Path(__file__).name)
    assert "NaN" in [r["fields"]["value"] for r in records if r["kind"] == "Scalar"]


@pytest.mark.parametrize(
    "options", [("--steps", "4:2"), ("--steps", "90:"), ("--rank", 7), ("-o", "trace.zst")]
)
def test_bad_requests_get_one_line_and_the_trace_stays(run, options):
    before = run.path.read_bytes()
    result = tracerec(run.folder, "export", "trace.zst", *options)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "itself failed" not in result.stderr
    assert run.path.read_bytes() == before
