"""Events about what a checkpoint holds, and what loading it changed."""

from typing import NamedTuple

from ..kinds import kind


@kind(144)
class WeightsLoaded(NamedTuple):
    """What the `load_state_dict` that has just returned did with its `offered` keys.

    It is written for the first calls from each line, and then for fewer. The `missing` parameters
    had no key. Those among them that are `renamed` have a tensor of their shape under a key that
    was ignored, and that differs from theirs only by a prefix; `example` is one such key.
    """

    offered: int
    ignored: int
    missing: int
    renamed: int
    example: str


@kind(145)
class LoadedItself(NamedTuple):
    """That load gave these parameters their own memory, from the `state_dict()` at `stack`.

    That call was made in `step`, or the dictionary is older still.
    """

    parameters: int
    stack: int
    step: int


@kind(146)
class SavedOptimizer(NamedTuple):
    """The last `Checkpoint` holds an optimizer's state, for `entries` parameters.

    `sizes` has the number of parameters in each group. `rate` is the highest learning rate, and
    `initial_rate` the highest that a scheduler started from, or None if there was no scheduler.
    """

    entries: int
    sizes: tuple[int, ...]
    rate: float | None
    initial_rate: float | None


@kind(147)
class SavedSchedule(NamedTuple):
    """The last `Checkpoint` holds the state of a scheduler that had made `position` steps."""

    position: int


@kind(148)
class ScheduleStart(NamedTuple):
    """A scheduler's count of steps, just before its first recorded one.

    `is_self_contained` means that its rates depend on no function of the job's. `initial_rate` is
    the highest of the rates that it starts from.
    """

    scheduler: int
    position: int
    is_self_contained: bool
    initial_rate: float | None
