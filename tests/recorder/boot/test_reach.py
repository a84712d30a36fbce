"""However the job is started or ended, its training is in the trace."""

import pytest
from harness.commands import as_json, places, tracerec, write

# It builds no optimizer, which would import torch's compiler and triple the test's time.
TRAIN = """
    import os
    import sys
    import threading
    import torch

    def train():
        loss = torch.nn.Linear(2, 1)(torch.randn(3, 2)).square().sum()
        loss.backward()
        try:
            loss.backward()  # here
        except RuntimeError:
            pass

"""

WAYS = {
    "overwritten PYTHONPATH": (
        ("sh", "-c", "PYTHONPATH=/nowhere python train.py; true"),
        "train()",
    ),
    "isolated": (("python", "-I", "train.py"), "train()"),
    "chdir and _exit": (("python", "train.py"), "os.chdir('/'); train(); os._exit(0)"),
    "exec before": (
        ("python", "-c", "import os; os.execlp('python', 'python', 'train.py')"),
        "train()",
    ),
    "exec after": (("python", "train.py"), "train(); os.execlp('true', 'true')"),
    "thread": (("python", "train.py"), "threading.Thread(target=train).start()"),
    "nested": (("tracerec", "run", "-o", "inner.zst", "--", "python", "train.py"), "train()"),
}
QUICK = ("isolated", "chdir and _exit")


@pytest.mark.parametrize(
    "way", [pytest.param(way, marks=() if way in QUICK else pytest.mark.slow) for way in WAYS]
)
def test_the_fault_is_found(tmp_path, way):
    command, last_line = WAYS[way]
    line = write(tmp_path, f"{TRAIN}    {last_line}\n")
    result = tracerec(tmp_path, "run", "--", *command)
    assert result.returncode == 0, result.stderr
    assert "trace written to trace.zst" in result.stderr
    for trace in tmp_path.glob("*.zst"):
        report = as_json(tmp_path, "analyze", trace)
        assert places(report) == [("autograd/freed-graph-reused", "train.py", line)]
        assert report["complete"]
