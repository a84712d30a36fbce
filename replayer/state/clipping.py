"""One call that clipped gradients."""

from dataclasses import dataclass

from ...traces.records import events
from .calls import Call
from .definitions import Mask

# A limit this high clips nothing. Jobs pass one, or infinity, just to get the norm.
_MIN_MEASURING_LIMIT = 1e6


@dataclass(eq=False)
class Clipping:
    """A call of `clip_grad_norm_` or `clip_grad_value_`.

    `used` becomes true once an optimizer has stepped on a gradient that this call clipped.
    """

    call: Call[events.Clip]
    parameters: Mask
    norm: float | None = None
    used: bool = False

    @property
    def only_measures(self) -> bool:
        return self.call.event.limit >= _MIN_MEASURING_LIMIT
