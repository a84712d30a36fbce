import itertools
import textwrap

import pytest
from tracerec.analyzers.engine.discovery import RuleDefinitionError, discover, in_checking_order

_numbers = itertools.count()


@pytest.fixture
def rules_in(tmp_path, monkeypatch):
    """Discovers the rules of a package that has these files in one family."""

    def write_and_discover(**files):
        package = tmp_path / f"some_rules_{next(_numbers)}"
        (package / "family").mkdir(parents=True)
        for folder in (package, package / "family"):
            (folder / "__init__.py").touch()
        for name, source in files.items():
            header = "from tracerec.analyzers.engine.rule import Rule, RunRule\n"
            (package / "family" / f"{name}.py").write_text(header + textwrap.dedent(source))
        monkeypatch.syspath_prepend(tmp_path)
        return discover(package.name)

    return write_and_discover


def rule(base="Rule", explains=(), name="Some"):
    return f"class {name}({base}):\n    'A page.'\n    explains = {explains!r}\n"


def test_an_id_is_a_path_and_shared_code_is_no_rule(rules_in):
    found = rules_in(late_step=rule(), early=rule(), _shared="LIMIT = 3")
    assert [each.id for each in found] == ["family/early", "family/late-step"]


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        ({"a": rule() + rule(name="Other")}, "a file of its own"),
        ({"a": "class Some(Rule): pass"}, "has no docstring"),
        ({"a": rule(explains="family/b"), "b": rule()}, "add a comma"),
        ({"a": rule(explains=("family/b_c",)), "b_c": rule()}, "no such rule"),
        ({"a": rule("RunRule", ("family/b",)), "b": rule()}, "can only explain a RunRule"),
    ],
)
def test_a_wrong_declaration_says_how_to_mend_it(rules_in, files, advice):
    with pytest.raises(RuleDefinitionError, match=advice):
        rules_in(**files)


def test_causes_are_checked_before_their_consequences(rules_in):
    found = rules_in(a=rule("RunRule"), b=rule("RunRule", ("family/a",)))
    assert [each.id for each in in_checking_order(found)] == ["family/b", "family/a"]


def test_rules_that_explain_each_other_are_refused(rules_in):
    found = rules_in(a=rule("RunRule", ("family/b",)), b=rule("RunRule", ("family/a",)))
    with pytest.raises(RuleDefinitionError, match="cycle"):
        in_checking_order(found)
