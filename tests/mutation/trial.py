"""Records mutants, and decides for each whether the rules got it right.

To print the figures of docs/accuracy.md, run `python -m mutation.trial` in `tests/`.
"""

import enum
import inspect
import tempfile
from collections import Counter
from pathlib import Path

from harness.runner import ProgramRunner

from mutation import loops, mutants

SEED = 0

# The kinds of call that suffer when one of each kind is missing or misplaced.
HARMS = {
    "clear": {"backward", "step"},
    "backward": {"step", "unscale", "clear"},
    "clip": {"step"},
    "unscale": {"clip", "step"},
    "step": {"backward", "schedule", "update", "clip", "unscale"},
    "update": {"unscale", "step"},
    "schedule": set(),
    "mode": {"forward"},
}


class Outcome(enum.Enum):
    QUIET = "same weights, and no error or warning"
    FALSE_ALARM = "same weights, but an error or a warning"
    CAUGHT = "other weights or a crash, and a finding that points at the mutation"
    MISSED = "other weights or a crash, but no such finding"


class Trial:
    """Compares each mutant's final weights with those of its original loop."""

    def __init__(self, recorder, folder):
        self._recorder, self._folder = recorder, folder
        self._weights = {}
        for loop in loops.LOOPS:
            original, _ = self._record(inspect.getsource(loop), loop.__name__)
            assert original.status == 0, original.stderr
            assert not original.errors_and_warnings
            self._weights[loop.__name__] = original.stdout

    def outcome(self, mutant):
        run, lines = self._record(mutant.source, mutant.loop)
        findings = run.errors_and_warnings
        if run.stdout == self._weights[mutant.loop]:
            return Outcome.FALSE_ALARM if findings else Outcome.QUIET
        is_caught = any(_points_at_mutation(finding, lines, mutant.kind) for finding in findings)
        return Outcome.CAUGHT if is_caught else Outcome.MISSED

    def _record(self, source, name):
        script = self._folder / "mutant.py"
        script.write_text(text := mutants.program(source, name, SEED))
        return self._recorder.run(script, None, self._folder), text.splitlines()


def _points_at_mutation(finding, lines, kind):
    """Whether the finding cites the mutated call or one that it harms, and is more than a crash."""
    sites = [finding.location, *(evidence.site for evidence in finding.evidence)]
    cited = [lines[site.line - 1] for site in sites if site.file.endswith("mutant.py")]
    relevant = (mutants.MUTATED in line or mutants.kind_of(line) in HARMS[kind] for line in cited)
    return not finding.rule.startswith("run/") and any(relevant)


def main():
    with (
        tempfile.TemporaryDirectory() as journals,
        tempfile.TemporaryDirectory() as folder,
        ProgramRunner(journals) as recorder,
    ):
        trial = Trial(recorder, Path(folder))
        outcomes = {name: trial.outcome(mutant) for name, mutant in mutants.all_by_name().items()}
    counts = Counter(outcomes.values())
    print(*(f"{counts[outcome]:4}  {outcome.value}" for outcome in Outcome), sep="\n")
    print(*(name for name, outcome in outcomes.items() if outcome is Outcome.MISSED), sep="\n")


if __name__ == "__main__":
    main()
