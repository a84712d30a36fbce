"""Puts the events of two recordings in a form in which they can be compared."""

from tracerec.replayer.state.definitions import DefinitionTable
from tracerec.traces.records import events
from tracerec.traces.sources.trace import Trace

# What every call records, as opposed to the samples of inspected calls.
FACTS = (
    events.CallEvent,
    events.Return,
    events.Raise,
    events.StepEnd,
    events.LoaderEnd,
    events.Gradients,
    events.GradientSync,
    events.LearningRates,
    events.Scalar,
    events.SetMode,
    events.Indices,
)

_SETS = ("written", "removed", "parameters")
_IDS = ("failure", "handling", "module", "optimizer", "scheduler", "scaler", "loader", "group")


def comparable_facts(run):
    """Stacks and sets are spelled out. Other ids, which samples shift, go by first use."""
    facts = []
    for stream in Trace([run.path]).streams:
        table, ids = DefinitionTable(stream.definitions()), {0: 0}
        for _, event in stream.events():
            if isinstance(event, FACTS) and getattr(event, "subject", "") != events.INPUT_SCALE:
                fields = (_comparable(*field, table, ids) for field in event._asdict().items())
                facts.append((type(event).__name__, *fields))
    return facts


def _comparable(name, value, table, ids):
    if name == "stack":
        return [(site.function, site.line) for site in table.stack(value)]
    if name in _SETS:
        return table.mask(value)
    return ids.setdefault(value, len(ids)) if name in _IDS else repr(value)
