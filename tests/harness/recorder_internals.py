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
import types
from pathlib import Path

import torch
from tracerec.recorder import settings
from tracerec.recorder.supervisor.collector import Collector
from tracerec.recorder.supervisor.supervise import Request, job_environment
from tracerec.traces.records.definitions import Recording


def _module(name):
    return importlib.import_module(f"_tracerec.recorder.{name}")


def _recorder():
    return _module("installation").Installation.current.recorder


def break_probe(name):
    """From now on, whatever the recorder runs for this probe raises."""

    def attempt(self, probe, function, *args):
        return self.working_attempt(probe, self.broken if probe == self.victim else function, *args)

    def broken(*args):
        raise ValueError("injected")

    # The core holds this method already, so it is the method's code that has to change.
    recorder = _recorder()
    method = type(recorder).attempt
    copy = types.FunctionType(method.__code__, method.__globals__)
    vars(recorder).update(working_attempt=copy.__get__(recorder), broken=broken, victim=name)
    method.__code__ = attempt.__code__
    recorder.core.forget_plans()


def disable_plan_cache():
    """From now on, every call is described afresh."""
    _module("tracking.planner").Planner._cache = lambda *args: None


def recorder_frames(function):
    """Call `function`, and return the names of the recorder's Python functions that ran."""
    stacks, names = _module("core.stacks"), []

    def on_event(frame, event, argument):
        if event == "call" and stacks.WRAPPER_VARIABLE in frame.f_code.co_freevars:
            names.append("wrapper")
        elif event == "call" and frame.f_code.co_filename.startswith(stacks.OWN_FILES):
            names.append(frame.f_code.co_name)

    sys.setprofile(on_event)
    try:
        function()
    finally:
        sys.setprofile(None)
    return names


def set_limit(name, value):
    limits = _module("core.limits")
    assert hasattr(limits, name)
    setattr(limits, name, value)


def kept_definitions():
    """Places in the code are left out, since a slow step's sampled stack adds some."""
    kinds = [kind.__name__ for kind, _ in _recorder().writer._definitions]
    return len([kind for kind in kinds if kind not in ("Site", "Stack")])


def is_in_window():
    key = torch._C._dispatch_key_parse(_module("probes.ops.observer").UPPER_KEY)
    return torch._C._dispatch_tls_is_dispatch_key_included(key)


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
