"""Says of each parameter of a process whether it trained and moved."""

from typing import NamedTuple

from ..state.definitions import Mask, members
from ..state.training_state import State


class ParameterRow(NamedTuple):
    """`has_moved` is None unless the weight was sampled twice."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    optimizer: str | None
    is_trainable: bool
    has_gradient: bool
    has_moved: bool | None
    is_non_finite: bool

    @property
    def stands_out(self) -> bool:
        """Whether it is not finite, or did not do what its `requires_grad` leads one to expect."""
        return self.is_non_finite or self.has_moved == (not self.is_trainable)


def parameter_rows(state: State) -> list[ParameterRow]:
    """Return the rows in the model's order, with those that stand out first."""
    parameters, optimizers = state.parameters, state.optimizers.inner()

    def row(number: int) -> ParameterRow:
        def has(mask: Mask) -> bool:
            return bool(mask >> number & 1)

        definition = parameters.definition(number)
        return ParameterRow(
            parameters.name(number),
            parameters.shape(number),
            definition.dtype if definition else "",
            next((each.name for each in reversed(optimizers) if has(each.parameters)), None),
            has(parameters.trainable | state.gradients.ever_written),
            has(state.gradients.ever_written),
            has(parameters.changed) if has(parameters.compared) else None,
            has(parameters.non_finite),
        )

    known = parameters.in_modules | state.optimizers.ever_held
    found = (row(number) for number in members(known) if parameters.definition(number))
    return sorted(found, key=lambda each: not each.stands_out)
