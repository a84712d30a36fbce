"""A faulty program keeps its finding under changes that have nothing to do with the fault."""

import inspect
import runpy

import pytest
from harness import variations
from harness.commands import ROOT
from harness.effort import THOROUGH, tiered
from harness.recorder_internals import call_with
from tracerec.analyzers.report_text import render

NAMES = [variation.__name__ for variation in variations.ALL]
MIXTURES = [[name] for name in NAMES] if THOROUGH else [NAMES]


def faulty_programs():
    for family in ("autograd", "optimizer", "sampler", "distributed"):
        for path in sorted((ROOT / "tests/analyzers/rules" / family).glob("test_*.py")):
            for name, test in runpy.run_path(str(path)).items():
                if getattr(test, "finds", None) and not hasattr(test, "pytestmark"):
                    yield pytest.param(path, test, id=f"{path.stem}-{name}")


@pytest.mark.parametrize("names", MIXTURES, ids="+".join)
@pytest.mark.parametrize(("path", "test"), list(tiered(faulty_programs(), in_ci=4)))
def test_the_finding_stays(recorder, tmp_path, path, test, names):
    if "tensor_parallel" in inspect.getsource(test.program):  # torch cannot split such a layer
        names = [name for name in names if name != "many_tensors"]
    run = call_with(recorder, variations.run_varied, tmp_path, str(path), test.__name__, names)
    lines, first = inspect.getsourcelines(test.program)
    marked = {(test.finds, n) for n, line in enumerate(lines, first) if line.endswith("# here\n")}
    findings = run.report.findings if test.is_note else run.errors_and_warnings
    found = {(finding.rule, finding.location.line) for finding in findings}
    assert found & marked, run.stderr + render(run.report)
