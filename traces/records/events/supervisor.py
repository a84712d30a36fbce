"""Events in the supervisor's stream."""

from typing import NamedTuple

from ..kinds import kind


@kind(56)
class Resident(NamedTuple):
    """The resident memory of a stream's process in bytes, as the supervisor measured it."""

    stream: int
    resident: int


@kind(57)
class ProcessEnd(NamedTuple):
    """A stream's process ended.

    `status` is its exit code, minus the number of a fatal signal, or None if it is unknown.
    """

    stream: int
    status: int | None


@kind(58)
class Signal(NamedTuple):
    """The job was sent a signal from outside."""

    number: int


@kind(59)
class RecordingEnd(NamedTuple):
    """The command ended with `status`, as in `ProcessEnd`.

    `streams` counts the processes that wrote events. `started_python` and `imported_torch` say
    whether any process got that far, which explains an empty trace. `on_other_host` says that one
    was started on another host, and so was not recorded.
    """

    status: int
    streams: int
    started_python: bool
    imported_torch: bool
    on_other_host: bool = False


@kind(60)
class Silence(NamedTuple):
    """No process recorded anything for `seconds`. With `ends_job`, the job was then stopped."""

    seconds: float
    ends_job: bool


@kind(61)
class MemoryLimit(NamedTuple):
    """The bytes that the job may use: its cgroup's limit, or else the machine's memory."""

    limit: int
    of_cgroup: bool


@kind(62)
class OutOfMemoryKills(NamedTuple):
    """How many processes in the job's cgroup the OOM killer has ended since the job began."""

    kills: int
