"""Score the `tracerec` on PATH on programs that were written from public bug reports.

    python benchmarks/accuracy.py [FOLDER...]

Each program has one fault, and `--fixed` runs its correct twin. A fault is pinpointed if the first
error or warning is on a line marked `# culprit`. Any error or warning on a twin is a false alarm.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

FOLDERS = sorted((Path(__file__).resolve().parent / "bug_reports").iterdir())
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def launcher(program: Path) -> list[str]:
    ranks = re.findall(r"^# ranks = (\d+)", program.read_text(), re.MULTILINE)[0]
    torchrun = ["torchrun", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return ["python"] if ranks == "1" else torchrun


def reported_lines(program: Path, *arguments: str) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        record = ["tracerec", "run", "--", *launcher(program), str(program), *arguments]
        is_twin = bool(arguments)
        subprocess.run(record, cwd=folder, env=ENVIRONMENT, capture_output=True, check=is_twin)
        analyze = ["tracerec", "analyze", "trace.zst", "--format=json", "--fail-on=never"]
        findings = json.loads(subprocess.check_output(analyze, cwd=folder))["findings"]
    return [each["location"]["line"] for each in findings if each["severity"] != "note"]


def judge(program: Path) -> str:
    if reported_lines(program, "--fixed"):
        return "false alarm"
    if not (lines := reported_lines(program)):
        return "missed"
    is_marked = program.read_text().split("\n")[lines[0] - 1].endswith("# culprit")
    return "pinpointed" if is_marked else "at another line"


def main() -> None:
    for folder in [Path(name).resolve() for name in sys.argv[1:]] or FOLDERS:
        outcomes: Counter[str] = Counter()
        for program in sorted(folder.glob("*.py")):
            outcomes[outcome := judge(program)] += 1
            print(f"{program.stem}: {outcome}", file=sys.stderr)
        print(json.dumps({"folder": folder.name, "programs": outcomes.total(), **outcomes}))


if __name__ == "__main__":
    main()
