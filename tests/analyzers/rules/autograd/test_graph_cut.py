import torch
from harness.expect import finds, passes
from harness.models import adam, batches, mlp, mse, trainable

RULE = "autograd/graph-cut"


@finds(RULE, "detached", crashes=True)
def test_output_is_detached():
    model = mlp()
    for x, y in batches():
        output = model(x).detach()  # here
        mse(output, y).backward()


@finds(RULE, "NumPy", crashes=True)
def test_loss_goes_through_numpy():
    model = mlp()
    for x, y in batches():
        output = model(x).detach().cpu().numpy()  # here
        mse(torch.from_numpy(output).to(y.device), y).backward()


@finds(RULE, "gradients disabled", crashes=True)
def test_forward_under_no_grad():
    model = mlp()
    for x, y in batches():
        with torch.no_grad():
            output = model(x)  # here
        mse(output, y).backward()


@finds(RULE, "argmax")
def test_requires_grad_hides_a_detached_loss():
    model, optimizer = trainable(outputs=3)
    for x, y in batches():
        optimizer.zero_grad()
        chosen = model(x).argmax(1, keepdim=True)  # here
        mse(chosen.float(), y).requires_grad_().backward()
        optimizer.step()


@finds(RULE, "item()")
def test_losses_are_gathered_in_a_new_tensor():
    model, optimizer = trainable()
    for x, y in batches():
        optimizer.zero_grad()
        parts = [mse(model(x), y).item(), model(x).abs().mean().item()]  # here
        torch.tensor(parts, requires_grad=True).sum().backward()
        optimizer.step()


@finds(RULE, "a term", severity="warning")
def test_one_term_becomes_a_float():
    model, optimizer = trainable()
    for x, y in batches():
        optimizer.zero_grad()
        penalty = model.head.weight.square().sum().item()  # here
        (mse(model(x), y) + 0.1 * penalty).backward()
        optimizer.step()


@finds(RULE, "a term")
def test_one_term_is_computed_from_data():
    model, optimizer = trainable()
    for x, y in batches():
        optimizer.zero_grad()
        penalty = sum(parameter.data.abs().sum() for parameter in model.parameters())  # here
        (mse(model(x), y) + 0.01 * penalty).backward()
        optimizer.step()


@passes(RULE)
def test_targets_and_stop_gradients():
    model, optimizer = trainable()
    for x, y in batches():
        optimizer.zero_grad()
        one, other = model(x), model(x + 0.1)
        with torch.no_grad():
            target = y + 0.9 * model(x.roll(1, 0))
        (mse(one, other.detach()) + mse(other, one.detach()) + mse(one, target)).backward()
        optimizer.step()


@passes(RULE)
def test_straight_through_estimators():
    model, optimizer = trainable()
    for x, y in batches():
        optimizer.zero_grad()
        soft = model(x)
        loss = mse(soft + (soft.round() - soft).detach(), y)
        exact = mse(soft.sign(), y)
        (loss - loss.detach() + exact.detach()).backward()
        optimizer.step()


@passes(RULE)
def test_gan_fakes_and_logging():
    generator, critic = mlp(outputs=4), mlp()
    for_generator, for_critic = adam(generator), adam(critic)
    history = []
    for real, _ in batches():
        fake = generator(real)
        for_critic.zero_grad()
        loss = critic(fake.detach()).mean() - critic(real).mean() + 1.0
        history.append(loss.item())
        loss.backward()
        for_critic.step()
        for_generator.zero_grad()
        (-critic(fake).mean()).backward()
        for_generator.step()


@passes(RULE)
def test_pipeline_boundary():
    first, second = mlp(outputs=4), mlp()
    optimizer = adam(torch.nn.ModuleList([first, second]))
    for x, y in batches():
        optimizer.zero_grad()
        sent = first(x)
        received = sent.detach().requires_grad_()
        mse(second(received), y).backward()
        sent.backward(received.grad)
        optimizer.step()


@finds(RULE, "detached")
def test_penalty_on_detached_weights_comes_first():
    model, optimizer = trainable()
    for x, y in batches():
        penalty = sum(p.detach().square().sum() for p in model.parameters())  # here
        optimizer.zero_grad()
        (mse(model(x), y) + 0.1 * penalty).backward()
        optimizer.step()


@finds(RULE, "create_graph")
def test_gradient_penalty_without_a_graph():
    critic, optimizer = trainable()
    for x, _ in batches():
        probe = (x + 0.1).requires_grad_()
        (slope,) = torch.autograd.grad(critic(probe).sum(), probe)  # here
        optimizer.zero_grad()
        (critic(x).mean() + (slope.norm(dim=1) - 1).square().mean()).backward()
        optimizer.step()


@finds(RULE, "new tensor")
def test_term_is_a_tensor_of_losses():
    model, optimizer = trainable()
    for x, y in batches():
        optimizer.zero_grad()
        extra = torch.tensor([model(x).abs().mean(), model(-x).abs().mean()]).sum()  # here
        (mse(model(x), y) + extra).backward()
        optimizer.step()


@finds(RULE, "did not reach body.weight")
def test_generator_trains_on_a_detached_fake():
    generator, critic = mlp(outputs=4), mlp()
    for_generator, for_critic = adam(generator), adam(critic)
    for real, _ in batches():
        fake = generator(real).detach()  # here
        for_critic.zero_grad()
        (critic(fake).mean() - critic(real).mean()).backward()
        for_critic.step()
        for_generator.zero_grad()
        (-critic(fake).mean()).backward()
        for_generator.step()


@finds(RULE, "item()")
def test_a_term_with_a_weight_that_is_not_round():
    model, optimizer = trainable()
    for x, y in batches():
        optimizer.zero_grad()
        output = model(x)
        size = output.square().mean().item()  # here
        (mse(output, y) + 0.7071067 * size).backward()
        optimizer.step()


@finds(RULE, "requires_grad=False", crashes=True)
def test_a_second_model_that_is_frozen_whole():
    for is_trainable in (True, False):
        model = mlp().requires_grad_(is_trainable)
        optimizer = adam(model)
        for x, y in batches(3):
            optimizer.zero_grad()
            mse(model(x), y).backward()  # here
            optimizer.step()
        model(x).sum().backward()
