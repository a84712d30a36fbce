"""What is known of each parameter apart from its gradient: name, owner and sampled values."""

from dataclasses import dataclass

from ...traces.records import definitions, events
from .. import frameworks
from .definitions import DefinitionTable, Mask, Stack, mask_of, members

_NAMES_LISTED = 3


@dataclass(frozen=True)
class WeightSample:
    """The `compared` were sampled before. Since then, some `changed`, and some were `spoiled`."""

    parameters: Mask
    compared: Mask
    changed: Mask
    became_non_finite: Mask


class Parameters:
    def __init__(self, catalog: DefinitionTable) -> None:
        self._catalog = catalog
        self.trainable: Mask = 0
        self.in_modules: Mask = 0  # as of the last census
        self.loaded: Mask = 0
        self.in_eval: Mask = 0
        self.called: Mask = 0  # under a module that was called
        self.compared: Mask = 0  # sampled twice or more
        self.changed: Mask = 0  # between any two samples
        self.non_finite: Mask = 0
        self.engine = frameworks.gradient_engine(
            catalog.all(definitions.Layout), catalog.all(definitions.Parameter)
        )
        self._paths: dict[int, str] = {}
        self._layouts: dict[int, definitions.Layout] = {}
        self._digests: dict[int, int] = {}

    def on_layouts(self, census: events.ModelLayouts) -> None:
        found = (self._catalog.get(definitions.Layout, layout) for layout in census.layouts)
        self.in_modules = 0
        # Where two models share a parameter, the larger one names it.
        for layout in sorted(filter(None, found), key=lambda layout: len(layout.parameters)):
            self.in_modules |= mask_of(layout.parameters)
            self._paths.update(zip(layout.parameters, layout.paths, strict=False))
            self._layouts.update(dict.fromkeys(layout.parameters, layout))

    def take_sample(self, values: events.Values) -> WeightSample:
        digests = dict(zip(values.keys, values.digests, strict=False))
        sampled, bad = mask_of(digests), mask_of(values.non_finite)
        known = mask_of(p for p in digests if p in self._digests)
        changed = mask_of(p for p, digest in digests.items() if self._digests.get(p) != digest)
        sample = WeightSample(sampled, known, changed & known, bad & known & ~self.non_finite)
        self._digests.update(digests)
        self.compared |= known
        self.changed |= sample.changed
        self.non_finite = self.non_finite & ~sampled | bad
        return sample

    def definition(self, parameter: int) -> definitions.Parameter | None:
        return self._catalog.get(definitions.Parameter, parameter)

    def shape(self, parameter: int) -> tuple[int, ...]:
        found = self.definition(parameter)
        return found.shape if found else ()

    def made_at(self, parameter: int) -> Stack:
        found = self.definition(parameter)
        return self._catalog.stack(found.stack) if found else ()

    def is_copy(self, parameter: int) -> bool:
        """Whether its model was deep-copied or unpickled."""
        layout = self.layout(parameter)
        module = self._catalog.get(definitions.Module, layout.module) if layout else None
        return module is not None and module.copied

    def layout(self, parameter: int) -> definitions.Layout | None:
        """That of the outermost module that it is in, or last was."""
        return self._layouts.get(parameter)

    def path(self, parameter: int) -> str:
        return self._paths.get(parameter, "")

    def name(self, parameter: int) -> str:
        """Its path in the model as the user wrote it, without the wrappers around that."""
        parts = self.path(parameter).split(".")
        while len(parts) > 1 and parts[0] in frameworks.WRAPPER_ATTRIBUTES:
            del parts[0]
        return ".".join(parts) or f"parameter {parameter}"

    def with_shape(self, parameter: int) -> str:
        return f"{self.name(parameter)} {list(self.shape(parameter))}"

    def names(self, mask: Mask) -> str:
        """As in "a, b, c and 4 more"."""
        found = list(members(mask))
        shown = _NAMES_LISTED + 1 if len(found) == _NAMES_LISTED + 1 else _NAMES_LISTED
        words = [self.name(parameter) for parameter in found[:shown]]
        if len(found) > shown:
            words.append(f"{len(found) - shown} more")
        return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
