"""Whatever a file holds, a command gives its intact part or one line of error."""

import contextlib
import random
import resource

import msgpack
import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner
from harness import commands
from harness.effort import THOROUGH
from harness.models import adam, clip, loader, mlp, mse
from harness.ranks import on_ranks, replicate
from tracerec.cli.main import tracerec
from tracerec.traces.errors import DamagedFrame, TracerecError
from tracerec.traces.format import codec, frames
from tracerec.traces.format.frames import Content

QUICK_TRIALS = 3
TRIALS = [
    pytest.param(seed, marks=[] if seed < QUICK_TRIALS else [pytest.mark.slow])
    for seed in range(400 if THOROUGH else 15)
]
READERS = (
    ("analyze", "--format=json"),
    ("analyze",),
    ("info",),
    ("replay",),
    ("replay", "--step=2"),
    ("memory",),
    ("diff", "whole.zst"),
)
ODD_NUMBERS = (0, 1, -1, 2, 7, 1 << 31, (1 << 63) - 1, -(1 << 63))


@on_ranks()
def a_bit_of_everything(rank):
    model = replicate(mlp(dropout=0.1))
    optimizer, scaler = adam(model), torch.amp.GradScaler("cpu")
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    for x, y in loader(5, shuffle=True):
        scaler.scale(loss := mse(model(x), y)).backward()
        clip(model)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
    torch.save(model.state_dict(), f"weights-{rank}")
    dist.barrier()
    loss.backward()


def mutated(value, rng):
    """Return another value of the same type, which the reader passes on to the replayer."""
    if type(value) is list:
        items = [mutated(item, rng) if rng.random() < 0.5 else item for item in value]
        return rng.choice([items, items, items[1:], items * 2, []])
    choices = {
        int: (*ODD_NUMBERS, rng.randrange(64), rng.randrange(64)),
        float: (0.0, -1.0, float("nan"), float("inf"), 1e308),
        bool: (False, True),
        str: ("", "x", "aten.", "step", "loss", "9" * 5000),
    }
    return rng.choice(choices.get(type(value), (None, 0)))


def forge(content, rng):
    """Changes, drops, repeats and moves rows, and gives each frame a good checksum."""
    forged, rate = bytearray(), rng.choice([0.003, 0.02, 0.1])
    for frame in frames.scan(content):
        unpacker = msgpack.Unpacker()
        unpacker.feed(frame.unpack())
        rows = []
        for row in unpacker:
            change = rng.randrange(6) if rng.random() < rate else None
            if change in (0, 1, 2):
                position = rng.randrange(1, len(row))
                row[position] = mutated(row[position], rng)
            rows += [row] * {3: 0, 4: 2}.get(change, 1)
            if change == 5:
                rows.insert(rng.randrange(len(rows)), rows.pop())
        # A row that the reader refuses would cost its whole frame, and hide the others.
        payload = b"".join(filter(is_readable, map(msgpack.packb, rows)))
        header = frame.header
        forged += frames.pack(payload, header.content, *header[4:7], header.last)
    return forged


def is_readable(row):
    with contextlib.suppress(DamagedFrame):
        return bool(codec.decode(row))
    return False


@pytest.fixture(scope="module")
def whole(recorder, tmp_path_factory):
    return recorder.call(a_bit_of_everything, tmp_path_factory.mktemp("whole")).path.read_bytes()


@pytest.mark.parametrize("trial", TRIALS)
def test_forged_records(whole, tmp_path, monkeypatch, trial):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "whole.zst").write_bytes(whole)
    (tmp_path / "forged.zst").write_bytes(forge(whole, random.Random(trial)))
    for command in READERS:
        with contextlib.suppress(TracerecError):
            arguments = [*command, "forged.zst"]
            result = CliRunner().invoke(tracerec, arguments, catch_exceptions=False)
            assert result.output, command


def one_gibibyte():
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))


def frames_of(payload, count=1):
    return b"".join(frames.pack(payload, Content.EVENTS, 1, 1, number) for number in range(count))


BOMBS = {
    "unpacks to gigabytes": lambda: frames_of(b"\x92\x08\x00" * (3 << 20), 400),
    "one huge frame": lambda: frames_of(bytes(200 << 20)),
    "deep nesting": lambda: frames_of(b"\x91" * (1 << 20)),
    "a list of four billion": lambda: frames_of(b"\x93\x1b\x00\xdd\xff\xff\xff\xff"),
    "millions of maps": lambda: frames_of(b"\x93\x1b\x00\xdd\x00\xa0\x00\x00" + b"\x80" * 0xA00000),
    "calls without end": lambda: frames_of(msgpack.packb([20, 0, 0, 0]) * 300_000),
}


@pytest.mark.slow
@pytest.mark.parametrize("bomb", BOMBS)
def test_a_bomb_is_refused_within_a_gibibyte(tmp_path, bomb):
    (tmp_path / "bomb.zst").write_bytes(BOMBS[bomb]())
    result = commands.tracerec(tmp_path, "analyze", "bomb.zst", preexec_fn=one_gibibyte)
    assert result.returncode == 2
    assert "itself failed" not in result.stderr
    assert "Traceback" not in result.stderr
