"""Score the `tracerec` on PATH on programs that were written from public bug reports.

    python benchmarks/accuracy.py [FOLDER...]

Each program has one fault, and `--fixed` runs its correct twin. A fault is pinpointed if the first
error or warning is on a line marked `# culprit`. Any error or warning on a twin is a false alarm.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

FOLDERS = sorted((Path(__file__).resolve().parent / "bug_reports").iterdir())


def reported_lines(program: Path, *arguments: str) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        record = ["tracerec", "run", "--", "python", str(program), *arguments]
        subprocess.run(record, cwd=folder, capture_output=True, check=True)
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
        outcomes = Counter(map(judge, sorted(folder.glob("*.py"))))
        print(json.dumps({"folder": folder.name, "programs": outcomes.total(), **outcomes}))


if __name__ == "__main__":
    main()
