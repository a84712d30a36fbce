"""Runs the mutants, and says for each whether the rules got it right."""

import inspect
from typing import NamedTuple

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


class Outcome(NamedTuple):
    mutant: mutants.Mutant
    changed: bool  # the final weights, or it crashed
    rules: list[str]  # that gave an error or a warning
    named: bool

    @property
    def is_false_alarm(self):
        return not self.changed and bool(self.rules)

    @property
    def is_miss(self):
        return self.changed and not self.named

    def __str__(self):
        return f"{self.mutant.loop}: {self.mutant.change} {self.rules or ''}".strip()


def try_all(recorder, folder):
    for loop in loops.LOOPS:
        original = _record(recorder, folder, inspect.getsource(loop), loop.__name__)[0]
        assert original.status == 0, original.stderr
        assert not original.errors_and_warnings
        weights = original.stdout
        for mutant in mutants.mutants_of(loop):
            run, lines = _record(recorder, folder, mutant.source, mutant.loop)
            named = any(_names(finding, lines, mutant.kind) for finding in run.errors_and_warnings)
            yield Outcome(
                mutant, run.stdout != weights, [f.rule for f in run.errors_and_warnings], named
            )


def _record(recorder, folder, source, name):
    script = folder / "mutant.py"
    script.write_text(text := mutants.program(source, name, SEED))
    return recorder.run(script, None, folder), text.splitlines()


def _names(finding, lines, kind):
    """A finding that only repeats the traceback does not count."""
    sites = [finding.location, *(evidence.site for evidence in finding.evidence)]
    cited = [lines[site.line - 1] for site in sites if site.file.endswith("mutant.py")]
    relevant = (mutants.MUTATED in line or mutants.kind_of(line) in HARMS[kind] for line in cited)
    return not finding.rule.startswith("run/") and any(relevant)
