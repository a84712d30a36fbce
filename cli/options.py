"""The arguments that several commands share."""

from pathlib import Path

import click

traces = click.argument(
    "traces", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="TRACE..."
)

form = click.option(
    "--format",
    "form",
    type=click.Choice(["text", "json"]),
    default="text",
    help="The report's format. Default: text.",
)
