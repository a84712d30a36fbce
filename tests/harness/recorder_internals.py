"""Lets a test's program reach into the recorder that is recording it.

The job loads the recorder under a private package name, so an import of `tracerec.recorder` would
get another copy. Every test that depends on the recorder's private names does so through here.
"""

import functools
import importlib
import inspect
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

from tracerec.recorder import settings
from tracerec.recorder.supervisor.collector import Collector
from tracerec.recorder.supervisor.supervise import Request, job_environment
from tracerec.traces.records.definitions import Recording


def _module(name):
    return importlib.import_module(f"_tracerec.recorder.{name}")


def break_probe(name):
    """From now on, whatever the recorder runs for this probe raises."""
    recorder = _module("core.guard").Recorder

    def fail(*args):
        raise ValueError("injected")

    def failing(enter):
        return lambda self, probe, f, *args: enter(self, probe, fail if probe == name else f, *args)

    recorder.guard, recorder.attempt = failing(recorder.guard), failing(recorder.attempt)


def disable_routines():
    """From now on, every call goes through its handler."""
    _module("tracking.routines")._WARMUP_CALLS = 10**9


def after_each_routine(callback):
    hook = _module("tracking.call_path").Hook
    end = hook._end_routine
    hook._end_routine = lambda *args: (callback(), end(*args))[1]


def read_as_if_on_a_device(make_event):
    """Send every tensor read the way of a CUDA tensor, with a stand-in for the CUDA event."""
    reader = _module("tracking.tensor_reader")
    reader.on_device, reader.host_float = lambda _: True, lambda _: None
    reader.copy_to_host = lambda flat: (flat.clone(), make_event())


def hide_proc():
    _module("process.rss")._PROC = "/nowhere"


def call_with(runner, program, folder, *arguments):
    """Like `runner.call`, for a program that takes arguments, which must be literals."""
    return _run_source(runner, folder, f"{_expression_for(program)}(*{arguments!r})")


def record_in_bare_fork(bare, program, folder, *, before=None, arguments=(), **options):
    """Record a program with a recorder of its own, without the cost of another fork server.

    The recorder starts in a fork that has torch already, after `before(*arguments)` has run there.
    `options` are those of `tracerec run`. All that the program writes must fit in its ring buffer.
    """
    buffers = folder / "buffers"
    buffers.mkdir(parents=True)
    encoded = job_environment(Request((), Path(), "test", **options), str(buffers))[
        settings.VARIABLE
    ]
    lines = [
        "from harness.recorder_internals import _record",
        f"{_expression_for(before)}(*{arguments!r})" if before else "",
        f"_record({encoded!r}, {_expression_for(program)})",
    ]
    with (folder / "trace.zst").open("wb") as file:
        collector = Collector(file, str(buffers), Recording((), "", 0, "test", "", ()))
        run = _run_source(bare, folder, "\n".join(lines))
        collector.finish(run.status)
    return run


def _record(encoded_settings, program):
    os.environ[settings.VARIABLE] = encoded_settings
    importlib.import_module("tracerec.recorder.boot._tracerec_boot")
    # The recorder sees the end of a child that starts after it, but not of this process.
    child = multiprocessing.get_context("fork").Process(target=program)
    child.start()
    child.join()
    sys.exit(child.exitcode)


def _expression_for(function):
    return f"load({inspect.getsourcefile(function)!r})[{function.__name__!r}]"


def _run_source(runner, folder, source):
    folder.mkdir(parents=True, exist_ok=True)
    script = folder / "launch.py"
    script.write_text(f"from harness.recorder_internals import load\n{source}\n")
    return runner.run(script, None, folder)


load = functools.cache(runpy.run_path)
