"""The versions and settings of a run, by names that mean the same in another."""

import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...replayer.engine.ranks import RankProcess
from ...replayer.state.definitions import DefinitionTable
from ...traces.records import definitions

# The rest of the recorded variables only say which job and rank this was.
_VARIABLES = (
    "CUDA_LAUNCH_BLOCKING",
    "CUBLAS_WORKSPACE_CONFIG",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "OMP_NUM_THREADS",
)

# A job may build an optimizer or a loader for every epoch.
_FIRST_OF_EACH_KIND = 4

_Pairs = Iterator[tuple[str, object]]


class Setting(NamedTuple):
    """None where a run does not have it."""

    name: str
    good: str | None
    bad: str | None


def differing_settings(good: RankProcess, bad: RankProcess) -> list[Setting]:
    ours, theirs = _settings(good), _settings(bad)
    found = []
    for owner in {**ours, **theirs}:
        a, b = ours.get(owner, {}), theirs.get(owner, {})
        # Objects of different classes have different settings, and that says nothing more.
        names = {**a, **b} if a.get("") == b.get("") else [""]
        pairs = (Setting(f"{owner} {n}".strip(), a.get(n), b.get(n)) for n in names)
        found += [setting for setting in pairs if setting.good != setting.bad]
    return found


def _settings(trainer: RankProcess) -> dict[str, dict[str, str]]:
    """By owner and then by name. An object's class has the empty name."""
    catalog = DefinitionTable(trainer.stream.definitions())
    found = {"": dict(_of_process(trainer, catalog))}
    kinds = (definitions.Optimizer, definitions.Scheduler, definitions.Loader, definitions.Sampler)
    for kind in kinds:
        met: list[Any] = catalog.all(kind)
        for number, definition in enumerate(met[:_FIRST_OF_EACH_KIND], 1):
            owner = kind.__name__.lower() + (f" #{number}" if number > 1 else "")
            found[owner] = {"": catalog.class_name(kind, definition.id), **dict(_of(definition))}
    return {owner: {n: str(value) for n, value in its.items()} for owner, its in found.items()}


def _of_process(trainer: RankProcess, catalog: DefinitionTable) -> _Pairs:
    if header := trainer.recording.header:
        yield "command", shlex.join(header.command)
        yield "tracerec", header.version
    if process := catalog.process:
        yield "python", process.python
        yield from (pair for pair in process.environment if pair[0] in _VARIABLES)
    yield from catalog.libraries.items()
    yield "probes", ", ".join(sorted(set(catalog.probes)))
    yield "world size", trainer.world_size
    if backends := {group.backend for group in catalog.all(definitions.ProcessGroup)}:
        yield "backend", ", ".join(sorted(backends))
    parameters = catalog.all(definitions.Parameter)
    formats = {f"{p.dtype} on {p.device.partition(':')[0]}" for p in parameters}
    yield "parameters", ", ".join(sorted(formats))


def _of(definition: Any) -> _Pairs:
    yield from getattr(definition, "settings", ())
    for name in ("horizon", "length", "dataset_type", "batch_size", "workers", "drop_last"):
        if hasattr(definition, name):
            yield name, getattr(definition, name)
