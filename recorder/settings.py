"""The settings that the supervisor passes to every process of the job, in one variable."""

import json
import os
from typing import NamedTuple

VARIABLE = "TRACEREC_RECORDING"

# The user sets this one, to choose a core.
CORE_VARIABLE = "TRACEREC_CORE"
CORES = ("c", "python")

# Each probe's module under `probes/`, in the order of installation. The names are public: traces
# and `run --disable` use them.
PROBES = {
    "compilation": "training.compile",
    "modules": "training.modules",
    "optimizers": "training.optimizers",
    "backward": "training.backward",
    "clipping": "training.clipping",
    "scalers": "training.grad_scaler",
    "schedulers": "training.schedulers",
    "loaders": "data.dataloader",
    "samplers": "data.samplers",
    "indices": "data.index_digests",
    "workers": "data.workers",
    "records": "data.stored_records",
    "seeds": "data.seeds",
    "checkpoints": "memory.checkpoints",
    "restores": "training.restores",
    "collectives": "distributed.collectives",
    "branches": "distributed.branches",
    "memory": "memory.counters",
    "lifetimes": "memory.retained_graphs",
    "samples": "training.weight_samples",
    "setup": "training.setup",
    "windows": "ops.window",
    "stalls": "distributed.backend_progress",
}

# The probe that only `run --capture` installs.
CAPTURE_PROBE = {"capture": "capture.triggers"}


class Settings(NamedTuple):
    """What a process needs to know in order to record.

    `buffer_dir` is where it creates its ring buffer, and `project` is the folder that the user's
    file names are relative to. `package` and `libraries` are the folders that hold tracerec and its
    msgpack. `full_window` is the half-open range of steps in which every op is recorded, if any.
    """

    buffer_dir: str
    project: str
    package: str
    libraries: str
    disabled: tuple[str, ...] = ()
    full_window: tuple[int, int] | None = None
    expects_stalls: bool = False
    kernel: str = ""  # the supervisor's, as `process_ids.this_kernel` names it
    capture: str = ""  # the folder for captures, if they are wanted
    capture_limit: int = 0  # in bytes, for each
    capture_steps: tuple[int, ...] = ()  # to capture whatever happens in them

    def encode(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def from_environment(cls) -> "Settings":
        return cls.decode(os.environ[VARIABLE])

    @classmethod
    def decode(cls, encoded: str) -> "Settings":
        settings = cls(**json.loads(encoded))
        steps = settings.full_window
        return settings._replace(
            disabled=tuple(settings.disabled),
            capture_steps=tuple(settings.capture_steps),
            full_window=(steps[0], steps[1]) if steps else None,
        )
