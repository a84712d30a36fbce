"""Events about how a run is set up. They follow a model's first forward for training."""

from typing import NamedTuple

from ..kinds import Settings, kind


@kind(161)
class Revision(NamedTuple):
    """The git commit that was checked out in the project. Its files may have been edited since."""

    commit: str


@kind(162)
class Flag(NamedTuple):
    """One of torch's global settings, such as the precision of matrix products."""

    name: str
    value: str


@kind(163)
class Layer(NamedTuple):
    """A submodule of `module`, with the numbers and flags among its public attributes."""

    module: int
    path: str
    type_name: str
    settings: Settings
