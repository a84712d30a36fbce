"""Records the examples into traces/samples/, with nothing of this machine in them.

python examples/record_samples.py
python examples/record_samples.py --for-tests    one trace for the tests, named after this torch
"""

import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from tracerec.traces.format import rewrite
from tracerec.traces.records import definitions
from tracerec.traces.sources.trace import Trace

ROOT = Path(__file__).resolve().parent.parent

TORCHRUN = ("torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
LAUNCHERS = {
    "two_losses": TORCHRUN,
    "missing_zero_grad": ("python",),
    "detached_features": ("python",),
    "left_in_eval": ("python",),
}

HOST = "example"
VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def anonymous(record):
    """Unlike `tracerec scrub`, this keeps the source lines and messages that a sample is for."""
    if isinstance(record, definitions.Recording):
        return record._replace(host=HOST)
    if isinstance(record, definitions.Process):
        return record._replace(
            host=HOST,
            arguments=tuple(Path(a).name if a.startswith("/") else a for a in record.arguments),
            environment=tuple(pair for pair in record.environment if pair[0] in VARIABLES),
        )
    return record


def store(name, destination):
    with tempfile.TemporaryDirectory() as folder:
        raw = Path(folder, "trace.zst")
        command = ["tracerec", "run", "-o", raw, "--", *LAUNCHERS[name], f"examples/{name}.py"]
        subprocess.run(command, cwd=ROOT, check=False)  # one of them crashes
        with destination.open("wb") as sample:
            rewrite.rewrite(Trace([raw]).streams, sample, anonymous)


def main():
    if "--for-tests" in sys.argv:
        release = version("torch").partition("+")[0]
        store("two_losses", ROOT / "tests" / "compatibility" / "traces" / f"torch-{release}.zst")
    else:
        for name in LAUNCHERS:
            store(name, ROOT / "traces" / "samples" / f"{name}.zst")


if __name__ == "__main__":
    main()
