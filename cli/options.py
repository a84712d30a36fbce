"""The arguments that several commands share."""

from collections.abc import Callable
from pathlib import Path

import click
from click.shell_completion import CompletionItem

Completer = Callable[[click.Context, click.Parameter, str], list[CompletionItem]]

traces = click.argument(
    "traces", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="TRACE..."
)

report_format = click.option(
    "--format",
    "format_name",
    type=click.Choice(["text", "json"]),
    default="text",
    help="The report's format. Default: text.",
)

user_code = click.option(
    "--user-code",
    multiple=True,
    metavar="PACKAGE",
    help="Count this installed package as your own code. May be repeated.",
)

on_finding = click.option(
    "--on-finding",
    metavar="COMMAND",
    help="Run this shell command for each finding, with the finding's JSON on its stdin.",
)
