"""The errors that reach a user as one line."""


class TracerecError(Exception):
    """Something the user can put right. The message names the cause and the way out."""


class DamagedFrame(Exception):
    """A frame's bytes are not what was written. The reader skips the frame and reports it."""
