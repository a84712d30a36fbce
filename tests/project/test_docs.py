import re
import runpy

import pytest
from harness.commands import ROOT
from tracerec.analyzers import rules
from tracerec.cli.main import tracerec

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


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


def test_rules_name_only_rules_that_exist():
    named = {cause for rule in rules.PROCESS_RULES for cause in rule.explains}
    assert named <= {rule.id for rule in rules.ALL}
