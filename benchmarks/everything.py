"""Measure every figure in docs/performance.md that needs no GPU. It takes about two hours."""

import subprocess
import sys
from pathlib import Path

COMMANDS = [
    "overhead.py transformer --pairs 5",
    "overhead.py mlp --pairs 5",
    "overhead.py transformer --core python --pairs 1",
    "overhead.py mlp --core python --pairs 1",
    *(
        f"overhead.py {model} --tool {tool} --steps {steps} --pairs 1"
        for model, steps in (("transformer", 100), ("mlp", 5000))
        for tool in ("profiler", "anomaly")
    ),
    "overhead.py transformer --tool traceml --pairs 1",
    "overhead.py mlp --tool traceml --pairs 1",
    "overhead.py transformer --capture",
    "overhead.py mlp --capture --pairs 1",
    "overhead.py deep --pairs 2",
    "overhead.py transformer --ranks 2",
    "overhead.py transformer --ranks 2 --fsdp2 --steps 100",
    "endurance.py",
    "scale.py",
]

if __name__ == "__main__":
    for command in COMMANDS:
        print(f"$ python benchmarks/{command}", flush=True)
        script, *arguments = command.split()
        subprocess.run([sys.executable, Path(__file__).parent / script, *arguments], check=True)
