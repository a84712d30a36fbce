"""What is known of each parameter apart from its gradient: name, owner and sampled values."""

from dataclasses import dataclass

from ...traces.records import definitions, events
from .. import frameworks
from .definitions import DefinitionTable, Mask, Stack, mask_of, members

_MAX_NAMES_LISTED = 3
_MAX_LOADS = 256


@dataclass(frozen=True)
class WeightSample:
    """One sample of weights.

    `compared` are the `parameters` that had been sampled before. `changed` and `became_non_finite`
    are relative to that earlier sample.
    """

    parameters: Mask
    compared: Mask
    changed: Mask
    became_non_finite: Mask


class Parameters:
    """The names, owners and flags of a process's parameters.

    `engine` names the library, if any, that keeps their gradients outside `.grad`.
    """

    def __init__(self, table: DefinitionTable) -> None:
        self._definitions = table
        self.trainable: Mask = 0
        self.unfrozen: Mask = 0  # frozen at one time, and trainable at a later one
        self._frozen: Mask = 0
        self.in_modules: Mask = 0  # in some module at the last model scan
        self.loads: list[Mask] = []  # the distinct sets that `load_state_dict` was called on
        self.flagged: Mask = 0  # under a module whose own `requires_grad` attribute is false
        self.in_eval: Mask = 0
        self.called: Mask = 0  # under a module that was called
        self.compared: Mask = 0  # sampled twice or more
        self.changed: Mask = 0  # between any two samples
        self.non_finite: Mask = 0
        self.zero: Mask = 0  # at their last sample
        self.trained_in_train_mode: Mask = 0  # not in eval mode at some update
        self.find_engine()
        self._paths: dict[int, str] = {}
        self._layouts: dict[int, definitions.Layout] = {}
        self._digests: dict[int, int] = {}

    def find_engine(self) -> None:
        table = self._definitions
        self.engine = frameworks.gradient_engine(
            table.all(definitions.Layout), table.all(definitions.Parameter)
        )

    def on_layouts(self, event: events.ModelLayouts) -> None:
        found = (self._definitions.get(definitions.Layout, layout) for layout in event.layouts)
        self.in_modules = self.flagged = 0
        # Where two models share a parameter, the larger one names it.
        for layout in sorted(filter(None, found), key=lambda layout: len(layout.parameters)):
            self.in_modules |= mask_of(layout.parameters)
            self.flagged |= self._definitions.mask(layout.flagged)
            self._paths.update(zip(layout.parameters, layout.paths, strict=False))
            self._layouts.update(dict.fromkeys(layout.parameters, layout))

    def on_trainable(self, trainable: Mask) -> None:
        self.unfrozen |= self._frozen & trainable
        self.trainable, self._frozen = trainable, self.in_modules & ~trainable

    def on_load(self, parameters: Mask) -> None:
        if parameters not in self.loads and len(self.loads) < _MAX_LOADS:
            self.loads.append(parameters)

    def on_sample(self, values: events.Values) -> WeightSample:
        """Compare a sample of weights with the previous one, and store its digests."""
        digests = dict(zip(values.keys, values.digests, strict=False))
        sampled, non_finite = mask_of(digests), mask_of(values.non_finite)
        known = mask_of(p for p in digests if p in self._digests)
        changed = mask_of(p for p, digest in digests.items() if self._digests.get(p) != digest)
        sample = WeightSample(
            sampled, known, changed & known, non_finite & known & ~self.non_finite
        )
        self._digests.update(digests)
        self.compared |= known
        self.changed |= sample.changed
        self.non_finite = self.non_finite & ~sampled | non_finite
        self.zero = self.zero & ~sampled | mask_of(values.zero)
        return sample

    def definition(self, parameter: int) -> definitions.Parameter | None:
        return self._definitions.get(definitions.Parameter, parameter)

    def shape(self, parameter: int) -> tuple[int, ...]:
        found = self.definition(parameter)
        return found.shape if found else ()

    def made_at(self, parameter: int) -> Stack:
        """Return the stack that created the parameter."""
        found = self.definition(parameter)
        return self._definitions.stack(found.stack) if found else ()

    def is_copy(self, parameter: int) -> bool:
        """Whether the parameter's model was deep-copied or unpickled."""
        layout = self.layout(parameter)
        module = self._definitions.get(definitions.Module, layout.module) if layout else None
        return module is not None and module.copied

    def layout(self, parameter: int) -> definitions.Layout | None:
        """Return the layout of the outermost module that the parameter is in, or last was in."""
        return self._layouts.get(parameter)

    def path(self, parameter: int) -> str:
        return self._paths.get(parameter, "")

    def name(self, parameter: int) -> str:
        """Return the parameter's path in the user's model, without prefixes such as DDP's."""
        path = self.path(parameter)
        return frameworks.without_wrappers(path) or path or f"parameter {parameter}"

    def with_shape(self, parameter: int) -> str:
        return f"{self.name(parameter)} {list(self.shape(parameter))}"

    def names(self, mask: Mask) -> str:
        """List the parameters by name, as in "a, b, c and 4 more"."""
        found = list(members(mask))
        # "and 1 more" would be no shorter than the name itself.
        shown = _MAX_NAMES_LISTED + 1 if len(found) == _MAX_NAMES_LISTED + 1 else _MAX_NAMES_LISTED
        words = [self.name(parameter) for parameter in found[:shown]]
        if len(found) > shown:
            words.append(f"{len(found) - shown} more")
        return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
