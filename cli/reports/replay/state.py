"""Renders a snapshot of the training state as text."""

from collections import defaultdict
from collections.abc import Iterator

from ....replayer import formatting
from ....replayer.formatting import plural
from ....replayer.locations import Locator
from ....replayer.snapshot.types import (
    CollectiveCall,
    GradientSource,
    ParameterState,
    Place,
    Snapshot,
)
from ....replayer.timeline import labels
from ....traces.untrusted_text import printable

_MAX_NAMES_LISTED = 3

# Parameters are grouped by the history of their gradient. In a mixture-of-experts model, every
# layer may have a different one.
_MAX_GRADIENT_GROUPS = 12

_Rows = Iterator[tuple[str, str]]


def render(snapshot: Snapshot, locator: Locator, narrowed: bool) -> str:
    rows = _StateRows(snapshot, locator)
    when = "after the update of" if snapshot.finished else "at its last event, in"
    where = f"rank {snapshot.rank} {when} step {snapshot.step}"
    if narrowed:
        return "\n\n".join(
            _table(f"{p.name} on {where}", rows.parameter(p)) for p in snapshot.parameters
        )
    return _table(f"state of {where}", rows.everything())


def _table(title: str, found: _Rows) -> str:
    rows = list(found)
    width = max((len(label) for label, _ in rows), default=0)
    lines = [title]
    for number, (label, text) in enumerate(rows):
        is_repeat = number > 0 and rows[number - 1][0] == label
        lines.append(f"  {'' if is_repeat else label:{width}}  {text}")
    return "\n".join(map(printable, lines))


class _StateRows:
    """Yields the `(label, text)` rows that describe a snapshot."""

    def __init__(self, snapshot: Snapshot, locator: Locator) -> None:
        self._snapshot = snapshot
        self._locator = locator

    def everything(self) -> _Rows:
        snapshot = self._snapshot
        if snapshot.loss is not None:
            yield "loss", f"{snapshot.loss:.6g}"
        if snapshot.loss_scale is not None:
            yield "loss scale", f"{snapshot.loss_scale:g}"
        yield from self._gradients()
        yield from (("optimizers", self._optimizer(n)) for n in range(len(snapshot.optimizers)))
        for model in snapshot.models:
            mode = "partly in eval mode" if model.mode == "mixed" else f"in {model.mode} mode"
            since = f", set at {self._when(model.set_at)}" if model.set_at else ""
            yield "modes", f"{model.name} {mode}{since}"
        for loader in snapshot.loaders:
            position = f"{plural(loader.position, 'batch', 'batches')} taken"
            position += f" in epoch {loader.passes}{', exhausted' if loader.exhausted else ''}"
            yield "loaders", f"{loader.dataset} ({self._line(loader.built_at)}): {position}"
        yield from self._collectives()
        for memory in snapshot.memory:
            kind = "resident" if memory.device == "cpu" else "allocated"
            sizes = f"{formatting.size(memory.used)} {kind}, peak {formatting.size(memory.peak)}"
            yield "memory", f"{memory.device}: {sizes} (sampled in step {memory.sampled_at_step})"

    def parameter(self, parameter: ParameterState) -> _Rows:
        frozen = "" if parameter.requires_grad else ", frozen"
        yield "tensor", f"{parameter.dtype} {list(parameter.shape)} on {parameter.device}{frozen}"
        owner = f", in {parameter.model}" if parameter.model else ", now in no model"
        yield "created at", f"{self._line(parameter.made_at)}{owner}"
        yield from (("gradient", text) for text in self._gradient(parameter))
        yield from (("optimizer", self._optimizer(number)) for number in parameter.optimizers)
        if not parameter.optimizers:
            yield "optimizer", "none holds it"
        if parameter.learning_rate is not None:
            yield "lr", labels.rates([parameter.learning_rate])
        passes = plural(parameter.backward_passes, "backward pass", "backward passes")
        last = f", the last at {self._when(parameter.last_update)}" if parameter.last_update else ""
        yield "so far", f"{passes} and {plural(parameter.updates, 'update')}{last}"
        if parameter.non_finite:
            yield "values", "NaN or infinite in the last sample"
        elif parameter.changed is not None:
            yield (
                "values",
                "changed between samples" if parameter.changed else "same in all samples",
            )

    def _gradients(self) -> _Rows:
        names_by_history: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for parameter in self._snapshot.parameters:
            names_by_history[tuple(self._gradient(parameter))].append(parameter.name)
        groups = list(names_by_history.items())
        for texts, names in groups[:_MAX_GRADIENT_GROUPS]:
            more = len(names) - _MAX_NAMES_LISTED
            listed = ", ".join(names[:_MAX_NAMES_LISTED]) + (
                f" and {more:,} more" if more > 0 else ""
            )
            yield "gradients", f"{listed}:"
            yield from (("gradients", f"  {text}") for text in texts)
        if others := sum(len(names) for _, names in groups[_MAX_GRADIENT_GROUPS:]):
            yield "gradients", f"and {others:,} more; see one with --parameter"

    def _gradient(self, parameter: ParameterState) -> list[str]:
        if parameter.gradient:
            return [self._source(source) for source in parameter.gradient]
        if parameter.has_grad:
            return ["zeroed"]
        return ["none" if parameter.requires_grad else "none (frozen)"]

    def _source(self, source: GradientSource) -> str:
        text = "written outside any backward"
        if source.backward is not None:
            passes = "backward" if source.passes == 1 else f"{source.passes:,} backward passes"
            text = f"written by {passes} at {self._when(source.backward)}"
        if source.clipped_at is not None:
            text += f", clipped at {self._when(source.clipped_at)}"
        used = f"used at {self._when(source.used_at)}" if source.used_at else "not used yet"
        return f"{text}, {used}"

    def _optimizer(self, number: int) -> str:
        optimizer = self._snapshot.optimizers[number]
        parts = [plural(optimizer.parameters, "parameter"), plural(optimizer.updates, "update")]
        if optimizer.learning_rates:
            parts.append(f"lr {labels.rates(optimizer.learning_rates)}")
        if optimizer.scheduler is not None:
            parts.append(f"{plural(optimizer.scheduler_steps, 'step')} of {optimizer.scheduler}")
        built = f" ({self._line(optimizer.built_at)})" if optimizer.built_at else ""
        return f"{optimizer.name}{built}: {', '.join(parts)}"

    def _collectives(self) -> _Rows:
        for group in self._snapshot.groups:
            last = f", the last {self._collective(group.last)}" if group.last else ""
            name = f"group {group.name} ({formatting.ranks(group.ranks)})"
            yield "collectives", f"{name}: {group.issued:,} issued{last}"
            for call in group.pending:
                yield "collectives", f"  pending: {self._collective(call)}"
            if not group.pending:
                yield "collectives", "  none is known to be pending"

    def _collective(self, call: CollectiveCall) -> str:
        name = formatting.collective(call.operation)
        return f"{name}({labels.shapes(call.shapes)}) at {self._when(call.at)}"

    def _line(self, place: Place) -> str:
        site = self._locator.line(place.stack)
        return f"{site.file}:{site.line}" if place.stack else "an unknown line"

    def _when(self, place: Place) -> str:
        step = "" if place.step == self._snapshot.step else f" in step {place.step}"
        return self._line(place) + step
