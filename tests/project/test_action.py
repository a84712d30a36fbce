"""The GitHub Action's analysis step, run in bash as a runner does, and the recipes in the docs."""

import re

import pytest
import yaml
from harness.commands import BIN, ROOT, call
from harness.streams import line, trace_bytes
from tracerec.traces.records import events

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
STEPS = {step.get("id"): step for step in ACTION["runs"]["steps"]}
RECIPES = sorted((ROOT / "examples" / "ci").iterdir())

STARTED = [*line(5), events.Rank(0, 1), events.Forward(5, 0, True, True, 0), events.Return()]
CLEAN = trace_bytes([*STARTED, events.Exit()])
CRASHED = trace_bytes(
    [*STARTED, events.Failure(1, 5, "ValueError", "bad"), events.Uncaught(1)], status=1
)


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "scratch" / "artifact").mkdir(parents=True)
    (tmp_path / "scratch" / "venv").mkdir()
    (tmp_path / "scratch" / "venv" / "bin").symlink_to(BIN)
    return tmp_path


def use(workspace, **inputs):
    values = {f"inputs.{name}": spec.get("default", "") for name, spec in ACTION["inputs"].items()}
    values |= {f"inputs.{name.replace('_', '-')}": value for name, value in inputs.items()}
    values["steps.install.outputs.scratch"] = str(workspace / "scratch")
    env = {name: values[value.strip("${ }")] for name, value in STEPS["analyze"]["env"].items()}
    env["GITHUB_STEP_SUMMARY"] = str(workspace / "summary.md")
    bash = ("bash", "--noprofile", "--norc", "-eo", "pipefail", "-c")
    return call(workspace, *bash, STEPS["analyze"]["run"], env=env)


def test_a_fault_in_an_artifact_is_an_annotated_failure(workspace):
    (workspace / "scratch" / "artifact" / "smoke.zst").write_bytes(CRASHED)
    result = use(workspace, artifact="traces")
    assert result.returncode == 1, result.stderr
    assert result.stdout.startswith("::error file=train.py,line=5,title=run/crashed::")
    assert "run/crashed" in (workspace / "summary.md").read_text()
    written = {path.name for path in (workspace / "tracerec-reports").iterdir()}
    assert written == {"report.html", "report.md", "report.sarif", "junit.xml"}


@pytest.mark.parametrize(
    ("trace", "inputs", "status"),
    [
        (CLEAN, {"user_code": "mylib, other\nthird", "select": "memory,run"}, 0),
        (CRASHED, {"fail_on": "never"}, 0),
        (CRASHED, {"ignore": "memory/growth,run/crashed"}, 0),
        (CLEAN[:-20], {}, 2),
        (CLEAN[:-20], {"allow_incomplete": "true"}, 0),
    ],
    ids=["clean", "never", "ignored", "incomplete", "allowed"],
)
def test_inputs_decide_the_outcome(workspace, trace, inputs, status):
    (workspace / "-a trace.zst").write_bytes(trace)
    result = use(workspace, path="-a trace.zst", **inputs)
    assert result.returncode == status, result.stderr
    assert (workspace / "summary.md").read_text().startswith("## tracerec")


def test_each_path_can_be_a_run(workspace):
    (workspace / "a.zst").write_bytes(CLEAN)
    (workspace / "b.zst").write_bytes(CRASHED)
    assert "1 error in 2 runs" in use(workspace, path="a.zst\nb.zst\n", each="true").stdout


@pytest.mark.parametrize("inputs", [{}, {"path": "absent.zst"}, {"path": "a.zst", "each": "yes"}])
def test_a_step_that_analyzed_nothing_fails_without_an_earlier_summary(workspace, inputs):
    (workspace / "tracerec-reports").mkdir()
    (workspace / "tracerec-reports" / "report.md").write_text("No findings")
    result = use(workspace, **inputs)
    assert (result.returncode, result.stdout.startswith("::error")) == (2, True)
    assert not (workspace / "summary.md").exists()


def test_no_expression_is_pasted_into_a_script():
    assert not any("${{" in step.get("run", "") for step in ACTION["runs"]["steps"])


@pytest.mark.parametrize("name", ACTION["inputs"])
def test_an_input_is_never_code(workspace, name):
    (workspace / "a.zst").write_bytes(CLEAN)
    value = "$(touch ran) `touch ran`\"; touch ran; '; touch ran\n::add-mask::a"
    result = use(workspace, **{"path": "a.zst", name: value})
    assert not (workspace / "ran").exists()
    assert not re.search(r"^\s*::add-mask", result.stdout + result.stderr, re.MULTILINE)


def test_the_docs_show_the_recipes_and_every_input():
    page = (ROOT / "docs" / "ci.md").read_text()
    assert [recipe.name for recipe in RECIPES if recipe.read_text() not in page] == []
    assert [name for name in ACTION["inputs"] if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    ("trace", "job", "status"),
    [(CLEAN, 0, 0), (CLEAN, 3, 3), (CRASHED, 3, 1)],
    ids=["clean", "failed", "found"],
)
def test_the_gitlab_recipe_fails_if_the_job_or_the_analysis_does(tmp_path, trace, job, status):
    (recipe,) = yaml.safe_load((ROOT / "examples" / "ci" / "gitlab.yml").read_text()).values()
    _, record, *rest = recipe["script"]
    (tmp_path / "traces").mkdir()
    (tmp_path / "traces" / "smoke.zst").write_bytes(trace)
    script = [re.sub(r"tracerec run .* train.py", f"(exit {job})", record), *rest]
    assert call(tmp_path, "bash", "-ec", "\n".join(script)).returncode == status
    assert all((tmp_path / name).exists() for name in recipe["artifacts"]["reports"].values())
