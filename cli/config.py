"""The settings of an analysis: `[tool.tracerec]` in pyproject.toml, overridden by flags."""

import difflib
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..analyzers.engine.findings import Severity
from ..analyzers.filters import current_source, rule_names
from ..analyzers.filters.suppression import Scope
from ..traces.errors import TracerecError
from . import param_types, terminal

FAIL_ON = {**{severity.label: severity for severity in Severity}, "never": None}

_TOOL = "tracerec"
_KEY_TYPES = {
    "select": list,
    "ignore": list,
    "steps": str,
    "fail-on": str,
    "baseline": str,
    "user-code": list,
    "allow-incomplete": bool,
}
_TYPE_DESCRIPTIONS = {
    list: 'a list of strings, such as ["a", "b"]',
    str: "a string",
    bool: "true or false",
}

# The difflib similarity that a name keeps after a typo of one or two letters.
_TYPO_SIMILARITY = 0.87


@dataclass(frozen=True)
class Config:
    """What to report, and what fails the check.

    `fail_on` is the mildest severity that fails the check, or None if none does.
    """

    scope: Scope = field(default_factory=lambda: Scope(checkout=Path.cwd()))
    fail_on: Severity | None = Severity.WARNING
    baseline: Path | None = None
    user_code: tuple[str, ...] = ()
    allow_incomplete: bool = False

    def with_overrides(
        self,
        prefix: str,
        select: Sequence[str] = (),
        ignore: Sequence[str] = (),
        steps: str | None = None,
        fail_on: str | None = None,
        baseline: Path | None = None,
        user_code: Sequence[str] = (),
        allow_incomplete: bool = False,
    ) -> "Config":
        """Return a copy with the given flags or table entries validated and applied.

        In an error message, `prefix` is put before a key to say where the bad value came from.
        """
        scope = self.scope
        if select:
            if not (names := _split_names(select)):
                raise TracerecError(
                    f"{prefix}select names no rule; give at least one, or remove it"
                )
            chosen = rule_names.resolve(names, f"{prefix}select")
            # Selecting a rule by name overrides an earlier ignore. Selecting its family does not.
            named_individually = {
                rule for rule in chosen if {rule, rule.partition("/")[2]} & {*names}
            }
            scope = replace(scope, select=chosen, ignore=scope.ignore - named_individually)
        ignored = rule_names.resolve(_split_names(ignore), f"{prefix}ignore")
        scope = replace(scope, ignore=scope.ignore | ignored)
        if steps is not None:
            scope = replace(scope, steps=param_types.parse_steps(steps, f"{prefix}steps"))
        if fail_on is not None and fail_on not in FAIL_ON:
            raise TracerecError(
                f"{prefix}fail-on cannot be {fail_on!r}; {suggestion(fail_on, FAIL_ON)}"
            )
        return Config(
            scope,
            self.fail_on if fail_on is None else FAIL_ON[fail_on],
            baseline or self.baseline,
            (*self.user_code, *user_code),
            allow_incomplete or self.allow_incomplete,
        )


def load(path: Path | None = None) -> Config:
    """Load the settings from `path`, or from the nearest pyproject.toml with a tracerec table."""
    if path is not None:
        if (table := _tool_table(path, _read_bytes(path))) is None:
            raise TracerecError(
                f"{path} has no [tool.{_TOOL}] table; add one, or name another file"
            )
        return _parse(path, table)
    for folder in current_source.folders_up(Path.cwd()):
        path = Path(os.path.relpath(folder / "pyproject.toml"))
        # Parse only a file that might have the table, even misspelled, so that a syntax error in an
        # unrelated pyproject.toml does not stop the analysis.
        may_have_table = os.path.isfile(path) and b"trac" in (data := _read_bytes(path)).lower()
        if may_have_table and (table := _tool_table(path, data)) is not None:
            return _parse(path, table)
    return Config()


def suggestion(given: str, valid: Iterable[str]) -> str:
    """Return the closest valid name as a question, or else list the valid names."""
    nearest = difflib.get_close_matches(given.lower(), names := list(valid), n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(names)}"


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise TracerecError(f"{path} cannot be read: {error.strerror}; check the path") from None


def _tool_table(path: Path, data: bytes) -> Any:
    """Return the `[tool.tracerec]` table, or None. Warn about a table with a similar name."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        tools = tomllib.loads(data.decode("utf-8-sig")).get("tool")
    except UnicodeDecodeError:
        raise TracerecError(f"{path} is not UTF-8, as TOML must be; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise TracerecError(f"{path} is not valid TOML: {error}; correct it") from None
    if not isinstance(tools, dict):
        return None
    if _TOOL not in tools:
        for name in tools:
            if _TOOL in name.lower() or difflib.get_close_matches(
                name, [_TOOL], cutoff=_TYPO_SIMILARITY
            ):
                terminal.log(f"warning: {path}: did you mean [tool.{_TOOL}] for [tool.{name}]?")
    return tools.get(_TOOL)


def _parse(path: Path, table: Any) -> Config:
    prefix = f"{path}: tool.{_TOOL}."
    if not isinstance(table, dict):
        raise TracerecError(f"{path}: tool.{_TOOL} must be a table; write [tool.{_TOOL}]")
    for key, value in table.items():
        if key not in _KEY_TYPES:
            raise TracerecError(
                f"{path}: [tool.{_TOOL}] has no key {key!r}; {suggestion(key, _KEY_TYPES)}"
            )
        items = value if isinstance(value, list) else []
        if not isinstance(value, _KEY_TYPES[key]) or not all(
            isinstance(item, str) for item in items
        ):
            raise TracerecError(
                f"{prefix}{key} must be {_TYPE_DESCRIPTIONS[_KEY_TYPES[key]]}, not {value!r}"
            )
    settings = {key.replace("-", "_"): value for key, value in table.items()}
    if "baseline" in settings:
        settings["baseline"] = path.parent / settings["baseline"]
    return Config().with_overrides(prefix, **settings)


def _split_names(lists: Sequence[str]) -> list[str]:
    return [name for names in lists for name in names.replace(",", " ").split()]
