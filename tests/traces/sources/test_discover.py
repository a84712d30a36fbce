"""Traces are found in folders and zips, as CI servers produce them."""

import random
import zipfile

import pytest
import zstandard
from harness.artifacts import CLEAN_BYTES, CRASH_BYTES, unpacked, zipped
from harness.commands import as_json
from tracerec.traces.errors import TracerecError
from tracerec.traces.format import frames
from tracerec.traces.sources.trace import Trace

CLUTTER = {
    "logs/out.txt": b"hello",
    "logs/out.tar.zst": zstandard.compress(b"hello"),
    "__MACOSX/job/._trace.zst": b"\0\5\x16\7",
}


@pytest.mark.parametrize("given", ["folder", "downloads/artifact.zip", "downloads"])
def test_an_artifact_reads_like_the_trace_in_it(tmp_path, given):
    members = {"job/runs/trace.zst": CRASH_BYTES, **CLUTTER}
    unpacked(
        tmp_path,
        {"trace.zst": CRASH_BYTES, "downloads/README": b"", "folder/.venv/a.zst": CLEAN_BYTES},
    )
    unpacked(tmp_path / "folder", members)
    zipped(tmp_path / "downloads/artifact.zip", members)
    assert as_json(tmp_path, "analyze", given) == as_json(tmp_path, "analyze")
    assert as_json(tmp_path, "info", given)["ranks"] == 2


def test_the_names_in_a_zip_are_only_labels(tmp_path):
    (inner := tmp_path / "inner").mkdir()
    zipped(inner / "a.zip", {"../up.zst": CRASH_BYTES, str(tmp_path / "absolute.zst"): CRASH_BYTES})
    assert as_json(inner, "analyze", "a.zip")["findings"]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.zip", "inner"]


def test_a_large_damaged_member_gives_its_intact_part(tmp_path):
    path = zipped(
        tmp_path / "a.zip", {"a.zst": CRASH_BYTES + random.Random(0).randbytes(2 << 20)}, 0
    )
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    report = as_json(tmp_path, "analyze", "a.zip")
    assert (len(report["findings"]), report["complete"]) == (1, False)


def test_zips_that_are_refused(tmp_path):
    def refuses(members, words, method=zipfile.ZIP_DEFLATED):
        with pytest.raises(TracerecError, match=words):
            Trace([zipped(tmp_path / "a.zip", members, method)])

    refuses({}, "holds no .zst")
    refuses(CLUTTER, "holds no .zst")
    refuses({"a.zst": bytes(32 << 20)}, "would unpack")
    refuses({"a.zst": CRASH_BYTES}, "unzip it", zipfile.ZIP_BZIP2)
    # Each member is within the limit of a trace, and the zip within that of a zip.
    frame = frames.pack(bytes(8 << 20), frames.Content.EVENTS, 1, 1, 0)
    refuses({f"{number}.zst": frame for number in range(20)}, "would unpack")

    path = zipped(tmp_path / "cut.zip", {"a.zst": CRASH_BYTES})
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(TracerecError, match="cut or damaged"):
        Trace([path])
