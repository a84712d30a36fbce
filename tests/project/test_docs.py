import re
import runpy
import types

import pytest
from harness.commands import ROOT
from tracerec.analyzers import rules
from tracerec.cli.main import tracerec

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_generated_pages_are_current():
    """If not, run `make docs`."""
    pages = runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]()
    assert {path: path.read_text() for path in pages} == pages
    assert set((ROOT / "docs" / "rules").rglob("*.md")) <= set(pages)


def test_every_command_is_documented():
    for name in tracerec.list_commands(None):
        assert f"Usage: tracerec {name} " in (ROOT / "docs" / "commands" / f"{name}.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_worked_rule_passes_its_worked_tests(recorder, tmp_path, monkeypatch):
    source, tests = re.findall(r"^````python\n(.*?)^````", PAGES[1].read_text(), re.M | re.S)
    module = types.ModuleType(f"{rules.__name__}.optimizer.negative_clip")
    module.__package__ = f"{rules.__name__}.optimizer"
    exec(source, vars(module))
    monkeypatch.setattr(rules, "ALL", [*rules.ALL, module.NegativeClip])
    (tmp_path / "programs.py").write_text(tests)
    programs = runpy.run_path(str(tmp_path / "programs.py"))

    def found(name):
        run = recorder.call(programs[name].program, tmp_path / name)
        return [finding.rule for finding in run.report.findings]

    assert found("test_a_limit_of_minus_one") == [programs["RULE"]]
    assert found("test_an_infinite_limit") == []
