"""Definitions describe lasting objects, such as a parameter, which events refer to by id.

They are stored in frames of their own, which are repeated in case one is damaged. Ids are local to
one stream. A `stack` field holds a `Stack` id: for an object, the place where it was created. The
id 0 means "unknown" or "none", except for parameter ids, which count from 0.
"""

from typing import NamedTuple

from .kinds import Settings, kind


@kind(64)
class Recording(NamedTuple):
    """One invocation of `tracerec run`.

    `started` is in microseconds since the Unix epoch, by this host's clock. `version` is tracerec's
    version, and `options` are the recording options.
    """

    command: tuple[str, ...]
    host: str
    started: int
    version: str
    run_id: str
    options: Settings


@kind(65)
class Process(NamedTuple):
    """The process that wrote this stream.

    `parent` is the parent's pid, and `python` the Python version. `environment` holds only
    allow-listed variables. `core` is "c" or "python", or empty if the trace does not say.
    """

    pid: int
    parent: int
    host: str
    arguments: tuple[str, ...]
    python: str
    started: int
    environment: tuple[tuple[str, str], ...]
    core: str = ""


@kind(66)
class Library(NamedTuple):
    """A training library that the process imported."""

    name: str
    version: str


@kind(67)
class ProbeOn(NamedTuple):
    """A probe that was installed in the process."""

    probe: str


@kind(68)
class Site(NamedTuple):
    """A source location, with the text of its line.

    `installed` is true for a file of an installed package. `column` and `end_column` count
    characters of `source`, and both are 0 if unknown. In the user's code, `loops` holds the first
    line of each enclosing loop. The `file` of a notebook's cell is as in "cell 3".
    """

    id: int
    file: str
    line: int
    function: str
    module: str
    installed: bool
    source: str
    column: int = 0
    end_column: int = 0
    loops: tuple[int, ...] = ()


@kind(69)
class Stack(NamedTuple):
    """A call stack, as `Site` ids from the innermost frame out, without the recorder's frames."""

    id: int
    sites: tuple[int, ...]


@kind(70)
class Parameter(NamedTuple):
    """A tensor that a module or an optimizer holds. A later definition replaces an earlier one.

    `stack` is where it was registered on its module. `attributes` names the extra attributes that
    libraries have set on it. For each dimension of a `DTensor`'s mesh, `placements` has this rank's
    `ProcessGroup`, and whether the tensor is replicated over it.
    """

    id: int
    stack: int
    shape: tuple[int, ...]
    dtype: str
    device: str
    type_name: str
    attributes: tuple[str, ...] = ()
    placements: tuple[tuple[int, bool], ...] = ()


@kind(71)
class ParameterSet(NamedTuple):
    """A set of parameter ids, as half-open ranges. Set 0 is empty and has no definition."""

    id: int
    ranges: tuple[tuple[int, int], ...]


@kind(72)
class Module(NamedTuple):
    """An `nn.Module` that an event refers to. `copied` means deep-copied or unpickled."""

    id: int
    stack: int
    type_name: str
    copied: bool = False


@kind(73)
class Layout(NamedTuple):
    """The structure of a top-level module.

    `paths` and `parameters` give each parameter's name and id. `containers` holds the paths of its
    `ModuleList`, `ModuleDict`, `ParameterList` and `ParameterDict` submodules, and `classes` the
    classes that it is made of. `flagged` is the set of parameters under a module that has an
    attribute `requires_grad` that is false, which does not freeze them.
    """

    id: int
    module: int
    paths: tuple[str, ...]
    parameters: tuple[int, ...]
    containers: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    flagged: int = 0


@kind(74)
class Optimizer(NamedTuple):
    """An optimizer, or a wrapper that subclasses one. `settings` are its scalar defaults.

    `inherits_step` means that its `step` is one of torch's, whatever its own class is.
    """

    id: int
    stack: int
    type_name: str
    settings: Settings = ()
    inherits_step: bool = False


@kind(75)
class Scheduler(NamedTuple):
    """A learning-rate scheduler. `horizon` is the total number of steps it expects, or 0."""

    id: int
    stack: int
    type_name: str
    horizon: int = 0
    settings: Settings = ()


@kind(76)
class Sampler(NamedTuple):
    """A sampler.

    `inner` is the sampler that it wraps. `length` is None unless torch's own code can compute it.
    """

    id: int
    stack: int
    type_name: str
    length: int | None = None
    inner: int = 0
    settings: Settings = ()


@kind(77)
class Loader(NamedTuple):
    """A DataLoader. `sampler` is 0 for an iterable dataset.

    Loaders with the same nonzero `sources` read the same dataset objects, through any `Subset` and
    `ConcatDataset`. `view` is a hash of which records those select, or 0. `length` is that of the
    dataset, and `parent_length` that of the one under a `Subset`, if torch's own code can tell.
    `split` is the stack that built that `Subset`.
    """

    id: int
    stack: int
    type_name: str
    dataset_type: str
    sampler: int
    batch_size: int | None
    workers: int
    drop_last: bool
    sources: int = 0
    view: int = 0
    length: int | None = None
    parent_length: int | None = None
    split: int = 0


@kind(78)
class ProcessGroup(NamedTuple):
    """A process group. `name` is the same on all its members, and `ranks` are global.

    `timeout` is the seconds after which NCCL's watchdog aborts a rank that waits, or 0 if unknown.
    """

    id: int
    name: str
    backend: str
    ranks: tuple[int, ...]
    timeout: float = 0


@kind(79)
class Operator(NamedTuple):
    """A dispatcher operator with its overload, such as `aten.add.Tensor`."""

    id: int
    name: str


@kind(80)
class KindWritten(NamedTuple):
    """The stream holds a record of the kind with this `number`.

    A tool that copies a trace drops the kinds that it does not know. This lets a later reader tell
    that from a job in which nothing of the kind happened.
    """

    number: int


@kind(81)
class Branch(NamedTuple):
    """An `if`, `except`, `for` or `while` in the user's code. Only a distributed job has these.

    `id` is that of its `Site`. The statement spans the lines from `first` to `last`, and can skip
    those up to `reach`. `leaves` is the first line of the outermost loop that it can end, or 0.
    """

    id: int
    first: int
    last: int
    reach: int
    leaves: int
