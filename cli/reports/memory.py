"""What `tracerec memory` prints. Keys may be added to its JSON; none is ever removed."""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

from ...replayer import formatting
from ...replayer.engine.run import Run
from ...replayer.locations import UNKNOWN, Locator
from ...replayer.peak_memory.estimate import Estimate
from ...replayer.peak_memory.lifetimes import Block
from ...replayer.peak_memory.profile import LARGEST_BATCH
from ...replayer.state.definitions import Stack
from ...replayer.state.memory import CUDA, HOST
from ..terminal import printable

SCHEMA_VERSION = 1

_ROWS = 8
_COLUMNS = 60
_BARS = "▁▂▃▄▅▆▇█"
_LONGEST_SOURCE = 60
_NO_MODULE = "(no submodule)"
_SAMPLED = {HOST: "resident", CUDA: "allocated on CUDA"}

_NOT_COUNTED = (
    "scratch space inside an op, such as cuDNN's workspaces, except where shown as estimated",
    "the allocator's rounding, cache and fragmentation",
    "the CUDA context, communication buffers, and all else that is no tensor",
    "steps outside the window, which may have longer inputs or leak",
)
_NOT_PREDICTED = "kernels, padding and code paths that change with the batch size"

_Key = TypeVar("_Key", bound=Hashable)


class MemoryReport:
    def __init__(self, assessment: Estimate, locator: Locator, run: Run) -> None:
        self._found = assessment
        self._question = assessment.query
        self._profile = assessment.profile
        self._peak = assessment.peak
        self._locator = locator
        self._run = run

    def as_json(self) -> str:
        found, scaling, op = self._found, self._profile.scaling, self._peak.operation
        document = {
            "schema_version": SCHEMA_VERSION,
            "rank": found.process.rank,
            "device": self._profile.device,
            "peak_bytes": self._peak.size,
            "predicted": self._question.batch_size is not None,
            "lower_bound": bool(found.caveats),
            "lower_bound_reasons": found.caveats,
            "batch_size": self._question.batch_size or (scaling.batch_size if scaling else None),
            "recorded_batch_size": scaling.batch_size if scaling else None,
            "recorded_peak_bytes": self._profile.recorded_peak,
            "capacity_bytes": self._question.capacity,
            "max_batch_size": found.largest_batch,
            "peak_at": op and self._moment(op.name, self._line(op.stack)),
            "by_category": dict(self._by(lambda block: block.category.value)),
            "by_module": [{"module": m, "bytes": n} for m, n in self._by(lambda b: b.module)],
            "by_line": [
                {"file": file, "line": line, "source": source, "bytes": size}
                for (file, line, source), size in self._by(lambda block: self._line(block.stack))
            ],
            "window_bytes": self._window_curve(),
            "over_time": {
                device: [{"step": step, "bytes": size} for step, size in series.points.items()]
                for device, series in found.process.memory.series.items()
            },
            "process_peak_bytes": found.process.memory.peaks,
            "leaves_out": self._left_out(),
            "complete": not self._run.missing_data(),
            "warnings": self._run.missing_data() + self._run.caveats(),
        }
        return json.dumps(document, indent=2) + "\n"

    def as_text(self) -> str:
        sections = [
            list(self._headline()),
            list(self._over_time()),
            self._table("by category", self._by(lambda block: block.category.value)),
            self._table("by module", self._by(lambda block: block.module or _NO_MODULE)),
            self._table("by line", self._by(self._line_label)),
            ["not counted", *(f"  {what}" for what in self._left_out())],
        ]
        texts = ("".join(f"{printable(line)}\n" for line in lines) for lines in sections if lines)
        return "\n".join(texts)

    def _headline(self) -> Iterator[str]:
        found, question, scaling = self._found, self._question, self._profile.scaling
        bound = "at least " if found.caveats else ""
        where = f"of live tensors on {self._profile.device}, {found.process.name}"
        yield f"peak: {bound}{formatting.size(self._profile.recorded_peak)} {where}"
        if scaling is not None:
            shape, position = list(scaling.source.tensor.shape), scaling.source.position
            along = f"along dimension {position} of the input {shape}"
            yield f"  batch size {scaling.batch_size:,}, {along}"
        if question.batch_size is not None:
            size = formatting.size(self._peak.size)
            yield f"predicted peak at batch size {question.batch_size:,}: {bound}{size}"
        if (op := self._peak.operation) is not None:
            file, line, _ = self._line(op.stack)
            stage = self._peak.stage
            yield f"  in step {stage.step} ({stage.phase}), after {op.name} at {file}:{line}"
        if question.capacity is not None:
            yield f"largest batch that fits in {formatting.size(question.capacity)}: {self._largest()}"
        yield from (f"lower bound: {reason}" for reason in found.caveats)

    def _largest(self) -> str:
        largest = self._found.largest_batch
        if not largest:
            return f"none; one sample needs {formatting.size(self._profile.peak(1).size)}"
        if largest == LARGEST_BATCH:
            return f"more than {largest:,}"
        return f"at most {largest:,}" if self._found.caveats else f"{largest:,}"

    def _over_time(self) -> Iterator[str]:
        memory, operations = self._found.process.memory, self._profile.window.operations
        if memory.series or operations:
            yield "over time"
        for device, series in memory.series.items():
            steps, sizes = list(series.points), list(series.points.values())
            yield (
                f"  {_SAMPLED[device]} between steps, {_steps(steps[0], steps[-1])}: "
                f"{formatting.size(sizes[0])} at first, {formatting.size(sizes[-1])} at last; "
                f"{formatting.size(max(memory.peaks[device], *sizes))} at most"
            )
            yield f"    {_sparkline(_thinned(sizes))}"
        if operations:
            steps_shown = _steps(operations[0].step, operations[-1].step)
            yield f"  live tensors op by op, {steps_shown}: up to {formatting.size(self._peak.size)}"
            yield f"    {_sparkline(self._window_curve())}"

    def _table(self, title: str, rows: list[tuple[str, int]]) -> list[str]:
        if len(rows) > _ROWS + 1:
            rest = sum(size for _, size in rows[_ROWS:])
            rows = [*rows[:_ROWS], (f"{len(rows) - _ROWS:,} more", rest)]
        total = self._peak.size
        lines = [
            f"  {formatting.size(size):>10}  {size / total:4.0%}  {name}" for name, size in rows
        ]
        return [title, *lines] if lines else []

    def _by(self, key: Callable[[Block], _Key]) -> list[tuple[_Key, int]]:
        totals: Counter[_Key] = Counter()
        for block, size in self._peak.sizes.items():
            totals[key(block)] += size
        return (+totals).most_common()

    def _line(self, stack: Stack) -> tuple[str, int, str]:
        site = self._locator.line(stack)
        return site.file, 0 if site is UNKNOWN else site.line, site.source.strip()

    def _line_label(self, block: Block) -> str:
        file, line, source = self._line(block.stack)
        if len(source) > _LONGEST_SOURCE:
            source = source[:_LONGEST_SOURCE] + "..."
        return f"{file}:{line}  {source}".rstrip() if line else "(made before the window)"

    def _moment(self, op: str, place: tuple[str, int, str]) -> dict[str, Any]:
        stage = self._peak.stage
        return {
            "step": stage.step,
            "phase": stage.phase,
            "op": op,
            "file": place[0],
            "line": place[1],
        }

    def _window_curve(self) -> list[int]:
        return _thinned(self._profile.curve(self._question.batch_size))

    def _left_out(self) -> list[str]:
        return [*_NOT_COUNTED, *([_NOT_PREDICTED] if self._question.predicts else [])]


def _steps(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first}-{last}"


def _thinned(sizes: Sequence[int]) -> list[int]:
    """The most in each stretch, so that the peak survives."""
    count = min(len(sizes), _COLUMNS)
    return [
        max(sizes[len(sizes) * n // count : len(sizes) * (n + 1) // count]) for n in range(count)
    ]


def _sparkline(sizes: Sequence[int]) -> str:
    """From zero, so that a small change looks small."""
    top = max(1, *sizes)
    return "".join(_BARS[max(0, size) * (len(_BARS) - 1) // top] for size in sizes)
