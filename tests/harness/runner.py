"""Records small programs in a fraction of a second each, by forking a process that has torch."""

import inspect
import json
import os
import select
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tracerec.analyzers.analysis import analyze
from tracerec.analyzers.engine.findings import Severity
from tracerec.recorder.supervisor.collector import Collector
from tracerec.recorder.supervisor.supervise import Request, job_environment
from tracerec.traces.records.definitions import Recording
from tracerec.traces.sources.trace import Trace

from harness.effort import THOROUGH
from harness.folding import assert_same_when_folded, lengthened

TESTS = Path(__file__).parent.parent

# These take some fifteen seconds to import, so the tests that need any share a second server.
LIBRARIES = (
    "accelerate",
    "lightning",
    "opacus",
    "peft",
    "transformers:BertModel",
    "transformers:GPT2LMHeadModel",
    "transformers:Trainer",
)

_SETTINGS = {
    "OMP_NUM_THREADS": "1",
    # Asking the driver whether there is a GPU would keep every later fork from using it.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "DS_ACCELERATOR": "cpu",  # or else DeepSpeed prints a warning with the time
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
}


@dataclass
class ProgramRun:
    """One run of a program."""

    folder: Path
    status: int

    @property
    def path(self):
        return self.folder / "trace.zst"

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text()

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()

    @cached_property
    def report(self):
        report = analyze(Trace([self.path]))
        if THOROUGH:
            assert_same_when_folded(lengthened(self.path, self.folder / "long.trace"))
        return report

    @property
    def errors_and_warnings(self):
        return [f for f in self.report.findings if f.severity is not Severity.NOTE]

    def events(self, *kinds):
        streams = Trace([self.path]).streams
        return [event for s in streams for _, event in s.events() if isinstance(event, kinds)]


class ProgramRunner:
    """Runs programs in forks of one server. With no folder for `journals`, they are not recorded.

    `preload` names what the server imports first, `core` chooses the recorder's core, and
    `options` are those of `tracerec run`.
    """

    def __init__(self, journals=None, preload=(), core=None, **options):
        self._journals = journals
        environment = dict(os.environ)
        if journals is not None:
            environment = job_environment(Request((), Path(), "test", **options), str(journals))
        if core is not None:
            environment["TRACEREC_CORE"] = core
        search_path = filter(None, [environment.get("PYTHONPATH"), str(TESTS)])
        self._server = subprocess.Popen(
            [sys.executable, "-m", "harness.fork_server", *preload],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**environment, "PYTHONPATH": os.pathsep.join(search_path), **_SETTINGS},
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._server.communicate()

    def call(self, function, folder):
        return self.run(inspect.getsourcefile(inspect.unwrap(function)), function.__name__, folder)

    def run(self, path, function, folder):
        folder.mkdir(parents=True, exist_ok=True)
        print(json.dumps([str(path), function, str(folder)]), file=self._server.stdin, flush=True)
        if self._journals is None:
            return ProgramRun(folder, int(self._server.stdout.readline()))
        with (folder / "trace.zst").open("wb") as file:
            collector = Collector(file, str(self._journals), Recording((), "", 0, "test", "", ()))
            while not select.select([self._server.stdout], [], [], 0.1)[0]:
                collector.poll()
            status = int(self._server.stdout.readline())
            collector.finish(status)
        return ProgramRun(folder, status)
