"""Records the use of `torch.compile`, inside which the other probes see nothing."""

import sys

from ....traces.records.events import Compiled
from ...torch_compat import DYNAMO_EVAL_FRAME, DYNAMO_OUTPUT_GRAPH
from ...tracking.job import Job
from ...tracking.patching import Handling, Invocation, Probe


def install(job: Job, probe: Probe) -> None:
    def on_request(invocation: Invocation) -> Handling:
        job.uses_compile = True
        job.suspend_window("torch.compile")
        yield

    def record_compiled() -> None:
        job.writer.emit(Compiled(job.current_stack()))

    def patch_request() -> None:
        probe.patch(sys.modules[DYNAMO_EVAL_FRAME].OptimizeContext, "__init__", on_request)

    def patch_tracing() -> None:
        # This cannot be a handler: handlers are skipped while a compiler runs, and this runs only
        # then.
        graph = sys.modules[DYNAMO_OUTPUT_GRAPH].OutputGraph
        original = graph.__init__

        def __init__(*args: object, **kwargs: object) -> None:
            probe.guard(record_compiled)
            original(*args, **kwargs)

        graph.__init__ = __init__

    for module, patch in ((DYNAMO_EVAL_FRAME, patch_request), (DYNAMO_OUTPUT_GRAPH, patch_tracing)):
        probe.when_imported(module, patch)
