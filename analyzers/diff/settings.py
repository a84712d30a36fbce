"""Collects the versions and settings of two runs, and lists those that differ."""

import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...replayer.engine.ranks import RankProcess
from ...replayer.state.definitions import DefinitionTable
from ...traces.records import definitions

# The other recorded environment variables only identify the job and the rank.
_COMPARED_VARIABLES = (
    "CUDA_LAUNCH_BLOCKING",
    "CUBLAS_WORKSPACE_CONFIG",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "OMP_NUM_THREADS",
)

# A job may build an optimizer or a loader for every epoch, so only the first few are compared.
_MAX_OBJECTS_PER_KIND = 4

_Pairs = Iterator[tuple[str, object]]


class Setting(NamedTuple):
    """A setting's value in each run, or None in a run that does not have it."""

    name: str
    good: str | None
    bad: str | None


def differing_settings(good: RankProcess, bad: RankProcess) -> list[Setting]:
    good_run, bad_run = _settings(good), _settings(bad)
    found = []
    for owner in {**good_run, **bad_run}:
        a, b = good_run.get(owner, {}), bad_run.get(owner, {})
        # If the classes differ, report only that: their other settings are bound to differ too.
        names = {**a, **b} if a.get("") == b.get("") else [""]
        pairs = (Setting(f"{owner} {n}".strip(), a.get(n), b.get(n)) for n in names)
        found += [setting for setting in pairs if setting.good != setting.bad]
    return found


def _settings(rank_process: RankProcess) -> dict[str, dict[str, str]]:
    """Return `{owner: {name: value}}`, where an owner is an object such as "optimizer #2".

    The process's own settings have the owner "", and an object's class has the name "".
    """
    table = DefinitionTable(rank_process.stream.definitions())
    found = {"": dict(_process_settings(rank_process, table))}
    kinds = (definitions.Optimizer, definitions.Scheduler, definitions.Loader, definitions.Sampler)
    for kind in kinds:
        objects: list[Any] = table.all(kind)
        for number, definition in enumerate(objects[:_MAX_OBJECTS_PER_KIND], 1):
            owner = kind.__name__.lower() + (f" #{number}" if number > 1 else "")
            found[owner] = {
                "": table.class_name(kind, definition.id),
                **dict(_object_settings(definition)),
            }
    return {
        owner: {n: str(value) for n, value in values.items()} for owner, values in found.items()
    }


def _process_settings(rank_process: RankProcess, table: DefinitionTable) -> _Pairs:
    if header := rank_process.recording.header:
        yield "command", shlex.join(header.command)
        yield "tracerec", header.version
    if process := table.process:
        yield "python", process.python
        yield from (pair for pair in process.environment if pair[0] in _COMPARED_VARIABLES)
    yield from table.libraries.items()
    yield "probes", ", ".join(sorted(set(table.probes)))
    yield "world size", rank_process.world_size
    if backends := {group.backend for group in table.all(definitions.ProcessGroup)}:
        yield "backend", ", ".join(sorted(backends))
    parameters = table.all(definitions.Parameter)
    formats = {f"{p.dtype} on {p.device.partition(':')[0]}" for p in parameters}
    yield "parameters", ", ".join(sorted(formats))


def _object_settings(definition: Any) -> _Pairs:
    yield from getattr(definition, "settings", ())
    for name in ("horizon", "length", "dataset_type", "batch_size", "workers", "drop_last"):
        if hasattr(definition, name):
            yield name, getattr(definition, name)
