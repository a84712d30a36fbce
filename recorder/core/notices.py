"""What one part of the recorder can tell the others, through `Recorder.publish`."""

from typing import NamedTuple


class Forked(NamedTuple):
    """This process is a new child, and has a stream of its own."""


class JoinedLate(NamedTuple):
    """The recorder has started in a process that may have built its models already."""


class Exiting(NamedTuple):
    """The program has ended. The job's memory may already be unmapped."""


class Failed(NamedTuple):
    """An exception, or an exit with a failing status, is ending the program."""


class Stalled(NamedTuple):
    """The supervisor has asked why nothing moves."""


class OutOfMemory(NamedTuple):
    """An allocation has failed."""


class DeviceFailed(NamedTuple):
    """A call has raised a device's error, which every later use of the device may repeat."""


class UnusualValue(NamedTuple):
    """The loss or the gradient norm of this step was not finite, or far above the usual."""

    step: int


class StepEnded(NamedTuple):
    """Step number `step` now begins. `schedule` says after which steps this is published."""

    step: int


class LongStep(NamedTuple):
    """Batches are being loaded while no step ends, as in evaluation."""


class BatchesFetched(NamedTuple):
    """This DataLoader worker has fetched so many batches."""

    batches: int


class OptimizerReady(NamedTuple):
    """An optimizer's constructor has returned."""


class CompileRequested(NamedTuple):
    """The job has called `torch.compile`."""


class LeakSearchStarted(NamedTuple):
    """Memory keeps growing, and allocations are now being watched."""


class AllocationsSeen(NamedTuple):
    """The leak search needs no more allocations."""
