"""What becomes of each piece of text in a trace that is to be made public."""

import enum
import functools
import re
import typing
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

from ...traces.format import rewrite
from ...traces.records import definitions, events, ops
from ...traces.records.kinds import Plain, Record
from ...traces.sources.trace import Trace
from . import text as scrubbed_text
from .pseudonyms import Pseudonyms
from .text import REMOVED


class Fate(enum.Enum):
    KEEP = enum.auto()  # tracerec or torch chose the words
    NAME = enum.auto()  # a name in the code, which stays unless it holds a path
    CLASS = enum.auto()  # the same, less any package named after a user or a host
    REMOVE = enum.auto()
    HOST = enum.auto()
    RUN = enum.auto()
    THREAD = enum.auto()
    GROUP = enum.auto()
    VERSION = enum.auto()
    ENVIRONMENT = enum.auto()
    SETTINGS = enum.auto()
    SITE = enum.auto()  # depends on the site's other fields
    MESSAGE = enum.auto()
    HOLDER = enum.auto()
    ARGUMENTS = enum.auto()
    KEYWORDS = enum.auto()


_TYPE = {"type_name": Fate.CLASS}
_FORMAT = {"dtype": Fate.KEEP, "device": Fate.KEEP}
_CONFIGURED = {**_TYPE, "settings": Fate.SETTINGS}

# Every field that can hold text. One that is missing here is removed, and fails a test.
FATES: dict[type, dict[str, Fate]] = {
    definitions.Recording: {
        "command": Fate.REMOVE,
        "host": Fate.HOST,
        "version": Fate.VERSION,
        "run_id": Fate.RUN,
        "options": Fate.SETTINGS,
    },
    definitions.Process: {
        "host": Fate.HOST,
        "arguments": Fate.REMOVE,
        "python": Fate.VERSION,
        "environment": Fate.ENVIRONMENT,
    },
    definitions.Library: {"name": Fate.KEEP, "version": Fate.VERSION},
    definitions.ProbeOn: {"probe": Fate.KEEP},
    definitions.Site: {
        "file": Fate.SITE,
        "function": Fate.NAME,
        "module": Fate.SITE,
        "source": Fate.SITE,
    },
    definitions.Parameter: {**_TYPE, **_FORMAT, "attributes": Fate.NAME},
    definitions.Module: _TYPE,
    definitions.Layout: {"paths": Fate.NAME, "containers": Fate.NAME, "classes": Fate.CLASS},
    definitions.Optimizer: _CONFIGURED,
    definitions.Scheduler: _CONFIGURED,
    definitions.Sampler: _CONFIGURED,
    definitions.Loader: {**_TYPE, "dataset_type": Fate.CLASS},
    definitions.ProcessGroup: {"name": Fate.GROUP, "backend": Fate.KEEP},
    definitions.Operator: {"name": Fate.NAME},
    events.Thread: {"name": Fate.THREAD},
    events.Gap: {"reason": Fate.KEEP},
    events.ProbeOff: {"probe": Fate.KEEP, "reason": Fate.REMOVE},
    events.ScalerCall: {"method": Fate.KEEP},
    events.Collective: {"operation": Fate.KEEP, "dtype": Fate.KEEP},
    events.Attachments: {"names": Fate.NAME},
    events.Scalar: {"subject": Fate.KEEP},
    events.Values: {"subject": Fate.KEEP},
    events.SavedTensor: {"node": Fate.NAME},
    events.CarriedNode: {"node": Fate.NAME},
    events.Failure: {**_TYPE, "message": Fate.MESSAGE},
    events.ThreadStack: {"name": Fate.THREAD},
    events.GroupProgress: {"name": Fate.GROUP},
    events.Worker: {"dataset_type": Fate.CLASS},
    events.WorkerRandom: {"name": Fate.NAME},
    events.MemoryUse: {"device": Fate.KEEP},
    events.LargeTensor: _FORMAT,
    events.LeakedAllocations: {"device": Fate.KEEP, "holder": Fate.HOLDER},
    events.UnusedCheckpoint: {"device": Fate.KEEP},
    events.LiveStorage: {"device": Fate.KEEP, "role": Fate.KEEP},
    ops.WindowOpen: {"reason": Fate.KEEP},
    ops.WindowClose: {"reason": Fate.KEEP},
    ops.Tensor: {**_TYPE, **_FORMAT},
    ops.Op: {"module": Fate.NAME, "arguments": Fate.ARGUMENTS, "keywords": Fate.KEYWORDS},
}

# The options that torch's ops take as text. Any other text is the user's, like a profiler's label.
OP_WORDS = frozenset(
    "none tanh trunc floor sum prod mean amax amin add multiply left right "  # noqa: SIM905
    "L U reduced complete r same valid".split()
)

# Real arguments are lists of lists at most.
_DEEPEST_ARGUMENT = 4

# Variables that stay if they hold numbers and torch's options, and those that name a run.
_PLAIN_VARIABLE = re.compile(
    r"(LOCAL_|GROUP_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|(TORCHELASTIC|SLURM)_RESTART_COUNT"
    r"|SLURM_(PROCID|STEP_ID)|CUDA_(VISIBLE_DEVICES|LAUNCH_BLOCKING)|CUBLAS_WORKSPACE_CONFIG"
    r"|PYTORCH_(CUDA_)?ALLOC_CONF|OMP_NUM_THREADS"
)
_PLAIN_VALUE = re.compile(
    r"([\d,:. -]|True|False|expandable_segments|max_split_size_mb|garbage_collection_threshold"
    r"|roundup_power2_divisions|backend|native|cudaMallocAsync)*"
)
_RUN_VARIABLES = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")

_OWN_OPTION = re.compile(r"auto|off|\d+:\d+")  # the values of `run --ops`
_NUMBERED_GROUP = re.compile(r"\d+|[0-9a-f]{40}")  # torch counts groups, or hashes their ranks

# The rest of a private build's version can name whoever built it.
_RELEASE = re.compile(r"\d+(\.\d+)*((a|b|rc|\.dev|\.post)\d+)*(\+(cpu|xpu|cu\d+|rocm[\d.]+)$)?")


def scrub(trace: Trace, copy: BinaryIO, users: Iterable[str] = ()) -> None:
    """`users` are names to hide, besides those that the trace's home folders give away."""
    records = (record for stream in trace.streams for record in stream.definitions())
    rewrite.rewrite(
        trace.streams,
        copy,
        _Scrubber(Pseudonyms(records, users)).record,
        is_damaged=bool(trace.missing_data),
    )


@functools.cache
def text_fields(kind: type) -> list[str]:
    def holds_text(hint: Any) -> bool:
        return hint in (str, bytes, Any) or any(map(holds_text, typing.get_args(hint)))

    return [name for name, hint in typing.get_type_hints(kind).items() if holds_text(hint)]


class _Scrubber:
    def __init__(self, aliases: Pseudonyms) -> None:
        self._aliases = aliases
        self._edits: dict[Fate, Callable[[Any], Any]] = {
            Fate.NAME: _each(aliases.name),
            Fate.CLASS: _each(aliases.qualified),
            Fate.REMOVE: lambda value: REMOVED if isinstance(value, str) else (),
            Fate.HOST: functools.partial(aliases.of, "host"),
            Fate.RUN: functools.partial(aliases.of, "run"),
            Fate.THREAD: lambda n: n if n == "MainThread" else aliases.of("thread", n),
            Fate.GROUP: lambda n: n if _NUMBERED_GROUP.fullmatch(n) else aliases.of("group", n),
            Fate.VERSION: lambda text: found[0] if (found := _RELEASE.match(text)) else REMOVED,
            Fate.ENVIRONMENT: self._environment,
            Fate.SETTINGS: lambda pairs: tuple((aliases.name(n), _setting(v)) for n, v in pairs),
            Fate.MESSAGE: scrubbed_text.message,
            Fate.HOLDER: scrubbed_text.holder,
            Fate.ARGUMENTS: _each(self._argument),
            Fate.KEYWORDS: lambda pairs: tuple((name, self._argument(v)) for name, v in pairs),
        }

    def record(self, record: Any) -> Record:
        kind: type = type(record)
        if kind is definitions.Site:
            record = self._site(record)
        changes = {
            name: self._edits[fate](getattr(record, name))
            for name in text_fields(kind)
            if (fate := FATES.get(kind, {}).get(name, Fate.REMOVE)) not in (Fate.KEEP, Fate.SITE)
        }
        scrubbed: Record = record._replace(**changes) if changes else record
        return scrubbed

    def _site(self, site: definitions.Site) -> definitions.Site:
        aliases = self._aliases
        return site._replace(
            file=aliases.file(site.file, site.installed),
            module=(aliases.name if site.installed else aliases.qualified)(site.module),
            source=scrubbed_text.source(site.source),
            column=0,
            end_column=0,
        )

    def _environment(self, variables: Iterable[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
        return tuple(
            (name, self._aliases.of("job", value) if name in _RUN_VARIABLES else value)
            for name, value in variables
            if name in _RUN_VARIABLES
            or (_PLAIN_VARIABLE.fullmatch(name) and _PLAIN_VALUE.fullmatch(value))
        )

    def _argument(self, value: Any, depth: int = 0) -> Any:
        match value:
            case None | bool() | int() | float():
                return value
            case str() if value in OP_WORDS:
                return value
            case ("tensor", int()) | ("complex", float(), float()):
                return value
            case ("torch" | "device" | "opaque" as tag, str(name)):
                return tag, self._aliases.name(name)
            case ("list", *items) if depth < _DEEPEST_ARGUMENT:
                return "list", *(self._argument(item, depth + 1) for item in items)
        return REMOVED


def _each(edit: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For a field that holds one value, or several."""
    return lambda value: tuple(map(edit, value)) if isinstance(value, tuple) else edit(value)


def _setting(value: Plain) -> Plain:
    return REMOVED if isinstance(value, str) and not _OWN_OPTION.fullmatch(value) else value
