"""Computes `Finding.subjects`, which tell apart several faults of one rule at one line.

Baselines store these strings, so they must stay the same from run to run and release to release.
"""

import re

from ...replayer import formatting
from ...replayer.engine.run import Process
from ...replayer.locations import Locator
from ...replayer.state.definitions import DefinitionTable, members
from ...traces import ignore_comments
from ...traces.records import definitions
from .rule import RawFinding

_NUMBER = re.compile(r"\b0x[0-9a-f]+|\b\d[\d.,]*")


def layers(finding: RawFinding, process: Process, locator: Locator) -> set[str]:
    """Return the names that the affected layers were assigned to, such as `self.head`."""
    table = DefinitionTable(process.stream.definitions())
    found = (table.get(definitions.Parameter, id) for id in members(finding.parameters))
    stacks = {parameter.stack for parameter in found if parameter is not None}
    lines = (locator.line(table.stack(stack)).source for stack in stacks)
    return {ignore_comments.normalized_code(line).partition("=")[0] for line in lines} - {""}


def failure_kind(finding: RawFinding, process: Process) -> str:
    """Describe how a process failed, without the sizes and addresses that vary between runs."""
    failure = finding.failure
    return _NUMBER.sub("N", formatting.quote(failure)) if failure else process.ending.describe()
