import re
from pathlib import Path

from tracerec.analyzers import rules


def test_every_rule_has_a_snapshot():
    """Write a `@finds` test for the rule, and run `make snapshots`."""
    reports = "".join(path.read_text() for path in Path(__file__).parent.rglob("*.txt"))
    shown = set(re.findall(r"^(?:error|warning|note)\[(.*?)\]", reports, re.MULTILINE))
    assert {rule.id for rule in rules.ALL} - shown == set()
