"""The `%%tracerec` cell magic."""

import ast
import shlex
import tempfile
from pathlib import Path
from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

from ..recorder.block import recording
from ..traces.errors import TracerecError
from ..traces.sources.trace import Trace
from ..traces.untrusted_text import printable
from . import config, terminal
from .run_analysis import AnalysisCommand


def register(shell: Any) -> None:
    def magic(line: str, cell: str) -> Any:
        """Record this cell, and show its report. `%%tracerec trace.zst` keeps the trace."""
        with tempfile.TemporaryDirectory() as folder:
            try:
                return _record_cell(shell, _path(line) or Path(folder, "trace.zst"), cell)
            except TracerecError as error:
                raise UsageError(printable(str(error))) from None

    shell.register_magic_function(magic, "cell", "tracerec")


def _path(line: str) -> Path | None:
    try:
        names = shlex.split(line, comments=True)
    except ValueError as error:
        raise TracerecError(f"%%tracerec cannot read its argument: {error}") from None
    if len(names) > 1 or any(name.startswith("-") for name in names):
        raise TracerecError("%%tracerec takes only the name of a file to keep the trace in")
    return Path(names[0]).expanduser() if names else None


def _record_cell(shell: Any, path: Path, cell: str) -> Any:
    """Run a cell, and return the value of its last expression. Its exception passes through."""
    analysis = AnalysisCommand(config.load())
    # The first line stands for the magic's own, so that the others keep their numbers.
    source = shell.transform_cell(f"pass\n{cell}")
    name = shell.compile.cache(source, shell.displayhook.prompt_count)
    body = shell.transform_ast(shell.compile.ast_parse(source, name)).body
    last = body.pop().value if isinstance(body[-1], ast.Expr) else ast.Constant(None)
    statements = shell.compile(ast.Module(body, []), name, "exec")
    value = shell.compile(ast.fix_missing_locations(ast.Expression(last)), name, "eval")
    has_begun, path = False, path.absolute()
    try:
        with recording(str(path)):
            has_begun = True
            exec(statements, shell.user_global_ns, shell.user_ns)
            return eval(value, shell.user_global_ns, shell.user_ns)
    finally:
        if has_begun:
            _show_report(analysis, path)


def _show_report(analysis: AnalysisCommand, path: Path) -> None:
    try:
        display(analysis.report(Trace([path])))
    except TracerecError as error:
        terminal.log(str(error))
