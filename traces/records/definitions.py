"""Definitions: lasting facts, which events refer to by id.

They travel in frames of their own, which are repeated. Ids belong to one stream. A `stack` field
holds a `Stack` id. 0 stands for "unknown" or "none", except in parameter ids, which count from 0.
"""

from typing import NamedTuple

from .kinds import Settings, kind


@kind(64)
class Recording(NamedTuple):
    """One `tracerec run`. Times are microseconds since the Unix epoch, by this host's clock."""

    command: tuple[str, ...]
    host: str
    started: int
    version: str
    run_id: str
    options: Settings


@kind(65)
class Process(NamedTuple):
    """The process that wrote this stream. `environment` holds allow-listed variables only."""

    pid: int
    parent: int
    host: str
    arguments: tuple[str, ...]
    python: str
    started: int
    environment: tuple[tuple[str, str], ...]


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
    """A place in the source. Columns count characters of `source`; both are 0 if unknown.

    In the user's code, `loops` holds the first line of each loop that it is in.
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
    """Site ids, innermost first, without the recorder's own frames."""

    id: int
    sites: tuple[int, ...]


@kind(70)
class Parameter(NamedTuple):
    """A tensor that a module or an optimizer holds. If it is defined again, the last one counts.

    `stack` is where it was put on its module, and `attributes` names what libraries hung on it.
    """

    id: int
    stack: int
    shape: tuple[int, ...]
    dtype: str
    device: str
    type_name: str
    attributes: tuple[str, ...] = ()


@kind(71)
class ParameterSet(NamedTuple):
    """Parameter ids, as half-open ranges. Set 0 is empty and has no definition."""

    id: int
    ranges: tuple[tuple[int, int], ...]


@kind(72)
class Module(NamedTuple):
    """A module that was called or acted on. `copied` means deep-copied or unpickled."""

    id: int
    stack: int
    type_name: str
    copied: bool = False


@kind(73)
class Layout(NamedTuple):
    """The parameters of an outermost module by path, and the classes that it is made of.

    `containers` holds the paths of its `ModuleList`s, `ModuleDict`s and their parameter twins.
    """

    id: int
    module: int
    paths: tuple[str, ...]
    parameters: tuple[int, ...]
    containers: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()


@kind(74)
class Optimizer(NamedTuple):
    """An optimizer, or a wrapper that is one. `settings` are its scalar defaults."""

    id: int
    stack: int
    type_name: str
    settings: Settings = ()


@kind(75)
class Scheduler(NamedTuple):
    """A learning-rate scheduler. `horizon` is the number of steps it was sized for, or 0."""

    id: int
    stack: int
    type_name: str
    horizon: int = 0
    settings: Settings = ()


@kind(76)
class Sampler(NamedTuple):
    """A sampler. `inner` is the one it draws from; `length` is None unless torch's code knows."""

    id: int
    stack: int
    type_name: str
    length: int | None = None
    inner: int = 0
    settings: Settings = ()


@kind(77)
class Loader(NamedTuple):
    """A DataLoader. `sampler` is 0 for an iterable dataset."""

    id: int
    stack: int
    type_name: str
    dataset_type: str
    sampler: int
    batch_size: int | None
    workers: int
    drop_last: bool


@kind(78)
class ProcessGroup(NamedTuple):
    """A process group. `name` is the same on all its members, and `ranks` are global."""

    id: int
    name: str
    backend: str
    ranks: tuple[int, ...]


@kind(79)
class Operator(NamedTuple):
    """A dispatcher operator with its overload, such as `aten.add.Tensor`."""

    id: int
    name: str
