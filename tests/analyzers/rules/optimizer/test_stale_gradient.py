import pytest
import torch
from harness.expect import finds, passes
from harness.models import adam, batch, batches, deep, mlp, mse, sgd, trainable

RULE = "optimizer/stale-gradient"


@finds(RULE, "body.weight", severity="error", count=11, step=1)
def test_never_cleared():
    model, optimizer = trainable()
    for x, y in batches(12):
        mse(model(x), y).backward()
        optimizer.step()  # here


@finds(RULE)
def test_cleared_once_an_epoch_with_a_fused_optimizer():
    model = mlp()
    optimizer = adam(model, fused=True)
    for _ in range(3):
        optimizer.zero_grad()
        for x, y in batches(4):
            mse(model(x), y).backward()
            optimizer.step()  # here


@finds(RULE, "Sequential.zero_grad()")
def test_clearing_the_model_misses_the_optimizers_other_module():
    model, scale = mlp(), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD([*model.parameters(), *scale.parameters()], lr=0.01)
    for x, y in batches():
        model.zero_grad()
        mse(scale(model(x)), y).backward()
        optimizer.step()  # here


@finds(RULE)
def test_two_steps_on_one_backward():
    model, optimizer = trainable()
    for x, y in batches():
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()
        optimizer.step()  # here


@pytest.mark.slow
@finds(RULE, step=5000)
def test_clearing_stops_at_step_5000():
    model = torch.nn.Linear(4, 1)
    optimizer, (x, y) = sgd(model, lr=1e-4), batch()
    for step in range(5010):
        if step < 5000:
            optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()  # here


@finds(RULE, step=70)
def test_clearing_stops_late_in_a_deep_model():
    model = deep()
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches(80)):
        if step < 70:
            optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()  # here


@finds(RULE)
def test_closure_that_does_not_clear():
    model, optimizer = trainable()
    for x, y in batches():
        optimizer.step(lambda x=x, y=y: mse(model(x), y).backward())  # here


@pytest.mark.libraries
@finds(RULE, "summed_grad", "DPOptimizer", crashes=True)
def test_dp_optimizer_cleared_through_the_model():
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    model = GradSampleModule(mlp())
    optimizer = DPOptimizer(
        sgd(model), noise_multiplier=1.0, max_grad_norm=1.0, expected_batch_size=8
    )
    for x, y in batches():
        mse(model(x), y).backward()
        optimizer.step()
        model.zero_grad()  # here


@passes(RULE)
def test_accumulation():
    model, optimizer = trainable()
    for i, (x, y) in enumerate(batches(), 1):
        mse(model(x), y).backward()
        if i % 3 == 0:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


@passes(RULE)
def test_lbfgs_closure():
    model, (x, y) = mlp(), batch()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4)

    def closure():
        optimizer.zero_grad()
        loss = mse(model(x), y)
        loss.backward()
        return loss

    for _ in range(6):
        optimizer.step(closure)


@passes(RULE)
def test_gradients_assigned_by_hand():
    model, optimizer = trainable()
    for x, y in batches():
        gradients = torch.autograd.grad(mse(model(x), y), model.parameters())
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()


@passes(RULE)
def test_gradients_copied_in_through_data():
    model, optimizer = trainable()
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for x, y in batches(40):
        gradients = torch.autograd.grad(mse(model(x), y), model.parameters())
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad.data.copy_(gradient)
        optimizer.step()


@passes(RULE)
def test_cleared_through_data():
    model, optimizer = trainable()
    for x, y in batches(40):
        mse(model(x), y).backward()
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad.data.zero_()


@passes(RULE)
def test_cleared_by_hand_in_a_deep_model():
    model = deep()
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches(120)):
        mse(model(x), y).backward()
        optimizer.step()
        for parameter in model.parameters():
            if step < 60:
                parameter.grad = None
            else:
                parameter.grad.zero_()


@passes(RULE)
def test_optimizer_that_clears_in_its_own_step():
    class Clearing(torch.optim.SGD):
        def step(self):
            super().step()
            for parameter in self.param_groups[0]["params"]:
                parameter.grad.zero_()

    model = mlp()
    optimizer = Clearing(model.parameters(), lr=0.05)
    for x, y in batches(30):
        mse(model(x), y).backward()
        optimizer.step()


@passes(RULE)
def test_gradients_copied_from_a_second_model():
    (shared, optimizer), local = trainable(), mlp()
    for x, y in batches(20):
        local.load_state_dict(shared.state_dict())
        local.zero_grad()
        mse(local(x), y).backward()
        for ours, theirs in zip(shared.parameters(), local.parameters(), strict=True):
            ours.grad = theirs.grad.clone()
        optimizer.step()


@finds(RULE, "runs its closure several times")
def test_a_closure_that_does_not_clear():
    (x, y), model = batch(), mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)

    def closure():
        (loss := mse(model(x), y)).backward()
        return loss

    for _ in range(3):
        optimizer.zero_grad()
        optimizer.step(closure)  # here


@passes(RULE)
def test_a_closure_that_clears_and_accumulates():
    data, model = batches(3), mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)

    def closure():
        optimizer.zero_grad()
        losses = [mse(model(x), y) for x, y in data]
        for loss in losses:
            loss.backward()
        return sum(losses)

    for _ in range(3):
        optimizer.step(closure)


@finds(RULE, severity="warning")
def test_scaled_by_hand_and_never_cleared():
    model, optimizer = trainable()
    for x, y in batches():
        mse(model(x), y).backward()
        for parameter in model.parameters():
            parameter.grad.div_(2)
        optimizer.step()  # here


@passes(RULE)
def test_momentum_is_kept_in_the_gradient_through_data():
    model, optimizer = trainable(lambda model: torch.optim.SGD(model.parameters(), 0.005))
    for x, y in batches(40):
        mse(model(x), y).backward()
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad.data.mul_(0.9)


@finds(RULE, severity="error")
def test_an_optimizer_of_every_fifth_step_stops_clearing():
    (critic, often), (generator, rarely) = trainable(), trainable(outputs=4)
    for step, (x, y) in enumerate(batches(80)):
        often.zero_grad()
        mse(critic(generator(x).detach()), y).backward()
        often.step()
        if step % 5 == 0:
            if step < 40:
                rarely.zero_grad()
            critic(generator(x)).mean().backward()
            rarely.step()  # here
