"""The timeline, as lanes.js reads it. Times are microseconds since the first lane began."""

from collections import Counter
from typing import Any

from ....replayer import formatting
from ....replayer.locations import Locator
from ....replayer.state.definitions import DefinitionTable
from ....replayer.timeline.lanes import PHASES, Focus, Lane, Phase, Span, StepRange
from ....replayer.timeline.overview import Overview
from ....traces.records import definitions, events
from ....traces.records.definitions import Site
from .text import shown

_LONGEST_TEXT = 160

# Real runs have some tens of kinds of call. Past this many, they go by their phase alone.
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
    return f"{shown(site.file, _LONGEST_TEXT)}:{site.line}"


def timeline(overview: Overview, focus: Focus) -> dict[str, object]:
    origin = min((lane.start for lane in overview.lanes), default=0)
    kinds, lanes = _Kinds(focus), []
    attempts: Counter[int] = Counter()
    for lane in overview.lanes:
        attempts[lane.rank] += 1
        again = f" ({attempts[lane.rank]})" if attempts[lane.rank] > 1 else ""
        lanes.append(
            {
                "rank": lane.rank,
                "name": f"rank {lane.rank}{again}",
                "start": lane.start - origin,
                "end": lane.end - origin,
                "ending": shown(lane.ending, _LONGEST_TEXT),
                "failed": lane.failed,
                "isRead": lane.is_read,
                "stretches": [_stretch(stretch, origin) for stretch in lane.step_ranges],
                "spans": [_span(span, kinds.number(span, lane), origin) for span in lane.spans],
            }
        )
    return {"kinds": kinds.all, "lanes": lanes}


def _stretch(stretch: StepRange, origin: int) -> list[int]:
    """In the order of `STRETCH` in lanes.js, and then the percentage of each phase."""
    length = max(1, stretch.end - stretch.start)
    shares = [min(100, max(0, round(100 * spent / length))) for spent in stretch.spent]
    return [stretch.first, stretch.last, stretch.start - origin, length, *shares]


def _span(span: Span, kind: int, origin: int) -> list[int]:
    """In the order of `SPAN` in lanes.js."""
    return [kind, span.step, span.start - origin, max(0, span.end - span.start), span.depth]


class _Kinds:
    """What spans have in common, which the page holds once."""

    def __init__(self, focus: Focus) -> None:
        self.all: list[dict[str, object]] = []
        self._focus = focus
        self._numbers: dict[tuple[tuple[str, object], ...], int] = {}

    def number(self, span: Span, lane: Lane) -> int:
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
            kind["name"] = shown(_name(event, lane.definitions), _LONGEST_TEXT)
            kind["raised"] = shown(span.raised, _LONGEST_TEXT)
            if site := self._site(event, lane.definitions):
                kind |= {"place": place(site), "source": shown(site.source.strip(), _LONGEST_TEXT)}
        number = self._numbers.setdefault(tuple(kind.items()), len(self.all))
        if number == len(self.all):
            self.all.append(kind)
        return number

    def _site(self, event: Any, catalog: DefinitionTable) -> Site | None:
        """The user's line. A finding's own comes first, since it may be in their installed code."""
        stack = catalog.stack(getattr(event, "stack", 0))
        for site in stack:
            if (site.file, site.line) in self._focus.lines or not site.installed:
                return site
        return Locator().line(stack) if stack else None


def _name(event: Any, catalog: DefinitionTable) -> str:
    match event:
        case events.Forward():
            name = "forward" if event.grad_enabled else "forward (no grad)"
            return f"{name} {catalog.class_name(definitions.Module, event.module)}"
        case events.Backward():
            return "backward" if event.accumulates else "autograd.grad"
        case events.Step():
            return f"{catalog.class_name(definitions.Optimizer, event.optimizer)}.step"
        case events.OptimizerBuilt():
            return f"{catalog.class_name(definitions.Optimizer, event.optimizer)} built"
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
