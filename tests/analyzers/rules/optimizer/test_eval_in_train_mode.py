import copy

import torch
from harness.expect import finds, notes, passes
from harness.models import adam, batch, batches, fit, loader, mlp, mse, trainable
from harness.modes import FunctionalDropout, score

RULE = "optimizer/eval-in-train-mode"


@finds(RULE, "compared with labels")
def test_validated_without_eval():
    model, optimizer = trainable(dropout=0.5)
    held_out, labels = batch()
    for _ in range(3):
        model.train()
        fit(model, optimizer)
        with torch.no_grad():
            output = model(held_out)  # here
        (output - labels).abs().mean().item()


@finds(RULE, "DataLoader")
def test_predictions_gathered_over_a_loader():
    model, optimizer = trainable(norm=True)
    training, validation = loader(), loader(3)
    for _ in range(3):
        fit(model, optimizer, training)
        with torch.no_grad():
            torch.cat([model(x) for x, _ in validation]).cpu().numpy()  # here


@finds(RULE)
def test_final_test_under_inference_mode():
    model, optimizer = trainable(dropout=0.5)
    x, y = batch()
    fit(model, optimizer)
    with torch.inference_mode():
        ((model(x) > 0) == (y > 0)).float().mean().item()  # here


@finds(RULE)
def test_full_batch_validation_with_gradients_enabled():
    model, optimizer = trainable(dropout=0.5)
    data, (x, y) = batches(1), batch()
    for _ in range(8):
        fit(model, optimizer, data)
        mse(model(x), y).item()  # here


@notes(RULE)
def test_training_batch_is_scored_again():
    model, optimizer = trainable(dropout=0.5)
    for x, y in batches():
        fit(model, optimizer, [(x, y)])
        with torch.no_grad():
            mse(model(x), y).item()  # here


@passes(RULE)
def test_mean_teacher():
    student, optimizer = trainable(dropout=0.3)
    teacher = copy.deepcopy(student).requires_grad_(False)
    for x, y in loader():
        with torch.no_grad():
            target = teacher(x)
        fit(student, optimizer, [(x, (y + target) / 2)])
        score(teacher)


@passes(RULE)
def test_fakes_and_targets_inside_a_step():
    generator, critic = mlp(outputs=4, norm=True), mlp(dropout=0.3)
    for_generator, for_critic = adam(generator), adam(critic)
    for x, y in loader(12):
        with torch.no_grad():
            fake = generator(torch.randn(8, 4))
            target = y + 0.9 * critic(x.roll(1, 0))
        for_critic.zero_grad()
        (critic(fake).mean() + mse(critic(x), target)).backward()
        for_critic.step()
        for_generator.zero_grad()
        (-critic(generator(torch.randn(8, 4))).mean()).backward()
        for_generator.step()
    with torch.no_grad():
        generator(torch.randn(8, 4)).mean().item()


@passes(RULE)
def test_statistics_are_recalibrated():
    model, optimizer = trainable(norm=True)
    fit(model, optimizer, loader())
    torch.optim.swa_utils.update_bn(loader(), model)
    with torch.no_grad():
        for x, _ in loader():
            model(x)


@passes(RULE)
def test_monte_carlo_dropout():
    model, optimizer = trainable(dropout=0.5)
    fit(model, optimizer)
    model.eval()
    model.drop.train()
    for _ in range(5):
        score(model)


@passes(RULE)
def test_an_agent_acts_between_updates():
    model, optimizer = trainable(dropout=0.1)
    for x, y in batches():
        for row in x:
            with torch.no_grad():
                model(row).argmax().item()
        fit(model, optimizer, [(x, y)])


@finds(RULE)
def test_one_function_serves_both_phases():
    model = FunctionalDropout(4, 1)
    optimizer = adam(model)

    def run(data, trains):
        model.train()
        for x, y in data:
            with torch.set_grad_enabled(trains):
                loss = mse(model(x), y)  # here
            if trains:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

    training, validation = loader(), loader(3)
    for _ in range(3):
        run(training, True)
        run(validation, False)


@passes(RULE)
def test_hard_examples_are_mined_in_each_step():
    model, optimizer = trainable(dropout=0.2)
    for x, y in batches():
        with torch.no_grad():
            hardest = (model(x) - y).abs().flatten().topk(4).indices.tolist()
        fit(model, optimizer, [(x[hardest], y[hardest])])


@passes(RULE)
def test_adaptation_with_only_the_norm_in_training_mode():
    model = mlp(dropout=0.2, norm=True).eval().requires_grad_(False)
    optimizer = adam(model.norm.train().requires_grad_(True))
    for x, y in batches():
        fit(model, optimizer, batches(2))
        with torch.no_grad():
            mse(model(x), y).item()
