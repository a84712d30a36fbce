import copy
import itertools

import torch
from harness.devices import DEVICE_TYPE
from harness.expect import does_not_check, finds, notes
from harness.models import adam, batches, clip, fit, mlp, mse, sgd, trainable
from harness.ranks import on_ranks, replicate
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RULE = "autograd/non-finite"


@finds(RULE, "a loss of nan", "body.weight", step=21, on_host=["in the input", "row 0"])
def test_one_bad_sample():
    model, optimizer = trainable(adam)
    for step, (x, y) in enumerate(batches(30)):
        if step == 21:
            x[0, 0] = float("nan")
        optimizer.zero_grad()
        mse(model(x), y).backward()  # here
        optimizer.step()


def records(bad_index, value, count=400):
    x = torch.rand(count, 4) + 0.1
    x[bad_index, 1] = value
    return TensorDataset(x, torch.randn(count, 1))


@finds(RULE, step=40, on_host=["softmax in blocks.2", "row 1"])
def test_a_masked_row_in_one_block():
    class Block(nn.Linear):
        def forward(self, x, visible):
            scores = (super().forward(x) @ x.mT).masked_fill(~visible, -torch.inf)
            return x + scores.softmax(-1) @ x  # here

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Block(4, 4) for _ in range(4))

        def forward(self, x, visible):
            causal = torch.ones(5, 5, dtype=torch.bool).tril()
            for number, block in enumerate(self.blocks):
                x = block(x, causal & visible if number == 2 else causal)
            return x

    model = Model()
    optimizer = sgd(model, lr=1e-3)
    for step in range(44):
        visible = (torch.arange(3) + (step != 40) * 9 != 1)[:, None, None]
        optimizer.zero_grad()
        model(torch.randn(3, 5, 4) / 9, visible).square().mean().backward()  # on a device
        optimizer.step()


@finds(
    RULE, "rank 1", "301, 303", step=37, on_host=["log in 0, on finite inputs", "that order: 301"]
)
@on_ranks()
def test_one_record_of_one_rank_is_negative(rank):
    class Log(nn.Module):
        def forward(self, x):
            return x.log()  # here

    model = replicate(nn.Sequential(Log(), mlp()))
    optimizer, data = sgd(model), records(301, -1)
    for x, y in DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False)):
        optimizer.zero_grad()
        mse(model(x), y).backward()  # on a device
        optimizer.step()


@finds(RULE, "132, 133, 134, 135", step=11, on_host=["in the input", "that order: 133"])
def test_a_bad_record_in_the_first_micro_batch():
    model, optimizer = trainable()
    data = iter(DataLoader(records(133, torch.nan), 4))
    for _ in range(20):
        optimizer.zero_grad()
        for x, y in list(itertools.islice(data, 3)):
            mse(model(x.sqrt()), y).backward()  # here
        optimizer.step()


@finds(RULE, "132, 133, 134, 135", step=11)
def test_a_second_optimizer_and_clears_that_clear_nothing():
    model, _ = trainable()
    optimizer, idle = sgd(model), sgd(mlp())
    for number, (x, y) in enumerate(DataLoader(records(133, torch.nan), 4), 1):
        mse(model(x), y).backward()  # here
        idle.zero_grad()
        if number % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()


@finds(RULE, "132, 133, 134, 135", step=33)
def test_validation_between_the_draw_and_the_forward():
    model, optimizer = trainable()
    held_out = DataLoader(records(0, 1, count=8), 4)
    for step, (x, y) in enumerate(DataLoader(records(133, torch.nan, count=160), 4)):
        with torch.no_grad():
            [model(inputs) for inputs, _ in (held_out if step % 3 == 0 else ())]
        optimizer.zero_grad()
        mse(model(x), y).backward()  # here
        optimizer.step()


@finds(RULE, step=21, on_host=["in the input of sub"])
def test_a_bad_target_that_no_op_saves():
    model, optimizer = trainable()
    for step, (x, y) in enumerate(batches(25)):
        y[0] = torch.nan if step == 21 else 0
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()  # here
        optimizer.step()


@finds(RULE, "came from batches 34 to 35", "133", step=33)
def test_a_prefetcher_leaves_two_candidates():
    model, optimizer = trainable()
    for (x, y), _ in itertools.pairwise(DataLoader(records(133, torch.inf), 4)):
        optimizer.zero_grad()
        mse(model(x * 0), y).backward()  # here
        optimizer.step()


@finds(RULE, step=30, on_host=["at log", "zero or negative"])
def test_an_entropy_of_a_zero_probability():
    model, optimizer = trainable(outputs=3)
    for step, (x, _) in enumerate(batches(34)):
        chances = (model(x) + torch.tensor([0, 0, 1e3 * (step == 30)])).softmax(1)
        logarithms = chances.log()  # here
        optimizer.zero_grad()
        (chances * logarithms).sum().backward()  # on a device
        optimizer.step()


@finds(RULE, "in the update", "eps", step=0)
def test_an_eps_that_half_precision_rounds_to_zero():
    model = mlp().half()
    optimizer = adam(model)
    for x, y in batches(4):
        optimizer.zero_grad()
        (mse(model(x.half()).float(), y) / 1000).backward()
        clip(model)
        optimizer.step()  # here


@finds(RULE, "as training diverged", "lower the learning rate", step=10)
def test_a_rate_that_is_far_too_high():
    """The loss overflows in step 10, and the weights in step 20, between two samples."""
    model = nn.Linear(4, 1)
    optimizer = sgd(model, lr=30)
    for x, y in batches(40):
        optimizer.zero_grad()
        mse(model(x), y).backward()  # here
        optimizer.step()


@finds(RULE, "on one of the ranks", "rank 0 was batch 21", "rank 1 was batch 21", step=20)
@on_ranks()
def test_a_gradient_of_one_rank(rank):
    model = replicate(mlp())
    optimizer, data = sgd(model), records(0, 1)
    for step, (x, _) in enumerate(DataLoader(data, 4, sampler=DistributedSampler(data))):
        optimizer.zero_grad()
        (model(x).square().sum() * ((step, rank) != (20, 1))).sqrt().backward()  # here
        clip(model)
        optimizer.step()


@finds(RULE, "finite loss", "sqrt", step=10)
def test_gradient_of_sqrt_at_zero():
    model, optimizer = trainable()
    for step, (x, y) in enumerate(batches(20)):
        output = model(x)
        target = output.detach() if step == 10 else y
        optimizer.zero_grad()
        (output - target).square().sum().sqrt().backward()  # here
        optimizer.step()


@finds(RULE, "in backward", step=11)
def test_clipping_spreads_it_at_the_last_step():
    model, optimizer = trainable()
    for step, (x, y) in enumerate(batches(12)):
        optimizer.zero_grad()
        output = model(x)
        (mse(output, y) + (output - output.detach() + (step != 11)).sqrt().sum()).backward()  # here
        clip(model)
        optimizer.step()


@notes(RULE, "kept from the weights")
def test_scaler_skips_the_overflow():
    model, optimizer = trainable(lambda model: adam(model, fused=True))
    scaler = torch.amp.GradScaler(DEVICE_TYPE)
    for step, (x, y) in enumerate(batches()):
        optimizer.zero_grad()
        scaler.scale(mse(model(x), y.log() if step == 5 else y)).backward()  # here
        scaler.step(optimizer)
        scaler.update()


@notes(RULE, "kept from the weights")
def test_guard_skips_the_step():
    model, optimizer = trainable()
    for step, (x, y) in enumerate(batches()):
        optimizer.zero_grad()
        target = y / torch.tensor(step % 2)  # here
        mse(model(x), target).backward()  # on a device
        if clip(model).isfinite():
            optimizer.step()


@notes(RULE, "went back")
def test_learning_rate_search_diverges_and_restores():
    model, optimizer = trainable()
    saved = copy.deepcopy(model.state_dict())
    for power, (x, y) in enumerate(batches(20)):
        optimizer.param_groups[0]["lr"] = 10.0**power
        optimizer.zero_grad()
        mse(model(x), y).backward()  # here
        optimizer.step()
    model.load_state_dict(saved)
    fit(model, adam(model))


@does_not_check(RULE, "the last losses were not read")
def test_a_loss_that_is_no_scalar_and_a_model_that_is_freed():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches(20):
        optimizer.zero_grad()
        (model(x) - y).square().backward(torch.full_like(y, 0.1))
        optimizer.step()
