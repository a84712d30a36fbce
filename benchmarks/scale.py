"""Measure `tracerec analyze` on small, long and wide traces.

    python benchmarks/scale.py [PART...] [--against COMMAND]

The parts are small, long, varying, wide, cluster and million; by default, all. `long` and `varying`
analyze real recordings. `wide` and `cluster` multiply a real recording of two ranks, in which one
skips a collective, and `million` repeats the steps of a real one. `--against` is the path of
another version's `tracerec`, to run on the same traces. Each line is JSON.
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


def analyze(trace: Path, *options: str, command: str = "tracerec") -> Cost:
    return cost(command, "analyze", trace, "--format=json", *options)


def show(what: str, measured: Cost, **more: object) -> None:
    figures = measured._asdict()
    del figures["output"]
    print(json.dumps({"what": what, **figures, **more}), flush=True)


def derive(function: str, *arguments: object) -> None:
    """Run a function of `harness.multiply` apart, since a child's peak memory starts from ours."""
    script = f"from pathlib import *; from harness.multiply import *; {function}{arguments}"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT / "tests")


def small(folder: Path, options: argparse.Namespace) -> None:
    trace = ROOT / "tests/compatibility/traces/v1.zst"
    show("a small trace", min(analyze(trace) for _ in range(3)))


def long(folder: Path, options: argparse.Namespace) -> None:
    # Apart, since a child's peak memory starts from its parent's, and this imports torch.
    script = "from standin import build; print(f'{build.VARIABLE}={build.library()}')"
    library = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / "tests", text=True)
    mlp = (WORKLOAD, "mlp", f"--steps={options.steps}")
    on_stand_in = (
        *("env", f"PYTHONPATH={ROOT / 'tests'}", library.strip(), "python"),
        *(
            "-c",
            f"import runpy, standin.device; runpy.run_path({str(WORKLOAD)!r}, {{}}, '__main__')",
        ),
    )
    jobs = {
        "plain": ("tracerec", "python", *mlp),
        "four micro-batches": ("tracerec", "python", *mlp, "--micro-batches=4"),
        "two optimizers": ("tracerec", "python", *mlp, "--critic"),
        "DDP": ("tracerec", *TORCHRUN, "--nproc-per-node=2", *mlp),
        "the GPU stand-in": ("tracerec", *on_stand_in, *mlp[1:], "--device=cuda"),
    }
    if options.against:
        jobs["recorded by the other version"] = (
            options.against,
            Path(options.against).with_name("python"),
            *mlp,
        )
    for name, (recorder, *job) in jobs.items():
        run = cost(recorder, "run", "-o", trace := folder / f"{name}.zst", "--", *job)
        folded = analyze(trace, "--jobs=1")
        if not folded.output:
            sys.exit(f"nothing was recorded of the job: {name}")
        whole = cost(
            "env", "TRACEREC_FOLD=0", "tracerec", "analyze", trace, "--format=json", "--jobs=1"
        )
        show(
            f"{options.steps} steps, {name}",
            folded,
            share_of_the_run=round(folded.cpu_seconds / run.cpu_seconds, 3),
            share_without_folding=round(whole.cpu_seconds / run.cpu_seconds, 3),
            same_report=folded.output == whole.output,
            trace_bytes_per_step=round(trace.stat().st_size / options.steps, 1),
        )


def varying(folder: Path, options: argparse.Namespace) -> None:
    job = ("python", ROOT / "benchmarks/changing_experts.py", options.steps // 10)
    cost("tracerec", "run", "-o", trace := folder / "experts.zst", "--", *job)
    for command in filter(None, ("tracerec", options.against)):
        show(
            f"steps that never repeat, {command}",
            min(analyze(trace, command=command) for _ in range(3)),
        )


def multiplied(folder: Path, steps: int, ranks: int) -> Path:
    if not (source := folder / f"two-ranks-{steps}.zst").exists():
        job = (*TORCHRUN, "--nproc-per-node=2", ROOT / "benchmarks/skipping_rank.py", steps)
        cost("tracerec", "run", "-o", source, "--", *job)
    derive("multiply", source, trace := folder / f"{ranks}-ranks.zst", ranks, ranks * 2 // 3)
    return trace


def show_ranks(what: str, ranks: int, measured: Cost) -> None:
    (finding,) = json.loads(measured.output)["findings"]
    if f"rank {ranks * 2 // 3} " not in finding["message"].replace(",", ""):
        sys.exit(f"the rank that skipped is not named: {finding['message']}")
    show(f"{ranks} ranks, {what}", measured)


def wide(folder: Path, options: argparse.Namespace) -> None:
    trace = multiplied(folder, 1000, options.ranks)
    for command in filter(None, ("tracerec", options.against)):
        show_ranks(command, options.ranks, analyze(trace, "--jobs=1", command=command))
    show_ranks("--jobs 2", options.ranks, analyze(trace, "--jobs=2"))
    show(
        "its HTML page",
        cost(
            "tracerec",
            "analyze",
            trace,
            "--jobs=1",
            "--format=html",
            "-o",
            page := folder / "wide.html",
        ),
        page_bytes=page.stat().st_size,
    )


def cluster(folder: Path, options: argparse.Namespace) -> None:
    from harness.cluster import dask_scheduler

    with dask_scheduler() as address:
        for ranks in (2 * options.ranks, 16 * options.ranks):
            trace = multiplied(folder, 20, ranks)
            show_ranks("20 steps, Dask", ranks, analyze(trace, f"--scheduler={address}"))


def million(folder: Path, options: argparse.Namespace) -> None:
    if not (source := folder / "plain.zst").exists():
        cost(
            "tracerec",
            "run",
            "-o",
            source,
            "--",
            "python",
            WORKLOAD,
            "mlp",
            f"--steps={options.steps}",
        )
    derive("repeat_steps", source, trace := folder / "million.zst", 10)
    last = 10 * options.steps - options.steps // 10
    state_at = "from tracerec import replayer, traces; "
    state_at += f"replayer.state_at(traces.open_trace({str(trace)!r}), {last})"
    show("analyze", analyze(trace))
    show("replay --step", cost("tracerec", "replay", trace, f"--step={last}"))
    show("state_at", cost(sys.executable, "-c", state_at))
    show("time", cost("tracerec", "time", trace))
    page = folder / "million.html"
    show(
        "the HTML page",
        cost("tracerec", "analyze", trace, "--format=html", "-o", page),
        page_bytes=page.stat().st_size,
    )


def main() -> None:
    parts = {part.__name__: part for part in (small, long, varying, wide, cluster, million)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", type=parts.__getitem__, default=parts.values())
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--against", metavar="COMMAND")
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        for part in options.parts:
            part(Path(folder), options)


if __name__ == "__main__":
    main()
