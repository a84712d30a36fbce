import torch
from harness.expect import does_not_check, finds, notes, passes
from harness.models import adam, batch, batches, clip, deep, mlp, mse, sgd, trainable

RULE = "optimizer/discarded-gradient"


@finds(RULE, "SGD.zero_grad()", "12 backward passes")
def test_cleared_on_every_micro_batch():
    model, optimizer = trainable()
    for i, (x, y) in enumerate(batches(16), 1):
        optimizer.zero_grad()  # here
        mse(model(x), y).backward()
        clip(model)
        if i % 4 == 0:
            optimizer.step()


@finds(RULE)
def test_accumulation_off_by_one():
    model, optimizer = trainable()
    for i, (x, y) in enumerate(batches(24)):
        if i % 4 == 0:
            model.zero_grad(set_to_none=False)  # here
        mse(model(x), y).backward()
        if i % 4 == 0:
            optimizer.step()


@finds(RULE, "found no gradients")
def test_cleared_between_backward_and_step():
    model, optimizer = trainable()
    for x, y in batches():
        mse(model(x), y).backward()
        optimizer.zero_grad()  # here
        optimizer.step()


@finds(RULE)
def test_first_of_two_losses_is_cleared():
    model, optimizer = trainable()
    for x, y in batches():
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.zero_grad()  # here
        mse(model(-x), -y).backward()
        optimizer.step()


@finds(RULE)
def test_begins_late_in_a_deep_model():
    model = deep()
    optimizer = sgd(model)
    for i, (x, y) in enumerate(batches(150)):
        optimizer.zero_grad()  # here
        mse(model(x), y).backward()
        if i < 100 or i % 2:
            optimizer.step()


@finds(RULE, "never called")
def test_no_step_at_all():
    model, optimizer = trainable()
    for x, y in batches():
        optimizer.zero_grad()
        mse(model(x), y).backward()  # here


@finds(RULE, "Adam.step() was never called")
def test_second_optimizer_is_never_stepped():
    encoder, decoder = mlp(outputs=4), mlp()
    first, second = sgd(encoder), adam(decoder)
    for x, y in batches():
        first.zero_grad()
        second.zero_grad()
        mse(decoder(encoder(x)), y).backward()  # here
        first.step()


@finds(RULE, "never called")
def test_accumulation_longer_than_the_run():
    model, optimizer = trainable()
    for i, (x, y) in enumerate(batches(), 1):
        mse(model(x), y).backward()  # here
        if i % 64 == 0:
            optimizer.step()
            optimizer.zero_grad()


@notes(RULE)
def test_remainder_dropped_at_each_epoch():
    model, optimizer = trainable()
    for _ in range(5):
        model.train()
        optimizer.zero_grad()  # here
        for i, (x, y) in enumerate(batches(10), 1):
            mse(model(x), y).backward()
            if i % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()


@passes(RULE)
def test_sharpness_aware_from_one_line():
    model, optimizer = trainable()
    for x, y in batches():
        for ascending in (True, False):
            optimizer.zero_grad()
            mse(model(x), y).backward()
            with torch.no_grad():
                if ascending:
                    offsets = [0.01 * parameter.grad for parameter in model.parameters()]
                for parameter, offset in zip(model.parameters(), offsets, strict=True):
                    parameter.add_(offset if ascending else -offset)
        optimizer.step()


@passes(RULE)
def test_lbfgs_line_search():
    model, (x, y) = mlp(), batch()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=5, line_search_fn="strong_wolfe")

    def closure():
        model.zero_grad()
        loss = mse(model(x), y)
        loss.backward()
        return loss

    for _ in range(8):
        optimizer.step(closure)


@passes(RULE)
def test_bad_batches_are_skipped():
    model, optimizer = trainable()
    for i, (x, y) in enumerate(batches(40)):
        optimizer.zero_grad()
        loss = mse(model(x), y * 100 if i % 3 == 0 else y)
        loss.backward()
        if loss.item() < 1000:
            optimizer.step()


@passes(RULE)
def test_gan_leftovers():
    generator, critic = mlp(outputs=4), mlp()
    for_generator, for_critic = adam(generator), adam(critic)
    for real, _ in batches():
        (-critic(generator(real)).mean()).backward()
        for_critic.zero_grad()
        for_generator.step()
        (critic(generator(real)).mean() - critic(real).mean()).backward()
        for_generator.zero_grad()
        for_critic.step()
        for_critic.zero_grad()


@passes(RULE)
def test_gradient_statistics():
    model, optimizer = trainable()
    norms = []
    for x, y in batches():
        model(x).abs().mean().backward()
        norms.append(clip(model, float("inf")))
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()


@passes(RULE)
def test_gradients_kept_for_later():
    model, optimizer = trainable()
    kept = []
    for x, y in batches():
        model(x).abs().mean().backward()
        kept.append([parameter.grad for parameter in model.parameters()])
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()


@passes(RULE)
def test_adversarial_example_from_a_backward():
    model, optimizer = trainable()
    for x, y in batches():
        x.requires_grad_()
        mse(model(x), y).backward()
        optimizer.zero_grad()
        mse(model((x + 0.1 * x.grad.sign()).detach()), y).backward()
        optimizer.step()


@passes(RULE)
def test_warm_up_passes():
    model, optimizer = trainable()
    for x, y in batches(10):
        mse(model(x), y).backward()
        optimizer.zero_grad()
    for x, y in batches():
        mse(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()


@does_not_check(RULE, "no optimizer stepped")
def test_hand_written_update():
    model, optimizer = trainable()
    for x, y in batches():
        optimizer.zero_grad()
        mse(model(x), y).backward()
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad, alpha=-0.05)


@finds(RULE)
def test_logging_a_norm_is_no_use_of_a_micro_batch():
    model, optimizer = trainable()
    for i, (x, y) in enumerate(batches(16), 1):
        optimizer.zero_grad()  # here
        mse(model(x), y).backward()
        model.head.weight.grad.norm().item()
        if i % 4 == 0:
            optimizer.step()


@passes(RULE)
def test_backward_for_the_gradient_of_an_activation():
    model, optimizer = trainable()
    for x, y in batches():
        features = model.body(x)
        features.retain_grad()
        model.head(features).sum().backward(retain_graph=True)
        mask = features.grad.abs() < 0.3
        optimizer.zero_grad()
        mse(model.head(features * mask), y).backward()
        optimizer.step()
        optimizer.zero_grad()


@finds(RULE)
def test_input_is_prepared_in_the_shape_of_an_activation():
    model, optimizer = trainable(outputs=4)
    for i, (x, _) in enumerate(batches(16), 1):
        optimizer.zero_grad()  # here
        mse(model(x + torch.randn_like(x)), x).backward()
        if i % 4 == 0:
            optimizer.step()
