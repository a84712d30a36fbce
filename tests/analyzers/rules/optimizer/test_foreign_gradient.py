import torch
from harness.expect import finds, passes
from harness.models import adam, batches, mlp, mse

RULE = "optimizer/foreign-gradient"


def adversaries():
    generator, critic = mlp(outputs=4), mlp()
    return generator, critic, adam(generator), adam(critic)


@finds(RULE, "head.weight")
def test_generator_loss_leaks_into_the_critic():
    generator, critic, for_generator, for_critic = adversaries()
    for real, _ in batches():
        fake = generator(torch.randn(8, 4))
        (critic(fake.detach()).mean() - critic(real).mean()).backward()
        for_critic.step()  # here
        for_critic.zero_grad()
        (-critic(fake).mean()).backward()
        for_generator.step()
        for_generator.zero_grad()


@finds(RULE)
def test_actor_loss_leaks_into_the_critic_through_a_helper():
    actor, critic, for_actor, for_critic = adversaries()

    def learn(optimizer, loss):
        loss.backward()
        optimizer.step()  # here
        optimizer.zero_grad(set_to_none=False)

    for step, (state, reward) in enumerate(batches(16)):
        learn(for_critic, mse(critic(state), reward))
        if step % 2:
            learn(for_actor, -critic(actor(state)).mean())


@passes(RULE)
def test_leftovers_cleared_before_use():
    generator, critic, for_generator, for_critic = adversaries()
    for real, _ in batches():
        fake = generator(torch.randn(8, 4))
        for_critic.zero_grad()
        (critic(fake).mean() - critic(real).mean()).backward()
        for_critic.step()
        for_generator.zero_grad()
        (-critic(generator(torch.randn(8, 4))).mean()).backward()
        for_generator.step()


@passes(RULE)
def test_leftovers_cleared_through_data():
    generator, critic, for_generator, for_critic = adversaries()
    for real, reward in batches(30):
        for parameter in critic.parameters():
            if parameter.grad is not None:
                parameter.grad.data.zero_()
        mse(critic(real), reward).backward()
        for_critic.step()
        for_generator.zero_grad()
        (-critic(generator(real)).mean()).backward()
        for_generator.step()


@passes(RULE)
def test_one_loss_feeds_two_optimizers():
    encoder, decoder, for_encoder, for_decoder = adversaries()
    for x, y in batches():
        for half in (slice(4), slice(4, None)):
            mse(decoder(encoder(x[half])), y[half]).backward()
        mse(decoder(x), y).backward()
        for optimizer in (for_encoder, for_decoder):
            optimizer.step()
            optimizer.zero_grad()


@passes(RULE)
def test_shared_trunk_steps_after_each_head_has():
    trunk, heads = mlp(outputs=4), [mlp(), mlp()]
    for_trunk, for_heads = adam(trunk), [adam(head) for head in heads]
    for x, y in batches():
        mse(heads[0](trunk(x)), y).backward()
        for_heads[0].step()
        mse(heads[1](trunk(x)), -y).backward()
        for_trunk.step()
        for_heads[1].step()
        for optimizer in (for_trunk, *for_heads):
            optimizer.zero_grad()


def attack(model, x, y, rounds):
    for _ in range(rounds):
        mse(model(x := x.detach().requires_grad_()), y).backward()
        x = x + 0.05 * x.grad.sign()
    return x.detach()


@finds(RULE, "meant for an input")
def test_an_attack_between_the_clear_and_the_step():
    optimizer = adam(model := mlp())
    for x, y in batches():
        optimizer.zero_grad()
        mse(model(attack(model, x, y, rounds=3)), y).backward()
        optimizer.step()  # here


@passes(RULE)
def test_a_clean_loss_that_also_gives_the_attack():
    optimizer = adam(model := mlp())
    for x, y in batches():
        optimizer.zero_grad()
        mse(model(attack(model, x, y, rounds=1)), y).backward()
        optimizer.step()
