"""Runs everything that needs a GPU, and prints a table for docs/gpus.md. See `make gpu-check`.

TEST_DEVICE=stand-in rehearses it on a machine without one.
"""

import contextlib
import json
import os
import platform
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).resolve().parent.parent
LOGS = ROOT / "build" / "gpu-check"
DEVICE = os.environ.get("TEST_DEVICE", "cuda")
WORKERS = min(8, max(2, len(os.sched_getaffinity(0)) // 2))

# Each part's title, its limit in seconds, and what pytest runs. With the benchmark's limit, these
# add up to less than ten minutes.
TESTS = (
    ("GPU tests", 130, ["tests/gpu", "--ignore=tests/gpu/test_nccl.py"]),
    ("NCCL", 110, ["tests/gpu/test_nccl.py"]),
    ("Rule tests on the device", 190, ["tests/analyzers/rules", "-m", "not libraries"]),
)
BENCHMARK_SECONDS = 120


def run(title, seconds, *arguments):
    """Return the exit status, or None past the limit, and the path of the output."""
    log = LOGS / f"{title.lower().replace(' ', '-')}.log"
    print(f"{title}: see {log.relative_to(ROOT)}", file=sys.stderr)
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env={**os.environ, "TEST_DEVICE": DEVICE},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        return process.wait(seconds), log
    except subprocess.TimeoutExpired:
        return None, log
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def run_tests(title, seconds, selection):
    (results := LOGS / "results.xml").unlink(missing_ok=True)
    options = [f"-n{WORKERS}", "-v", "--tb=short", "--snapshot-warn-unused"]
    status, _ = run(title, seconds, "-m", "pytest", *options, f"--junitxml={results}", *selection)
    if status is None or not results.exists():
        return False, f"did not finish in {seconds} s" if status is None else "did not start"
    counts = Counter(map(outcome, ElementTree.parse(results).iter("testcase")))
    return status == 0, ", ".join(f"{count} {name}" for name, count in counts.most_common())


def outcome(case):
    tags = {child.tag for child in case}
    return "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"


def measure_overhead(title):
    workload = ["gpt", "--device=cuda", "--steps=100"] if DEVICE == "cuda" else ["mlp"]
    arguments = ["benchmarks/overhead.py", *workload, "--alone", "--pairs=2"]
    status, log = run(title, BENCHMARK_SECONDS, *arguments)
    if status != 0:
        return False, f"did not finish in {BENCHMARK_SECONDS} s" if status is None else "failed"
    figures = json.loads(log.read_text().splitlines()[-1])
    step = f"{figures['bare_us_per_step'] / 1000:.3g} ms step of `{workload[0]}`"
    return True, f"{figures['ratio']:.3f}x on a {step}"


def describe_machine():
    versions = f"torch {torch.__version__}, Python {platform.python_version()}"
    if DEVICE != "cuda":
        return f"The {DEVICE}, {versions}"
    if not torch.cuda.is_available():
        sys.exit(f"{versions} finds no GPU; name another Python with `make gpu-check PYTHON=...`")
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, {versions}, NCCL {nccl}"


def main():
    machine = describe_machine()
    LOGS.mkdir(parents=True, exist_ok=True)
    rows = {title: run_tests(title, *rest) for title, *rest in TESTS}
    rows["Overhead"] = measure_overhead("Overhead")
    print(f"| Check | {machine} |\n|---|---|")
    for title, (_, result) in rows.items():
        print(f"| {title} | {result} |")
    sys.exit(not all(is_good for is_good, _ in rows.values()))


if __name__ == "__main__":
    main()
