import torch
from harness import parallel
from harness.devices import DEVICE_TYPE
from harness.expect import does_not_check, finds, passes
from harness.models import adam, batches, fit, mlp, mse, sgd, trainable
from harness.ranks import fsdp_on_cpu, on_ranks

RULE = "optimizer/step-without-gradient"


@finds(RULE, "backward() was not called", severity="error", count=12)
def test_no_backward():
    model, optimizer = trainable()
    for x, y in batches(12):
        optimizer.zero_grad()
        mse(model(x), y)
        optimizer.step()  # here


@finds(RULE, "no backward reached")
def test_one_of_two_networks_has_no_backward():
    actor, critic = mlp(), mlp()
    for_actor, for_critic = adam(actor), adam(critic)
    for x, y in batches():
        losses = mse(actor(x), y), mse(critic(x), y)
        for_actor.zero_grad()
        for_critic.zero_grad()
        losses[0].backward()
        for_actor.step()
        for_critic.step()  # here


@finds(RULE, step=20)
def test_backward_stops_for_good():
    model, optimizer = trainable()
    for step, (x, y) in enumerate(batches(40)):
        optimizer.zero_grad()
        loss = mse(model(x), y)
        if step < 20:
            loss.backward()
        optimizer.step()  # here


@finds(RULE, "previous batch")
def test_step_comes_first():
    model, optimizer = trainable()
    for x, y in batches():
        optimizer.step()  # here
        optimizer.zero_grad()
        mse(model(x), y).backward()


@passes(RULE)
def test_scaler_skips_steps():
    model, optimizer = trainable()
    scaler = torch.amp.GradScaler(DEVICE_TYPE, init_scale=2.0**127)
    for x, y in batches(20):
        optimizer.zero_grad()
        scaler.scale(mse(model(x), 1000 * y)).backward()
        scaler.step(optimizer)
        scaler.update()


@passes(RULE)
def test_frozen_group():
    body, head = mlp(outputs=4), mlp()
    optimizers = [sgd(body), sgd(head)]
    for step, (x, y) in enumerate(batches(30)):
        body.requires_grad_(step < 10)
        mse(head(body(x)), y).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@passes(RULE)
def test_single_warm_up_step():
    model, optimizer = trainable()
    optimizer.zero_grad()
    optimizer.step()
    fit(model, optimizer)


@passes(RULE)
def test_steps_wait_for_a_buffer_to_fill():
    model, optimizer = trainable()
    for step, (x, y) in enumerate(batches(20)):
        optimizer.zero_grad()
        if step >= 10:
            mse(model(x), y).backward()
        optimizer.step()


@does_not_check(RULE, "no gradient was written")
def test_optimizer_that_needs_no_gradient():
    class RandomSearch(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.add_(torch.randn_like(parameter), alpha=0.01)

    model = mlp()
    optimizer = RandomSearch(model.parameters(), {})
    for x, _ in batches():
        model(x)
        optimizer.step()


@finds(RULE, "head.weight", "they are all frozen")
def test_the_optimizer_holds_only_what_is_frozen():
    model = mlp()
    optimizer = adam(model.head.requires_grad_(False))
    for x, y in batches():
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()  # here


@fsdp_on_cpu
@finds(RULE, "no gradient reached the shards", step=3)
@on_ranks()
def test_gradient_sync_is_left_off(rank):
    job = parallel.fsdp2(0.01)
    for step, (x, y) in enumerate(batches()):
        job.model.set_requires_gradient_sync(step < 3)
        job.backward(x + rank, y)
        job.optimizer.step()  # here
        job.optimizer.zero_grad()
