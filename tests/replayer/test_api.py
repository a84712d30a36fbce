import importlib
import re
import sys

import pytest
import torch
from harness import models
from harness.commands import ROOT, call
from harness.streams import line, trace_bytes
from tracerec.replayer import iter_events, state_at
from tracerec.traces import IncompleteTraceWarning, TracerecError, open_trace
from tracerec.traces.records import events

PAGE = (ROOT / "docs" / "api.md").read_text()
PACKAGES = ("traces", "replayer", "analyzers")


def never_clears():
    model, optimizer = models.trainable()
    for x, y in models.batches(6):
        models.mse(model(x), y).backward()
        optimizer.step()


@pytest.fixture(scope="module")
def folder(recorder, tmp_path_factory):
    return recorder.call(never_clears, tmp_path_factory.mktemp("api")).folder


def test_the_pages_example_runs(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    assert len(names["losses"]) == 6
    assert names["state"].loss == names["losses"][3]
    assert isinstance(names["module"], torch.fx.GraphModule)
    assert "stale-gradient" in capsys.readouterr().out


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_exists_and_is_documented(package):
    module = importlib.import_module(f"tracerec.{package}")
    for name in module.__all__:
        assert getattr(module, name).__name__ == name
        assert re.search(rf"`{name}[`(]", PAGE), name
    assert not hasattr(module, "State")


def test_importing_the_packages_imports_nothing_more(tmp_path):
    code = "import sys, tracerec.traces, tracerec.replayer, tracerec.analyzers; print(*sys.modules)"
    loaded = set(call(tmp_path, sys.executable, "-c", code).stdout.split())
    assert "tracerec.analyzers" in loaded
    assert not loaded & {"msgpack", "zstandard", "tracerec.replayer.state"}


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from tracerec.analyzers import *
from tracerec.replayer import *
from tracerec.traces import *
from tracerec.cli.main import tracerec

for arguments in ("replay trace.zst --step 1", "diff trace.zst trace.zst"):
    assert tracerec.main(arguments.split(), standalone_mode=False) == 0
trace = open_trace("trace.zst")
assert state_at(trace).step == analyze(trace).steps == max(e.step for e in iter_events(trace))
graph_module(trace)
"""


def test_only_the_graph_needs_torch(folder):
    error = call(folder, sys.executable, "-c", WITHOUT_TORCH).stderr.splitlines()[-1]
    assert "TracerecError: a window's graph needs torch; `pip install torch`" in error


def test_events_have_their_step_and_stack(folder):
    trace = open_trace(folder)
    backwards = [event for event in iter_events(trace, rank=0) if event.kind == "Backward"]
    assert [event.step for event in backwards] == list(range(6))
    assert "never_clears" in [site.function for site in backwards[0].stack]
    with pytest.raises(TracerecError, match="no rank 3"):
        iter_events(trace, rank=3)


def test_a_cut_trace_gives_its_intact_part_and_a_warning(tmp_path):
    steps = [[events.Step(10, 1, False), events.Return(), events.StepEnd(n)] for n in range(1, 40)]
    data = trace_bytes([*line(10), *(event for step in steps for event in step)], per_frame=10)
    (tmp_path / "cut.zst").write_bytes(data[: len(data) // 2])
    with pytest.warns(IncompleteTraceWarning):
        assert 0 < state_at(open_trace(tmp_path / "cut.zst")).step < 39
