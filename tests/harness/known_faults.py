"""Faulty runs for the tests of what `analyze` reports, suppresses and accepts."""

import json

from harness.commands import ROOT, places, tracerec, write

_STORED = ROOT / "tests" / "compatibility" / "traces"

# A job that crashed, and the rule that names the cause.
CRASH = _STORED / "v1.zst"
CAUSE = "autograd/step-before-backward"

# A job that finished, but never trained one of its layers. `PROGRAM` has the same fault.
UNTRAINED_TRACE = _STORED / "0.1.0-unoptimized-parameters.zst"
UNTRAINED = "optimizer/unoptimized-parameters"
PROGRAM = """\
import torch

def main():
    body = torch.nn.Linear(4, 4)
    head = torch.nn.Linear(4, 1)
    model = torch.nn.Sequential(body, torch.nn.Tanh(), head)
    optimizer = torch.optim.SGD(
        body.parameters(),
        lr=0.1,
    )
    for _ in range(6):
        model.zero_grad()
        model(torch.randn(3, 4)).sum().backward()
        optimizer.step()
"""


def record(recorder, folder, program=PROGRAM):
    """Record the program's `main` as `folder/trace.zst`, and return the report."""
    write(folder, program)
    run = recorder.run(folder / "train.py", "main", folder)
    assert run.status == 0, run.stderr
    return run.report


def analyze_as_json(folder, *arguments):
    result = tracerec(folder, "analyze", *arguments, "--format", "json")
    assert result.stdout, result.stderr
    return result.returncode, json.loads(result.stdout)


def reported_rules(report):
    return [rule for rule, _, _ in places(report)]


def suppression_reasons(report):
    return [(finding["rule"], finding["reason"]) for finding in report["suppressed"]]
