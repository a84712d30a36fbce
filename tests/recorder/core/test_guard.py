"""When the recorder fails, the job finishes unchanged, with one warning."""

import os
import resource
import shutil
import subprocess
import warnings

import pytest
import torch
import torch.distributed as dist
from harness.commands import TIMEOUT_SECONDS, as_json, call, start, tracerec, wait_until, write
from harness.effort import THOROUGH, tiered
from harness.models import adam, batches, clip, fit, loader, mlp, mse, show, trainable
from harness.recorder_internals import break_probe, call_with, hide_proc, record_in_bare_fork
from tracerec.analyzers import rules
from tracerec.analyzers.engine.rule import Rule
from tracerec.recorder.settings import PROBES

IN_A_WINDOW, ON_THE_FAST_PATH = 2, 30  # steps
STEPS = 36


def uses_every_probe(broken_probe=None, broken_at=None):
    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{os.path.abspath('store')}", rank=0, world_size=1)
    model, scaler = mlp(dropout=0.1), torch.amp.GradScaler("cpu")
    optimizer = adam(model)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=STEPS)
    for step, (x, y) in enumerate(loader(STEPS, shuffle=True)):
        if step == broken_at:
            break_probe(broken_probe)
        optimizer.zero_grad()
        (loss := mse(model(x), y)).backward()
        clip(model)
        optimizer.step()
        schedule.step()
        dist.all_reduce(loss.detach())
    for x, y in loader(2, num_workers=1):
        optimizer.zero_grad()
        scaler.scale(mse(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.save(model.state_dict(), "weights")
    print(list(torch.utils.data.RandomSampler(range(9))))
    # Asking for compilation is enough to reach that probe. Compiling would take a second.
    torch.compile(model, backend="eager")
    show(model)


@pytest.fixture(scope="module")
def expected(bare, tmp_path_factory):
    run = bare.call(uses_every_probe, tmp_path_factory.mktemp("bare"))
    assert run.status == 0, run.stderr
    return run.stdout


def assert_not_checked(report, probe):
    """The rules that need a lost probe must not count as passed."""
    if probe == "ledger":
        needing = {rule.id for rule in rules.ALL if issubclass(rule, Rule)}
    else:
        needing = {rule.id for rule in rules.ALL if probe in getattr(rule, "probes", ())}
    # `branches` only sharpens where a finding points, and only `diff` reads what `setup` records.
    assert needing or probe in ("branches", "setup")
    assert needing <= report.not_checked.keys()


def failures():
    """Break each probe at one of the two steps. The other step adds less."""
    for number, probe in enumerate((*PROBES, "ledger")):
        first, other = (IN_A_WINDOW, ON_THE_FAST_PATH)[:: -1 if number % 2 else 1]
        yield pytest.param(probe, first)
        yield pytest.param(probe, other)


@pytest.mark.parametrize(("probe", "step"), list(tiered(failures(), quick=6, in_ci=2)))
def test_a_probe_raises(recorder, tmp_path, expected, probe, step):
    run = call_with(recorder, uses_every_probe, tmp_path, probe, step)
    assert (run.status, run.stdout) == (0, expected), run.stderr
    assert run.stderr.count("tracerec:") == run.stderr.count("injected") == 1, run.stderr
    assert not run.errors_and_warnings
    assert_not_checked(run.report, probe)


@pytest.mark.parametrize(
    "probes",
    [(probe,) for probe in PROBES] if THOROUGH else [tuple(PROBES)[::2], tuple(PROBES)[1::2]],
)
def test_a_probe_is_disabled(bare, tmp_path, expected, probes):
    run = record_in_bare_fork(bare, uses_every_probe, tmp_path, disabled=probes)
    assert (run.status, run.stdout) == (0, expected), run.stderr
    assert "tracerec:" not in run.stderr
    assert not run.errors_and_warnings
    for probe in probes:
        assert_not_checked(run.report, probe)


def trains():
    model, optimizer = trainable()
    fit(model, optimizer, batches(30))
    show(model)


@pytest.fixture(scope="module")
def weights(bare, tmp_path_factory):
    return bare.call(trains, tmp_path_factory.mktemp("bare")).stdout


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def test_there_is_no_room_for_a_ring_buffer(bare, tmp_path, weights):
    run = record_in_bare_fork(bare, trains, tmp_path, before=limit_file_size)
    assert (run.status, run.stdout) == (0, weights)
    assert run.stderr.count("recording is off in this process") == 1
    assert tracerec(tmp_path, "analyze", "trace.zst").returncode == 2


def trains_without_proc():
    hide_proc()
    trains()


def test_a_job_without_proc(recorder, tmp_path, weights):
    run = recorder.call(trains_without_proc, tmp_path)
    assert (run.status, run.stdout, run.stderr) == (0, weights, "")
    assert not run.report.findings
    assert "memory/growth" in run.report.not_checked


# What goes wrong below happens to the supervisor, so this job writes its events itself, and saves
# the seconds that importing torch takes.
JOB = """
    import os, time
    from tracerec.recorder.core.guard import Recorder
    from tracerec.recorder.settings import PROBES, Settings
    from tracerec.traces.records import definitions, events

    writer = Recorder(Settings.from_environment()).writer
    for probe in (*PROBES, "ledger"):
        writer.define(definitions.ProbeOn(probe))
    for step in range(1, 41):
        for event in (events.Batch(0, 0), events.Return(), events.StepEnd(step)):
            writer.emit(event)
        while step == 21 and os.path.exists("wait"):
            time.sleep(0.05)
    if "DIE_OF" in os.environ:
        os.kill(os.getpid(), int(os.environ["DIE_OF"]))
    writer.emit(events.Exit())
    print("finished")
"""


def run_with_mishap(folder, mishap):
    """Call `mishap` halfway through the job, and return the lines that tracerec printed."""
    write(folder, JOB)
    (folder / "wait").touch()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = ("run", "-o", "out/trace.zst", "--journal-dir=buffers", "--", "python", "train.py")
    with start(folder, *command, **pipes) as run:
        try:
            wait_until(lambda: "21 steps" in tracerec(folder, "info", "out/trace.zst").stdout)
            mishap(run)
        finally:
            (folder / "wait").unlink()
        stdout, stderr = run.communicate(timeout=TIMEOUT_SECONDS)
    assert (run.returncode, stdout) == (0, "finished\n")
    assert list(folder.glob("buffers/*")) == []
    return stderr.splitlines()


def test_the_traces_disk_fills(tmp_path):
    def fill(run):
        size = (tmp_path / "out/trace.zst").stat().st_size + 60
        resource.prlimit(run.pid, resource.RLIMIT_FSIZE, (size, size))

    warning, summary = run_with_mishap(tmp_path, fill)
    assert "the job goes on" in warning
    assert "an incomplete trace" in summary
    report = as_json(tmp_path, "analyze", "out/trace.zst")
    assert (report["findings"], report["complete"]) == ([], False)
    assert "run/crashed" in report["checks"]["not_checked"]


def test_the_output_folder_vanishes(tmp_path):
    warning, _ = run_with_mishap(tmp_path, lambda run: shutil.rmtree(tmp_path / "out"))
    assert "has been written again" in warning
    assert as_json(tmp_path, "info", "out/trace.zst")["steps"] == 40


def test_the_ring_buffers_folder_vanishes(tmp_path):
    run_with_mishap(tmp_path, lambda run: shutil.rmtree(tmp_path / "buffers"))
    assert as_json(tmp_path, "info", "out/trace.zst")["steps"] == 40
    assert tracerec(tmp_path, "analyze", "out/trace.zst").returncode == 0


def run_after(folder, setup, **options):
    """Run the job under a supervisor that first executes `setup`."""
    write(folder, JOB)
    supervisor = f"{setup}; import tracerec.cli.__main__"
    return call(folder, "python", "-c", supervisor, "run", "--", "python", "train.py", **options)


def test_a_supervisor_without_proc(tmp_path):
    result = run_after(tmp_path, "import tracerec.recorder.process.rss as r; r._PROC = '/nowhere'")
    assert (result.returncode, result.stdout) == (0, "finished\n")
    assert "has no /proc" in result.stderr
    report = as_json(tmp_path, "analyze")
    assert (report["findings"], report["complete"]) == ([], True)


def test_a_system_that_numbers_signals_otherwise(tmp_path):
    """On macOS, a bus error is 10."""
    setup = "import signal; signal.SIGBUS, signal.SIGUSR1 = 10, 30"
    run_after(tmp_path, setup, env={"DIE_OF": "10"})
    (finding,) = as_json(tmp_path, "analyze")["findings"]
    assert finding["rule"] == "run/crashed"
    assert "SIGBUS" in finding["message"]


def test_nothing_is_left_running(tmp_path):
    with start(tmp_path, "run", "--", "python", "-c", "pass", start_new_session=True) as run:
        assert run.wait(TIMEOUT_SECONDS) == 0
    with pytest.raises(ProcessLookupError):
        os.killpg(run.pid, 0)
