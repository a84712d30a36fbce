"""The supervisor's stream. A `status` is an exit code, or minus the number of a fatal signal."""

from typing import NamedTuple

from ..kinds import kind


@kind(56)
class Resident(NamedTuple):
    """The resident bytes of a stream's process, seen from outside."""

    stream: int
    resident: int


@kind(57)
class ProcessEnd(NamedTuple):
    """A stream's process ended. `status` is None if its parent kept that to itself."""

    stream: int
    status: int | None


@kind(58)
class Signal(NamedTuple):
    """The job was sent a signal from outside."""

    number: int


@kind(59)
class RecordingEnd(NamedTuple):
    """The command ended, after `streams` processes wrote events.

    `started_python` and `imported_torch` say how far into the command the recorder got.
    """

    status: int
    streams: int
    started_python: bool
    imported_torch: bool


@kind(60)
class Silence(NamedTuple):
    """No process had recorded anything for so long. With `ends_job`, the job was then stopped."""

    seconds: float
    ends_job: bool


@kind(61)
class MemoryLimit(NamedTuple):
    """The bytes that the job may use: its cgroup's limit, or else the machine's memory."""

    limit: int
    of_cgroup: bool


@kind(62)
class OutOfMemoryKills(NamedTuple):
    """The kernel has killed so many processes in the job's cgroup since the job began."""

    kills: int
