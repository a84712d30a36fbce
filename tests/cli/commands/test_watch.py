"""`run --watch` and `tracerec watch`, on jobs that would otherwise go on for ever."""

import contextlib
import json
import os
import pty
import subprocess

import pytest
from harness.commands import TORCHRUN, as_json, start, tracerec, wait_until, write
from tracerec.analyzers.engine.findings import Finding, Report, Severity
from tracerec.cli.live import hook
from tracerec.replayer.locations import UNKNOWN

ENDLESS = """
    import itertools, os, time, torch, torch.distributed as dist
    model = torch.nn.Linear(4, 1)
    if rank := os.environ.get("RANK"):
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in itertools.takewhile(lambda _: not os.path.exists("enough"), itertools.count()):
        x = torch.rand(8, 4) * (torch.nan if step == 100 and rank != "0" else 1)
        optimizer.zero_grad()
        model(x).square().mean().backward()  # $(touch injected)
        optimizer.step()
        time.sleep(0.01)
"""


@pytest.mark.parametrize("launcher", [("python",), pytest.param(TORCHRUN, marks=pytest.mark.slow)])
def test_a_nan_stops_the_job(tmp_path, launcher):
    write(tmp_path, ENDLESS)
    options = ("--stop-on", "error", "--on-finding", "cat >> sent; exit 3")
    result = tracerec(tmp_path, "run", *options, "--", *launcher, "train.py")
    assert result.returncode == 1
    assert result.stderr.count("error[autograd/non-finite]") == 1
    assert ("on rank 1" in result.stderr) == (launcher == TORCHRUN)
    assert result.stderr.count("the --on-finding command exited with status 3") == 1
    assert "the job was ended for a finding" in result.stderr
    sent = [json.loads(line) for line in (tmp_path / "sent").read_text().splitlines()]
    found = [f for f in as_json(tmp_path, "analyze")["findings"] if f["rule"] != "run/crashed"]
    places = [[(f["rule"], f["location"], f["step"]) for f in each] for each in (sent, found)]
    assert sorted(map(str, places[0])) == sorted(map(str, places[1]))
    assert not (tmp_path / "injected").exists()


@pytest.mark.slow
def test_watch_shows_a_table_on_a_terminal_and_lines_elsewhere(tmp_path):
    write(tmp_path, ENDLESS)
    terminal, its_end = pty.openpty()
    on_terminal = start(tmp_path, "watch", "trace.zst", stdout=its_end, stderr=its_end)
    os.close(its_end)
    piped = start(tmp_path, "watch", ".", stdout=subprocess.PIPE)
    job, shown = start(tmp_path, "run", "--", "python", "train.py"), bytearray()
    try:
        wait_until(lambda: shown.extend(os.read(terminal, 1 << 16)) or b"non-finite" in shown)
        assert job.poll() is None
    finally:
        (tmp_path / "enough").touch()
    with contextlib.suppress(OSError):
        while data := os.read(terminal, 1 << 16):
            shown += data
    assert (job.wait(), on_terminal.wait()) == (0, 1)
    assert all(
        word in shown for word in (b"speed", b"/s", b"MiB", b"finished", b"1 error in 1 rank")
    )
    lines = piped.communicate()[0]
    assert lines.startswith("rank 0, step ")
    assert (piped.returncode, lines.count("error["), "\x1b" in lines) == (1, 1, False)


def test_a_file_that_is_no_trace(tmp_path):
    (tmp_path / "notes").write_text("text")
    result = tracerec(tmp_path, "watch", "notes")
    assert (result.returncode, "not a tracerec trace" in result.stderr) == (2, True)


def test_a_hook_that_hangs_costs_one_warning(monkeypatch, capfd):
    monkeypatch.setattr(hook, "_TIMEOUT_SECONDS", 0.1)
    finding = Finding("a/b", Severity.ERROR, "", UNKNOWN, [0], 0, 1, [], "")
    hanging = hook.Hook("sleep 600")
    hanging.send(Report([finding, finding], [], {}, 1, 1))
    hanging.finish()
    assert capfd.readouterr().err.count("the --on-finding command was ended") == 1
