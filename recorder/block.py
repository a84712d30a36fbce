"""Records one block of a running process. A thread of that process does the supervisor's work."""

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Iterator
from importlib.metadata import version

from . import settings
from .core.threads import start_hidden_thread
from .supervisor import buffer_folder, nesting
from .supervisor.collector import Collector
from .supervisor.output import Output, trace_path
from .supervisor.supervise import POLL_SECONDS, Request, job_environment, start_trace

# A stall is noticed from outside a process, where nobody is.
_DISABLED = ("stalls",)

_KEPT_BY_CHILD: list[object] = []  # so that they are never cleaned up


@contextlib.contextmanager
def recording(path: str) -> Iterator[None]:
    # Under `tracerec run`, the recorder that is running was loaded under a private name.
    package = "_tracerec.recorder" if "_tracerec" in sys.modules else __package__
    substitute = importlib.import_module(".installation", package).substitute
    request = Request(
        tuple(sys.argv), trace_path(path), version("torch-tracerec"), disabled=_DISABLED
    )
    with contextlib.ExitStack() as stack:
        buffer_dir = stack.enter_context(buffer_folder.created(None))
        output = Output(request.output)
        collector = start_trace(output, buffer_dir, request)
        stack.callback(nesting.offer_to_outer, output.path.absolute())
        stack.enter_context(_collecting(collector, output, buffer_dir))
        encoded = job_environment(request, buffer_dir)[settings.VARIABLE]
        stack.enter_context(_variable(encoded))
        stack.enter_context(substitute(encoded))
        pid = os.getpid()
        try:
            yield
        finally:
            if os.getpid() != pid:  # a forked child is leaving the block, which is its parent's
                _KEPT_BY_CHILD.append(stack.pop_all())


@contextlib.contextmanager
def _variable(encoded: str) -> Iterator[None]:
    """Set what makes the block's child processes record too."""
    before = os.environ.get(settings.VARIABLE)
    os.environ[settings.VARIABLE] = encoded
    try:
        yield
    finally:
        os.environ.pop(settings.VARIABLE, None)
        os.environ.update({} if before is None else {settings.VARIABLE: before})


@contextlib.contextmanager
def _collecting(collector: Collector, output: Output, buffer_dir: str) -> Iterator[None]:
    """Drain the ring buffers meanwhile. Whatever happens to the trace, the job must not notice."""
    is_over, has_ended, errors = threading.Event(), threading.Event(), list[Exception]()

    def drain() -> None:
        try:
            while not is_over.wait(POLL_SECONDS):
                collector.poll()
        except Exception as error:
            errors.append(error)
        finally:
            has_ended.set()

    start_hidden_thread(drain)
    status = 1
    try:
        yield
        status = 0
    except BaseException as error:
        status = int(isinstance(error, Exception | KeyboardInterrupt))
        raise
    finally:
        is_over.set()
        has_ended.wait()
        try:
            with output.file:
                collector.end_running(status)
                collector.finish(status)
                nesting.append_inner_traces(buffer_dir, output.file)
                output.rewrite_if_removed()
        except OSError as error:
            errors.append(error)
        for failure in errors[:1]:
            print(f"tracerec: could not write all of {output.path}: {failure}", file=sys.stderr)
