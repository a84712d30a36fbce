"""Capturing changes no result, and a healthy captured step gives the recorded loss."""

import pytest
import torch
import torch.nn.functional as F
from harness import captures
from harness.effort import tiered
from harness.models import adam, batch, mlp, mse, show
from torch import nn
from torch.utils.checkpoint import checkpoint

STEP = 6


@pytest.fixture(scope="session")
def asking(tmp_path_factory):
    yield from captures.capturer(tmp_path_factory, capture_steps=(STEP,))


def train(model, loss_of):
    """Step 6 is asked for, and so watched. The spike in step 24 has the ops of earlier steps."""
    optimizer = adam(model, lr=1e-3)
    for step in range(26):
        loss = loss_of().abs() + 1
        optimizer.zero_grad()
        (loss * (1e4 if step == 24 else 1)).backward()
        optimizer.step()
    show(model)


def convolutions():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.Dropout2d()
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, 5))
    model.to(memory_format=torch.channels_last)
    train(model, lambda: F.cross_entropy(model(torch.randn(4, 3, 8, 8)), torch.randint(5, (4,))))


def transformer():
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    mask = nn.Transformer.generate_square_subsequent_mask(5)
    train(model, lambda: model(*torch.randn(2, 3, 5, 8), tgt_mask=mask)[..., 0].mean())


def packed_sequences():
    model = nn.ModuleList([nn.LSTM(4, 4), nn.GRU(4, 4)])

    def loss():
        packed = nn.utils.rnn.pack_padded_sequence(torch.randn(5, 3, 4), [5, 3, 2])
        return model[0](model[1](packed)[1])[0].square().mean()

    train(model, loss)


def a_cell_in_a_loop():
    model = nn.GRUCell(4, 4)

    def loss():
        state = torch.zeros(8, 4)
        for _ in range(5):
            state = model(batch()[0], state)
        return state.square().mean()

    train(model, loss)


def writes_to_its_input_and_its_buffers():
    class Centred(nn.Linear):
        def forward(self, x):
            self.mean.lerp_(x.mean(0), 0.5)
            x -= self.mean
            return super().forward(x)

    model = nn.utils.parametrizations.spectral_norm(Centred(4, 1))
    model.register_buffer("mean", torch.zeros(4))
    train(model, lambda: model(batch()[0] + 3).square().mean())


def keeps_running_statistics_that_it_uses():
    model = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.Linear(4, 1))
    train(model, lambda: mse(model(batch()[0]), batch()[1]))


def checkpointed():
    model = nn.ModuleList([mlp(outputs=4, dropout=0.3) for _ in range(3)])

    def loss():
        x = checkpoint(model[1], model[0](batch()[0]), use_reentrant=True)
        return checkpoint(model[2], x, use_reentrant=False).square().mean()

    train(model, loss)


def gradient_penalty():
    model = mlp()

    def loss():
        x = batch()[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    train(model, loss)


def routed_by_value():
    class Experts(nn.ModuleList):
        def forward(self, x):
            output, choice = torch.zeros(len(x), 1), x[:, 0] > x[:, 0].median().item()
            for expert, rows in zip(self, (choice, ~choice), strict=True):
                output[rows] = expert(x[rows])
            return output

    model = Experts([mlp(), mlp()])
    train(model, lambda: mse(model(batch()[0]), batch()[1]))


def with_a_teacher_and_its_own_generator():
    model, teacher, generator = mlp(dropout=0.5), mlp(dropout=0.5), torch.Generator()

    def loss():
        output = model(x := batch()[0])
        with torch.no_grad():
            target = teacher(x)
        noise = torch.randn(8, 1, generator=generator)
        return mse(F.dropout(output) + noise, target) + model.body.weight.data.norm()

    train(model, loss)


def tied_weights_under_autocast():
    model = nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4), nn.Linear(4, 9))
    model[2].weight = model[0].weight

    def loss():
        tokens = torch.randint(9, (2, 6))
        with torch.autocast("cpu"):
            return F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])

    train(model, loss)


def constants_from_python():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) / torch.tensor([2.0])

    model = Scaled(4, 1)
    train(model, lambda: torch.distributions.Normal(model(batch()[0]), 1.0).rsample().mean())


def without_modules():
    weights = nn.ParameterList([torch.randn(4, 1)])
    train(weights, lambda: mse(batch()[0] @ weights[0], batch()[1]))


PROGRAMS = (
    convolutions,
    transformer,
    packed_sequences,
    a_cell_in_a_loop,
    writes_to_its_input_and_its_buffers,
    keeps_running_statistics_that_it_uses,
    checkpointed,
    gradient_penalty,
    routed_by_value,
    with_a_teacher_and_its_own_generator,
    tied_weights_under_autocast,
    constants_from_python,
    without_modules,
)


@pytest.mark.parametrize("program", list(tiered(PROGRAMS, quick=4)))
def test_the_loss_is_the_recorded_one(asking, bare, tmp_path, program):
    run = asking.record(program, tmp_path)
    assert run.stdout == bare.call(program, tmp_path / "bare").stdout != "", run.stderr
    for step, result in ((STEP, "clean"), (24, "reproduced")):
        replay = asking.replay(run, step)
        assert replay["result"] == result, replay["reason"]
        assert replay["loss"]["replayed"] == pytest.approx(replay["loss"]["recorded"], rel=1e-6)


def test_a_forward_that_repeats_is_not_watched(asking, tmp_path):
    run = asking.record(convolutions, tmp_path)
    assert [any("earlier" in n for n in asking.replay(run, s)["notes"]) for s in (STEP, 24)] == [
        False,
        True,
    ]
