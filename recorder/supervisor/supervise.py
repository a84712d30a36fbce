"""Starts the command under the recorder, and collects its trace until it ends."""

import contextlib
import errno
import importlib.util
import os
import platform
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...traces.errors import TracerecError
from ...traces.format import clock
from ...traces.records.definitions import Recording
from ...traces.records.events import RecordingEnd, Signal
from ...traces.signals import signal_in_trace, status_in_trace
from .. import settings
from ..core import privacy, process_ids, status_files
from ..process.rss import resident_bytes
from . import buffer_folder, nesting
from .collector import Collector
from .output import Output
from .signals import SignalRelay
from .size_cap import SizeCap
from .watchdog import Watchdog

# Well inside NCCL's ten minutes, after which it tears the job down.
STALL_SECONDS = 120.0

CAPTURE_LIMIT = 4 << 30

# As with timeout(1).
_TIMED_OUT = 124

POLL_SECONDS = 0.1

# Ranks that their launcher does not wait for, such as Lightning's, get this long to finish.
_STRAGGLER_SECONDS = 5.0

_RECORDER = Path(__file__).parent.parent


@dataclass(frozen=True)
class Request:
    """The command to record, and the options of `tracerec run`."""

    command: tuple[str, ...]
    output: Path
    version: str
    run_id: str = ""
    journal_dir: Path | None = None
    disabled: tuple[str, ...] = ()
    full_window: tuple[int, int] | None = None
    stall_after: float = STALL_SECONDS
    timeout: float | None = None
    max_size: int | None = None
    capture: Path | None = None
    capture_limit: int = CAPTURE_LIMIT
    capture_steps: tuple[int, ...] = ()


@dataclass(frozen=True)
class Outcome:
    """How a recording ended.

    `status` is the command's exit status, as a shell gives it. `end` is None if the trace broke
    off.
    """

    status: int
    end: RecordingEnd | None
    timed_out: bool
    was_stopped: bool
    is_trimmed: bool
    nested: int  # recordings of a `tracerec run` under the command


def supervise(
    request: Request, tell: Callable[[str], None], should_stop: Callable[[], bool]
) -> Outcome:
    """Run and record the command. `tell` shows a message to the user.

    `should_stop` is asked again and again whether to end the job. Anything that rules out a
    recording raises before the command starts.
    """
    with buffer_folder.created(request.journal_dir) as buffer_dir, SignalRelay() as signals:
        output = Output(request.output)
        try:
            collector = start_trace(output, buffer_dir, request)
            job = _start_job(request, buffer_dir)
        except TracerecError:
            output.abandon()
            raise
        if output.moved_to is not None:
            tell(f"moved the existing {output.path} to {output.moved_to}")
        if not resident_bytes():
            tell("this system has no /proc, so host memory is not recorded or checked")
        end, nested = None, 0
        watchdog = Watchdog(job, collector, request.stall_after, request.timeout, should_stop)
        try:
            cap = SizeCap(output, collector, request.max_size)
            end = _collect(job, collector, signals, watchdog, cap, buffer_dir)
            cap.enforce()
            nested = nesting.append_inner_traces(buffer_dir, output.file)
            if output.rewrite_if_removed():
                tell(f"{output.path} was removed while the job ran, and has been written again")
            nesting.offer_to_outer(output.path)
        except Exception as error:  # whatever happens to the trace, the job must not notice
            reason = error.strerror if isinstance(error, OSError) else repr(error)
            tell(f"cannot go on writing {output.path}: {reason}; the job goes on unrecorded")
        while job.poll() is None:
            list(signals.relay(job))
            signals.sleep(POLL_SECONDS)
        with contextlib.suppress(OSError):
            output.file.close()
    status = job.returncode if job.returncode >= 0 else 128 - job.returncode
    return Outcome(
        _TIMED_OUT if watchdog.timed_out else status,
        end,
        watchdog.timed_out,
        watchdog.was_stopped,
        output.is_trimmed,
        nested,
    )


def _collect(
    job: "subprocess.Popen[bytes]",
    collector: Collector,
    signals: SignalRelay,
    watchdog: Watchdog,
    cap: SizeCap,
    buffer_dir: str,
) -> RecordingEnd:
    """Drain the ring buffers until the job and its stragglers have ended."""

    def poll() -> None:
        for number in signals.relay(job):
            collector.record(Signal(signal_in_trace(number)))
        collector.poll()
        cap.enforce()

    while job.poll() is None:
        poll()
        watchdog.check()
        signals.sleep(POLL_SECONDS)
    watchdog.finish()
    status_files.post_status(buffer_dir, job.pid, job.returncode)
    poll()
    deadline = time.monotonic() + _STRAGGLER_SECONDS
    while collector.running and time.monotonic() < deadline:
        signals.sleep(POLL_SECONDS)
        poll()
    return collector.finish(status_in_trace(job.returncode))


def start_trace(output: Output, buffer_dir: str, request: Request) -> Collector:
    steps = request.full_window
    ops = f"{steps[0]}:{steps[1]}" if steps else "off" if "windows" in request.disabled else "auto"
    recording = Recording(
        command=privacy.redact(request.command),
        host=platform.node(),
        started=clock.now(),
        version=request.version,
        run_id=request.run_id,
        options=(("ops", ops),),
    )
    try:
        return Collector(output.file, buffer_dir, recording)
    except OSError as error:
        raise TracerecError(
            f"cannot write the trace to {output.path}: {error.strerror}; "
            "choose another place with -o"
        ) from None


def _start_job(request: Request, buffer_dir: str) -> "subprocess.Popen[bytes]":
    program = request.command[0]
    try:
        # The job inherits every descriptor that the supervisor did; ours close on exec.
        return subprocess.Popen(
            request.command, env=job_environment(request, buffer_dir), close_fds=False
        )
    except OSError as error:
        if program.endswith(".py"):
            advice = f"run it with Python: tracerec run -- python {program}"
        elif error.errno == errno.ENOENT:
            advice = "check its spelling, and that its environment is active"
        else:
            advice = "check that it is an executable file, with a #! line if it is a script"
        raise TracerecError(f"cannot start {program}: {error.strerror}; {advice}") from None


def job_environment(request: Request, buffer_dir: str) -> dict[str, str]:
    """Return the environment in which every Python process starts the recorder."""
    msgpack = importlib.util.find_spec("msgpack")
    job_settings = settings.Settings(
        buffer_dir=buffer_dir,
        project=str(_project_root()),
        package=str(_RECORDER.parent),
        libraries=str(Path(msgpack.origin).parent.parent) if msgpack and msgpack.origin else "",
        disabled=request.disabled,
        full_window=request.full_window,
        expects_stalls=request.timeout is not None or request.stall_after != STALL_SECONDS,
        kernel=process_ids.this_kernel(),
        capture=str(request.capture.absolute()) if request.capture else "",
        capture_limit=request.capture_limit,
        capture_steps=request.capture_steps,
    )
    search_path = filter(None, [str(_RECORDER / "boot"), os.environ.get("PYTHONPATH")])
    return {
        **os.environ,
        settings.VARIABLE: job_settings.encode(),
        "PYTHONPATH": os.pathsep.join(search_path),
    }


def _project_root() -> Path:
    """Return the git repository around the working folder, or else that folder."""
    working_folder = Path.cwd()
    return next(
        (
            folder
            for folder in (working_folder, *working_folder.parents)
            if (folder / ".git").exists()
        ),
        working_folder,
    )
