"""Signal numbers in a trace, which are Linux's on whichever system writes or reads it."""

import signal

_NAMES = (  # noqa: SIM905
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP "
    "TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"
).split()
NUMBERS = {f"SIG{name}": number for number, name in enumerate(_NAMES, 1)}


def signal_name(number: int) -> str:
    return f"SIG{_NAMES[number - 1]}" if 0 < number <= len(_NAMES) else f"signal {number}"


def signal_in_trace(local: int) -> int:
    """Convert this system's signal number to the trace's. On macOS, 10 is SIGBUS, not SIGUSR1."""
    return next((n for name, n in NUMBERS.items() if getattr(signal, name, None) == local), local)


def status_in_trace(local: int) -> int:
    """Convert a `subprocess` return code, which is minus the signal number after a fatal signal."""
    return -signal_in_trace(-local) if local < 0 else local
