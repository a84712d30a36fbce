"""Many ranks give the same report wherever they are replayed, and a long run fits under a size."""

import json
import random
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise

import pytest
import torch.distributed as dist
from harness.cluster import dask_scheduler
from harness.commands import ROOT, free_port, tracerec, write
from harness.models import batches, mlp, mse, sgd
from harness.multiply import multiply
from harness.ranks import on_ranks, replicate
from tracerec.analyzers.analysis import analyze
from tracerec.analyzers.engine.processes import Workers
from tracerec.cli import executors
from tracerec.recorder.supervisor.output import Output
from tracerec.traces.errors import TracerecError
from tracerec.traces.format.codec import Encoder
from tracerec.traces.format.writer import TraceWriter
from tracerec.traces.records import events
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


def test_one_rank_among_many_is_named_wherever_they_are_replayed(recorder, tmp_path):
    source = recorder.call(one_rank_skips_a_collective, tmp_path).path
    multiply(source, tmp_path / "wide.zst", ranks=24, odd_rank=17)

    def report(*options):
        result = tracerec(tmp_path, "analyze", "wide.zst", "--format=json", *options)
        assert (result.returncode, result.stderr) == (1, "")
        return json.loads(result.stdout)

    alone = report("--jobs=1")
    assert [finding["rule"] for finding in alone["findings"]] == ["distributed/collective-mismatch"]
    assert "rank 17 " in alone["findings"][0]["message"]
    assert report("--jobs=2") == alone
    with dask_scheduler() as address:
        assert report(f"--scheduler={address}") == alone


def a_long_graph_is_cut():
    model = mlp(outputs=4)
    optimizer, ((x, _),) = sgd(model), batches(1)
    for _ in range(300):
        x = model(x)
    x.detach().sum().backward()
    optimizer.step()


def test_a_finding_about_an_op_comes_back_from_a_worker(recorder, tmp_path):
    recorded = recorder.call(a_long_graph_is_cut, tmp_path)
    assert [finding.rule for finding in recorded.errors_and_warnings] == ["autograd/graph-cut"]
    with ProcessPoolExecutor(1) as pool:
        assert analyze(Trace([recorded.path]), workers=Workers(pool, 1)) == recorded.report


def test_a_scheduler_that_is_not_there(monkeypatch):
    monkeypatch.setattr(executors, "_CONNECT_TIMEOUT_SECONDS", 0.5)
    trace, address = (
        Trace([ROOT / "tests/compatibility/traces/v1.zst"]),
        f"tcp://127.0.0.1:{free_port()}",
    )
    with pytest.raises(TracerecError, match="cannot reach a Dask scheduler"):
        executors.workers_for(trace, None, address).__enter__()


def test_trimming_keeps_both_ends_and_says_what_went(tmp_path):
    output, encode, noise = Output(tmp_path / "trace.zst"), Encoder().encode, random.Random(0)
    writer = TraceWriter(output.file)
    supervisor, stream = writer.open_stream(), writer.open_stream()
    for step in range(1, 3001):
        rows = encode(events.Scalar(0, "loss", noise.random())) + encode(events.StepEnd(step))
        stream.append(events=rows)
        if step % 20 == 0:
            stream.flush()
        if output.file.tell() > 10_000:
            event_frames = output.trim(10_000)
            writer.move_to(output.file, event_frames)
    stream.close()
    supervisor.close()

    (kept,) = (stream for stream in Trace([output.path]).streams if stream.number)
    steps = [event.step for _, event in kept.events() if isinstance(event, events.StepEnd)]
    ((before, after),) = [(a, b) for a, b in pairwise(steps) if b != a + 1]
    assert (steps[0], steps[-1]) == (1, 3000)
    assert kept.missing_data == [
        f"steps {before:,} to {after - 1:,} were dropped to keep the trace under --max-size"
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["trace.zst"]


def test_a_fault_at_the_end_of_a_capped_run_is_found(tmp_path):
    line = write(
        tmp_path,
        """
        import random
        import time
        import torch

        model = torch.nn.Linear(2, 1)
        groups = [{"params": [torch.ones(1, requires_grad=True)]} for _ in range(100)]
        optimizer = torch.optim.SGD([{"params": model.parameters()}, *groups], lr=0.01)
        for step in range(2500):
            for group in groups:
                group["lr"] = random.random()  # which does not compress
            time.sleep(0.002)
            if step < 2490:
                optimizer.zero_grad()
            model(torch.randn(2)).square().sum().backward()
            optimizer.step()  # here
        """,
    )
    run = tracerec(tmp_path, "run", "--max-size=1MB", "--", "python", "train.py")
    assert "less the middle of the run" in run.stderr
    assert (tmp_path / "trace.zst").stat().st_size <= 1_000_000
    report = json.loads(tracerec(tmp_path, "analyze", "trace.zst", "--format=json").stdout)
    found = {f["rule"]: (f["location"]["line"], f["step"]) for f in report["findings"]}
    assert found["optimizer/stale-gradient"] == (line, 2490)
    assert not report["complete"]
    assert "--max-size" in report["warnings"][0]


def test_trimming_spares_a_later_run_that_took_the_name(tmp_path):
    first = Output(tmp_path / "trace.zst")
    TraceWriter(first.file).open_stream().close()
    second = Output(tmp_path / "trace.zst")
    second.file.write(b"the later run")
    second.file.close()
    first.trim(10_000)
    assert (tmp_path / "trace.zst").read_bytes() == b"the later run"
    assert Trace([second.moved_to]).streams[0].closed
