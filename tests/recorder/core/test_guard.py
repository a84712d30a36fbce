"""When the recorder fails, the job finishes unchanged, with one warning."""

import os
import resource
import shutil
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from harness.commands import TIMEOUT_SECONDS, as_json, call, start, tracerec, wait_until, write
from harness.effort import THOROUGH
from harness.models import adam, batches, clip, loader, mlp, mse, show
from harness.runner import ProgramRunner
from tracerec.analyzers import rules
from tracerec.recorder.settings import PROBES

BROKEN_AT = (2, 30)  # inside an op window, and once calls are routine


def break_probe(name):
    """From now on, whatever the recorder runs for that probe raises."""
    recorder = sys.modules["_tracerec.recorder.core.guard"].Recorder

    def fail(*args):
        raise ValueError("injected")

    def failing(enter):
        return lambda self, probe, f, *args: enter(self, probe, fail if probe == name else f, *args)

    recorder.guard, recorder.attempt = failing(recorder.guard), failing(recorder.attempt)


def meets_every_probe():
    """The folder's name says which probe breaks, and at which step."""
    warnings.simplefilter("ignore")
    probe, _, broken_at = os.path.basename(os.getcwd()).partition("-")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{os.path.abspath('store')}", rank=0, world_size=1)
    model, scaler = mlp(dropout=0.1), torch.amp.GradScaler("cpu")
    optimizer = adam(model)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=140)
    for step, (x, y) in enumerate(loader(140, shuffle=True)):
        if str(step) == broken_at:
            break_probe(probe)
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
    with torch.no_grad():
        print(torch.compile(model, backend="eager")(batches(1)[0][0]))
    show(model)


@pytest.fixture(scope="module")
def expected(bare, tmp_path_factory):
    recorded = bare.call(meets_every_probe, tmp_path_factory.mktemp("bare"))
    assert recorded.status == 0, recorded.stderr
    return recorded.stdout


def assert_not_checked(report, probe):
    needing = {rule.id for rule in rules.ALL if probe in getattr(rule, "probes", ())}
    assert needing <= report.not_checked.keys()


@pytest.mark.parametrize(
    ("probe", "step"),
    [
        (probe, step)
        for number, probe in enumerate((*PROBES, "ledger"))
        for step in (BROKEN_AT if THOROUGH else [BROKEN_AT[number % 2]])
    ],
)
def test_a_probe_raises(recorder, tmp_path, expected, probe, step):
    recorded = recorder.call(meets_every_probe, tmp_path / f"{probe}-{step}")
    assert (recorded.status, recorded.stdout) == (0, expected), recorded.stderr
    assert recorded.stderr.count("tracerec:") == recorded.stderr.count("injected") == 1, (
        recorded.stderr
    )
    assert not recorded.errors_and_warnings
    assert_not_checked(recorded.report, probe)


@pytest.mark.parametrize(
    "probes", [(probe,) for probe in PROBES] if THOROUGH else [tuple(PROBES)[1::2]]
)
def test_a_probe_is_disabled(tmp_path, expected, probes):
    with ProgramRunner(tmp_path, disabled=probes) as recorder:
        recorded = recorder.call(meets_every_probe, tmp_path / "job")
    assert (recorded.status, recorded.stdout, "tracerec:" in recorded.stderr) == (
        0,
        expected,
        False,
    )
    assert not recorded.errors_and_warnings
    for probe in probes:
        assert_not_checked(recorded.report, probe)


JOB = """
    import os, time
    import torch

    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(40):
        optimizer.zero_grad()
        model(torch.randn(3, 2)).square().sum().backward()
        optimizer.step()
        while step == 20 and os.path.exists("wait"):
            open("waiting", "w").close()
            time.sleep(0.05)
    print(model.weight.tolist())
"""


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    write(folder := tmp_path_factory.mktemp("bare"), JOB)
    return call(folder, "python", "train.py", check=True).stdout


def run_while(folder, mishap):
    """Returns the job's output, and the lines that tracerec added."""
    write(folder, JOB)
    (folder / "wait").touch()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = ("run", "-o", "out/trace.zst", "--journal-dir=journals", "--", "python", "train.py")
    with start(folder, *command, **pipes) as run:
        wait_until((folder / "waiting").exists)
        wait_until(lambda: "21 steps" in tracerec(folder, "info", "out/trace.zst").stdout)
        mishap(run)
        (folder / "wait").unlink()
        stdout, stderr = run.communicate(timeout=TIMEOUT_SECONDS)
    assert run.returncode == 0
    assert list(folder.glob("journals/*")) == []
    return stdout, stderr.splitlines()


def test_the_traces_disk_fills(tmp_path, weights):
    def fill(run):
        size = (tmp_path / "out/trace.zst").stat().st_size + 60
        resource.prlimit(run.pid, resource.RLIMIT_FSIZE, (size, size))

    stdout, (warning, last_word) = run_while(tmp_path, fill)
    assert stdout == weights
    assert "the job goes on" in warning
    assert "an incomplete trace" in last_word
    report = as_json(tmp_path, "analyze", "out/trace.zst")
    assert (report["findings"], report["complete"]) == ([], False)
    assert "run/crashed" in report["checks"]["not_checked"]


def test_the_output_folder_vanishes(tmp_path, weights):
    stdout, (warning, _) = run_while(tmp_path, lambda run: shutil.rmtree(tmp_path / "out"))
    assert stdout == weights
    assert "has been written again" in warning
    assert as_json(tmp_path, "info", "out/trace.zst")["steps"] == 40


def test_the_journals_folder_vanishes(tmp_path, weights):
    stdout, _ = run_while(tmp_path, lambda run: shutil.rmtree(tmp_path / "journals"))
    assert stdout == weights
    assert tracerec(tmp_path, "analyze", "out/trace.zst").returncode == 0


def test_there_is_no_room_for_a_journal(tmp_path, weights):
    write(tmp_path, JOB)
    result = tracerec(tmp_path, "run", "--", "sh", "-c", "ulimit -f 100; python train.py")
    assert (result.returncode, result.stdout) == (0, weights)
    assert result.stderr.count("recording is off in this process") == 1
    assert tracerec(tmp_path, "analyze", "trace.zst").returncode == 2


def test_a_system_without_proc(tmp_path, weights):
    hide = "import sys; sys.modules['{}.recorder.process.rss']._PROC = '/nowhere'"
    write(
        tmp_path,
        JOB.replace("torch.manual_seed(0)", f"torch.manual_seed(0); {hide.format('_tracerec')}"),
    )
    supervisor = f"import tracerec.recorder.process.rss; {hide.format('tracerec')}"
    supervisor += "; import tracerec.cli.__main__"
    result = call(tmp_path, "python", "-c", supervisor, "run", "--", "python", "train.py")
    assert (result.returncode, result.stdout) == (0, weights)
    assert "has no /proc" in result.stderr
    report = as_json(tmp_path, "analyze")
    assert (report["findings"], report["complete"]) == ([], True)
    assert "memory/growth" in report["checks"]["not_checked"]


def test_a_system_that_numbers_signals_otherwise(tmp_path):
    """On macOS, a bus error is 10."""
    supervisor = "import signal; signal.SIGBUS, signal.SIGUSR1 = 10, 30"
    supervisor += "; import tracerec.cli.__main__"
    write(
        tmp_path, "import os, torch; torch.nn.Linear(1, 1)(torch.ones(1)); os.kill(os.getpid(), 10)"
    )
    call(tmp_path, "python", "-c", supervisor, "run", "--", "python", "train.py")
    (finding,) = as_json(tmp_path, "analyze")["findings"]
    assert finding["rule"] == "run/crashed"
    assert "SIGBUS" in finding["message"]


def test_nothing_is_left_running(tmp_path):
    with start(tmp_path, "run", "--", "python", "-c", "pass", start_new_session=True) as run:
        assert run.wait(TIMEOUT_SECONDS) == 0
    with pytest.raises(ProcessLookupError):
        os.killpg(run.pid, 0)
