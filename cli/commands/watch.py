"""The `tracerec watch` command."""

from pathlib import Path

import click

from ...analyzers import report_text
from ...analyzers.engine.findings import Report
from ...replayer.locations import Locator
from .. import config, options, terminal
from ..live import status
from ..live.follower import Follower
from ..live.hook import Hook
from ..run_analysis import AnalysisCommand


@click.command()
@options.traces
@options.on_finding
@options.user_code
def watch(traces: tuple[Path, ...], on_finding: str | None, user_code: tuple[str, ...]) -> int:
    """Follow a running job's traces, and show each finding as it arises.

    Shows each rank's step, speed, loss and memory, and what it is doing. Ends with the run, and
    exits as `analyze` would.

    \b
      tracerec watch trace.zst
      tracerec watch /shared/traces/ --on-finding ./page-me.sh
    """
    command = AnalysisCommand(config.load().with_overrides("--", user_code=user_code))
    hook, table = Hook(on_finding), status.Status(Locator(command.config.user_code))
    color = terminal.wants_color()
    for absent in (path for path in traces if not path.exists()):
        terminal.log(f"waiting for {absent}, which does not exist yet")
    with status.display() as (show, write):

        def announce(report: Report) -> None:
            write(report_text.render_findings(report, color) + "\n")
            hook.send(report)

        def should_end() -> bool:
            hook.check()
            show(table.rows(follower.analysis.states()))
            return follower.analysis.is_over

        follower = Follower(traces, command, announce)
        report = follower.follow(should_end)
    hook.finish()
    terminal.write(report_text.render_summary(report, color) + "\n")
    terminal.warn_incomplete(report.missing_data, report.caveats)
    return command.exit_status([report])
