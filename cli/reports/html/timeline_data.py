"""Builds the data of the timeline, which lanes.js reads.

Times are in microseconds since the first lane began.
"""

from collections import Counter
from typing import Any

from ....replayer import formatting
from ....replayer.locations import Locator
from ....replayer.state.definitions import DefinitionTable
from ....replayer.timeline.lanes import PHASES, Focus, Lane, Phase, Span, StepRange
from ....replayer.timeline.overview import Overview
from ....traces.records import definitions, events
from ....traces.records.definitions import Site
from .escaping import displayed

_MAX_TEXT_LENGTH = 160

# Real runs have some tens of kinds of call. Beyond this limit, a call is named only by its phase.
_MAX_KINDS = 1_000


_NAMES = {
    events.LoaderPass: "iter(loader)",
    events.Batch: "batch",
    events.ZeroGrad: "zero_grad",
    events.SchedulerStep: "scheduler.step",
    events.InitProcessGroup: "init_process_group",
    events.LoadWeights: "load_state_dict",
    events.LoadOptimizerState: "optimizer.load_state_dict",
    events.Stall: "stalled here",
    events.Gap: "events are missing here",
}


def place(site: Site) -> str:
    return f"{displayed(site.file, _MAX_TEXT_LENGTH)}:{site.line}"


def timeline(overview: Overview, focus: Focus) -> dict[str, object]:
    origin = min((lane.start for lane in overview.lanes), default=0)
    kinds, lanes = _SpanKinds(focus), []
    attempts: Counter[int] = Counter()
    for lane in overview.lanes:
        attempts[lane.rank] += 1
        suffix = f" ({attempts[lane.rank]})" if attempts[lane.rank] > 1 else ""
        lanes.append(
            {
                "rank": lane.rank,
                "name": f"rank {lane.rank}{suffix}",
                "start": lane.start - origin,
                "end": lane.end - origin,
                "ending": displayed(lane.ending, _MAX_TEXT_LENGTH),
                "failed": lane.failed,
                "isRead": lane.is_read,
                "stepRanges": [_step_range(steps, origin) for steps in lane.step_ranges],
                "spans": [_span(span, kinds.number(span, lane), origin) for span in lane.spans],
            }
        )
    return {"kinds": kinds.all, "lanes": lanes}


def _step_range(steps: StepRange, origin: int) -> list[int]:
    """Return the fields of `STEP_RANGE` in lanes.js, then each phase's percentage of the time."""
    length = max(1, steps.end - steps.start)
    percentages = [min(100, max(0, round(100 * spent / length))) for spent in steps.spent]
    return [steps.first, steps.last, steps.start - origin, length, *percentages]


def _span(span: Span, kind: int, origin: int) -> list[int]:
    """Return a span's fields in the order of `SPAN` in lanes.js."""
    return [kind, span.step, span.start - origin, max(0, span.end - span.start), span.depth]


class _SpanKinds:
    """Interns the descriptions of spans, so that the page stores each only once."""

    def __init__(self, focus: Focus) -> None:
        self.all: list[dict[str, object]] = []
        self._focus = focus
        self._numbers: dict[tuple[tuple[str, object], ...], int] = {}

    def number(self, span: Span, lane: Lane) -> int:
        """Return the index in `all` of the span's description, which is added if it is new."""
        event = span.event
        is_step = isinstance(event, events.StepEnd)
        phase = "step" if is_step else PHASES.get(type(event), Phase.OTHER).name.lower()
        kind: dict[str, object] = {
            "phase": phase,
            "name": phase,
            "isOpen": span.is_open,
            "failed": bool(span.raised) or isinstance(event, events.Failure),
        }
        if not is_step and len(self.all) < _MAX_KINDS:
            kind["name"] = displayed(_name(event, lane.definitions), _MAX_TEXT_LENGTH)
            kind["raised"] = displayed(span.raised, _MAX_TEXT_LENGTH)
            if site := self._site(event, lane.definitions):
                kind |= {
                    "place": place(site),
                    "source": displayed(site.source.strip(), _MAX_TEXT_LENGTH),
                }
        number = self._numbers.setdefault(tuple(kind.items()), len(self.all))
        if number == len(self.all):
            self.all.append(kind)
        return number

    def _site(self, event: Any, table: DefinitionTable) -> Site | None:
        """Return the innermost line that is in the user's code or is named by a finding.

        A finding's line counts because it may be in a package that `--user-code` names.
        """
        stack = table.stack(getattr(event, "stack", 0))
        for site in stack:
            if (site.file, site.line) in self._focus.lines or not site.installed:
                return site
        return Locator().line(stack) if stack else None


def _name(event: Any, table: DefinitionTable) -> str:
    match event:
        case events.Forward():
            name = "forward" if event.grad_enabled else "forward (no grad)"
            return f"{name} {table.class_name(definitions.Module, event.module)}"
        case events.Backward():
            return "backward" if event.accumulates else "autograd.grad"
        case events.Step():
            return f"{table.class_name(definitions.Optimizer, event.optimizer)}.step"
        case events.OptimizerBuilt():
            return f"{table.class_name(definitions.Optimizer, event.optimizer)} built"
        case events.Clip():
            return "clip_grad_value_" if event.by_value else "clip_grad_norm_"
        case events.ScalerCall():
            return f"scaler.{event.method}"
        case events.Collective():
            return formatting.collective(event.operation)
        case events.SetMode():
            return "train()" if event.training else "eval()"
        case events.Checkpoint():
            return "torch.save" if event.saved else "torch.load"
        case events.Failure():
            return f"uncaught {event.type_name.rpartition('.')[2]}"
    return _NAMES[type(event)]
