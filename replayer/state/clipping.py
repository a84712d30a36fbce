"""One call that clipped gradients."""

from dataclasses import dataclass

from ...traces.records import events
from .calls import Call
from .definitions import Mask

# People who want only the norm pass infinity, or some number like this.
_NO_LIMIT = 1e6


@dataclass(eq=False)
class Clipping:
    """It is `used` once a step has found a gradient as it left it."""

    call: Call[events.Clip]
    parameters: Mask
    norm: float | None = None
    used: bool = False

    @property
    def only_measures(self) -> bool:
        return self.call.event.limit >= _NO_LIMIT
