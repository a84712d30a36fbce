"""`run --capture` and `replay --capture`, as a user runs them."""

import json
import shutil
import zlib

import pytest
import safetensors.torch
import torch
from harness.commands import call, tracerec, write
from tracerec.replayer.capture import verdict
from tracerec.replayer.capture.selection import select
from tracerec.traces import TracerecError, open_trace
from tracerec.traces.format import codec
from tracerec.traces.records import captures, definitions, ops

# Its tests share one recording.
pytestmark = pytest.mark.xdist_group("capture")

PROGRAM = """
    import torch
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(25):
        optimizer.zero_grad()
        (model(torch.rand(8, 4)).square() * (step != 22)).sqrt().mean().backward()  # here
        optimizer.step()
"""
REPLAY = ("replay", "trace.zst", "--execute", "--capture", "saved")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("capture")
    write(folder, PROGRAM)
    options = ("--capture", "saved", "--capture-step", 5, "--ops", "22:23")
    result = tracerec(folder, "run", *options, "--", "python", "train.py")
    assert "step 22 was captured in" in result.stderr
    (folder / "train.py").unlink()
    return folder


@pytest.fixture
def folder(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "elsewhere")


def file_of(folder):
    return next(folder.glob("saved/step-22.*"))


@pytest.mark.slow
def test_the_nan_is_replayed_and_exported(folder):
    result = tracerec(folder, *REPLAY, "--export", "repro.py")
    assert result.returncode == 1, result.stderr
    assert "The backward of aten.sqrt.default made a non-finite value" in result.stdout
    assert "train.py:7" in result.stdout
    assert "input 1: float32 [8, 1], from 0 to 0" in result.stdout
    assert "tracerec." not in (folder / "repro.py").read_text().partition("\n")[2]
    assert "FloatingPointError" in call(folder, "python", "repro.py").stderr


def test_a_healthy_step(folder):
    result = tracerec(folder, *REPLAY, "--step", 5, "--format", "json")
    loss = json.loads(result.stdout)["loss"]
    assert (result.returncode, loss["replayed"]) == (0, loss["recorded"])


def test_the_file_is_plain_safetensors_and_private(folder):
    assert {"0.weight", "1.bias", "input"} <= safetensors.torch.load_file(file_of(folder)).keys()
    assert file_of(folder).stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("options", [(), ("--step", 22)])
def test_without_values_it_is_not_called_clean(folder, options):
    result = tracerec(folder, "replay", "trace.zst", "--execute", *options)
    assert (result.returncode, result.stdout) == (2, "")
    assert "--capture" in result.stderr


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "bytes; copy it again"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"F32", b"I32")), "was altered"),
        (lambda path: path.unlink(), "cannot read rank 0's capture"),
    ],
    ids=["cut", "altered", "absent"],
)
def test_a_damaged_file(folder, edit, said):
    edit(file_of(folder))
    result = tracerec(folder, *REPLAY)
    assert (result.returncode, said in result.stderr) == (2, True), result.stderr


def replay_forged(folder, edit_row=lambda row: row, rename=None, contents=None):
    """A forger writes the trace too, so the checksum is no obstacle."""
    selection = select(open_trace(folder / "trace.zst"), folder / "saved", None, None)
    (capture,) = selection.candidates
    tensors = safetensors.torch.load(capture.path.read_bytes())
    rows = [edit_row(row) for _, row in codec.decode(tensors[captures.GRAPH].numpy().tobytes())]
    graph = bytearray(b"".join(map(codec.Encoder().encode, filter(None, rows))))
    tensors[captures.GRAPH] = torch.frombuffer(graph, dtype=torch.uint8)
    capture.path.write_bytes(data := contents or safetensors.torch.save(tensors))
    capture.event = capture.event._replace(size=len(data), checksum=zlib.crc32(data))
    for operator in capture.definitions.all(definitions.Operator):
        if rename and "sqrt" in operator.name:
            capture.definitions._add(operator._replace(name=rename))
    try:
        return verdict.replay(selection, with_script=False).reason
    except TracerecError as error:
        return str(error)


@pytest.mark.parametrize(
    "name", ["aten.from_file.default", "aten._print.default", "aten.resize_.default", "os.system"]
)
def test_only_allowed_ops_run(folder, name):
    assert "not an op that a replay calls" in replay_forged(folder, rename=name)


@pytest.mark.parametrize(
    ("kind", "changes", "said"),
    [
        (captures.CapturedValue, {"name": "absent"}, "not a capture that tracerec wrote"),
        (captures.CapturedValue, {"ranks": (0, 7)}, "rank 7"),
        (ops.Tensor, {"id": 5}, "not a capture that tracerec wrote"),
        (ops.Tensor, {"shape": (1 << 20, 1 << 20), "stride": (1 << 20, 1)}, "in the job"),
        (ops.Op, {"arguments": ("import os",)}, "not an op that a replay calls"),
    ],
)
def test_a_forged_graph(folder, kind, changes, said):
    assert said in replay_forged(folder, lambda r: r._replace(**changes) if type(r) is kind else r)


def test_a_file_that_is_no_safetensors(folder):
    assert "not a capture that tracerec wrote" in replay_forged(folder, contents=b"\x80\x04pickle")


def test_a_step_over_the_limit(tmp_path):
    write(tmp_path, PROGRAM)
    options = ("--capture", "saved", "--capture-limit", "4KB")
    result = tracerec(tmp_path, "run", *options, "--", "python", "train.py")
    assert (result.returncode, list((tmp_path / "saved").iterdir())) == (0, [])
    assert "give --capture-limit 1MiB" in result.stderr
    assert "give --capture-limit 1MiB" in tracerec(tmp_path, *REPLAY).stderr


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (("--capture-step", 3), "need --capture FOLDER"),
        (("--capture", "file/below"), "cannot write captures to"),
        (("--capture", "saved", "--disable", "backward"), "needs the backward probe"),
    ],
)
def test_a_capture_that_could_not_be_made_stops_the_start(tmp_path, options, said):
    (tmp_path / "file").touch()
    result = tracerec(tmp_path, "run", *options, "--", "touch", "started")
    assert (result.returncode, said in result.stderr) == (2, True)
    assert not (tmp_path / "started").exists()
