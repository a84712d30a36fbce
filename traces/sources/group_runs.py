"""Groups trace files into runs, for `analyze --each`.

Each file is a run of its own, unless it holds only some of a job's ranks or shares a run id.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import TracerecError
from ..format.reader import Stream
from ..records import definitions, events
from ..records.kinds import Record
from . import discover
from .files import TraceFile
from .trace import Trace, refuse_zip_bombs

# These environment variables have the same value on every host of one job.
_JOB_VARIABLES = ("WORLD_SIZE", "MASTER_PORT", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")


class RunFiles(NamedTuple):
    """The files of one run, and a name for the run in reports."""

    name: str
    files: list[TraceFile]


class _JobFile(NamedTuple):
    """A file, the ranks in it, and a key that its job's other files share (None if it has none)."""

    file: TraceFile
    job: Hashable
    ranks: frozenset[str]


def runs_in(paths: Sequence[Path]) -> list[RunFiles]:
    files = discover.find(list(dict.fromkeys(paths)))
    refuse_zip_bombs(files)
    jobs: dict[Hashable, list[_JobFile]] = defaultdict(list)
    for number, member in enumerate(map(_identify, files)):
        jobs[number if member.job is None else member.job].append(member)
    runs = [run for members in jobs.values() for run in _split_by_folder(members)]
    return [RunFiles(_name(run), [member.file for member in run]) for run in runs]


def _identify(file: TraceFile) -> _JobFile:
    try:
        streams = [(stream, list(stream.definitions())) for stream in Trace([file]).streams]
    except TracerecError:
        return _JobFile(file, None, frozenset())  # the error is reported when it is analyzed
    headers = (r for _, records in streams for r in records if isinstance(r, definitions.Recording))
    run_id = next((header.run_id for header in headers), "")
    launched = [variables for pair in streams if "RANK" in (variables := _launch_variables(*pair))]
    if not launched:
        return _JobFile(file, run_id or None, frozenset())
    ranks = frozenset(variables["RANK"] for variables in launched)
    if launched[0].get("WORLD_SIZE") == str(len(ranks)):
        return _JobFile(file, None, ranks)
    return _JobFile(file, (run_id, *map(launched[0].get, _JOB_VARIABLES)), ranks)


def _launch_variables(stream: Stream, records: list[Record]) -> dict[str, str]:
    """Return a process's environment as torchrun would have set it.

    Lightning's launcher, srun and mpirun set no `RANK`. The process group then tells it.
    """
    environments = (r.environment for r in records if isinstance(r, definitions.Process))
    variables = dict(next(environments, ()))
    if "RANK" not in variables and any(isinstance(r, definitions.ProcessGroup) for r in records):
        joined = next((e for _, e in stream.events() if isinstance(e, events.Rank)), None)
        if joined is not None:
            # Such a job sets its port itself, before or after the recorder reads it.
            variables.pop("MASTER_PORT", None)
            variables |= {"RANK": str(joined.rank), "WORLD_SIZE": str(joined.world_size)}
    return variables


def _split_by_folder(members: list[_JobFile]) -> Iterator[list[_JobFile]]:
    """Separate jobs that have the same key, such as two launches of one command.

    Such jobs show up as a rank that occurs twice. They are split at the first path component that
    differs, until no rank repeats.
    """
    ranks = [rank for member in members for rank in member.ranks]
    if len(ranks) == len(set(ranks)):
        yield members
        return
    depth = len(_common_prefix([member.file.path for member in members]))
    branches: dict[tuple[str, ...], list[_JobFile]] = defaultdict(list)
    for member in members:
        branches[member.file.path.parts[: depth + 1]].append(member)
    if len(branches) == 1:
        yield members  # copies of one file
        return
    for branch in branches.values():
        yield from _split_by_folder(branch)


def _common_prefix(paths: list[Path]) -> tuple[str, ...]:
    levels = list(zip(*(path.parts for path in paths), strict=False))
    depth = next((n for n, names in enumerate(levels) if len(set(names)) > 1), len(levels))
    return paths[0].parts[:depth]


def _name(run: list[_JobFile]) -> str:
    first = str(run[0].file.path)
    return first if len(run) == 1 else f"{first} and {len(run) - 1} more"
