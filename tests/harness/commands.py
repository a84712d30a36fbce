"""Runs the `tracerec` command and other programs, as a user does."""

import json
import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from tracerec.cli.main import main

ROOT = Path(__file__).parent.parent.parent
BIN = Path(sys.executable).parent
ENVIRONMENT = {
    **os.environ,
    "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
TORCHRUN = ("torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")

# Generous, since it only stops a hang.
TIMEOUT_SECONDS = 240


def call(folder, *command, env=None, **options):
    return subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env={**ENVIRONMENT, **(env or {})},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
        **options,
    )


def tracerec(folder, *arguments, **options):
    """Run a command in `folder`, and return a `CompletedProcess`.

    A command that only reads traces runs in this process, which saves starting Python. `run`,
    `recover`, and any call with `subprocess` options get a process of their own.
    """
    if options or arguments[:1] in (("run",), ("recover",)):
        return call(folder, "tracerec", *arguments, **options)
    argv = ["tracerec", *map(str, arguments)]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "argv", argv)
        result = CliRunner().invoke(click.Command("main", callback=main), catch_exceptions=False)
    return subprocess.CompletedProcess(argv, result.exit_code, result.stdout, result.stderr)


def start(folder, *arguments, **options):
    command = ["tracerec", *map(str, arguments)]
    return subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, text=True, **options)


def as_json(folder, command, *traces):
    result = tracerec(folder, command, *(traces or ["trace.zst"]), "--format", "json")
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


def write(folder, source, name="train.py"):
    """Returns the number of the line that ends in `# here`, if one does."""
    text = textwrap.dedent(source)
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)
    return next((n for n, line in enumerate(text.split("\n"), 1) if line.endswith("# here")), None)


def places(report):
    alarms = [finding for finding in report["findings"] if finding["severity"] != "note"]
    return [(f["rule"], f["location"]["file"], f["location"]["line"]) for f in alarms]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)
