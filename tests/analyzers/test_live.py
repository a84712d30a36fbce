"""A live analysis ends with the report of `analyze`, and never calls final what that lacks."""

import pytest
import torch
from harness import live
from harness.commands import ROOT
from harness.models import batches, fit, mse, trainable
from tracerec.analyzers import analyze
from tracerec.analyzers.report_text import render
from tracerec.traces import open_trace

STORED = sorted(
    p for f in ("traces/samples", "tests/compatibility") for p in (ROOT / f).rglob("*.zst")
)


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.name)
def test_a_stored_trace(path, tmp_path):
    expected = analyze(open_trace(path))
    early, report = live.watched(path, tmp_path / "copy.zst")
    assert set(map(live.place_of, early)) <= set(map(live.place_of, expected.findings))
    assert render(report, verbose=True) == render(expected, verbose=True)


def never_clears():
    model, optimizer = trainable()
    for x, y in batches(200):
        mse(model(x), y).backward()
        optimizer.step()


def searches_for_a_rate():
    model, optimizer = trainable()
    saved = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    fit(model, optimizer, [*batches(100), (torch.full((8, 4), torch.inf), torch.ones(8, 1))])
    with torch.no_grad():
        [model(x) for x, _ in batches(2000)]
    model.load_state_dict(saved)
    fit(model, optimizer, batches(40))


@pytest.mark.parametrize(
    ("program", "rules"),
    [(never_clears, {"optimizer/stale-gradient"}), (searches_for_a_rate, set())],
)
def test_what_is_final_early(recorder, tmp_path, program, rules):
    early, report = live.watched(recorder.call(program, tmp_path).path, tmp_path / "copy.zst", 8)
    assert ({finding.rule for finding in early}, len(report.findings)) == (rules, 1)
