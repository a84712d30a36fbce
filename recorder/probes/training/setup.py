"""Records how a run is set up, for `diff`: its revision, torch's flags, layers and inputs."""

import contextlib
import operator
from pathlib import Path
from typing import Any

import torch

from ....traces.records import events
from ...core import notices
from ...core.exceptions import type_name
from ...core.guard import Recorder
from ...core.python_core import Call
from ...schedule import Backoff
from ...tracking import accelerator, model_structure, safe_inspect
from ...tracking.input_sizes import inputs_of
from ...tracking.model_registry import ModelRegistry
from ...tracking.patching import Probe
from ...tracking.planner import Phase
from ...tracking.tensor_reader import TensorReader

_MAX_MODELS, _MAX_LAYERS = 8, 4096

# Each is a path under `torch`, of a value or of a function that returns it.
_FLAGS = (
    "get_float32_matmul_precision",
    "get_default_dtype",
    "are_deterministic_algorithms_enabled",
    "is_anomaly_enabled",
    "backends.cuda.matmul.allow_tf32",
    "backends.cudnn.allow_tf32",
    "backends.cudnn.enabled",
    "backends.cudnn.benchmark",
    "backends.cudnn.deterministic",
)


class SetupProbe:
    def __init__(
        self, probe: Probe, recorder: Recorder, models: ModelRegistry, tensor_reader: TensorReader
    ) -> None:
        self._recorder, self._writer = recorder, recorder.writer
        self._models, self._reader = models, tensor_reader
        self._reset()
        probe.listen(Phase.BEGUN, self._at_forward, events.Forward)
        probe.subscribe(notices.Forked, lambda notice: self._reset())

    def _reset(self) -> None:
        self._backoff = Backoff()
        self._modules: set[int] = set()
        self._flags: dict[str, str] = {}

    def _at_forward(self, call: Call) -> None:
        event, core = call.event, self._recorder.core
        if not event.grad_enabled or core.backward_passes:
            return
        if not self._modules and (revision := _revision(Path(self._recorder.settings.project))):
            self._writer.emit(events.Revision(revision))
        if event.module not in self._modules and len(self._modules) < _MAX_MODELS:
            self._modules.add(event.module)
            self._write_layers(event.module, call.args[0])
            flags = _flags().items()
            for name, value in (flag for flag in flags if flag not in self._flags.items()):
                self._writer.emit(events.Flag(name, value))
            self._flags = dict(flags)
        if self._backoff.is_due(event.stack, core.step):
            floats = (t for t in inputs_of(call) if t.is_floating_point() and not t.requires_grad)
            if (first := next(floats, None)) is not None:
                self._reader.magnitude(events.INPUT_SCALE, first)

    def _write_layers(self, module: int, root: torch.nn.Module) -> None:
        for _, (path, layer) in zip(range(_MAX_LAYERS), model_structure.walk(root), strict=False):
            fields = safe_inspect.attributes(layer).items()
            # A convolution keeps its sizes as tuples.
            flat = {
                n: v[0] if type(v) is tuple and len(set(map(id, v))) == 1 else v for n, v in fields
            }
            settings = safe_inspect.settings({n: v for n, v in flat.items() if n != "training"})
            self._writer.emit(events.Layer(module, path, type_name(type(layer)), settings))


def _flags() -> dict[str, str]:
    found: dict[str, Any] = {}
    for path in _FLAGS:
        # Some raise if the job has used both of torch's ways to set a precision.
        with contextlib.suppress(AttributeError, RuntimeError):
            value = operator.attrgetter(path)(torch)
            found[path.removeprefix("get_")] = value() if callable(value) else value
    device_type = accelerator.started_type() or "cpu"
    is_on = torch.is_autocast_enabled(device_type)
    found["autocast"] = torch.get_autocast_dtype(device_type) if is_on else False
    return {name: str(value).removeprefix("torch.") for name, value in found.items()}


def _revision(project: Path) -> str:
    """Return the commit that is checked out, or "". A job might notice a run of git."""
    with contextlib.suppress(OSError, UnicodeDecodeError):
        own = project / ".git"
        if own.is_file():  # in a worktree or a submodule
            own = project / own.read_text().removeprefix("gitdir:").strip()
        common = (
            own / (own / "commondir").read_text().strip() if (own / "commondir").exists() else own
        )
        head = (own / "HEAD").read_text().strip()
        name = head.removeprefix("ref: ")
        if name == head or (common / name).exists():
            return (head if name == head else (common / name).read_text())[:40]
        lines = (common / "packed-refs").read_text().splitlines()
        return next((line[:40] for line in lines if line.endswith(f" {name}")), "")
    return ""


install = SetupProbe
