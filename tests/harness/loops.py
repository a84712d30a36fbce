"""Training loops of many shapes, long enough for their plans to be cached."""

import contextlib
import itertools
import os

import torch
import torch.distributed as dist
from torch import nn

from harness.models import adam, batch, clip, deep, loader, mlp, mse, sgd, trainable


class Wrapper(torch.optim.Optimizer):
    """Like accelerate's, it skips `Optimizer.__init__` and forwards everything."""

    def __init__(self, inner):
        self.inner = inner

    @property
    def param_groups(self):
        return self.inner.param_groups

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def step(self, closure=None):
        self.inner.step(closure)


def join_group():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{os.path.abspath('store')}", rank=0, world_size=1)


def epochs_with_accumulation():
    model, data = mlp(dropout=0.1), loader(20, shuffle=True)
    optimizer = adam(model)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 80)
    for _ in range(8):
        model.train()
        for number, (x, y) in enumerate(data):
            mse(model(x), y).backward()
            if number % 2:
                clip(model)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
        with torch.no_grad():
            for x, _ in data:
                model.eval()(x)


def occasional_changes():
    """Each change is something that a cached plan must not assume to stay the same."""
    models = deep(), mlp(dropout=0.1)
    optimizers = [sgd(model, lr=1e-3) for model in models]
    extra = nn.Parameter(torch.ones(1))
    for step in range(110):
        if step == 75:
            models[1].drop.training = False
        if step in (35, 40):
            models[1].drop.p = 0.1 * (step == 40)
        if step == 85:
            optimizers[1].add_param_group({"params": [extra], "lr": torch.tensor(0.1)})
        for model, optimizer in zip(models, optimizers, strict=True):
            x, y = batch(800 if step == 45 else 8)
            optimizer.zero_grad(set_to_none=step != 50)
            with torch.set_grad_enabled(step != 95):
                loss = mse(model(x) * extra, y)
            with contextlib.suppress(RuntimeError):
                loss.to(torch.float64 if step == 90 else torch.float32).backward(None, step == 55)
            clipped = list(model.parameters())[step == 100 :]
            nn.utils.clip_grad_norm_(clipped, 0.5 if step == 60 else 1.0)
            if step == 65:
                optimizer.param_groups[0]["lr"] = 1e-4
            if step == 70:
                models[1].head.bias.grad = None
            optimizer.step((lambda: None) if step == 105 else None)
        with contextlib.suppress(RuntimeError):
            models[1](torch.ones(5 if step == 80 else 4))


def scaled_and_wrapped():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", growth_interval=7)
    optimizer = Wrapper(sgd(model, momentum=0.9, nesterov=True, foreach=True, lr=1e-3))
    for step in range(80):
        x, y = batch()
        model.zero_grad()
        scaler.scale(mse(model(x), y / (step != 60))).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_value_(model.parameters(), 1e30)
        scaler.step(optimizer)
        scaler.update()


def closures():
    model, (x, y) = mlp(), batch()
    optimizer = adam(model)

    def closure():
        optimizer.zero_grad()
        (loss := mse(model(x), y)).backward()
        return loss

    for _ in range(60):
        optimizer.step(closure)


def distributed():
    join_group()
    model = nn.parallel.DistributedDataParallel(mlp())
    optimizer = sgd(model)
    for step in range(140):
        x, y = batch()
        with model.no_sync() if step % 2 == 0 else contextlib.nullcontext():
            mse(model(x), y).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
        work = dist.all_reduce(torch.ones(2 if step == 120 else 1), async_op=step == 125)
        assert work is None or work.wait()
    dist.destroy_process_group()


LOOPS = {
    loop.__name__: loop
    for loop in (
        epochs_with_accumulation,
        occasional_changes,
        scaled_and_wrapped,
        closures,
        distributed,
    )
}


def steady_loops():
    """Yield names, each with a function that takes one more step of a loop."""
    (model, optimizer), (x, y) = trainable(), batch()
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    data, scaler = iter(loader(100)), torch.amp.GradScaler("cpu")

    def plain():
        x, y = next(data)
        optimizer.zero_grad()
        mse(model(x), y).backward()
        clip(model)
        optimizer.step()
        schedule.step()

    def scaled():
        optimizer.zero_grad()
        scaler.scale(mse(model(x), y)).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()

    def backward(model=model, optimizer=optimizer):
        optimizer.zero_grad()
        mse(model(x), y).backward()

    def step(model, optimizer):
        backward(model, optimizer)
        optimizer.step()

    wrapper, pairs = Wrapper(optimizer), [trainable(), trainable()]
    yield "plain", plain
    yield "scaler", scaled
    yield "closure", lambda: optimizer.step(backward)
    yield "wrapped", lambda: step(model, wrapper)
    yield "two optimizers", lambda: list(itertools.starmap(step, pairs))
    join_group()
    replicated = nn.parallel.DistributedDataParallel(model)
    yield "distributed", lambda: (step(replicated, optimizer), dist.all_reduce(x.sum()))
    dist.destroy_process_group()
