import dataclasses
import json

import pytest
import torch
from click.testing import CliRunner
from harness import models
from harness.streams import line, trace_bytes
from tracerec.cli.commands.replay import replay
from tracerec.replayer import state_at
from tracerec.traces import TracerecError, open_trace
from tracerec.traces.records import definitions, events

RETURN = events.Return()


def accumulates():
    model = models.mlp(dropout=0.1)
    model.body.bias.requires_grad_(False)
    optimizer = models.sgd(model.head, lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    data = models.loader(6)
    for _ in range(2):
        for number, (x, y) in enumerate(data):
            models.mse(model(x), y).backward()
            if number % 2:
                models.clip(model.head)
                optimizer.step()
                optimizer.zero_grad()
        scheduler.step()
    model.eval()


@pytest.fixture(scope="module")
def path(recorder, tmp_path_factory):
    return recorder.call(accumulates, tmp_path_factory.mktemp("state")).path


def shown(path, *options):
    return CliRunner().invoke(replay, [str(path), *options], catch_exceptions=False).stdout


def by_name(state):
    return {parameter.name: parameter for parameter in state.parameters}


def test_gradients_name_the_backward_that_wrote_them(path):
    parameters = by_name(state_at(open_trace(path), 4))
    (head,) = parameters["head.weight"].gradient
    assert (head.passes, head.backward.step, head.used_at.step, head.clipped_at.step) == (
        2,
        4,
        4,
        4,
    )
    assert head.backward.site.source.strip() == "models.mse(model(x), y).backward()"
    never_cleared = parameters["body.weight"]
    assert sum(source.passes for source in never_cleared.gradient) == 10
    assert (never_cleared.optimizers, never_cleared.updates) == ((), 0)
    assert (never_cleared.changed, parameters["head.weight"].changed) == (False, True)
    frozen = parameters["body.bias"]
    assert (frozen.requires_grad, frozen.has_grad, frozen.gradient) == (False, False, ())


@pytest.mark.parametrize(("step", "rate", "passes", "position"), [(2, 1, 1, 6), (3, 0.5, 2, 2)])
def test_rates_and_loaders_are_those_of_the_step(path, step, rate, passes, position):
    state = state_at(open_trace(path), step)
    (optimizer,), (loader,) = state.optimizers, state.loaders
    assert (optimizer.learning_rates, optimizer.updates) == ((rate,), step + 1)
    assert (loader.passes, loader.position) == (passes, position)
    assert (state.finished, state.models[0].mode) == (True, "train")
    assert state.memory[0].used > 1 << 20


def test_the_default_is_the_end(path):
    state = state_at(open_trace(path))
    assert (state.step, state.finished, state.models[0].mode) == (6, False, "eval")
    assert not by_name(state)["head.weight"].has_grad
    assert state == state_at(open_trace(path), 6)
    with pytest.raises(dataclasses.FrozenInstanceError):
        state.step = 0


def test_a_step_is_shown_with_its_numbers(path):
    text = shown(path, "--step", "3")
    assert "SGD.step(): lr 0.5" in text
    assert "written by 2 backward passes at" in text
    assert "2 batches taken in epoch 2" in text
    document = json.loads(shown(path, "--step", "3", "--format", "json"))
    assert [(s["first"], s["last"]) for s in document["timelines"][0]["steps"]] == [(3, 3)]
    assert document["state"]["optimizers"][0]["learning_rates"] == [0.5]


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("head.bias", ["head.bias"]),
        ("head", ["head.weight", "head.bias"]),
        ("module.body.weight", ["body.weight"]),
    ],
)
def test_parameters_are_chosen_by_name(path, name, found):
    state = json.loads(shown(path, "--parameter", name, "--format", "json"))["state"]
    assert [parameter["name"] for parameter in state["parameters"]] == found


def test_a_parameter_is_shown_with_its_history(path):
    text = shown(path, "--parameter", "body.weight")
    assert "none holds it" in text
    assert "12 backward passes and 0 updates" in text


def test_a_typo_gets_the_nearest_name(path):
    with pytest.raises(TracerecError, match=r"the nearest name is 'head\.weight'"):
        shown(path, "--parameter", "haed.wieght")


def written(tmp_path, *streams):
    (tmp_path / "trace.zst").write_bytes(trace_bytes(*streams))
    return tmp_path / "trace.zst"


def collective(operation):
    return events.Collective(10, 1, operation, ((4,),), "float32", None, False)


@pytest.mark.parametrize(
    "hang",
    [
        [collective("broadcast")],
        [collective("broadcast"), RETURN, events.Stall(10), events.GroupProgress("0", 2, 1)],
    ],
    ids=["in the call", "on the device"],
)
def test_a_collective_that_never_completed_is_pending(tmp_path, hang):
    group = definitions.ProcessGroup(1, "0", "nccl", (0, 1))
    path = written(tmp_path, [*line(10), group, collective("allreduce"), RETURN, *hang])
    (state,) = state_at(open_trace(path)).groups
    assert (state.issued, [call.operation for call in state.pending]) == (2, ["broadcast"])
    assert "pending: broadcast([4]) at train.py:10" in shown(path, "--rank", "0")


def test_a_loss_that_is_no_number_is_still_json(tmp_path):
    backward = events.Backward(10, True, False, False, False, True)
    path = written(tmp_path, [backward, events.Scalar(0, events.LOSS, float("nan")), RETURN])
    assert json.loads(shown(path, "--step", "0", "--format", "json"))["state"]["loss"] == "nan"


def test_a_step_in_a_gap_is_refused(tmp_path):
    step = [events.Step(10, 1, False), RETURN]
    records = [*step, events.StepEnd(1), events.Gap("full"), *step, events.StepEnd(9)]
    with pytest.raises(TracerecError, match="lies in a part of the trace that is missing"):
        state_at(open_trace(written(tmp_path, records)), 1)
