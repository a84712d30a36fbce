"""A trace reads the same whichever versions recorded it, and whichever system reads it."""

import pytest
from harness.commands import ROOT, as_json, call, tracerec

STORED = ROOT / "tests" / "compatibility" / "traces"

BARE_SYSTEM = """
import os, signal, sys

sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd", "grp", "pty", "torch"]))
for name in ["fork", "killpg", "getuid", "geteuid", "sched_getaffinity", "sysconf", "uname"]:
    delattr(os, name)
for name in ["SIGKILL", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGPIPE", "SIGBUS", "SIGXCPU"]:
    delattr(signal, name)

def refuse(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc", "/sys", "/dev/shm")):
        os._exit(99)

sys.addaudithook(refuse)
import tracerec.cli.__main__
"""


@pytest.mark.parametrize("version", ["2.6.0", "2.9.1", "2.13.0", "2.16.0"])
def test_a_trace_from_another_torch(tmp_path, version):
    """Each is of examples/two_losses.py, recorded by `examples/record_samples.py --for-tests`."""
    trace = STORED / f"torch-{version}.zst"
    assert version in tracerec(tmp_path, "info", trace).stdout
    report = as_json(tmp_path, "analyze", trace)
    (finding,) = report["findings"]
    assert (report["complete"], finding["rule"]) == (True, "autograd/step-before-backward")
    assert finding["location"]["source"].strip() == "optimizer.step()"
    result = tracerec(tmp_path, "replay", trace, "--execute")
    assert result.returncode == 1, result.stdout + result.stderr


@pytest.mark.parametrize(
    "command",
    [
        ["analyze"],
        ["analyze", "--format=html"],
        ["info"],
        ["replay"],
        ["memory"],
        ["export"],
        ["diff", STORED / "torch-2.6.0.zst"],
        ["scrub", "-o", "scrubbed.zst"],
    ],
    ids=lambda command: command[0],
)
def test_reading_needs_nothing_that_only_linux_has(tmp_path, command):
    arguments = [*command, STORED / "torch-2.13.0.zst"]
    (here := tmp_path / "here").mkdir()
    expected = tracerec(here, *arguments)
    result = call(tmp_path, "python", "-c", BARE_SYSTEM, *arguments)
    assert expected.returncode in (0, 1)
    assert (result.returncode, result.stdout) == (expected.returncode, expected.stdout)
