"""`[tool.tracerec]` in pyproject.toml, and the flags that override it."""

import pytest
from harness.commands import tracerec
from harness.known_faults import CRASH, UNTRAINED, UNTRAINED_TRACE, analyze_as_json


def test_settings_are_found_from_below_and_yield_to_flags(tmp_path):
    settings = f'\ufeff[tool.tracerec]\r\nignore = ["{UNTRAINED}"]\r\n'
    (tmp_path / "pyproject.toml").write_bytes(settings.encode())
    (below := tmp_path / "below").mkdir()
    (below / "pyproject.toml").write_text('[project]\nname = "tracker"\n')
    assert analyze_as_json(below, UNTRAINED_TRACE)[0] == 0
    assert analyze_as_json(below, UNTRAINED_TRACE, "--select", "optimizer")[0] == 0
    assert analyze_as_json(below, UNTRAINED_TRACE, "--select", UNTRAINED)[0] == 1
    assert analyze_as_json(below, UNTRAINED_TRACE, "--no-config")[0] == 1


@pytest.mark.parametrize(
    ("setting", "flags", "words"),
    [
        ("", ["--ignore", "optimiser/stale-gradiant"], "did you mean optimizer/stale-gradient?"),
        ("", ["--format", "sarrif"], "did you mean sarif?"),
        ("", ["--steps", "5:5"], "not a range of steps"),
        ("", ["--update-baseline"], "--baseline FILE"),
        ("", ["--baseline", "absent.json"], "--update-baseline"),
        ('fail_on = "error"', [], "did you mean fail-on?"),
        ('fail-on = "warnings"', [], "did you mean warning?"),
        ('select = ["memroy"]', [], "did you mean memory?"),
        ('ignore = "memory"', [], "must be a list"),
        ("ignore = [", [], "not valid TOML"),
    ],
)
def test_a_mistake_in_a_setting_or_flag_is_explained(tmp_path, setting, flags, words):
    (tmp_path / "pyproject.toml").write_text(f"[tool.tracerec]\n{setting}\n")
    result = tracerec(tmp_path, "analyze", CRASH, *flags)
    assert (result.returncode, result.stdout) == (2, "")
    (message,) = result.stderr.splitlines()
    assert words in message
