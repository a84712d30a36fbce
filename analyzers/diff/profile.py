"""Sums up one process in the terms that do not depend on its seed."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from ...replayer import frameworks
from ...replayer.engine.observer import Broadcast, Observer
from ...replayer.engine.ranks import RankProcess
from ...replayer.locations import Locator
from ...replayer.state.calls import Call
from ...replayer.state.op_window import BackwardPass
from ...replayer.state.optimizers import Update
from ...replayer.timeline import labels
from ...traces.records import definitions, events
from ...traces.records.definitions import Site
from ...traces.records.kinds import Record

_MAX_SAMPLES = 512
_MAX_SPANS = 4096
_MAX_KEYS = 256


class Samples(dict[int, float]):
    """The values of evenly spaced steps, of which there are never too many."""

    _spacing = 1

    def add(self, step: int, value: float) -> None:
        if step % self._spacing == 0:
            self.setdefault(step, value)
        if len(self) > _MAX_SAMPLES:
            self._spacing *= 2
            for dropped in [each for each in self if each % self._spacing]:
                del self[dropped]


@dataclass
class CallHistory:
    """How often a call was made in each step. `spans` has each change: its step and its count."""

    label: str
    site: Site | None
    spans: list[tuple[int, int]] = field(default_factory=lambda: [(0, 0)])
    is_cut: bool = False  # after its last span


class Profile(Observer):
    event_types = (events.Revision, events.Flag, events.Layer, events.Scalar, events.GeneratorState)

    def __init__(self, process: RankProcess, locator: Locator) -> None:
        self.state = process.new_state()
        self.revision = ""
        self.flags: dict[str, str] = {}
        self.layers: dict[str, events.Layer] = {}
        self.calls: dict[object, CallHistory] = {}
        self.seeding_lines: set[tuple[str, int]] = set()
        self.input_scales: dict[int, list[float]] = defaultdict(list)  # by a model's number
        self.losses: dict[int, Samples] = defaultdict(Samples)  # by a backward's number
        self.rates: dict[int, Samples] = defaultdict(Samples)  # by an optimizer's number
        self.sites: dict[tuple[str, int], Site | None] = {}  # of each of those three
        self._labels = labels.CallLabels(self.state, locator)
        self._numbers: dict[str, dict[int, int]] = defaultdict(dict)
        self._counts: Counter[object] = Counter()  # in this step
        for _ in process.play(self.state, Broadcast([self])):
            pass

    def on_event(self, event: Record) -> None:
        if isinstance(event, events.Revision):
            self.revision = event.commit
        elif isinstance(event, events.Flag):
            self.flags.setdefault(event.name, event.value)
        elif isinstance(event, events.Layer):
            number, path = (
                self._number("model", event.module),
                frameworks.without_wrappers(event.path),
            )
            model = f"model #{number}" if number > 1 else "model"
            self.layers[f"{model}.{path}".rstrip(".")] = event
        elif isinstance(event, events.GeneratorState):
            stack = self.state.definitions.stack(event.stack)
            self.seeding_lines.update((site.file, site.line) for site in stack)
        elif isinstance(event, events.Scalar) and event.subject == events.INPUT_SCALE:
            self._add_input_scale(event.value)

    def _add_input_scale(self, scale: float) -> None:
        if (forward := self.state.last.get(events.Forward)) is not None:
            number = self._number("model", forward.event.module)
            self.input_scales[number].append(scale)
            self.sites.setdefault(("input", number), self._labels.site(forward))

    def on_call(self, call: Call[Any]) -> None:
        event = call.event
        if isinstance(event, events.ScalerCall) and event.method == "get_scale":
            return
        # Whether a scaler's step calls the optimizer's depends on the gradients.
        if call.parent is not None and isinstance(call.parent.event, events.ScalerCall):
            return
        key = label = self._labels.call(call)
        if isinstance(event, events.Clip):
            key = label = f"{label.removesuffix(')')}{event.limit:g})"
        elif isinstance(event, events.Forward):  # its class may only have been renamed
            key = f"forward{labels.forward_mode(event)}"
        elif isinstance(event, events.Step | events.ZeroGrad | events.SchedulerStep):
            key = type(event).__name__  # the classes are among the settings
        if key in self.calls or len(self.calls) < _MAX_KEYS:
            self._counts[key] += 1
            if key not in self.calls:
                self.calls[key] = CallHistory(label, self._labels.site(call))

    def on_step_end(self, step: int) -> None:
        for key, history in self.calls.items():
            if history.spans[-1][1] != self._counts[key] and not history.is_cut:
                history.spans.append((step, self._counts[key]))
                history.is_cut = len(history.spans) >= _MAX_SPANS
        self._counts.clear()

    def on_backward(self, backward: BackwardPass) -> None:
        scale = self.state.loss_scale if backward.scaled else 1
        if backward.loss is not None and scale and backward.scaled is not None:
            number = self._number("loss", backward.call.event.stack)
            self.losses[number].add(backward.call.step, backward.loss / scale)
            self.sites.setdefault(("loss", number), self._labels.site(backward.call))

    def on_update(self, update: Update) -> None:
        if (rate := update.optimizer.rate) is not None:
            number = self._number("optimizer", update.optimizer.id)
            self.rates[number].add(update.call.step, rate)
            self.sites.setdefault(("rate", number), self._labels.site(update.call))

    def user_lines(self) -> list[Site]:
        """Return the user's lines that the trace has, in the order of their files."""
        sites = (s for s in self.state.definitions.all(definitions.Site) if not s.installed)
        lines = {(site.file, site.line): site for site in sites if site.source.strip()}
        files = list(dict.fromkeys(file for file, _ in lines))
        return sorted(lines.values(), key=lambda site: (files.index(site.file), site.line))

    def _number(self, kind: str, id: int) -> int:
        """Number the objects of a kind by their first appearance, up to a limit."""
        numbers = self._numbers[kind]
        return numbers.get(id) or numbers.setdefault(id, min(len(numbers) + 1, _MAX_KEYS))
