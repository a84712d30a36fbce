"""torch's private names have one home, and a torch that lacks one loses only what needs it."""

import ast
import pkgutil
import re

import pytest
from harness.commands import ROOT
from harness.models import fit, loader, show, trainable
from harness.recorder_internals import record_in_bare_fork
from tracerec.traces.records import events

PRIVATE_TORCH_NAME = re.compile(r"torch(\.\w+)*\._[^_]")


def dotted_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def private_names(source):
    return [name for name in dotted_names(source) if PRIVATE_TORCH_NAME.match(name)]


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.foo()",
        "torch.autograd._foo",
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch.nn.modules.dropout import _DropoutNd",
        "sys.modules['torch._dynamo']",
    ],
)
def test_a_private_name_is_recognised(source):
    assert private_names(source)


def test_only_torch_compat_uses_private_names():
    files = (ROOT / "recorder").rglob("*.py")
    assert [path.name for path in files if private_names(path.read_text())] == ["torch_compat.py"]


def remove(owner, name):
    delattr(pkgutil.resolve_name(owner), name)


def trains():
    model, optimizer = trainable()
    fit(model, optimizer, loader())
    show(model)


@pytest.fixture(scope="module")
def weights(bare, tmp_path_factory):
    return bare.call(trains, tmp_path_factory.mktemp("bare")).stdout


@pytest.mark.parametrize(
    ("owner", "name", "probe"),
    [
        ("torch._C", "_ExcludeDispatchKeyGuard", "windows"),  # used outside the guard
        ("torch._C", "_current_graph_task_id", "backward"),  # used inside it
        ("torch.nn.utils.clip_grad", "_clip_grads_with_norm_", "clipping"),  # patched
        ("torch.nn.modules.dropout", "_DropoutNd", "modules"),  # a class
    ],
)
def test_a_missing_name_costs_only_its_probe(bare, tmp_path, weights, owner, name, probe):
    run = record_in_bare_fork(bare, trains, tmp_path, before=remove, arguments=(owner, name))
    assert (run.status, run.stdout) == (0, weights), run.stderr
    (off,) = run.events(events.ProbeOff)
    assert off.probe == probe
    assert name in off.reason
    assert run.stderr.count("tracerec:") == 1
    assert run.report.steps == 6
