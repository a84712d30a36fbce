"""The entry point, and the one place where errors become messages and exit codes."""

import gc
import importlib
import os
import sys
import traceback

import click

from ..traces.errors import TracerecError
from . import terminal

# The command could not do its work. Status 1 is reserved for a finding or a difference.
EXIT_ERROR = 2

_COMMANDS = (
    "run",
    "analyze",
    "watch",
    "info",
    "replay",
    "memory",
    "time",
    "diff",
    "export",
    "scrub",
    "recover",
    "explain",
)
_EXIT_INTERRUPTED = 130

# A trace is read into millions of small tuples, which the collector need not look at.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


class _LazyGroup(click.Group):
    """Imports a command when it is used, so that `run` does not pay for the analyzers."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f".commands.{cmd_name}", __package__)
        command: click.Command = getattr(module, cmd_name)
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="torch-tracerec", prog_name="tracerec")
def tracerec() -> None:
    """Record a PyTorch training run once, then find the faulty line offline.

    \b
      tracerec run -- torchrun --nproc-per-node 2 train.py
      tracerec analyze trace.zst
    """


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        status = tracerec.main(prog_name="tracerec", standalone_mode=False)
    except TracerecError as error:
        terminal.log(f"error: {error}")
        status = EXIT_ERROR
    except click.ClickException as error:
        error.show()
        status = EXIT_ERROR
    except click.Abort:
        status = _EXIT_INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout again as it exits, which would raise a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = EXIT_ERROR
    except Exception as error:  # a traceback would exit 1, which CI takes for a finding
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{os.path.basename(place.filename)}:{place.lineno}"
        terminal.log(f"error: tracerec itself failed ({error!r} at {where}); please report this")
        status = EXIT_ERROR
    sys.exit(status)
