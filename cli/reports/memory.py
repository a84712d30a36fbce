"""What `tracerec memory` prints. Keys may be added to its JSON; none is ever removed."""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

from ...analyzers.phrases import step_range
from ...replayer import formatting
from ...replayer.engine.run import Run
from ...replayer.locations import UNKNOWN, Locator
from ...replayer.peak_memory.estimate import Estimate
from ...replayer.peak_memory.lifetimes import Block
from ...replayer.peak_memory.profile import LARGEST_BATCH
from ...replayer.state.definitions import Stack
from ...replayer.state.memory import HOST
from ...traces.untrusted_text import printable

SCHEMA_VERSION = 1

_MAX_TABLE_ROWS = 8
_SPARKLINE_WIDTH = 60
_BARS = "▁▂▃▄▅▆▇█"
_MAX_SOURCE_LENGTH = 60
_NO_MODULE = "(no submodule)"

_NOT_COUNTED = (
    "scratch space inside an op, such as cuDNN's workspaces, except where shown as estimated",
    "the allocator's rounding, cache and fragmentation",
    "the CUDA context, communication buffers, and anything else that is not a tensor",
    "steps outside the window, which may have longer inputs or leak",
)
_NOT_PREDICTED = "kernels, padding and code paths that change with the batch size"

_Key = TypeVar("_Key", bound=Hashable)


class MemoryReport:
    """Renders a peak-memory estimate as text or JSON."""

    def __init__(self, estimate: Estimate, locator: Locator, run: Run) -> None:
        self._estimate = estimate
        self._query = estimate.query
        self._profile = estimate.profile
        self._peak = estimate.peak
        self._locator = locator
        self._run = run

    def as_json(self) -> str:
        estimate, scaling, op = self._estimate, self._profile.scaling, self._peak.operation
        document = {
            "schema_version": SCHEMA_VERSION,
            "rank": estimate.process.rank,
            "device": self._profile.device,
            "peak_bytes": self._peak.size,
            "predicted": self._query.batch_size is not None,
            "lower_bound": bool(estimate.caveats),
            "lower_bound_reasons": estimate.caveats,
            "batch_size": self._query.batch_size or (scaling.batch_size if scaling else None),
            "recorded_batch_size": scaling.batch_size if scaling else None,
            "recorded_peak_bytes": self._profile.recorded_peak,
            "capacity_bytes": self._query.capacity,
            "max_batch_size": estimate.largest_batch,
            "peak_at": op and self._peak_location(op.name, self._line(op.stack)),
            "by_category": dict(self._peak_by(lambda block: block.category.value)),
            "by_module": [{"module": m, "bytes": n} for m, n in self._peak_by(lambda b: b.module)],
            "by_line": [
                {"file": file, "line": line, "source": source, "bytes": size}
                for (file, line, source), size in self._peak_by(
                    lambda block: self._line(block.stack)
                )
            ],
            "window_bytes": self._window_curve(),
            "over_time": {
                device: [{"step": step, "bytes": size} for step, size in series.points.items()]
                for device, series in estimate.process.memory.series.items()
            },
            "process_peak_bytes": estimate.process.memory.peaks,
            "leaves_out": self._not_counted(),
            "complete": not self._run.missing_data(),
            "warnings": self._run.missing_data() + self._run.caveats(),
        }
        return json.dumps(document, indent=2) + "\n"

    def as_text(self) -> str:
        sections = [
            list(self._headline()),
            list(self._over_time()),
            self._table("by category", self._peak_by(lambda block: block.category.value)),
            self._table("by module", self._peak_by(lambda block: block.module or _NO_MODULE)),
            self._table("by line", self._peak_by(self._line_label)),
            ["not counted", *(f"  {what}" for what in self._not_counted())],
        ]
        texts = ("".join(f"{printable(line)}\n" for line in lines) for lines in sections if lines)
        return "\n".join(texts)

    def _headline(self) -> Iterator[str]:
        estimate, query, scaling = self._estimate, self._query, self._profile.scaling
        bound = "at least " if estimate.caveats else ""
        where = f"of live tensors on {self._profile.device}, {estimate.process.name}"
        yield f"peak: {bound}{formatting.size(self._profile.recorded_peak)} {where}"
        if scaling is not None:
            shape, position = list(scaling.source.tensor.shape), scaling.source.position
            along = f"along dimension {position} of the input {shape}"
            yield f"  batch size {scaling.batch_size:,}, {along}"
        if query.batch_size is not None:
            size = formatting.size(self._peak.size)
            yield f"predicted peak at batch size {query.batch_size:,}: {bound}{size}"
        if (op := self._peak.operation) is not None:
            file, line, _ = self._line(op.stack)
            stage = self._peak.stage
            yield f"  in step {stage.step} ({stage.phase}), after {op.name} at {file}:{line}"
        if query.capacity is not None:
            capacity = formatting.size(query.capacity)
            yield f"largest batch that fits in {capacity}: {self._largest_batch()}"
        yield from (f"lower bound: {reason}" for reason in estimate.caveats)

    def _largest_batch(self) -> str:
        largest = self._estimate.largest_batch
        if not largest:
            return f"none; one sample needs {formatting.size(self._profile.peak(1).size)}"
        if largest == LARGEST_BATCH:
            return f"more than {largest:,}"
        return f"at most {largest:,}" if self._estimate.caveats else f"{largest:,}"

    def _over_time(self) -> Iterator[str]:
        memory, operations = self._estimate.process.memory, self._profile.window.operations
        if memory.series or operations:
            yield "over time"
        for device, series in memory.series.items():
            steps, sizes = list(series.points), list(series.points.values())
            yield (
                f"  {_series_label(device)} between steps, {step_range(steps[0], steps[-1])}: "
                f"{formatting.size(sizes[0])} to {formatting.size(sizes[-1])}, "
                f"peak {formatting.size(max(memory.peaks[device], *sizes))}"
            )
            yield f"    {_sparkline(_downsample(sizes))}"
        if operations:
            steps_shown = step_range(operations[0].step, operations[-1].step)
            peak = formatting.size(self._peak.size)
            yield f"  live tensors op by op, {steps_shown}: up to {peak}"
            yield f"    {_sparkline(self._window_curve())}"

    def _table(self, title: str, rows: list[tuple[str, int]]) -> list[str]:
        if len(rows) > _MAX_TABLE_ROWS + 1:
            rest = sum(size for _, size in rows[_MAX_TABLE_ROWS:])
            rows = [*rows[:_MAX_TABLE_ROWS], (f"{len(rows) - _MAX_TABLE_ROWS:,} more", rest)]
        total = self._peak.size
        lines = [
            f"  {formatting.size(size):>10}  {size / total:4.0%}  {name}" for name, size in rows
        ]
        return [title, *lines] if lines else []

    def _peak_by(self, key: Callable[[Block], _Key]) -> list[tuple[_Key, int]]:
        """Return the bytes alive at the peak, grouped by `key`, largest first."""
        totals: Counter[_Key] = Counter()
        for block, size in self._peak.sizes.items():
            totals[key(block)] += size
        return (+totals).most_common()

    def _line(self, stack: Stack) -> tuple[str, int, str]:
        site = self._locator.line(stack)
        return site.file, 0 if site is UNKNOWN else site.line, site.source.strip()

    def _line_label(self, block: Block) -> str:
        file, line, source = self._line(block.stack)
        if len(source) > _MAX_SOURCE_LENGTH:
            source = source[:_MAX_SOURCE_LENGTH] + "..."
        return f"{file}:{line}  {source}".rstrip() if line else "(allocated before the op window)"

    def _peak_location(self, op: str, place: tuple[str, int, str]) -> dict[str, Any]:
        stage = self._peak.stage
        return {
            "step": stage.step,
            "phase": stage.phase,
            "op": op,
            "file": place[0],
            "line": place[1],
        }

    def _window_curve(self) -> list[int]:
        return _downsample(self._profile.curve(self._query.batch_size))

    def _not_counted(self) -> list[str]:
        return [*_NOT_COUNTED, *([_NOT_PREDICTED] if self._query.predicts else [])]


def _downsample(sizes: Sequence[int]) -> list[int]:
    """Reduce the sizes to a sparkline's width, by each bucket's maximum so that the peak stays."""
    count = min(len(sizes), _SPARKLINE_WIDTH)
    return [
        max(sizes[len(sizes) * n // count : len(sizes) * (n + 1) // count]) for n in range(count)
    ]


def _sparkline(sizes: Sequence[int]) -> str:
    """Draw the sizes as bars on a scale from zero, so that a small change looks small."""
    top = max(1, *sizes)
    return "".join(_BARS[max(0, size) * (len(_BARS) - 1) // top] for size in sizes)


def _series_label(device: str) -> str:
    return "resident" if device == HOST else f"allocated on {device.upper()}"
