"""A captured step reproduces what went wrong in it, and names the op."""

import sys

import pytest
import torch
import torch.nn.functional as F
from harness.captures import LATE_STEP, marked_line
from harness.models import adam, batches, clip, mlp, mse, sgd, trainable
from harness.parallel import shard_fully
from harness.ranks import fsdp_on_cpu, on_ranks, replicate
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, TensorDataset

STEPS = LATE_STEP + 3


def train(model, loss_of, data=None, optimizer=None):
    optimizer = optimizer or sgd(model, lr=0.01)
    for step, (x, y) in enumerate(data or batches(STEPS)):
        optimizer.zero_grad()
        loss_of(step == LATE_STEP, x, y).backward()
        optimizer.step()


def records(spoil):
    x, y = torch.rand(8 * STEPS, 4) + 0.1, torch.randn(8 * STEPS, 1)
    spoil(x[8 * LATE_STEP + 5], y[8 * LATE_STEP + 5])
    return DataLoader(TensorDataset(x, y), 8)


def a_masked_row():
    class Attention(nn.Module):
        def forward(self, x, visible):
            return (x @ x.T).masked_fill(~visible, -torch.inf).softmax(-1) @ x  # here

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.blocks = nn.Linear(4, 4), nn.ModuleList([Attention(), Attention()])

        def forward(self, x, visible):
            causal = torch.ones(8, 8, dtype=torch.bool).tril()
            return self.blocks[1](self.blocks[0](self.first(x), causal), visible).sum(1, True)

    model = Model()
    train(
        model, lambda bad, x, y: mse(model(x, (torch.arange(8) != 3 + 9 * (not bad))[:, None]), y)
    )


def a_logarithm_before_the_model():
    model = mlp()
    data = records(lambda x, y: x.neg_())
    train(model, lambda bad, x, y: mse(model(x.log()), y), data)  # here


def a_root_of_zero():
    model = mlp()

    def loss_of(bad, x, y):
        output = model(x)
        return (output - (output.detach() if bad else y)).square().sum().sqrt()  # here

    train(model, loss_of)


def a_branch_that_where_leaves_out():
    model = mlp()

    def loss_of(bad, x, y):
        output = model(x).square() + 1
        return torch.where(y < 99, output, output / (y - y * bad)).mean()  # here

    train(model, loss_of)


def an_overflow_under_autocast():
    model, optimizer = trainable()
    model.act, scaler = nn.ReLU(), torch.amp.GradScaler("cpu")
    for step, (x, y) in enumerate(batches(STEPS)):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = mse(model(x.sign() * 6.5e4 if step == LATE_STEP else x), y)  # here
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def a_number_that_the_model_keeps():
    class Tempered(nn.Linear):
        temperature = 1.0

        def forward(self, x):
            return super().forward(x) / self.temperature  # here

    model = Tempered(4, 1)

    def loss_of(bad, x, y):
        model.temperature = 0.0 if bad else 1.0
        return mse(model(x), y)

    train(model, loss_of)


def a_nan_that_is_dropped_comes_first():
    model = mlp()

    def loss_of(bad, x, y):
        output = model(x)
        harmless = (-y.abs()).sqrt().nan_to_num()
        return mse(output, y + harmless) * torch.tensor(1.0 - 2 * bad).rsqrt()  # here

    train(model, loss_of)


def the_second_micro_batch():
    model, optimizer = trainable(dropout=0.3, norm=True)
    for step, (x, y) in enumerate(batches(STEPS)):
        optimizer.zero_grad()
        for part in range(3):
            limit = 0.5 + 9 * ((step, part) == (LATE_STEP, 1))
            mse((model(x).sigmoid() * limit).acos(), y).backward()  # here
        optimizer.step()


def the_job_raises_on_its_loss():
    model = mlp()

    def loss_of(bad, x, y):
        loss = mse(model(x), y / (not bad))  # here
        assert loss.isfinite()
        return loss

    train(model, loss_of)


def the_job_exits_on_its_loss():
    model = mlp()

    def loss_of(bad, x, y):
        loss = mse(model(x), y / (not bad))  # here
        return loss if loss.isfinite() else sys.exit(1)

    train(model, loss_of)


def a_token_out_of_range():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 1))
    train(model, lambda bad, x, y: mse(model(torch.arange(8) + 5 * bad), y))  # here


@on_ranks()
def a_gradient_of_one_rank(rank):
    model = replicate(mlp(norm=True))

    def loss_of(bad, x, y):
        return (model(x).square().sum() * (not (bad and rank))).sqrt()  # here

    train(model, loss_of)


@on_ranks()
def shards(rank):
    model = mlp()
    shard_fully(model, init_device_mesh("cpu", (2,)))
    train(model, lambda bad, x, y: mse((model(x).abs() - 9 * bad * rank).log(), y))  # here


@pytest.mark.parametrize(
    ("program", "phase", "op", "module", "rank"),
    [
        (a_masked_row, "forward", "_softmax", "blocks.1", 0),
        (a_logarithm_before_the_model, "forward", "log", "", 0),
        (a_root_of_zero, "backward", "sqrt", "", 0),
        (a_branch_that_where_leaves_out, "backward", "div", "", 0),
        (an_overflow_under_autocast, "forward", "addmm", "body", 0),
        (a_number_that_the_model_keeps, "forward", "div", "", 0),
        (a_nan_that_is_dropped_comes_first, "forward", "rsqrt", "", 0),
        (the_second_micro_batch, "forward", "acos", "", 0),
        (the_job_raises_on_its_loss, "forward", "div", "", 0),
        (the_job_exits_on_its_loss, "forward", "div", "", 0),
        (a_token_out_of_range, "forward", "embedding", "0", 0),
        (a_gradient_of_one_rank, "backward", "sqrt", "", 1),
        pytest.param(shards, "forward", "log", "", 1, marks=fsdp_on_cpu),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_op_is_named(capturer, tmp_path, program, phase, op, module, rank):
    replay = capturer.replay(capturer.record(program, tmp_path))
    assert replay["result"] == "reproduced", replay["reason"]
    origin = replay["origin"]
    assert (replay["rank"], replay["steps"][0]) == (rank, LATE_STEP)
    assert (origin["phase"], origin["op"].split(".")[1], origin["module"]) == (phase, op, module)
    assert origin["location"]["line"] == marked_line(program)


def test_the_inputs_range_and_the_record(capturer, tmp_path):
    origin = capturer.replay(capturer.record(a_logarithm_before_the_model, tmp_path))["origin"]
    (given,) = origin["inputs"]
    assert -1.1 <= given["low"] < 0 < given["high"] <= 1.1
    assert (origin["rows"], origin["indices"]) == ([5], [8 * LATE_STEP + 5])


def a_bad_record():
    model = mlp()
    train(model, lambda bad, x, y: mse(model(x), y), records(lambda x, y: x.fill_(torch.nan)))


def an_update_that_ruins_the_weights():
    model, optimizer = trainable()

    def loss_of(bad, x, y):
        optimizer.param_groups[0]["lr"] = torch.inf if bad else 0.01
        return mse(model(x), y)

    train(model, loss_of, optimizer=optimizer)


@pytest.mark.parametrize(
    ("program", "phase"), [(a_bad_record, "input"), (an_update_that_ruins_the_weights, "weight")]
)
def test_a_value_that_was_bad_already(capturer, tmp_path, program, phase):
    origin = capturer.replay(capturer.record(program, tmp_path))["origin"]
    assert (origin["phase"], origin["op"]) == (phase, None)


def a_wrong_target():
    model = mlp()
    train(model, lambda bad, x, y: mse(model(x), y), records(lambda x, y: y.fill_(500)))


def a_wrong_scale_under_cross_entropy():
    model = nn.Linear(4, 3)
    with torch.no_grad():
        model.bias[0] = 0.5
    data = records(lambda x, y: x.mul_(-1e4 * model.weight[1].detach().sign()))
    train(model, lambda bad, x, y: F.cross_entropy(model(x), torch.ones(8).long()) + 0.1, data)


def a_wrong_target_in_a_sequence():
    model = nn.Linear(1, 1)
    data = records(lambda x, y: y.fill_(500))
    train(
        model, lambda bad, x, y: mse(model(x[..., None]).view(-1), y.expand(8, 4).flatten()), data
    )


@pytest.mark.parametrize(
    "program", [a_wrong_target, a_wrong_target_in_a_sequence, a_wrong_scale_under_cross_entropy]
)
def test_the_row_of_a_spike(capturer, tmp_path, program):
    replay = capturer.replay(capturer.record(program, tmp_path))
    assert replay["result"] == "reproduced", replay["reason"]
    assert [(row["row"], row["index"]) for row in replay["rows"]] == [(5, 8 * LATE_STEP + 5)]
    assert replay["rows"][0]["share"] > 0.95


def a_hook_makes_it():
    model, optimizer = trainable(adam)

    def loss_of(bad, x, y):
        output = model(x)
        output.register_hook(lambda gradient: gradient / (not bad))
        return mse(output, y)

    train(model, loss_of, optimizer=optimizer)


def a_path_that_only_a_closure_tells():
    settings = {"scale": 1.0}

    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) / settings["scale"]

    model = Scaled(4, 1)

    def loss_of(bad, x, y):
        settings["scale"] = 0.0 if bad else 1.0
        return mse(model(x), y)

    train(model, loss_of)


def a_failure_beside_a_harmless_nan():
    model = mlp()

    def loss_of(bad, x, y):
        loss = mse(model(x), y)
        x[x > 99].mean()
        return 1 / 0 if bad else loss

    train(model, loss_of)


@pytest.mark.parametrize(
    ("program", "said"),
    [
        (a_hook_makes_it, "a hook"),
        (a_failure_beside_a_harmless_nan, "ran clean"),
        (a_path_that_only_a_closure_tells, "--capture-step 30"),
    ],
)
def test_what_the_graph_lacks_is_not_called_clean(capturer, tmp_path, program, said):
    replay = capturer.replay(capturer.record(program, tmp_path))
    assert replay["result"] == "not_reproduced"
    assert said in replay["reason"]


def healthy():
    model, optimizer = trainable(adam, dropout=0.2)
    for x, y in batches(200):
        optimizer.zero_grad()
        mse(model(x), y).backward()
        clip(model)
        optimizer.step()


def test_a_healthy_run_saves_nothing(capturer, tmp_path):
    run = capturer.record(healthy, tmp_path)
    assert (run.status, run.stderr) == (0, "")


def gpt2_under_trainer():
    import transformers

    class Weighted(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            weights = inputs.pop("weights")
            return model(**inputs).loss * weights.log().mean()  # here

    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    data = []
    for index, tokens in enumerate(torch.randint(32, (4 * STEPS, 8))):
        mask, weight = (torch.arange(8) < 5 + index % 4).long(), -1.0 if index == 77 else 2.0
        data.append(
            {"input_ids": tokens, "attention_mask": mask, "labels": tokens, "weights": weight}
        )
    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        use_cpu=True,
        save_strategy="no",
        remove_unused_columns=False,
    )
    Weighted(transformers.GPT2LMHeadModel(config), arguments, train_dataset=data).train()


@pytest.mark.libraries
def test_gpt2_under_trainer(capturer_with_libraries, tmp_path):
    run = capturer_with_libraries.record(gpt2_under_trainer, tmp_path)
    origin = capturer_with_libraries.replay(run)["origin"]
    assert (origin["op"], origin["indices"]) == ("aten.log.default", [77])
    assert origin["location"]["line"] == marked_line(gpt2_under_trainer)
    (finding,) = run.errors_and_warnings
    assert ", 77" in finding.evidence[0].note or " 77," in finding.evidence[0].note
