"""The peak and its prediction, against torch's allocator in a bare run of the same program."""

import functools
import json
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from harness.runner import ProgramRunner
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from tracerec.replayer.engine.observer import Observer
from tracerec.replayer.engine.run import Run
from tracerec.replayer.peak_memory.estimate import Query, estimate_peak
from tracerec.replayer.peak_memory.lifetimes import Category
from tracerec.traces.sources.trace import Trace

# Every width, length and class count below is this too, so that sizes say nothing.
SIZE = 32

slow = pytest.mark.slow
on_x86 = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="other kernels"
)


def sized(program):
    """Make a program read its batch size from the file `batch`.

    If a file `measure` exists, the program also prints the allocator's peak.
    """

    @functools.wraps(program)
    def launch():
        batch = int(Path("batch").read_text())
        if not Path("measure").exists():
            program(batch)
            return
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            program(batch)
        changes = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
        print(max(accumulate(e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns()))))

    return launch


def train(model, batches, parts=1):
    optimizer = torch.optim.Adam(model.parameters())
    for _, (inputs, labels) in zip(range(3), batches, strict=False):
        optimizer.zero_grad()
        for x, y in (
            zip(inputs.chunk(parts), labels.chunk(parts), strict=True)
            if parts > 1
            else [(inputs, labels)]
        ):
            functional.cross_entropy(model(x), y).backward()
        optimizer.step()


def perceptron():
    return nn.Sequential(*[m for _ in range(3) for m in (nn.Linear(SIZE, SIZE), nn.GELU())])


def noise(batch, *shape):
    return ((torch.randn(*shape), torch.randint(SIZE, (batch,))) for _ in range(3))


@sized
def square_perceptron(batch):
    train(perceptron(), noise(batch, batch, SIZE))


@sized
def accumulation(batch):
    train(perceptron(), noise(4 * batch, 4 * batch, SIZE), parts=4)


@sized
def one_batch_for_ever(batch):
    train(perceptron(), [(torch.randn(batch, SIZE), torch.randint(SIZE, (batch,)))] * 3)


@sized
def slices_of_a_dataset(batch):
    x, y = torch.randn(512, SIZE), torch.randint(SIZE, (512,))
    train(perceptron(), ((x[n : n + batch], y[n : n + batch]) for n in range(0, 512, batch)))


@sized
def draws_from_a_dataset(batch):
    x, y = torch.randn(512, SIZE), torch.randint(SIZE, (512,))
    draws = (torch.randint(512, (batch,)) for _ in range(3))
    train(perceptron(), ((x[drawn], y[drawn]) for drawn in draws))


@sized
def loader(batch):
    data = TensorDataset(torch.randn(512, SIZE), torch.randint(SIZE, (512,)))
    train(perceptron(), DataLoader(data, batch))


@sized
def convolutions(batch):
    body = [
        m for _ in range(2) for m in (nn.Conv2d(SIZE, SIZE, 1), nn.BatchNorm2d(SIZE), nn.ReLU())
    ]
    model = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    train(model, noise(batch, batch, SIZE, 8, 8))


@sized
def strided_convolutions(batch):
    """The peak of this model is inside a kernel."""
    body = [nn.Conv2d(3, SIZE, 3), nn.BatchNorm2d(SIZE), nn.ReLU(), nn.Conv2d(SIZE, SIZE, 3, 2)]
    train(
        nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten()), noise(batch, batch, 3, 16, 16)
    )


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


@sized
def recurrence(batch):
    train(Recurrent(SIZE, SIZE, batch_first=True), noise(batch, batch, SIZE, SIZE))


class Encoder(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(SIZE, 2, SIZE, 0.0, batch_first=batch_first)
        self.time = int(batch_first)

    def forward(self, x):
        return self.layer(x).mean(self.time)


@sized
def attention(batch):
    train(Encoder(batch_first=True), noise(batch, batch, SIZE, SIZE))


@sized
def attention_with_time_first(batch):
    train(Encoder(batch_first=False), noise(batch, SIZE, batch, SIZE))


@sized
def pairwise_loss_without_modules(batch):
    weight = torch.randn(SIZE, SIZE, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for _ in range(3):
        features = torch.randn(batch, SIZE) @ weight
        functional.cross_entropy(features @ features.T, torch.arange(batch)).backward()
        optimizer.step()


@sized
def masked_rows(batch):
    model = perceptron()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        wanted = torch.ones(batch, SIZE) > 0
        model(torch.randn(batch, SIZE, SIZE))[wanted].repeat(1, 8).square().sum().backward()
        optimizer.step()


@sized
def idle_tensors(batch):
    """No op reads the teacher, or the last step's output, which lasts through this forward."""
    model, teacher = perceptron(), perceptron()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        output = model(torch.randn(batch, SIZE)).repeat(1, 64)
        output.sum().backward()
        optimizer.step()
    return teacher


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    with ProgramRunner(tmp_path_factory.mktemp("journals"), full_window=(1, 3)) as recording:
        yield recording


def run_program(recorder, program, folder, batch, measure=False):
    folder.mkdir()
    (folder / "batch").write_text(str(batch))
    if measure:
        (folder / "measure").touch()
    result = recorder.call(program, folder)
    assert result.status == 0, result.stderr
    return result


def real_peak(bare, program, folder, batch):
    return json.loads(
        run_program(bare, program, folder / f"bare-{batch}", batch, measure=True).stdout
    )


def estimated(recorded, **query):
    run = Run(Trace([recorded.path]))
    list(run.replay(lambda state: Observer()))
    return estimate_peak(run, Query(**query))


@pytest.mark.parametrize(
    ("program", "batch"),
    [
        (square_perceptron, SIZE),
        (slices_of_a_dataset, SIZE),
        (pairwise_loss_without_modules, SIZE),
        pytest.param(accumulation, SIZE, marks=slow),
        pytest.param(one_batch_for_ever, SIZE, marks=slow),
        pytest.param(draws_from_a_dataset, SIZE, marks=slow),
        pytest.param(loader, SIZE, marks=slow),
        pytest.param(convolutions, SIZE, marks=[slow, on_x86]),
        pytest.param(strided_convolutions, SIZE, marks=[slow, on_x86]),
        pytest.param(recurrence, SIZE, marks=slow),
        pytest.param(attention, SIZE, marks=slow),
        pytest.param(attention, 1, marks=slow),
        pytest.param(attention_with_time_first, SIZE, marks=slow),
        pytest.param(masked_rows, SIZE, marks=slow),
        pytest.param(idle_tensors, SIZE, marks=slow),
    ],
)
def test_peak_and_prediction_match_the_allocator(full, bare, tmp_path, program, batch):
    recorded = run_program(full, program, tmp_path / "recorded", batch)
    found = estimated(recorded)
    assert found.caveats == []
    assert found.peak.size == pytest.approx(real_peak(bare, program, tmp_path, batch), rel=0.05)
    larger = 4 * found.profile.scaling.batch_size
    real = real_peak(bare, program, tmp_path, 4 * batch)
    assert estimated(recorded, batch_size=larger).peak.size == pytest.approx(real, rel=0.05)


@pytest.mark.parametrize(
    "program",
    [square_perceptron, *(pytest.param(p, marks=slow) for p in (loader, convolutions, attention))],
)
def test_a_default_recording_gives_a_lower_bound(recorder, bare, tmp_path, program):
    recorded = run_program(recorder, program, tmp_path / "recorded", SIZE)
    for batch in (SIZE, 4 * SIZE):
        found, real = (
            estimated(recorded, batch_size=batch),
            real_peak(bare, program, tmp_path, batch),
        )
        assert found.caveats
        assert real / 3 < found.peak.size <= real  # the loader's dataset is half of it


def test_categories_hold_what_they_say(full, tmp_path):
    peak = estimated(run_program(full, square_perceptron, tmp_path / "recorded", 2)).peak
    totals = {c: sum(n for b, n in peak.sizes.items() if b.category is c) for c in Category}
    weights = 3 * (SIZE * SIZE + SIZE) * 4
    assert peak.stage.phase == "optimizer"
    assert totals[Category.PARAMETERS] == totals[Category.GRADIENTS] == weights
    assert totals[Category.OPTIMIZER_STATE] == 2 * weights + 6 * 4  # and a count of steps each


def test_the_largest_batch_is_the_last_that_fits(full, tmp_path):
    recorded, capacity = (
        run_program(full, pairwise_loss_without_modules, tmp_path / "r", SIZE),
        1 << 30,
    )
    found = estimated(recorded, capacity=capacity)
    fitting, next_up = (found.profile.peak(found.largest_batch + n).size for n in (0, 1))
    assert fitting <= capacity < next_up
    assert estimated(recorded, capacity=100).largest_batch == 0


@slow
def test_a_stated_batch_size_picks_the_dimension(full, tmp_path):
    recorded = run_program(full, attention, tmp_path / "recorded", 8)
    assert estimated(recorded).profile.scaling.source.position == 0
    assert estimated(recorded, recorded_batch_size=SIZE).profile.scaling.source.position == 1
