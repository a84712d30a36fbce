"""Messages about a recording that `run` and the reading commands share."""

from .records.events import RecordingEnd


def why_empty(end: RecordingEnd | None) -> str:
    """Return the likely reason why no process recorded any training."""
    if end is None:
        return "the trace ends before any process wrote to it"
    if not end.started_python:
        return (
            "the command started no Python 3.10+ that tracerec could reach; inside a container or "
            "over ssh, put `tracerec run` inside too"
        )
    if not end.imported_torch:
        return "no process imported torch; check that the command runs the training script"
    return "torch was imported, but no model, optimizer or loader was used"
