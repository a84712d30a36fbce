"""Records the use of `torch.compile` and CUDA graphs, inside which other probes see nothing."""

import functools
import sys

from ....traces.records.events import Compiled
from ...core import notices
from ...core.guard import Recorder
from ...schedule import Schedule
from ...torch_compat import DYNAMO_EVAL_FRAME, DYNAMO_OUTPUT_GRAPH
from ...tracking.patching import Probe, before
from .graph_replays import GraphReplays


def install(probe: Probe, recorder: Recorder, schedule: Schedule) -> None:
    def patch_request() -> None:
        announce = before(lambda call: recorder.publish(notices.CompileRequested()))
        probe.patch(sys.modules[DYNAMO_EVAL_FRAME].OptimizeContext, "__init__", announce)

    def record_compiled() -> None:
        recorder.writer.emit(Compiled(recorder.stacks.current_stack()))

    def patch_tracing() -> None:
        # `probe.patch` would not do: it ignores calls while a compiler runs, and this runs only
        # then.
        graph = sys.modules[DYNAMO_OUTPUT_GRAPH].OutputGraph
        original = graph.__init__

        @functools.wraps(original)
        def __init__(*args: object, **kwargs: object) -> None:
            probe.guard(record_compiled)
            original(*args, **kwargs)

        probe.set(graph, "__init__", __init__)

    GraphReplays(probe, recorder, schedule)
    probe.when_imported(DYNAMO_EVAL_FRAME, patch_request)
    probe.when_imported(DYNAMO_OUTPUT_GRAPH, patch_tracing)
