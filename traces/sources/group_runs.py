"""Sorts unrelated trace files into runs. A file is a run, unless it lacks some of its ranks."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import TracerecError
from ..records import definitions
from . import discover
from .files import TraceFile
from .trace import Trace, refuse_bombs

# The hosts of one job agree on these.
_JOB_VARIABLES = ("WORLD_SIZE", "MASTER_PORT", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")


class Group(NamedTuple):
    name: str
    files: list[TraceFile]


class _Part(NamedTuple):
    """`job` is None if the file stands alone."""

    file: TraceFile
    job: Hashable
    ranks: frozenset[str]


def runs_in(paths: Sequence[Path]) -> list[Group]:
    files = discover.find(list(dict.fromkeys(paths)))
    refuse_bombs(files)
    jobs: dict[Hashable, list[_Part]] = defaultdict(list)
    for number, part in enumerate(map(_part, files)):
        jobs[number if part.job is None else part.job].append(part)
    runs = [run for parts in jobs.values() for run in _apart(parts)]
    return [Group(_name(run), [part.file for part in run]) for run in runs]


def _part(file: TraceFile) -> _Part:
    try:
        records = [record for stream in Trace([file]).streams for record in stream.definitions()]
    except TracerecError:
        return _Part(file, None, frozenset())  # it is refused when its turn comes
    run_id = next((r.run_id for r in records if isinstance(r, definitions.Recording)), "")
    environments = [dict(r.environment) for r in records if isinstance(r, definitions.Process)]
    launched = [variables for variables in environments if "RANK" in variables]
    if not launched:
        return _Part(file, run_id or None, frozenset())
    ranks = frozenset(variables["RANK"] for variables in launched)
    if launched[0].get("WORLD_SIZE") == str(len(ranks)):
        return _Part(file, None, ranks)
    return _Part(file, (run_id, *map(launched[0].get, _JOB_VARIABLES)), ranks)


def _apart(parts: list[_Part]) -> Iterator[list[_Part]]:
    """Jobs that were launched alike repeat each other's ranks. Their folders tell them apart."""
    ranks = [rank for part in parts for rank in part.ranks]
    if len(ranks) == len(set(ranks)):
        yield parts
        return
    depth = len(_shared([part.file.path for part in parts]))
    branches: dict[tuple[str, ...], list[_Part]] = defaultdict(list)
    for part in parts:
        branches[part.file.path.parts[: depth + 1]].append(part)
    if len(branches) == 1:
        yield parts  # copies of one file
        return
    for branch in branches.values():
        yield from _apart(branch)


def _shared(paths: list[Path]) -> tuple[str, ...]:
    levels = list(zip(*(path.parts for path in paths), strict=False))
    depth = next((n for n, names in enumerate(levels) if len(set(names)) > 1), len(levels))
    return paths[0].parts[:depth]


def _name(run: list[_Part]) -> str:
    first = str(run[0].file.path)
    return first if len(run) == 1 else f"{first} and {len(run) - 1} more"
