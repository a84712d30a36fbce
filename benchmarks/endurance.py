"""Record the MLP for many steps, and watch the job, its journal and the supervisor from outside.

    python benchmarks/endurance.py [--steps N] [--keep TRACE]

The last line is JSON. Steady state is from a tenth of the run's time to its end.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from overhead import WORKLOAD

MIB = 1 << 20


class Sample(NamedTuple):
    time: float
    supervisor_seconds: float
    resident: int
    journal_size: int


def sample(supervisor: int, journal: Path) -> Sample:
    nanoseconds = int(Path(f"/proc/{supervisor}/schedstat").read_text().split()[0])
    pages = int(Path(f"/proc/{journal.name.partition('-')[0]}/statm").read_text().split()[1])
    resident = pages * os.sysconf("SC_PAGE_SIZE")
    return Sample(time.monotonic(), nanoseconds / 1e9, resident, journal.stat().st_size)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        job = ["python", str(WORKLOAD), "mlp", f"--steps={options.steps}"]
        run = subprocess.Popen(["tracerec", "run", "--journal-dir=.", "--", *job], cwd=folder)
        samples = []
        while run.poll() is None:
            try:
                samples += [sample(run.pid, path) for path in Path(folder).glob("*/*.journal")]
            except OSError:  # the job has just ended
                break
            time.sleep(1)
        if run.wait():
            raise SystemExit(f"the job exited {run.returncode}")
        size = Path(folder, "trace.zst").stat().st_size
        if options.keep:
            shutil.move(Path(folder, "trace.zst"), options.keep)
    first, last = samples[len(samples) // 10], samples[-3]
    share = (last.supervisor_seconds - first.supervisor_seconds) / (last.time - first.time)
    figures = {
        "supervisor_percent_of_a_core": round(100 * share, 2),
        "job_rss_mib": [round(s.resident / MIB, 1) for s in (first, last)],
        "journal_mib": [round(s.journal_size / MIB, 1) for s in (first, last)],
        "trace_bytes_per_step": round(size / options.steps, 1),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
