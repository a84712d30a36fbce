"""The calls and marks that a timeline draws, and the table that describes each kind only once."""

import enum
from collections.abc import Collection
from typing import Any, NamedTuple

from ...traces.records import definitions, events
from ...traces.records.definitions import Site
from .. import formatting
from ..locations import Locator
from ..state.definitions import DefinitionTable

# Real runs have some tens of kinds of call. Beyond this limit, a call is named only by its phase.
_MAX_KINDS = 1_000

Line = tuple[str, int]


class Phase(enum.IntEnum):
    """What an outermost call spends a step's time on. The HTML page relies on the order."""

    DATA = 0
    FORWARD = 1
    BACKWARD = 2
    UPDATE = 3
    COLLECTIVE = 4
    OTHER = 5


PHASES: dict[type, Phase] = {
    **dict.fromkeys((events.LoaderPass, events.Batch), Phase.DATA),
    events.Forward: Phase.FORWARD,
    events.Backward: Phase.BACKWARD,
    **dict.fromkeys(
        (events.Step, events.ZeroGrad, events.Clip, events.ScalerCall, events.SchedulerStep),
        Phase.UPDATE,
    ),
    **dict.fromkeys((events.InitProcessGroup, events.Collective), Phase.COLLECTIVE),
}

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


class Outcome(enum.Enum):
    """How a span ended. A `WAIT` is the time from a blocking collective to the next event."""

    RETURNED = enum.auto()
    FAILED = enum.auto()
    OPEN = enum.auto()
    WAIT = enum.auto()
    MARK = enum.auto()


class Kind(NamedTuple):
    name: str
    phase: Phase
    site: Site | None
    outcome: Outcome


class Span(NamedTuple):
    """`kind` is a position in `Kinds.all`, and `order` the number of the event that began it."""

    kind: int
    depth: int
    start: int
    end: int
    order: int


class Kinds:
    """The kinds of span of all ranks. `lines` are those that findings name."""

    def __init__(self, lines: Collection[Line]) -> None:
        self.all: list[Kind] = []
        self._lines = lines
        self._numbers: dict[Kind, int] = {}

    def number(self, kind: Kind) -> int:
        if (
            kind not in self._numbers
            and len(self.all) >= _MAX_KINDS
            and kind.outcome is not Outcome.MARK
        ):
            kind = Kind(kind.phase.name.lower(), kind.phase, None, kind.outcome)
        if (number := self._numbers.setdefault(kind, len(self.all))) == len(self.all):
            self.all.append(kind)
        return number

    def of_event(self, event: Any, outcome: Outcome, raised: str, table: DefinitionTable) -> int:
        name = _name(event, table) + (f" raised {raised}" if raised else "")
        forms = {Outcome.OPEN: "{} never returned", Outcome.WAIT: "after {}, until the next event"}
        stack = table.stack(getattr(event, "stack", 0))
        # A finding's line may be in a package that `--user-code` names.
        own = (site for site in stack if not site.installed or self.is_named(site))
        site = next(own, None) or (Locator().line(stack) if stack else None)
        phase = PHASES.get(type(event), Phase.OTHER)
        return self.number(
            Kind(
                forms.get(outcome, "{}").format(name), phase, site and site._replace(id=0), outcome
            )
        )

    def is_named(self, site: Site | None) -> bool:
        return site is not None and (site.file, site.line) in self._lines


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
