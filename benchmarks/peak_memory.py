"""Compare `tracerec memory` with torch's own allocator, and print the table for its page.

    python benchmarks/peak_memory.py [PROGRAM ...] [--keep FOLDER]

Each program is recorded once with `--ops 1:3`. It is also run bare, at the same batch size and at
four times that, under torch's profiler from before the model is built. The allocator's peak is the
highest running sum of the profiler's memory events.
"""

import argparse
import gc
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from itertools import accumulate
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

STEPS = 3
FACTOR = 4

Batches = Iterable[tuple[torch.Tensor, torch.Tensor]]


def train(
    model: nn.Module, batches: Batches, micro_batches: int = 1, autocast: bool = False
) -> None:
    """Train on each batch with AdamW, in `micro_batches` parts."""
    optimizer = torch.optim.AdamW(model.parameters())
    for inputs, labels in batches:
        optimizer.zero_grad()
        for x, y in zip(inputs.chunk(micro_batches), labels.chunk(micro_batches), strict=True):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = functional.cross_entropy(model(x), y)
            loss.backward()
        optimizer.step()


def noise(batch: int, *shape: int) -> Batches:
    """Return random batches of inputs with this shape, and their labels."""
    return ((torch.randn(batch, *shape), torch.randint(10, (batch,))) for _ in range(STEPS))


def perceptron(width: int) -> nn.Module:
    layers = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.GELU())]
    return nn.Sequential(*layers, nn.Linear(width, 10))


def mlp(batch: int) -> None:
    train(perceptron(384), noise(batch, 384))


def accumulation(batch: int) -> None:
    train(perceptron(192), noise(4 * batch, 192), micro_batches=4)


def autocast(batch: int) -> None:
    train(perceptron(128), noise(batch, 128), autocast=True)


def loader(batch: int) -> None:
    data = TensorDataset(torch.randn(8192, 192), torch.randint(10, (8192,)))
    batches = DataLoader(data, batch, shuffle=True)
    train(perceptron(192), (pair for _, pair in zip(range(STEPS), batches, strict=False)))


def convolutional(batch: int, strided: bool = False) -> None:
    def block(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]

    middle = block(16, 32, stride=2) if strided else [*block(16, 32), nn.MaxPool2d(2)]
    body = [*block(3, 16), *middle, *block(32, 64)]
    model = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    train(model, noise(batch, 3, 32, 32))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(32, 64, num_layers=2), nn.Linear(64, 10)

    def forward(self, sequence: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(sequence)[0][-1])


def lstm(batch: int) -> None:
    batches = ((torch.randn(32, batch, 32), torch.randint(10, (batch,))) for _ in range(STEPS))
    train(Recurrent(), batches)


class Recomputing(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = (nn.TransformerEncoderLayer(32, 4, 128, batch_first=True) for _ in range(3))
        self.layers, self.head = nn.ModuleList(layers), nn.Linear(32, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return self.head(x.mean(1))


def checkpointing(batch: int) -> None:
    train(Recomputing(), noise(batch, 32, 32))


def contrastive(batch: int) -> None:
    model = nn.Linear(64, 64)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(STEPS):
        left, right = model(torch.randn(batch, 64)), model(torch.randn(batch, 64))
        optimizer.zero_grad()
        functional.cross_entropy(left @ right.T, torch.arange(batch)).backward()
        optimizer.step()


def gpt2(batch: int, width: int = 64, length: int = 48) -> None:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 1000, "n_positions": length, "n_embd": width, "n_layer": 2, "n_head": 4}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(STEPS):
        tokens = torch.randint(1000, (batch, length))
        output = model(tokens, labels=tokens)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()


# For each name on the command line: the program, its batch size and its row's title.
PROGRAMS: dict[str, tuple[Callable[[int], None], int, str]] = {
    "mlp": (mlp, 256, "MLP"),
    "conv": (convolutional, 8, "Convolutional, with batch norm"),
    "gpt2": (gpt2, 4, "GPT-2"),
    "mlp-square": (mlp, 384, "MLP, batch = width"),
    "conv-square": (convolutional, 32, "Convolutional, batch = channels = height"),
    "conv-strided": (lambda batch: convolutional(batch, True), 8, "Convolutional, strided"),
    "gpt2-square": (lambda batch: gpt2(batch, 16, 16), 16, "GPT-2, batch = width = length"),
    "gpt2-single": (gpt2, 1, "GPT-2, one sample"),
    "accumulation": (accumulation, 256, "MLP, four micro-batches a step"),
    "autocast": (autocast, 128, "MLP, autocast, batch = width"),
    "loader": (loader, 512, "MLP, DataLoader over tensors"),
    "checkpointing": (checkpointing, 32, "Checkpointed encoder, batch = width = length"),
    "contrastive": (contrastive, 256, "Contrastive loss, quadratic in the batch"),
    "lstm": (lstm, 32, "LSTM, time first, batch = length"),
}


def allocator_peak(program: Callable[[int], None], batch: int) -> int:
    """Run a program under torch's profiler, and return the allocator's peak in bytes."""
    gc.collect()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        program(batch)
        gc.collect()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())))


def reported_peak(trace: Path, *options: str) -> int:
    """Return the peak in bytes that `tracerec memory` gives for a trace."""
    output = subprocess.check_output(["tracerec", "memory", trace, "--format", "json", *options])
    return json.loads(output)["peak_bytes"]


def row(name: str, folder: Path) -> str:
    """Record a program, measure it at both batch sizes, and return its row of the table."""
    program, batch, title = PROGRAMS[name]
    trace = folder / f"{name}.zst"
    if not trace.exists():
        job = [sys.executable, __file__, "--train", name]
        record = ["tracerec", "run", "--ops", f"1:{STEPS}", "-o", trace, "--", *job]
        subprocess.run(record, check=True, capture_output=True)
    cells = [title, str(batch)]
    for size, options in ((batch, ()), (FACTOR * batch, ("--batch-size", str(FACTOR * batch)))):
        real, reported = allocator_peak(program, size), reported_peak(trace, *options)
        cells += [f"{real / 2**20:.2f}", f"{reported / 2**20:.2f}", f"{reported / real - 1:+.1%}"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", metavar="PROGRAM", help=", ".join(PROGRAMS))
    parser.add_argument("--keep", type=Path, help="Keep the traces here, and reuse them.")
    parser.add_argument("--train", choices=PROGRAMS, help="Only run this program.")
    arguments = parser.parse_args()
    if unknown := set(arguments.programs) - set(PROGRAMS):
        parser.error(f"no such program: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)  # kernels take scratch space for each thread
    if arguments.train:
        program, batch, _ = PROGRAMS[arguments.train]
        program(batch)
        return
    print(
        "| Program | Batch | Allocator | Reported | Error | Allocator at 4x | Predicted | Error |"
    )
    print("|---|" + "--:|" * 7)
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.programs or PROGRAMS:
            print(row(name, arguments.keep or Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
