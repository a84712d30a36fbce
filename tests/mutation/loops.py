"""Correct loops in which every ordering call matters. A comment names the kind of each."""

import torch
from harness.models import adam, loader, mlp, mse, sgd
from torch import nn
from torch.optim import lr_scheduler

EPOCHS = 4
BATCHES = 6


def plain():
    model, data = mlp(), loader(BATCHES)
    optimizer = sgd(model, momentum=0.9)
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for x, y in data:
            optimizer.zero_grad()  # clear
            loss = mse(model(x), y)  # forward
            loss.backward()  # backward
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # clip
            optimizer.step()  # step
        scheduler.step()  # schedule
    return model


def accumulating():
    model, data = mlp(), loader(BATCHES)
    optimizer = adam(model, foreach=True)
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * BATCHES // 2)
    for _ in range(EPOCHS):
        for i, (x, y) in enumerate(data, 1):
            loss = mse(model(x), y) / 2  # forward
            loss.backward()  # backward
            if i % 2 == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # clip
                optimizer.step()  # step
                scheduler.step()  # schedule
                model.zero_grad()  # clear
    return model


def mixed_precision():
    model, data = mlp(), loader(BATCHES)
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", init_scale=256.0)
    scheduler = lr_scheduler.LinearLR(optimizer, 1.0, 0.1, EPOCHS * BATCHES)
    for _ in range(EPOCHS):
        for x, y in data:
            optimizer.zero_grad()  # clear
            loss = mse(model(x), y)  # forward
            scaler.scale(loss).backward()  # backward
            scaler.unscale_(optimizer)  # unscale
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # clip
            scaler.step(optimizer)  # step
            scaler.update()  # update
            scheduler.step()  # schedule
    return model


def adversarial():
    generator, critic, data = mlp(outputs=4), mlp(), loader(BATCHES)
    for_generator, for_critic = adam(generator), adam(critic, fused=True)
    for _ in range(EPOCHS):
        for real, _ in data:
            fake = generator(torch.randn(8, 4))  # forward
            for_critic.zero_grad()  # clear
            critic_loss = critic(fake.detach()).mean() - critic(real).mean()  # forward
            critic_loss.backward()  # backward
            for_critic.step()  # step
            for_generator.zero_grad()  # clear
            generator_loss = -critic(fake).mean()  # forward
            generator_loss.backward()  # backward
            for_generator.step()  # step
    return nn.ModuleList([generator, critic])


def validated():
    model, data, held_out = mlp(dropout=0.3, norm=True), loader(BATCHES), loader(3)
    optimizer = adam(model)

    @torch.no_grad()
    def validate():
        return sum(mse(model(x), y).item() for x, y in held_out)  # forward

    for _ in range(EPOCHS):
        model.train()  # mode
        for x, y in data:
            loss = mse(model(x), y)  # forward
            loss.backward()  # backward
            optimizer.step()  # step
            optimizer.zero_grad()  # clear
        model.eval()  # mode
        validate()
    return model


LOOPS = (plain, accumulating, mixed_precision, adversarial, validated)
