import torch
from harness.expect import finds, passes
from harness.models import adam, batches, mlp, mse, sgd, trainable

RULE = "autograd/step-before-backward"


@finds(RULE, "head.weight [1, 8]", "retain_graph", crashes=True)
def test_step_between_two_backward_passes():
    model, optimizer = trainable()
    for x, y in batches():
        output = model(x)
        mse(output, y).backward(retain_graph=True)
        optimizer.step()  # here
        output.abs().mean().backward()


@finds(RULE, "head.weight", "fused", severity="error")
def test_fused_step_raises_nothing():
    model = mlp()
    optimizer = adam(model, fused=True)
    for x, y in batches():
        output = model(x)
        optimizer.zero_grad()
        mse(output, y).backward(retain_graph=True)
        optimizer.step()  # here
        optimizer.zero_grad()
        output.abs().mean().backward()
        optimizer.step()


@finds(RULE, crashes=True)
def test_critic_steps_before_the_generators_backward():
    generator, critic = mlp(outputs=4), mlp()
    for_generator, for_critic = adam(generator), adam(critic, foreach=True)
    for real, _ in batches():
        fake = generator(real)
        generator_loss = -critic(fake).mean()
        critic(fake.detach()).mean().backward()
        for_critic.step()  # here
        generator_loss.backward()
        for_generator.step()


@finds(RULE, step=300)
def test_begins_late_with_an_optimizer_that_writes_through_data():
    class Plain(torch.optim.Optimizer):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data.add_(parameter.grad, alpha=-0.01)

    model = mlp()
    optimizer = Plain(model.parameters(), {})
    for step, (x, y) in enumerate(batches(305)):
        output = model(x)
        optimizer.zero_grad()
        mse(output, y).backward(retain_graph=True)
        optimizer.step()  # here
        if step >= 300:
            optimizer.zero_grad()
            output.abs().mean().backward()
            optimizer.step()


@passes(RULE)
def test_steps_inside_backward_hooks():
    model = mlp()
    optimizers = {p: torch.optim.Adam([p], fused=True) for p in model.parameters()}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(update)
    for x, y in batches():
        mse(model(x), y).backward()


@passes(RULE)
def test_weights_that_the_graph_did_not_save():
    generator, critic = mlp(outputs=4), mlp()
    for_generator, for_critic = sgd(generator), adam(critic, fused=True)
    for real, _ in batches():
        fake = generator(real)
        for_critic.zero_grad()
        critic(fake.detach()).mean().backward()
        for_critic.step()
        for_generator.zero_grad()
        (-critic(fake).mean()).backward()
        for_generator.step()
