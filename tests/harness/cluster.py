"""A real Dask scheduler with two workers, on loopback."""

import contextlib

from distributed import LocalCluster


@contextlib.contextmanager
def dask_scheduler():
    """Yields its address."""
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
    ) as cluster:
        yield cluster.scheduler_address
