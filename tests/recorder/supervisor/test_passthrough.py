"""The job gets its input, terminal and signals, and its caller the output and status."""

import os
import pty
import signal
import subprocess

import pytest
from harness.commands import ENVIRONMENT, TIMEOUT_SECONDS, start, tracerec, write

COUNTS_SIGNALS = """
    import signal, sys, time
    received = []
    signal.signal(int(sys.argv[1]), lambda *_: received.append(1))
    print("ready", sys.stdin.isatty(), sys.stdout.isatty(), flush=True)
    while not received:
        time.sleep(0.01)
    time.sleep(0.5)
    sys.exit(10 + len(received))
"""


def test_streams_and_status(tmp_path):
    job = "import sys; print(input().upper()); print('aside', file=sys.stderr); sys.exit(7)"
    result = tracerec(tmp_path, "run", "--", "python", "-c", job, input="quiet\n")
    assert (result.returncode, result.stdout) == (7, "QUIET\n")
    aside, last_word = result.stderr.splitlines()
    assert aside == "aside"
    assert last_word.startswith("tracerec: ")


def test_a_death_by_signal_is_reported_as_a_shell_would(tmp_path):
    assert tracerec(tmp_path, "run", "--", "sh", "-c", "kill -SEGV $$").returncode == 139


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_once(tmp_path, number, send):
    write(tmp_path, COUNTS_SIGNALS)
    options = {"stdout": subprocess.PIPE, "start_new_session": True}
    with start(tmp_path, "run", "--", "python", "train.py", int(number), **options) as run:
        run.stdout.readline()
        send(run.pid, number)
        assert run.wait(TIMEOUT_SECONDS) == 11


def test_the_terminal_and_its_ctrl_c(tmp_path):
    write(tmp_path, COUNTS_SIGNALS)
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "--wait", "tracerec", "run", "--", "python", "train.py", "2"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with (
        subprocess.Popen(command, cwd=tmp_path, env=ENVIRONMENT, **streams) as run,
        open(ours, "r+b", buffering=0) as terminal,
    ):
        assert terminal.readline().split() == [b"ready", b"True", b"True"]
        terminal.write(b"\x03")
        assert run.wait(TIMEOUT_SECONDS) == 11
    os.close(theirs)


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    write(tmp_path, "print('customised')", "site/sitecustomize.py")
    env = {"PYTHONPATH": str(tmp_path / "site")}
    result = tracerec(tmp_path, "run", "--", "python", "-c", "print('job')", env=env)
    assert result.stdout.splitlines() == ["customised", "customised", "job"]


def test_no_journal_is_left_behind(tmp_path):
    tracerec(tmp_path, "run", "--journal-dir", "journals", "--", "python", "-c", "1 / 0")
    assert list((tmp_path / "journals").iterdir()) == []
