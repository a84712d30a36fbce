"""What the supervisor tells every process of the job, in one environment variable."""

import json
import os
from typing import NamedTuple

VARIABLE = "TRACEREC_RECORDING"


class Settings(NamedTuple):
    """`package` and `libraries` are the folders that hold tracerec and its msgpack.

    `full_window` is the half-open range of steps over which every op is recorded, if any.
    """

    journals: str
    project: str
    package: str
    libraries: str
    disabled: tuple[str, ...] = ()
    full_window: tuple[int, int] | None = None
    expects_stalls: bool = False

    def encode(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def from_environment(cls) -> "Settings":
        settings = cls(**json.loads(os.environ[VARIABLE]))
        steps = settings.full_window
        return settings._replace(
            disabled=tuple(settings.disabled), full_window=(steps[0], steps[1]) if steps else None
        )
