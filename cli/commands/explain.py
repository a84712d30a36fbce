"""The `tracerec explain` command."""

import difflib

import click
from click.shell_completion import CompletionItem

from ...analyzers import rules
from ...analyzers.engine.rule import RuleBase
from ...traces.errors import TracerecError
from .. import terminal
from ..reports import rule_pages


def _complete(
    context: click.Context, parameter: click.Parameter, typed: str
) -> list[CompletionItem]:
    """Complete a rule's id or, if no id matches, its name without the family."""
    ids = {rule.id: rule.summary().replace("`", "") for rule in rules.ALL}
    if not any(id.startswith(typed) for id in ids):
        ids = {id.partition("/")[2]: summary for id, summary in ids.items()}
    return [CompletionItem(id, help=summary) for id, summary in ids.items() if id.startswith(typed)]


@click.command()
@click.argument("rule", required=False, shell_complete=_complete)
def explain(rule: str | None) -> None:
    """Show a rule's page, or list the rules.

    \b
      tracerec explain
      tracerec explain autograd/graph-cut
    """
    if rule is None:
        terminal.write(rule_pages.listing(rules.ALL))
    elif terminal.wants_color():
        # Imported here because it takes longer than analyzing a small trace.
        from rich.console import Console
        from rich.markdown import Markdown

        Console().print(Markdown(rule_pages.page(_find(rule))))
    else:
        terminal.write(rule_pages.page(_find(rule)))


def _find(name: str) -> type[RuleBase]:
    """Return the rule with this id, which may be given without its family."""
    by_name = {key: rule for rule in rules.ALL for key in (rule.id, rule.id.partition("/")[2])}
    if name in by_name:
        return by_name[name]
    nearest = difflib.get_close_matches(name, by_name, n=1)
    hint = f"did you mean {by_name[nearest[0]].id}?" if nearest else "`tracerec explain` lists them"
    raise TracerecError(f"there is no rule {name}; {hint}")
