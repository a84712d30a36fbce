"""What a finding is about, where one line can have several faults of one rule."""

import re

from ...replayer import formatting
from ...replayer.engine.run import Process
from ...replayer.locations import Locator
from ...replayer.state.definitions import DefinitionTable, members
from ...traces import ignore_comments
from ...traces.records import definitions
from .rule import RawFinding

# These point at one line, such as the optimizer's, whichever layer it is that goes untrained.
_OF_PARAMETERS = frozenset(
    {
        "autograd/no-gradient",
        "distributed/unused-parameters",
        "memory/dead-weight",
        "optimizer/orphaned-parameters",
        "optimizer/unoptimized-parameters",
    }
)

_NUMBER = re.compile(r"\b0x[0-9a-f]+|\b\d[\d.,]*")


def layers(rule: str, diagnosis: RawFinding, process: Process, locator: Locator) -> set[str]:
    """What the lines that made the harmed parameters assign to, such as `self.head`."""
    if rule not in _OF_PARAMETERS:
        return set()
    catalog = DefinitionTable(process.stream.definitions())
    found = (catalog.get(definitions.Parameter, id) for id in members(diagnosis.parameters))
    stacks = {parameter.stack for parameter in found if parameter is not None}
    lines = (locator.line(catalog.stack(stack)).source for stack in stacks)
    return {ignore_comments.normalized_code(line).partition("=")[0] for line in lines} - {""}


def death(diagnosis: RawFinding, process: Process) -> str:
    """How a process failed, without the sizes and addresses that differ from run to run."""
    failure = diagnosis.failure
    return _NUMBER.sub("N", formatting.quote(failure)) if failure else process.ending.describe()
