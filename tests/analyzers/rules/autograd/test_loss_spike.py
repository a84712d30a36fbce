import torch
import torch.nn.functional as F
from harness.devices import DEVICE_TYPE
from harness.expect import does_not_check, finds, notes, passes
from harness.models import adam, batches, clip, fit, mlp, mse, sgd, trainable
from harness.ranks import on_ranks, replicate
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RULE = "autograd/loss-spike"


def records(bad_index=0, target=0, count=800):
    x, y = torch.randn(count, 4), torch.randn(count, 1)
    y[bad_index] = target
    return TensorDataset(x, y)


@finds(RULE, "rank 1", "401, 403, 405, 407", "it was back after", step=50, severity="warning")
@on_ranks()
def test_one_record_of_one_rank(rank):
    model = replicate(mlp())
    optimizer, data = sgd(model, lr=0.02), records(405, 3e3, 1600)
    for x, y in DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False)):
        optimizer.zero_grad()
        mse(model(x), y).backward()  # here
        optimizer.step()


@notes(RULE, "back after 1 step", "index 333 was in the batches of all 3 spikes")
def test_clipping_absorbs_it_in_each_epoch():
    model, optimizer = trainable()
    data, scaler = records(333, 1e3, 400), torch.amp.GradScaler(DEVICE_TYPE, 4.0)
    loader = DataLoader(data, 8, sampler=(order := list(range(400))))
    for stride in (1, 9, 11):
        order[:] = [(333 + stride * (position - 200)) % 400 for position in range(400)]
        for x, y in loader:
            optimizer.zero_grad()
            scaler.scale(mse(model(x), y)).backward()  # here
            scaler.unscale_(optimizer)
            clip(model)
            scaler.step(optimizer)
            scaler.update()


@notes(RULE, "the learning rate rose from 0.001 to 5", "had not come back")
def test_a_rate_that_jumps():
    model, optimizer = trainable(lambda model: adam(model, lr=1e-3))
    for step, (x, y) in enumerate(batches(70)):
        optimizer.param_groups[0]["lr"] = 5.0 if step >= 60 else 1e-3
        optimizer.zero_grad()
        mse(model(x), y).backward()  # here
        optimizer.step()


@notes(RULE, "weights were loaded", "epoch 3 began")
def test_other_weights_are_loaded_as_an_epoch_begins():
    model, optimizer = trainable(lambda model: sgd(model, lr=0.1))
    data = DataLoader(records(count=200), 8)
    for epoch in range(3):
        if epoch == 2:
            model.load_state_dict(model.state_dict() | {"head.bias": torch.tensor([9.0])})
        for x, y in data:
            optimizer.zero_grad()
            (mse(model(x), y) + 10).backward()  # here
            optimizer.step()


@notes(RULE, "the gradient norm leapt")
def test_only_the_gradient_leaps():
    model, optimizer = trainable()
    for step, (x, y) in enumerate(batches(50)):
        optimizer.zero_grad()
        output = model(x)
        (mse(output, y) + (output - output.detach()).sum() * 1e4 * (step == 40)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # here
        optimizer.step()


@passes(RULE)
def test_a_scale_that_doubles():
    model, optimizer = trainable(lambda model: sgd(model, lr=1e-4))
    scaler = torch.amp.GradScaler(DEVICE_TYPE, 1.0, growth_factor=64, growth_interval=40)
    for x, y in batches(1) * 100:
        optimizer.zero_grad()
        scaler.scale(mse(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()


@passes(RULE)
def test_a_policy_gradient_with_heavy_tailed_returns():
    model, optimizer = trainable(lambda model: adam(model, lr=1e-4), outputs=2)
    for x, _ in batches(800):
        returns = torch.randn(()).mul(1.5).exp() * torch.randn(8)
        optimizer.zero_grad()
        (model(x).log_softmax(1)[:, 0] * returns).sum().backward()
        clip(model)
        optimizer.step()


@passes(RULE)
def test_a_gan():
    maker, critic = mlp(outputs=4), mlp()
    optimizers = adam(maker, lr=0.03), adam(critic, lr=0.03)
    for real, _ in batches(500):
        fake = maker(torch.randn(8, 4))
        optimizers[1].zero_grad()
        (F.softplus(critic(fake.detach())) + F.softplus(-critic(real + 2))).mean().backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        optimizers[0].step()


@passes(RULE)
def test_diffusion_weighted_by_the_noise_level():
    model, optimizer = trainable(adam, outputs=4)
    for x, _ in batches(800):
        level = torch.rand(()) + 1e-3
        optimizer.zero_grad()
        (mse(model(x + level * torch.randn_like(x)), x) / level).backward()
        optimizer.step()


@passes(RULE)
def test_a_new_task_on_another_loader():
    model, optimizer = trainable()
    for scale in (1, 100):
        x, y = records(count=240).tensors
        fit(model, optimizer, DataLoader(TensorDataset(x, y * scale), 8))


@passes(RULE)
def test_fresh_models_on_one_loader():
    x, _ = records(count=400).tensors
    data = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), 8, shuffle=True)
    for _ in range(2):
        model = nn.Linear(4, 1)
        optimizer = sgd(model, lr=0.1)
        for _ in range(4):
            fit(model, optimizer, data)


@notes(RULE, "had not come back")
def test_a_large_term_is_switched_on():
    model, optimizer = trainable()
    for step, (x, y) in enumerate(DataLoader(records(), 8)):
        optimizer.zero_grad()
        (mse(model(x), y) + 200 * (step >= 50)).backward()  # here
        optimizer.step()


@does_not_check(RULE, "more than 16 losses")
def test_a_short_run():
    fit(*trainable())
