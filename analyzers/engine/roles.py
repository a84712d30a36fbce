"""Says why a parameter may be left untrained on purpose, from what the program declared of it."""

import enum
import math

from ...replayer import frameworks
from ...replayer.locations import is_called_by_library
from ...replayer.state.definitions import Mask, Stack, mask_of, members, union
from ...replayer.state.training_state import State

# The frames from where a parameter is registered out to the constructor that asked for its layer.
_CONSTRUCTOR_STACK_DEPTH = 4


class Role(enum.Enum):
    """A sign that a parameter is not meant to train. The value completes "since ..."."""

    PRETRAINED = "they were loaded apart from the parameters that train"
    BACKBONE = "they were loaded, and are the start or the larger part of their model"
    IN_EVAL_MODE = "they are in eval mode"
    COPY = "their model is a copy"
    FROM_LIBRARY = "a library built them"
    IDLE_MODEL = "nothing in their model trains"
    ALTERNATIVE = "the forward chooses among several parts"
    TEMPLATE = "copies of them train"


class Roles:
    """The roles of a process's parameters, once its replay is over.

    `trained` are those that got gradients in some optimizer.
    """

    def __init__(self, state: State) -> None:
        self._parameters = parameters = state.parameters
        self.trained = state.gradients.ever_written & state.optimizers.ever_held
        # Loading a whole model, as every fine-tuning run does, sets none of its parts apart.
        self._pretrained = union(load for load in parameters.loads if not load & self.trained)
        self._origins = set(map(self._origin, members(self.trained)))

    def first(self, parameter: int, *roles: Role) -> Role | None:
        """Return the first of these roles that the parameter has."""
        return next((role for role in roles if self._has(parameter, role)), None)

    def _has(self, parameter: int, role: Role) -> bool:
        parameters, bit = self._parameters, 1 << parameter
        match role:
            case Role.PRETRAINED:
                return bool(bit & self._pretrained)
            case Role.BACKBONE:
                loads = () if bit & parameters.unfrozen else parameters.loads  # then it is to train
                return any(self._is_backbone(parameter, load) for load in loads)
            case Role.IN_EVAL_MODE:
                return bool(bit & parameters.in_eval & ~parameters.trained_in_train_mode)
            case Role.COPY:
                return parameters.is_copy(parameter)
            case Role.FROM_LIBRARY:
                return is_called_by_library(parameters.made_at(parameter))
            case Role.IDLE_MODEL:
                return bool(bit & parameters.in_modules) and not self._trained_beside(parameter)
            case Role.ALTERNATIVE:
                return self._has_trained_sibling(parameter)
            case Role.TEMPLATE:
                return self._origin(parameter) in self._origins or self._has_clone(parameter)

    def _is_backbone(self, parameter: int, load: Mask) -> bool:
        """Return whether a loaded model trains only its last layers, or a small part of itself."""

        def size(parameters: Mask) -> int:
            return sum(math.prod(self._parameters.shape(p)) for p in members(parameters))

        if not load >> parameter & 1:
            return False
        fixed, trained = load & ~self.trained, load & self.trained
        return fixed < (trained & -trained) or size(fixed) > size(trained)

    def _origin(self, parameter: int) -> tuple[str, Stack]:
        """Return what a parameter shares with itself in another instance of its model."""
        made_at = self._parameters.made_at(parameter)
        return self._parameters.path(parameter), made_at[:_CONSTRUCTOR_STACK_DEPTH]

    def _trained_beside(self, parameter: int, prefix: str = "") -> Mask:
        """Return the trained parameters of the same model, under this path."""
        layout = self._parameters.layout(parameter)
        pairs = zip(layout.paths, layout.parameters, strict=False) if layout else ()
        return mask_of(p for path, p in pairs if path.startswith(prefix)) & self.trained

    def _has_trained_sibling(self, parameter: int) -> bool:
        """Return whether it is in a wholly unused member of a container whose others train."""
        layout, path = self._parameters.layout(parameter), self._parameters.path(parameter)
        for container in layout.containers if layout else ():
            prefix = f"{container}." if container else ""
            if path.startswith(prefix) and self._trained_beside(parameter, prefix):
                member = prefix + path.removeprefix(prefix).partition(".")[0]
                if not self._trained_beside(parameter, f"{member}."):
                    return True
        return False

    def _has_clone(self, parameter: int) -> bool:
        """Return whether deep copies of its layer train, as in `nn.TransformerEncoder`."""
        parameters = self._parameters

        def kind(id: int) -> tuple[list[str], tuple[int, ...]]:
            return parameters.path(id).split(".")[-2:], parameters.shape(id)

        return any(
            frameworks.is_deep_copy(parameters.made_at(other)) and kind(other) == kind(parameter)
            for other in members(self._trained_beside(parameter))
        )
