"""Messages about a recording that `run` and the reading commands share."""

from .records.events import RecordingEnd

_ON_EACH_HOST = "start one `tracerec run` on each host, around whatever starts the ranks there"


def why_empty(end: RecordingEnd | None) -> str:
    """Return the likely reason why no process recorded any training."""
    if end is None:
        return "the trace ends before any process wrote to it"
    if end.on_other_host:
        return f"the job ran on other hosts; {_ON_EACH_HOST}"
    if not end.started_python:
        return (
            "the command started no Python 3.10+ that tracerec could reach; inside a container or "
            "over ssh, put `tracerec run` inside too"
        )
    elsewhere = f"if it hands the job to other hosts or to a Ray cluster, {_ON_EACH_HOST}"
    if not end.imported_torch:
        check = "check that the command runs the training script"
        return f"no process imported torch; {check}, and {elsewhere}"
    return f"torch was imported, but no model, optimizer or loader was used; {elsewhere}"
