"""Records a program with `--capture`, and replays what that saved."""

import inspect
import json
from dataclasses import dataclass

from tracerec.cli.reports.replay import capture as report
from tracerec.replayer.capture import verdict
from tracerec.replayer.capture.selection import select
from tracerec.traces.sources.trace import Trace

from harness.runner import ProgramRunner

# Late enough for the forward's ops to be reused, and for plans to be cached.
LATE_STEP = 30


@dataclass
class Capturer:
    runner: ProgramRunner
    folder: object

    def record(self, program, folder):
        return self.runner.call(program, folder)

    def replay(self, run, step=None, rank=None):
        """The JSON of `replay --execute --capture`, without its process of its own."""
        selection = select(Trace([run.path]), self.folder, rank, step)
        outcome = verdict.replay(selection, with_script=False)
        capture = next(each for each in selection.candidates if each.rank == outcome.rank)
        return json.loads(report.as_json(capture, outcome, None))


def capturer(tmp_path_factory, preload=(), **options):
    folder, journals = tmp_path_factory.mktemp("captures"), tmp_path_factory.mktemp("journals")
    with ProgramRunner(journals, preload, capture=folder, **options) as runner:
        yield Capturer(runner, folder)


def marked_line(program):
    lines, first = inspect.getsourcelines(program)
    return next(n for n, line in enumerate(lines, first) if line.endswith("# here\n"))
