"""The base of every rule. A rule's docstring is its page, and its first line the summary."""

import inspect
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from ...replayer.engine.observer import Observer
from ...replayer.engine.run import Process, Run
from ...replayer.state.calls import Failure, Location
from ...replayer.state.definitions import Mask
from ...replayer.state.training_state import State
from ...traces.records.events import Backward
from .findings import Severity

# One faulty line is enough to go on, and a job that generates code could have thousands.
_MAX_DIAGNOSES = 64


class RawEvidence(NamedTuple):
    at: Location
    note: str
    process: Process | None = None  # if it is another than the diagnosis is of


@dataclass(eq=False)
class RawFinding:
    """A fault in one process, before it is merged with its repeats on other ranks.

    `at` is the call to change, `parameters` are those harmed, and `failure` is the exception that
    this explains.
    """

    severity: Severity
    message: str
    at: Location
    evidence: list[RawEvidence]
    fix: str
    parameters: Mask = 0
    failure: Failure | None = None
    explains_death: bool = False  # by a signal, or another way that raises nothing
    count: int = 1
    last_step: int | None = None  # of its repeats, if they were counted as they came
    consequences: list[str] = field(default_factory=list)
    involves: list[Process] = field(default_factory=list)  # other processes with the same fault


class Documented:
    id: ClassVar[str]

    def __init_subclass__(cls) -> None:
        """Derive the id from the path: `optimizer/step_failed.py` is `optimizer/step-failed`."""
        cls.id = "/".join(cls.__module__.split(".")[-2:]).replace("_", "-")

    @classmethod
    def page(cls) -> str:
        """Markdown."""
        return inspect.cleandoc(cls.__doc__ or "")

    @classmethod
    def summary(cls) -> str:
        return cls.page().partition("\n")[0]


class RunRule(Documented):
    """Compares what is left of the processes, once each has been replayed.

    `explained` holds those whose failure an earlier finding accounts for.
    """

    probes: ClassVar[tuple[str, ...]] = ()
    # Rules whose error or warning, on any of the same ranks, accounts for this one's.
    follows: ClassVar[tuple[str, ...]] = ()

    def __init__(self, run: Run, explained: Container[Process]) -> None:
        self.run = run
        self.explained = explained

    def why_not_applicable(self) -> str | None:
        has_peers = any(len(ranks) > 1 for ranks in self.run.attempts())
        return None if has_peers else "only one rank was recorded"

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        raise NotImplementedError


class Rule(Documented, Observer):
    """Watches the replay of one process. Absence is evidence only where a probe was watching.

    So a rule declares what it must see, and where that is hidden it counts as not checked.
    """

    probes: ClassVar[tuple[str, ...]] = ()
    # It takes `.grad` for the gradient, which is not so under DeepSpeed, FSDP1 or Megatron.
    reads_gradients: ClassVar[bool] = True
    # It relies on seeing every forward, clip or step, which a compiled function may hide.
    needs_every_call: ClassVar[bool] = False
    # It argues from what never happened, so a gap anywhere rules it out.
    needs_whole_run: ClassVar[bool] = False
    # Rules that report consequences of this one's fault. Their findings fold into its own.
    explains: ClassVar[tuple[str, ...]] = ()

    def __init__(self, state: State) -> None:
        self.state = state
        self._diagnoses: dict[Hashable, RawFinding] = {}
        self.prepare()

    def prepare(self) -> None:
        """Set up whatever the rule notes along the way."""

    def why_not_applicable(self) -> str | None:
        """Once the replay is over: why the process gave this rule nothing to do, if so."""
        if "optimizers" in self.probes or "backward" not in self.probes:
            return None if self.state.optimizers.updates else "no optimizer stepped"
        return None if self.state.counts[Backward] else "no backward ran"

    def conclude(self) -> Iterator[RawFinding]:
        """Once the replay is over. Override it to weigh what was noted along the way."""
        yield from self._diagnoses.values()

    def seen_again(self, key: Hashable, times: int = 1) -> bool:
        """Count repeats of what was reported under this key. False if nothing was."""
        if (diagnosis := self._diagnoses.get(key)) is not None:
            diagnosis.count += times
            diagnosis.last_step = self.state.step
        return diagnosis is not None

    def report(self, key: Hashable, diagnosis: RawFinding) -> None:
        if not self.seen_again(key) and len(self._diagnoses) < _MAX_DIAGNOSES:
            self._diagnoses[key] = diagnosis
