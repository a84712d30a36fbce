"""Failures reproduce at their op, correct programs run clean, and neither is claimed wrongly."""

import json
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness.models import adam, batch, fit, mlp, mse, sgd, trainable
from harness.ranks import on_ranks, replicate
from torch import nn
from torch.utils.checkpoint import checkpoint
from tracerec.cli.commands.execute import execute
from tracerec.replayer.reexecute.interpreter import graph_module
from tracerec.traces.errors import TracerecError
from tracerec.traces.sources.trace import Trace


class RowScaled(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            if weight.dim() > 1:
                weight.sub_(torch.mm(weight.grad, weight.grad.transpose(0, 1)).mean())


def matrix_optimizer(faulty=True):
    model = nn.Sequential(nn.Conv1d(8, 8, 1) if faulty else nn.Tanh(), mlp())
    optimizer = RowScaled(model.parameters(), {})
    for _ in range(10):
        model(batch()[0]).mean().backward()
    optimizer.step()


def early_step(faulty=True, **options):
    model = mlp()
    optimizer = adam(model, **options)
    for _ in range(3):
        output = model(batch()[0])
        first, second = output.mean(), output.square().mean()
        first.backward(retain_graph=True)
        if faulty:
            optimizer.step()
        second.backward()
        optimizer.step()


def early_foreach_step():
    early_step(foreach=True)


def early_fused_step():
    early_step(fused=True)


def residual(faulty=True):
    layer = nn.Linear(4, 4)
    x, _ = batch()
    hidden = layer(x).relu()
    hidden = hidden.add_(x) if faulty else hidden + x
    hidden.sum().backward()


def gather(rank, faulty):
    model = replicate(mlp())
    loss = model(batch()[0]).mean()
    losses = [torch.zeros(()) for _ in range(2)]
    dist.all_gather(losses, loss)
    if not faulty:
        losses[rank] = loss
    torch.stack(losses).mean().backward()


def second_backward(faulty=True):
    loss = mlp()(batch()[0]).mean()
    loss.backward(retain_graph=not faulty)
    loss.backward()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def behind_a_function():
    hidden = nn.Linear(4, 4)(batch()[0]).sigmoid()
    loss = Doubled.apply(hidden).sum()
    hidden.mul_(2)
    loss.backward()


def behind_a_mask():
    hidden = nn.Linear(4, 4)(batch()[0]).sigmoid()
    loss = hidden[hidden > 0.5].sum()
    hidden.mul_(2)
    loss.backward()


gathered = on_ranks()(lambda rank: gather(rank, faulty=True))
gathered_twin = on_ranks()(lambda rank: gather(rank, faulty=False))


def matrix_optimizer_twin():
    matrix_optimizer(faulty=False)


def early_step_twin():
    early_step(faulty=False)


def residual_twin():
    residual(faulty=False)


def second_backward_twin():
    second_backward(faulty=False)


def write_through_data():
    model = mlp()
    loss = model(batch()[0]).mean()
    model.head.weight.data.clamp_(-0.1, 0.1)
    loss.backward()


def gradient_penalty():
    model, x = mlp(), batch()[0].requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    slope.norm().backward()


def frozen_in_turn():
    maker, critic = mlp(outputs=4), mlp()
    for _ in range(2):
        for trained, frozen in ((maker, critic), (critic, maker)):
            trained.requires_grad_(True)
            frozen.requires_grad_(False)
            critic(maker(batch()[0])).mean().backward()


def autocast_and_checkpoints():
    model, optimizer = trainable()
    for reentrant in (True, False):
        with torch.autocast("cpu"):
            loss = checkpoint(model, batch()[0].requires_grad_(), use_reentrant=reentrant).mean()
        loss.backward()
        optimizer.step()


def caught_failure():
    model = mlp()
    with pytest.raises(RuntimeError):
        model(torch.ones(2, 5))
    fit(model, sgd(model))


def bad_label():
    nn.functional.cross_entropy(mlp(outputs=3)(batch(2)[0]), torch.tensor([0, 7]))


def python_error():
    mlp()(batch()[0])
    raise KeyError("label")


def late_failure():
    model, optimizer = trainable()
    fit(model, optimizer, [batch()] * 20 + [(torch.ones(8, 5), torch.ones(8, 1))])


@on_ranks()
def one_rank_fails(rank):
    model = replicate(mlp())
    model(torch.ones(2, 4 + rank)).sum().backward()


def reads_values():
    x, y = batch()
    output = mlp()(x)
    loss = mse(output, y) + output[output.nonzero(as_tuple=True)].sum()
    print(loss.item())
    loss.backward()


@pytest.fixture
def record(recorder, tmp_path):
    return lambda name: recorder.run(__file__, name, tmp_path / name).path


def replay(trace, capsys, export=None, **choice):
    choice = {"rank": None, "step": None, **choice}
    status = execute((trace,), form="json", export=export, run=True, **choice)
    return status, json.loads(capsys.readouterr().out)


def run_script(path):
    with torch.enable_grad():
        runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize(
    ("program", "op", "source", "words"),
    [
        ("matrix_optimizer", "aten.mm.default", "torch.mm", "2D|matrix"),
        ("early_step", "backward", "second.backward", r"\[8, 1\].*is at version"),
        ("early_foreach_step", "backward", "second.backward", r"\[8, 1\].*is at version"),
        ("residual", "backward", "hidden.sum", "output 0 of Relu"),
        ("gathered", "backward", "torch.stack", "does not require grad"),
        ("second_backward", "backward", "loss.backward()", "a second time"),
        ("behind_a_function", "backward", "loss.backward", "output 0 of Sigmoid"),
        ("behind_a_mask", "backward", "loss.backward", "output 0 of Sigmoid"),
    ],
)
def test_a_failure_reproduces(record, capsys, tmp_path, program, op, source, words):
    trace, script = record(program), tmp_path / "repro.py"
    status, report = replay(trace, capsys, script)
    assert (status, report["result"], report["failure"]["op"]) == (1, "reproduced", op)
    assert source in report["failure"]["location"]["source"]
    with pytest.raises(RuntimeError, match=words) as raised:
        run_script(script)
    in_main = next(entry for entry in raised.traceback if entry.name == "main")
    assert script.read_text().splitlines()[in_main.lineno].endswith("# fails here")
    with pytest.raises(RuntimeError, match=words):
        graph_module(Trace([trace]))()
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    "program",
    [
        "matrix_optimizer_twin",
        "early_step_twin",
        "residual_twin",
        "gathered_twin",
        "second_backward_twin",
        "early_fused_step",
        "write_through_data",
        "gradient_penalty",
        "frozen_in_turn",
        "autocast_and_checkpoints",
        "caught_failure",
    ],
)
def test_a_program_that_ran_runs_clean(record, capsys, tmp_path, program):
    status, report = replay(record(program), capsys, tmp_path / "repro.py")
    assert (status, report["result"]) == (0, "clean")
    assert report["backward_passes"] > 0
    run_script(tmp_path / "repro.py")


def test_the_report_names_the_op_that_saved_and_the_op_that_wrote(record, capsys):
    assert execute((record("residual"),), rank=0, step=0, form="text", export=None, run=True) == 1
    text = capsys.readouterr().out
    assert "in the backward of aten.relu.default" in text
    assert "overwritten by aten.add_.Tensor" in text
    assert f"{Path(__file__).name}:" in text


def test_the_rank_that_failed_first_is_chosen(record, capsys):
    trace = record("one_rank_fails")
    status, report = replay(trace, capsys)
    assert (status, report["rank"], report["failure"]["op"]) == (1, 1, "aten.addmm.default")
    with pytest.raises(TracerecError, match="other ranks"):
        replay(trace, capsys, rank=0)


def test_ops_that_read_values_are_counted(record, capsys):
    status, report = replay(record("reads_values"), capsys)
    assert status == 0
    assert report["ops"]["substituted"] == {
        "aten.nonzero.default": 1,
        "aten._local_scalar_dense.default": 1,
    }


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        ("bad_label", "depends on values"),
        ("python_error", "between ops"),
        ("late_failure", "step 20, where no op window was open.*--ops 20:21"),
    ],
)
def test_a_failure_that_cannot_be_shown_is_not_called_clean(
    record, capsys, tmp_path, program, reason
):
    with pytest.raises(TracerecError, match=reason):
        replay(record(program), capsys, tmp_path / "repro.py")
    assert not (tmp_path / "repro.py").exists()


def test_a_window_is_chosen_by_step_and_rank(record, capsys):
    trace = record("late_failure")
    status, report = replay(trace, capsys, step=0)
    assert (status, report["steps"]) == (0, [0, 0])
    assert "raised RuntimeError, which this replay does not show" in report["notes"][0]
    for choice, words in (
        ({"step": 10}, "--ops 10:11"),
        ({"step": 99}, "no step 99"),
        ({"rank": 3}, "no rank 3"),
    ):
        with pytest.raises(TracerecError, match=words):
            replay(trace, capsys, **choice)
