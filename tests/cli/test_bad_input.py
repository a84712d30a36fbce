"""A file that is missing, damaged or not a trace gets a clear message."""

import pytest
from harness.artifacts import CLEAN_BYTES
from harness.commands import as_json, tracerec
from harness.refusals import assert_refused


@pytest.mark.parametrize("command", ["analyze", "info"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"PK\x03\x04 a checkpoint", "not a tracerec trace"),
        (CLEAN_BYTES[:20], "cut or damaged"),
    ],
)
def test_a_file_that_is_not_a_trace(tmp_path, command, content, cause):
    if content is not None:
        (tmp_path / "given.zst").write_bytes(content)
    assert_refused(tracerec(tmp_path, command, "given.zst"), "given.zst", cause)


def test_a_cut_trace_is_reported_but_not_as_clean(tmp_path):
    (tmp_path / "trace.zst").write_bytes(CLEAN_BYTES[:-10])
    result = tracerec(tmp_path, "analyze", "trace.zst")
    assert result.returncode == 2
    assert "the intact part" in result.stdout
    assert "warning: the trace is incomplete" in result.stderr
    assert as_json(tmp_path, "analyze")["complete"] is False
    assert tracerec(tmp_path, "analyze", "trace.zst", "--allow-incomplete").returncode == 0


def test_a_mistyped_rule(tmp_path):
    assert_refused(tracerec(tmp_path, "explain", "graph-cutt"), "autograd/graph-cut")
