"""Measure `tracerec analyze` on small, long and wide traces.

    python benchmarks/scale.py [--steps N] [--ranks N]

Long traces are real recordings. Wide ones multiply a real recording of two ranks and 1,000 steps,
in which one rank skips a collective. Each line is JSON.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from overhead import TORCHRUN, WORKLOAD

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tests"))


class Cost(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_mib: float  # of the largest process
    output: str


def cost(*command: object) -> Cost:
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    usage = os.wait4(process.pid, 0)[2]
    wall, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    return Cost(round(wall, 2), round(cpu, 2), round(usage.ru_maxrss / 1024), output)


def analyze(trace: Path, *options: str) -> Cost:
    return cost("tracerec", "analyze", trace, "--format=json", *options)


def show(what: str, measured: Cost, **more: object) -> None:
    figures = measured._asdict()
    del figures["output"]
    print(json.dumps({"what": what, **figures, **more}), flush=True)


def small() -> None:
    show("import torch", min(cost("python", "-c", "import torch") for _ in range(3)))
    show(
        "a small trace", min(analyze(ROOT / "tests/compatibility/traces/v1.zst") for _ in range(3))
    )


def long(folder: Path, most: int) -> None:
    for steps in (most // 10, most):
        trace = folder / f"{steps}-steps.zst"
        job = ("python", WORKLOAD, "mlp", f"--steps={steps}")
        run, analysis = cost("tracerec", "run", "-o", trace, "--", *job), analyze(trace)
        share = round(analysis.cpu_seconds / run.cpu_seconds, 3)
        size = round(trace.stat().st_size / steps, 1)
        show(f"{steps} steps", analysis, share_of_the_run=share, trace_bytes_per_step=size)


def wide(folder: Path, most: int) -> None:
    from harness.cluster import dask_scheduler

    job = (*TORCHRUN, "--nproc-per-node=2", ROOT / "benchmarks/skipping_rank.py", 1000)
    cost("tracerec", "run", "-o", source := folder / "two.zst", "--", *job)
    for ranks in (most // 10, most):
        trace, odd_rank = folder / f"{ranks}-ranks.zst", ranks * 2 // 3
        # In a process of its own, since a child's peak memory starts from its parent's.
        script = (
            f"import sys; sys.path.append({str(ROOT / 'tests')!r}); from pathlib import Path; "
            "from harness.multiply import multiply; "
            f"multiply(Path({str(source)!r}), Path({str(trace)!r}), {ranks}, {odd_rank})"
        )
        subprocess.run(["python", "-c", script], check=True)
        alone = analyze(trace, "--jobs=1")
        (finding,) = json.loads(alone.output)["findings"]
        if f"rank {odd_rank} " not in finding["message"]:
            sys.exit(f"rank {odd_rank} is not named: {finding['message']}")
        show(f"{ranks} ranks, one process", alone, finding=finding["message"])
    shared = analyze(trace, "--jobs=2")
    show(f"{ranks} ranks, --jobs 2", shared, same_report=shared.output == alone.output)
    with dask_scheduler() as address:
        spread = analyze(trace, f"--scheduler={address}")
    show(f"{ranks} ranks, Dask", spread, same_report=spread.output == alone.output)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--steps", type=int, default=100_000, help="0 leaves long traces out")
    parser.add_argument("--ranks", type=int, default=1024, help="0 leaves wide traces out")
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        small()
        if options.steps:
            long(Path(folder), options.steps)
        if options.ranks:
            wide(Path(folder), options.ranks)


if __name__ == "__main__":
    main()
