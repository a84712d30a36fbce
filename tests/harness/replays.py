"""Replays short lists of events, to test the state model without running torch."""

from tracerec.replayer.engine.observer import Observer
from tracerec.replayer.engine.reorder_async import Reorderer
from tracerec.replayer.engine.replay import Replay
from tracerec.replayer.state.definitions import DefinitionTable
from tracerec.replayer.state.training_state import State
from tracerec.traces.format.block import Block
from tracerec.traces.records import definitions, events

from .streams import line

# There are two parameters. The id of each set of them is also its mask.
FIRST, SECOND, BOTH = 1, 2, 3
SGD, ADAM = 1, 2

DEFINITIONS = [
    *(record for number in (10, 11, 20, 30, 40) for record in line(number)),
    *line(50, file="torch/utils/checkpoint.py", installed=True),
    definitions.ParameterSet(FIRST, ((0, 1),)),
    definitions.ParameterSet(SECOND, ((1, 2),)),
    definitions.ParameterSet(BOTH, ((0, 2),)),
    definitions.Optimizer(SGD, 0, "torch.optim.SGD"),
    definitions.Optimizer(ADAM, 0, "torch.optim.Adam"),
]
RETURN = events.Return()
BACKWARD = events.Backward(10, True, False, False, False, True)


def reordered(stream, block_size=3):
    """The events with their positions as times, after a `Reorderer` has taken them in blocks."""
    whole, reorderer = Block.of(enumerate(stream)), Reorderer(set(map(type, stream)))
    blocks = [reorderer.add(whole[n : n + block_size]) for n in range(0, len(whole), block_size)]
    return [
        timed for block in (*blocks, reorderer.add(Block.of(()), is_last=True)) for timed in block
    ]


class Replayed(Observer):
    """Replays events and lists of events, and keeps the final state and what was reported.

    SGD holds both parameters, unless the events say otherwise.
    """

    def __init__(self, *parts):
        self.calls, self.passes, self.updates, self.cleared = [], [], [], []
        self.state = State(DefinitionTable(DEFINITIONS))
        stream = [events.ParamGroups(SGD, (BOTH,), ())]
        for part in parts:
            stream += part if isinstance(part, list) else [part]
        replay = Replay(self.state, self)
        replay.advance(reordered(stream))
        replay.finish()

    def on_call(self, call):
        self.calls.append(call)

    def on_backward(self, backward):
        self.passes.append(backward)

    def on_update(self, update):
        self.updates.append(update)

    def on_clear(self, cleared, call):
        self.cleared += cleared


def backward(parameters=BOTH, line=10, inside=()):
    return [BACKWARD._replace(stack=line), *inside, events.Gradients(parameters, 0, True), RETURN]


def step(optimizer=SGD):
    return [events.Step(20, optimizer, False), RETURN]


def zero_grad(parameters=BOTH):
    return [events.ZeroGrad(30, SGD, 0), events.Gradients(0, parameters, True), RETURN]
