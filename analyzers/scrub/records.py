"""Decides what `tracerec scrub` keeps of each text field in a trace.

A scrubbed trace must give the same findings on the same lines, so it keeps every number, the
strings that tracerec or torch chose, and the names in the code: files, functions, classes and
parameters. Hosts, users, outside folders, threads and run ids become pseudonyms. Command lines and
source text are removed, and exception messages are reduced to the phrases that the rules look for.

`FIELD_POLICIES` is an allow-list. A text field that is not in it is removed, so that a field added
to the format later cannot leak by oversight.
"""

import enum
import functools
import re
import typing
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

from ...traces.format import rewrite
from ...traces.records import captures, definitions, events, ops
from ...traces.records.kinds import Plain, Record
from ...traces.sources.trace import Trace
from . import free_text
from .free_text import REMOVED
from .pseudonyms import Pseudonyms


class Policy(enum.Enum):
    """How a text field is scrubbed. `_Scrubber` maps each policy to a function."""

    KEEP = enum.auto()  # the string comes from tracerec or torch
    NAME = enum.auto()  # a name in the code, which stays unless it holds a path
    CLASS = enum.auto()  # like NAME, but also hides a package named after a user or a host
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


_TYPE_FIELD = {"type_name": Policy.CLASS}
_TENSOR_FIELDS = {"dtype": Policy.KEEP, "device": Policy.KEEP}
_TYPE_AND_SETTINGS = {**_TYPE_FIELD, "settings": Policy.SETTINGS}

# A test checks that every field that can hold text is listed here.
FIELD_POLICIES: dict[type, dict[str, Policy]] = {
    definitions.Recording: {
        "command": Policy.REMOVE,
        "host": Policy.HOST,
        "version": Policy.VERSION,
        "run_id": Policy.RUN,
        "options": Policy.SETTINGS,
    },
    definitions.Process: {
        "core": Policy.KEEP,
        "host": Policy.HOST,
        "arguments": Policy.REMOVE,
        "python": Policy.VERSION,
        "environment": Policy.ENVIRONMENT,
    },
    definitions.Library: {"name": Policy.KEEP, "version": Policy.VERSION},
    definitions.ProbeOn: {"probe": Policy.KEEP},
    definitions.Site: {
        "file": Policy.SITE,
        "function": Policy.NAME,
        "module": Policy.SITE,
        "source": Policy.SITE,
    },
    definitions.Parameter: {**_TYPE_FIELD, **_TENSOR_FIELDS, "attributes": Policy.NAME},
    definitions.Module: _TYPE_FIELD,
    definitions.Layout: {"paths": Policy.NAME, "containers": Policy.NAME, "classes": Policy.CLASS},
    definitions.Optimizer: _TYPE_AND_SETTINGS,
    definitions.Scheduler: _TYPE_AND_SETTINGS,
    definitions.Sampler: _TYPE_AND_SETTINGS,
    definitions.Loader: {**_TYPE_FIELD, "dataset_type": Policy.CLASS},
    definitions.ProcessGroup: {"name": Policy.GROUP, "backend": Policy.KEEP},
    definitions.Operator: {"name": Policy.NAME},
    events.Thread: {"name": Policy.THREAD},
    events.Gap: {"reason": Policy.KEEP},
    events.ProbeOff: {"probe": Policy.KEEP, "reason": Policy.REMOVE},
    events.Placeholder: {"subject": Policy.KEEP},
    events.Unseen: {"subject": Policy.KEEP, "reason": Policy.KEEP},
    events.ScalerCall: {"method": Policy.KEEP},
    events.Collective: {"operation": Policy.KEEP, "dtype": Policy.KEEP},
    events.Revision: {"commit": Policy.RUN},
    events.Flag: {"name": Policy.KEEP, "value": Policy.KEEP},
    events.Layer: {"path": Policy.NAME, **_TYPE_AND_SETTINGS},
    events.Attachments: {"names": Policy.NAME},
    events.WeightsLoaded: {"example": Policy.NAME},
    events.Scalar: {"subject": Policy.KEEP},
    events.Values: {"subject": Policy.KEEP},
    events.SavedTensor: {"node": Policy.NAME},
    events.GraphNode: {"name": Policy.NAME, "module": Policy.NAME},
    events.CarriedNode: {"node": Policy.NAME},
    events.Failure: {**_TYPE_FIELD, "message": Policy.MESSAGE},
    events.ThreadStack: {"name": Policy.THREAD},
    events.GroupProgress: {"name": Policy.GROUP},
    events.Worker: {"dataset_type": Policy.CLASS},
    events.WorkerRandom: {"name": Policy.NAME},
    events.GeneratorState: {"generator": Policy.KEEP},
    events.StoredRecord: {"altered": Policy.NAME},
    events.WorkersReused: {"stale": Policy.NAME},
    events.DeviceMemory: {"device_type": Policy.KEEP},
    events.MemoryUse: {"device": Policy.KEEP},
    events.LargeTensor: _TENSOR_FIELDS,
    events.LeakedAllocations: {"device": Policy.KEEP, "holder": Policy.HOLDER},
    events.UnusedCheckpoint: {"device": Policy.KEEP},
    events.LiveStorage: {"device": Policy.KEEP, "role": Policy.KEEP},
    captures.Captured: {"reason": Policy.KEEP, "problem": Policy.REMOVE},
    captures.CapturedValue: {"name": Policy.NAME, "role": Policy.KEEP},
    ops.WindowOpen: {"reason": Policy.KEEP},
    ops.WindowClose: {"reason": Policy.KEEP},
    ops.Tensor: {**_TYPE_FIELD, **_TENSOR_FIELDS},
    ops.Op: {
        "module": Policy.NAME,
        "layer": Policy.NAME,
        "arguments": Policy.ARGUMENTS,
        "keywords": Policy.KEYWORDS,
    },
}

# The string options of torch's ops. Any other string is the user's, such as a profiler label.
OP_STRING_OPTIONS = frozenset(
    "none tanh trunc floor sum prod mean amax amin add multiply left right "  # noqa: SIM905
    "L U reduced complete r same valid".split()
)

# Real arguments are lists of lists at most.
_MAX_ARGUMENT_DEPTH = 4

# These environment variables are kept if their values consist of numbers and torch's options.
_PLAIN_VARIABLE = re.compile(
    r"(LOCAL_|GROUP_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|(TORCHELASTIC|SLURM)_RESTART_COUNT"
    r"|SLURM_(PROCID|STEP_ID)|CUDA_(VISIBLE_DEVICES|LAUNCH_BLOCKING)|CUBLAS_WORKSPACE_CONFIG"
    r"|PYTORCH_(CUDA_)?ALLOC_CONF|OMP_NUM_THREADS"
)
_PLAIN_VALUE = re.compile(
    r"([\d,:. -]|True|False|expandable_segments|max_split_size_mb|garbage_collection_threshold"
    r"|roundup_power2_divisions|backend|native|cudaMallocAsync)*"
)
# These identify a run, so their values become pseudonyms.
_RUN_VARIABLES = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")

_OPS_OPTION = re.compile(r"auto|off|\d+:\d+")  # the values of `run --ops`
_NUMBERED_GROUP = re.compile(r"\d+|[0-9a-f]{40}")  # torch counts groups, or hashes their ranks

# The rest of a private build's version can name whoever built it.
_PUBLIC_VERSION = re.compile(
    r"\d+(\.\d+)*((a|b|rc|\.dev|\.post)\d+)*(\+(cpu|xpu|cu\d+|rocm[\d.]+)$)?"
)


def scrub(trace: Trace, copy: BinaryIO, users: Iterable[str] = ()) -> None:
    """Write a scrubbed copy of `trace` to `copy`.

    `users` are user names to hide, in addition to those found in the trace's home folder paths.
    """
    records = (record for stream in trace.streams for record in stream.definitions())
    rewrite.rewrite(
        trace.streams,
        copy,
        _Scrubber(Pseudonyms(records, users)).record,
        is_damaged=bool(trace.missing_data),
    )


@functools.cache
def text_fields(kind: type) -> list[str]:
    """Return the names of a record type's fields that can hold text."""

    def holds_text(hint: Any) -> bool:
        return hint in (str, bytes, Any) or any(map(holds_text, typing.get_args(hint)))

    return [name for name, hint in typing.get_type_hints(kind).items() if holds_text(hint)]


class _Scrubber:
    def __init__(self, pseudonyms: Pseudonyms) -> None:
        self._pseudonyms = pseudonyms
        self._edits: dict[Policy, Callable[[Any], Any]] = {
            Policy.NAME: _each(pseudonyms.name),
            Policy.CLASS: _each(pseudonyms.qualified),
            Policy.REMOVE: lambda value: REMOVED if isinstance(value, str) else (),
            Policy.HOST: functools.partial(pseudonyms.of, "host"),
            Policy.RUN: functools.partial(pseudonyms.of, "run"),
            Policy.THREAD: lambda n: n if n == "MainThread" else pseudonyms.of("thread", n),
            Policy.GROUP: lambda n: (
                n if _NUMBERED_GROUP.fullmatch(n) else pseudonyms.of("group", n)
            ),
            Policy.VERSION: lambda text: (
                found[0] if (found := _PUBLIC_VERSION.match(text)) else REMOVED
            ),
            Policy.ENVIRONMENT: self._environment,
            Policy.SETTINGS: lambda pairs: tuple(
                (pseudonyms.name(n), _setting(v)) for n, v in pairs
            ),
            Policy.MESSAGE: free_text.message,
            Policy.HOLDER: free_text.holder,
            Policy.ARGUMENTS: _each(self._argument),
            Policy.KEYWORDS: lambda pairs: tuple((name, self._argument(v)) for name, v in pairs),
        }

    def record(self, record: Any) -> Record:
        kind: type = type(record)
        if kind is definitions.Site:
            record = self._site(record)
        changes = {
            name: self._edits[policy](getattr(record, name))
            for name in text_fields(kind)
            if (policy := FIELD_POLICIES.get(kind, {}).get(name, Policy.REMOVE))
            not in (Policy.KEEP, Policy.SITE)
        }
        scrubbed: Record = record._replace(**changes) if changes else record
        return scrubbed

    def _site(self, site: definitions.Site) -> definitions.Site:
        pseudonyms = self._pseudonyms
        return site._replace(
            file=pseudonyms.file(site.file, site.installed),
            module=(pseudonyms.name if site.installed else pseudonyms.qualified)(site.module),
            source=free_text.source(site.source),
            column=0,
            end_column=0,
        )

    def _environment(self, variables: Iterable[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
        return tuple(
            (name, self._pseudonyms.of("job", value) if name in _RUN_VARIABLES else value)
            for name, value in variables
            if name in _RUN_VARIABLES
            or (_PLAIN_VARIABLE.fullmatch(name) and _PLAIN_VALUE.fullmatch(value))
        )

    def _argument(self, value: Any, depth: int = 0) -> Any:
        match value:
            case None | bool() | int() | float():
                return value
            case str() if value in OP_STRING_OPTIONS:
                return value
            case ("tensor", int()) | ("complex", float(), float()):
                return value
            case ("torch" | "device" | "opaque" as tag, str(name)):
                return tag, self._pseudonyms.name(name)
            case ("list", *items) if depth < _MAX_ARGUMENT_DEPTH:
                return "list", *(self._argument(item, depth + 1) for item in items)
        return REMOVED


def _each(edit: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Extend `edit` to a field that holds either one value or a tuple of values."""
    return lambda value: tuple(map(edit, value)) if isinstance(value, tuple) else edit(value)


def _setting(value: Plain) -> Plain:
    return REMOVED if isinstance(value, str) and not _OPS_OPTION.fullmatch(value) else value
