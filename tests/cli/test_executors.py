"""The report is the same in one process, in a process pool and on a Dask cluster."""

import json
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch.distributed as dist
from harness.cluster import dask_scheduler
from harness.commands import ROOT, free_port, tracerec
from harness.models import batches, mlp, mse, sgd
from harness.multiply import multiply
from harness.ranks import on_ranks, replicate
from tracerec.analyzers.analysis import analyze
from tracerec.analyzers.engine.processes import Workers
from tracerec.cli import executors
from tracerec.traces.errors import TracerecError
from tracerec.traces.sources.trace import Trace


@on_ranks(hangs=True)
def one_rank_skips_a_collective(rank):
    model = replicate(mlp())
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches(40)):
        optimizer.zero_grad()
        (loss := mse(model(x), y)).backward()
        optimizer.step()
        if (rank, step) != (1, 30):
            dist.broadcast(loss.detach(), 0)


@pytest.fixture(scope="module")
def many_ranks(recorder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    source = recorder.call(one_rank_skips_a_collective, folder).path
    multiply(source, folder / "wide.zst", ranks=24, odd_rank=17)
    return folder


def report(folder, *options):
    result = tracerec(folder, "analyze", "wide.zst", "--format=json", *options)
    assert (result.returncode, result.stderr) == (1, "")
    return json.loads(result.stdout)


def test_a_process_pool_names_the_same_rank_among_many(many_ranks):
    alone = report(many_ranks, "--jobs=1")
    assert [finding["rule"] for finding in alone["findings"]] == ["distributed/collective-mismatch"]
    assert "rank 17 " in alone["findings"][0]["message"]
    assert report(many_ranks, "--jobs=2") == alone


@pytest.mark.slow
def test_a_dask_cluster_gives_the_same_report(many_ranks):
    with dask_scheduler() as address:
        assert report(many_ranks, f"--scheduler={address}") == report(many_ranks, "--jobs=1")


@pytest.mark.slow
def test_an_unreachable_dask_scheduler_is_explained(monkeypatch):
    monkeypatch.setattr(executors, "_CONNECT_TIMEOUT_SECONDS", 0.5)
    trace, address = (
        Trace([ROOT / "tests/compatibility/traces/v1.zst"]),
        f"tcp://127.0.0.1:{free_port()}",
    )
    with pytest.raises(TracerecError, match="cannot reach a Dask scheduler"):
        executors.workers_for(trace, None, address).__enter__()


def a_long_graph_is_cut():
    model = mlp(outputs=4)
    optimizer, ((x, _),) = sgd(model), batches(1)
    for _ in range(300):
        x = model(x)
    x.detach().sum().backward()
    optimizer.step()


def test_a_finding_about_a_deep_graph_survives_pickling(recorder, tmp_path):
    recorded = recorder.call(a_long_graph_is_cut, tmp_path)
    assert [finding.rule for finding in recorded.errors_and_warnings] == ["autograd/graph-cut"]
    with ProcessPoolExecutor(1) as pool:
        assert analyze(Trace([recorded.path]), workers=Workers(pool, 1)) == recorded.report
