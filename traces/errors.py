"""The exceptions that tracerec raises on purpose."""


class TracerecError(Exception):
    """An error that the user can fix. The message names the cause and the way out."""


class DamagedFrame(Exception):
    """A frame's bytes differ from what was written. The reader skips the frame and reports it."""


class NothingRecorded(TracerecError):
    """No process of a trace used a model, an optimizer or a loader."""
