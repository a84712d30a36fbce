"""Chooses where ranks are replayed: in this process, in a process pool or on a Dask cluster."""

import contextlib
import os
import signal
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor

from ..analyzers.engine.processes import Workers
from ..traces.errors import TracerecError
from ..traces.sources.trace import Trace

# Starting processes pays off only if there are at least this many compressed bytes besides the
# largest stream.
_MIN_PARALLEL_BYTES = 200_000

_CONNECT_TIMEOUT_SECONDS = 10


@contextlib.contextmanager
def workers_for(trace: Trace, jobs: int | None, scheduler: str | None) -> Iterator[Workers | None]:
    """Yield the workers for `--jobs` and `--scheduler`, or None to replay in this process."""
    if scheduler is not None:
        if jobs is not None:
            raise TracerecError("--jobs applies only to local processes; remove it or --scheduler")
        with _dask_workers(scheduler) as workers:
            yield workers
        return
    sizes = sorted(stream.size for stream in trace.streams if stream.number)
    if jobs is None:
        jobs = _cores() if sum(sizes[:-1]) >= _MIN_PARALLEL_BYTES else 1
    if (jobs := min(jobs, len(sizes))) <= 1:
        yield None
        return
    from concurrent.futures import ProcessPoolExecutor

    # Ctrl-C reaches the whole process group. The workers die silently, and this process handles it.
    pool = ProcessPoolExecutor(jobs, None, signal.signal, (signal.SIGINT, signal.SIG_DFL))
    try:
        yield Workers(pool, jobs)
    except BrokenExecutor:
        raise TracerecError(
            "a worker process died, perhaps for lack of memory; try fewer --jobs"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def _dask_workers(address: str) -> Iterator[Workers]:
    try:
        import distributed
    except ImportError:
        raise TracerecError(
            '--scheduler needs Dask; in a clone of tracerec, run: pip install ".[dask]"'
        ) from None
    import importlib.metadata

    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise TracerecError(
            f"cannot reach a Dask scheduler at {address} ({error}); "
            "give the address that `dask scheduler` prints, such as tcp://10.0.0.1:8786"
        ) from None
    with client:
        required = importlib.metadata.version("torch-tracerec")
        worker_versions = client.run(
            importlib.metadata.version, "torch-tracerec", on_error="return"
        )
        if not worker_versions:
            raise TracerecError(f"the Dask cluster at {address} has no workers; start some")
        for worker, version in worker_versions.items():
            if version != required:
                raise TracerecError(
                    f"the Dask worker at {worker} does not have tracerec {required}; "
                    "install it on every worker"
                )
        try:
            yield Workers(client.get_executor(pure=False), sum(client.nthreads().values()))
        except (distributed.KilledWorker, distributed.CancelledError) as error:
            raise TracerecError(
                f"the Dask cluster did not finish ({type(error).__name__}); see its workers' logs"
            ) from None
