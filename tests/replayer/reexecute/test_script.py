"""Windows from elsewhere: a CUDA job's, and a forger's. Both are written record by record."""

import ast
import json
import math
import runpy
import sys

import pytest
import torch
from harness.commands import call
from harness.streams import line, trace_bytes
from torch.utils._python_dispatch import TorchDispatchMode
from tracerec.cli.commands.execute import execute
from tracerec.replayer.reexecute.interpreter import graph_module
from tracerec.traces.errors import TracerecError
from tracerec.traces.records import definitions, events, ops
from tracerec.traces.sources.trace import Trace

PAYLOAD = "x'\"\"\")\nopen('owned','w')#\x1b[2J"
ON_CUDA = {"dtype": ("torch", "float16"), "device": ("device", "cuda:0"), "pin_memory": True}


class Forgery:
    def __init__(self, text="model"):
        self.text = text
        self.records = [*line(7, text, file=f"{text}.py"), events.Forward(7, 0, True, True, 0)]
        self.records += [events.Return(), ops.WindowOpen(text, False)]
        self.standings = []

    def tensor(self, *shape, dtype="float16", standing=ops.NO_GRAD):
        number = len(self.standings)
        self.standings.append(standing)
        stride = tuple(math.prod(shape[axis + 1 :]) % 2**63 for axis in range(len(shape)))
        self.records.append(ops.Tensor(number, number, 0, shape, stride, 0, dtype, "cuda:0"))
        return ("tensor", number)

    def weight(self, *shape, **options):
        return self.tensor(*shape, standing=ops.LEAF, **options)

    def result(self, *shape, **options):
        return self.tensor(*shape, standing=ops.HAS_HISTORY, **options)

    def op(self, name, *arguments, returns=(), raises=None, grad=True, **keywords):
        number = len(self.records)
        flat = [item for a in arguments if isinstance(a, tuple) for item in (a, *a[1:])]
        read = [item[1] for item in flat if isinstance(item, tuple) and item[0] == "tensor"]
        inputs = tuple((tensor, self.standings[tensor]) for tensor in read)
        self.records += [
            definitions.Operator(number, name),
            ops.Op(7, number, self.text, grad, arguments, tuple(keywords.items()), inputs, ()),
        ]
        if raises is None:
            self.records.append(ops.OpResult(tuple(tensor for _, tensor in returns)))
        else:
            failure = events.Failure(1, 7, "RuntimeError", raises)
            self.records += [failure, ops.OpFailure(1), events.Uncaught(1)]

    def backward(self, root):
        self.records.append(events.Backward(7, True, False, False, False, True))
        self.records += [ops.Roots(((root[1], ops.HAS_HISTORY),)), events.Return()]

    def save(self, folder):
        failed = any(isinstance(record, events.Uncaught) for record in self.records)
        records = [*self.records, ops.WindowClose("the end of the program")]
        (folder / "trace.zst").write_bytes(trace_bytes(records, status=int(failed)))
        return folder / "trace.zst"


def many(*items):
    return ("list", *items)


def export(trace, capsys, form="json"):
    script = trace.parent / "repro.py"
    status = execute((trace,), rank=None, step=None, form=form, export=script, run=True)
    output = capsys.readouterr().out
    return status, json.loads(output) if form == "json" else output, script


def test_a_cuda_window_runs_without_cuda(tmp_path, capsys):
    job = Forgery()
    image = job.tensor(2, 4, 32, 8)
    job.op("aten.randn.default", many(2, 4, 32, 8), returns=[image], **ON_CUDA)
    scale, shift = job.weight(4, dtype="float32"), job.weight(4, dtype="float32")
    mean, variance, *saved = (job.tensor(4, dtype="float32") for _ in range(4))
    x, reserve = job.result(2, 4, 32, 8), job.tensor(0, dtype="uint8")
    norm = (image, scale, shift, mean, variance, True, 0.1, 1e-5)
    job.op("aten.cudnn_batch_norm.default", *norm, returns=[x, *saved, reserve])
    for kernel, options in (
        ("flash", ()),
        ("efficient", (None, True)),
        ("cudnn", (None, True)),
    ):
        y = job.result(2, 4, 32, 8)
        name = f"aten._scaled_dot_product_{kernel}_attention.default"
        job.op(name, x, x, x, *options, returns=[y], scale=0.5)
        x = y
    job.backward(x)
    state = [many(job.tensor(4, dtype="float32")) for _ in range(3)]
    lists = (many(scale), *state, many(), many(job.tensor(dtype="float32")))
    settings = {"lr": 0.1, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0.0, "eps": 1e-8}
    job.op(
        "aten._fused_adamw_.default", *lists, grad=False, amsgrad=False, maximize=False, **settings
    )
    status, report, script = export(job.save(tmp_path), capsys)
    assert (status, report["backward_passes"]) == (0, 1)
    assert report["ops"] == {"executed": 6, "substituted": {}, "adjusted": {}}
    assert "cuda" not in script.read_text()


def test_an_op_whose_backward_has_no_meta_kernel_takes_its_recorded_outputs(tmp_path, capsys):
    job = Forgery()
    weights = many(job.weight(24, 4), job.weight(24, 6))
    state = (job.tensor(240), job.tensor(1, 3, 6), job.tensor(1, 3, 6))
    options = (2, 6, 0, 1, False, 0.0, True, False, many(), None)
    output = job.result(5, 3, 6)
    job.op(
        "aten._cudnn_rnn.default",
        job.tensor(5, 3, 4),
        weights,
        2,
        *state,
        *options,
        returns=[output],
    )
    loss = job.result()
    job.op("aten.sum.default", output, returns=[loss])
    job.backward(loss)
    status, report, _ = export(job.save(tmp_path), capsys)
    assert (status, report["backward_passes"]) == (0, 1)
    assert report["ops"]["substituted"] == {"aten._cudnn_rnn.default": 1}


@pytest.mark.parametrize(
    ("name", "columns", "message", "reason"),
    [
        ("aten.mm.default", 3, "CUDA out of memory. Tried to allocate 2 GiB", "take no memory"),
        ("aten.mm.default", 2, "Expected all tensors to be on the same device", "no real device"),
        ("aten.mm.default", 3, "mat1 and mat2 shapes cannot be multiplied", "check less"),
        ("mine.fused.default", 2, "bad shapes", "not one that a replay calls"),
    ],
)
def test_a_failure_is_not_taken_for_another(tmp_path, capsys, name, columns, message, reason):
    job = Forgery()
    job.op(name, job.tensor(2, columns), job.tensor(3, 2), raises=message)
    with pytest.raises(TracerecError, match=reason):
        export(job.save(tmp_path), capsys)


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.called, self.devices = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.called.add(str(func))
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.devices.add(result.device.type)
        return result


def test_a_forged_window_runs_no_text_and_touches_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = Forgery(PAYLOAD)
    x, wide = job.tensor(2, 2), job.tensor(2**40)
    refused = [
        (PAYLOAD, x),
        (f"aten.add.{PAYLOAD}", x, x),
        ("aten.__class__.default", x),
        ("aten.add.op", x, x),
        ("aten.from_file.default", "owned", True, 16),
        ("aten.save.default", x, "owned"),
        ("aten._print.default", PAYLOAD),
        ("aten.set_.source_Storage", x, ("opaque", "UntypedStorage")),
        ("c10d.barrier.default", x),
        ("aten.mul.left_t", many(x), 2**40),
        ("aten.add.Tensor", 1, 2),
        ("aten.add.Tensor", x, ("torch", "load")),
        ("aten.add.Tensor", x, ("complex", PAYLOAD, 1.0)),
        ("aten.add.Tensor", x, PAYLOAD.encode()),
        ("aten._foreach_copy.default", many(), many(x)),
        ("aten.cumprod_backward.default", x, wide, 0, x),
        ("aten.unbind.int", wide),
        ("aten.split.Tensor", wide, 1),
    ]
    for name, *arguments in refused:
        job.op(name, *arguments)
    job.op("aten.gelu.default", x, approximate=PAYLOAD)
    job.op("aten.relu.default", x, **{PAYLOAD: 1})
    job.op("aten.ones.default", many(2**40), returns=[wide], device=("device", PAYLOAD))
    job.op("aten.zeros.default", many(2**40), returns=[wide])
    job.op("aten._to_copy.default", wide, returns=[wide], device="cpu")
    job.op("aten.clamp.default", x, -math.inf, math.nan, returns=[job.tensor(2, 2)])
    job.op("aten.mm.default", x, wide, raises=PAYLOAD)
    trace = job.save(tmp_path)

    with Watch() as watch:
        status, report, script = export(trace, capsys)
    assert (status, report["ops"]["executed"]) == (1, 5)
    assert sum(report["ops"]["substituted"].values()) == len(refused) + 2
    assert watch.devices == {"meta"}
    assert not watch.called & {name for name, *_ in refused}
    for code in (script.read_text(), graph_module(Trace([trace])).code):
        assert "owned" not in code
    with pytest.raises(RuntimeError, match="2D"):
        runpy.run_path(str(script), run_name="__main__")
    assert "\x1b" not in export(trace, capsys, "text")[1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["repro.py", "trace.zst"]


@pytest.mark.parametrize(
    ("shape", "dtype", "words"),
    [
        ((2**40, 2**20), "float32", "impossible size"),
        ((-1,), "float32", "impossible size"),
        ((1,) * 1000, "float32", "impossible size"),
        ((2,), PAYLOAD, "this torch lacks"),
        ((2,), "strided", "this torch lacks"),
    ],
)
def test_an_impossible_tensor_is_refused(tmp_path, capsys, shape, dtype, words):
    job = Forgery()
    job.op("aten.relu.default", job.tensor(*shape, dtype=dtype))
    with pytest.raises(TracerecError, match=words):
        export(job.save(tmp_path), capsys)


@pytest.fixture
def failing(tmp_path):
    job = Forgery("secret_model")
    job.op("aten.mm.default", job.tensor(2, 2), job.tensor(3, 2), raises="secret message")
    return job.save(tmp_path)


def test_the_script_needs_only_torch_and_tells_nothing(failing, capsys):
    source = export(failing, capsys)[2].read_text()
    nodes = list(ast.walk(ast.parse(source)))
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {node.names[0].name for node in nodes if isinstance(node, ast.Import)}
    assert imported - sys.stdlib_module_names == {"torch", "collections.abc"}
    assert "secret" not in source


def test_an_export_overwrites_only_an_export(failing, tmp_path):
    (tmp_path / "train.py").write_text("import torch\n")
    options = {"rank": None, "step": None, "form": "text", "run": False}
    for precious in (failing, tmp_path / "train.py"):
        before = precious.read_bytes()
        with pytest.raises(TracerecError, match="would overwrite"):
            execute((failing,), export=precious, **options)
        assert precious.read_bytes() == before
    for _ in range(2):
        assert execute((failing,), export=tmp_path / "repro.py", **options) == 0


def test_without_torch_it_says_what_to_install(failing, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from tracerec.cli.main import main; main()"
    result = call(tmp_path, sys.executable, "-c", code, "replay", failing, "--execute")
    assert result.returncode == 2
    assert "pip install torch" in result.stderr
