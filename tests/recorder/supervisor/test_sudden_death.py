"""The trace holds all that was committed, whichever process dies and whenever."""

import itertools
import os
import random
import signal
import subprocess
import threading
import time

import pytest
from harness.commands import TIMEOUT_SECONDS, as_json, start, tracerec, wait_until, write
from harness.effort import THOROUGH
from harness.models import batch, clip, mse, trainable
from tracerec.recorder.process.rss import is_running
from tracerec.traces.records import events
from tracerec.traces.sources.trace import Trace

SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT, signal.SIGTERM, signal.SIGINT)
DEATHS = 100 if THOROUGH else 10


def last_step_in(folder):
    """The job appends a byte to this file after each step."""
    return (folder / "steps").stat().st_size if (folder / "steps").exists() else 0


def recorded_steps(path):
    streams = Trace([path]).streams
    return [e.step for s in streams for _, e in s.events() if isinstance(e, events.StepEnd)]


def train_forever():
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    (model, optimizer), steps = trainable(), os.open("steps", os.O_WRONLY | os.O_CREAT)
    os.symlink(str(os.getpid()), "pid")
    while True:
        x, y = batch()
        optimizer.zero_grad()
        mse(model(x), y).backward()
        clip(model)
        optimizer.step()
        os.write(steps, b".")


@pytest.mark.parametrize("trial", range(DEATHS))
def test_a_signal_at_a_random_moment(recorder, tmp_path, trial):
    number, delay = SIGNALS[trial % len(SIGNALS)], random.Random(trial).uniform(0, 0.5) ** 2

    def strike():
        while not last_step_in(tmp_path) and not finished.wait(0.002):
            pass
        # Python drops a KeyboardInterrupt that lands in a finalizer, so press again.
        for pause in itertools.chain([delay], itertools.repeat(5)):
            if finished.wait(pause):
                return
            os.kill(int(os.readlink(tmp_path / "pid")), number)

    finished = threading.Event()
    (striker := threading.Thread(target=strike)).start()
    recorded = recorder.call(train_forever, tmp_path)
    finished.set()
    striker.join()

    assert recorded.status == (1 if number == signal.SIGINT else -number), recorded.stderr
    steps = recorded_steps(recorded.path)
    assert steps == list(range(1, len(steps) + 1))
    assert len(steps) - last_step_in(tmp_path) in (0, 1)
    assert recorded.report.complete
    assert [finding.rule for finding in recorded.report.findings] == ["run/crashed"]
    assert "tracerec:" not in recorded.stderr


JOB = """
    import os, time
    import torch

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    os.symlink(str(os.getpid()), "pid")
    with open("steps", "wb", buffering=0) as steps, open("times", "w", buffering=1) as times:
        while not os.path.exists("stop"):
            optimizer.zero_grad()
            model(torch.randn(3, 2)).square().sum().backward()
            optimizer.step()
            steps.write(b".")
            print(time.time(), file=times)
            time.sleep(0.005)
"""
JOURNALS = ("--journal-dir", "journals")


@pytest.fixture
def running(tmp_path):
    write(tmp_path, JOB)
    options = {"stderr": subprocess.DEVNULL, "start_new_session": True}
    with start(tmp_path, "run", *JOURNALS, "--", "python", "train.py", **options) as run:
        wait_until(lambda: last_step_in(tmp_path) > 400)
        yield run
        (tmp_path / "stop").touch()


@pytest.mark.slow
def test_the_job_outlives_its_supervisor_and_is_recovered(tmp_path, running):
    early = tracerec(tmp_path, "recover", "trace.zst", *JOURNALS)
    assert (early.returncode, "still recording" in early.stderr) == (2, True)
    running.kill()
    running.wait(TIMEOUT_SECONDS)
    steps_at_death = last_step_in(tmp_path)
    wait_until(lambda: last_step_in(tmp_path) > steps_at_death + 100)
    assert "recover again" in tracerec(tmp_path, "recover", "trace.zst", *JOURNALS).stderr
    (tmp_path / "stop").touch()
    wait_until(lambda: not is_running(int(os.readlink(tmp_path / "pid"))))

    assert tracerec(tmp_path, "recover", "trace.zst", *JOURNALS).returncode == 0
    assert recorded_steps(tmp_path / "trace.zst") == list(range(1, last_step_in(tmp_path) + 1))
    assert tracerec(tmp_path, "analyze", "trace.zst").returncode == 0
    assert list((tmp_path / "journals").iterdir()) == []
    again = tracerec(tmp_path, "recover", "trace.zst", *JOURNALS)
    assert (again.returncode, "no ring buffers of trace.zst" in again.stderr) == (2, True)


@pytest.mark.slow
def test_the_whole_tree_is_killed(tmp_path, running):
    killed_at = time.time()
    os.killpg(running.pid, signal.SIGKILL)
    wait_until(lambda: not is_running(int(os.readlink(tmp_path / "pid"))))
    running.wait(TIMEOUT_SECONDS)

    report = as_json(tmp_path, "analyze")
    assert (report["findings"], report["complete"]) == ([], False)
    if THOROUGH:  # a loaded machine may hold the supervisor up for any time
        times = map(float, (tmp_path / "times").read_text().split())
        due = sum(finished < killed_at - 2 for finished in times)
        assert len(recorded_steps(tmp_path / "trace.zst")) >= due
    tracerec(tmp_path, "recover", "trace.zst", *JOURNALS)
    assert len(recorded_steps(tmp_path / "trace.zst")) - last_step_in(tmp_path) in (0, 1)
