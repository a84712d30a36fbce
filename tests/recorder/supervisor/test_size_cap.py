"""`--max-size` drops the middle of a run, and keeps its start and its end."""

import random
from itertools import pairwise

import pytest
from harness.commands import as_json, tracerec, write
from harness.models import batches, mse, trainable
from tracerec.analyzers.analysis import analyze
from tracerec.recorder.supervisor.output import Output
from tracerec.recorder.supervisor.size_cap import SizeCap
from tracerec.traces.format.codec import Encoder
from tracerec.traces.format.writer import TraceWriter
from tracerec.traces.records import events
from tracerec.traces.sources.trace import Trace


def test_trimming_keeps_both_ends_and_names_the_dropped_steps(tmp_path):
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


def test_trimming_spares_a_later_run_that_took_the_name(tmp_path):
    first = Output(tmp_path / "trace.zst")
    TraceWriter(first.file).open_stream().close()
    second = Output(tmp_path / "trace.zst")
    second.file.write(b"the later run")
    second.file.close()
    first.trim(10_000)
    assert (tmp_path / "trace.zst").read_bytes() == b"the later run"
    assert Trace([second.moved_to]).streams[0].closed


def stops_clearing_in_step_50():
    model, optimizer = trainable()
    for step, (x, y) in enumerate(batches(60)):
        if step < 50:
            optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()


def test_a_fault_at_the_end_of_a_capped_run_is_found(recorder, tmp_path):
    """Copies a short recording through the cap, with padding that makes its middle large."""
    recorded = recorder.call(stops_clearing_in_step_50, tmp_path / "whole")
    output, encode, noise = Output(tmp_path / "trace.zst"), Encoder().encode, random.Random(0)
    writer = TraceWriter(output.file)
    cap = SizeCap(output, writer, 100_000)
    for original in Trace([recorded.path]).streams:
        stream = writer.stream(original.number)
        stream.append(definitions=b"".join(map(encode, original.definitions())))
        for _, event in original.events():
            stream.append(events=encode(event))
            if isinstance(event, events.StepEnd) and event.step < 40:
                stream.append(events=encode(events.Thread(0, noise.randbytes(10_000).hex())))
                stream.flush()
                cap.enforce()
        stream.close()

    assert output.path.stat().st_size <= 100_000
    report = analyze(Trace([output.path]))
    (found,), (expected,) = report.findings, recorded.report.findings
    assert (found.rule, found.step) == ("optimizer/stale-gradient", 50)
    assert found.location == expected.location
    assert "--max-size" in report.missing_data[0]


@pytest.mark.slow
def test_run_applies_the_cap_and_says_so(tmp_path):
    write(
        tmp_path,
        """
        import random
        import torch

        groups = [{"params": [torch.ones(1, requires_grad=True)]} for _ in range(1000)]
        optimizer = torch.optim.SGD(groups, lr=0.01)
        for step in range(300):
            for group in groups:
                group["lr"] = random.random()  # 7 kB a step that do not compress
            optimizer.step()
        """,
    )
    run = tracerec(tmp_path, "run", "--max-size=1MB", "--", "python", "train.py")
    assert "without the middle of the run" in run.stderr
    assert "--max-size" in as_json(tmp_path, "info")["warnings"][0]
