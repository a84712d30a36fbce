"""Folders and zips as CI servers hand them out, several runs, and several reports."""

import json
import random
import zipfile

import pytest
import zstandard
from harness.commands import ROOT, as_json, tracerec
from harness.streams import trace_bytes
from tracerec.traces.errors import TracerecError
from tracerec.traces.format import frames
from tracerec.traces.records import definitions, events
from tracerec.traces.sources.group_runs import runs_in
from tracerec.traces.sources.trace import Trace

CRASH = (ROOT / "tests" / "compatibility" / "traces" / "v1.zst").read_bytes()
STEP = [events.Batch(0, 0), events.Return(), events.StepEnd(1), events.Exit()]
CLEAN = trace_bytes(STEP)
CLUTTER = {
    "logs/out.txt": b"hello",
    "logs/out.tar.zst": zstandard.compress(b"hello"),
    "__MACOSX/job/._trace.zst": b"\0\5\x16\7",
}


def zipped(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def unpacked(folder, members):
    for name, content in members.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def host(rank, world_size):
    variables = (("RANK", str(rank)), ("WORLD_SIZE", str(world_size)))
    return trace_bytes([definitions.Process(1, 0, "host", (), "3", 0, variables), *STEP])


@pytest.mark.parametrize("given", ["folder", "downloads/artifact.zip", "downloads"])
def test_an_artifact_reads_like_the_trace_in_it(tmp_path, given):
    members = {"job/runs/trace.zst": CRASH, **CLUTTER}
    unpacked(tmp_path, {"trace.zst": CRASH, "downloads/README": b"", "folder/.venv/a.zst": CLEAN})
    unpacked(tmp_path / "folder", members)
    zipped(tmp_path / "downloads/artifact.zip", members)
    assert as_json(tmp_path, "analyze", given) == as_json(tmp_path, "analyze")
    assert as_json(tmp_path, "info", given)["ranks"] == 2


def test_the_names_in_a_zip_are_only_labels(tmp_path):
    (inner := tmp_path / "inner").mkdir()
    zipped(inner / "a.zip", {"../up.zst": CRASH, str(tmp_path / "absolute.zst"): CRASH})
    assert as_json(inner, "analyze", "a.zip")["findings"]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.zip", "inner"]


def test_a_large_damaged_member_gives_its_intact_part(tmp_path):
    path = zipped(tmp_path / "a.zip", {"a.zst": CRASH + random.Random(0).randbytes(2 << 20)}, 0)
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
    refuses({"a.zst": CRASH}, "unzip it", zipfile.ZIP_BZIP2)
    # Each member is within the limit of a trace, and the zip within that of a zip.
    frame = frames.pack(bytes(8 << 20), frames.Content.EVENTS, 1, 1, 0)
    refuses({f"{number}.zst": frame for number in range(20)}, "would unpack")

    path = zipped(tmp_path / "cut.zip", {"a.zst": CRASH})
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(TracerecError, match="cut or damaged"):
        Trace([path])


def test_the_hosts_of_one_job_stay_together(tmp_path):
    members = {f"{job}/host{rank}/trace.zst": host(rank, 2) for job in "ab" for rank in (0, 1)}
    unpacked(tmp_path, {**members, "a/alone.zst": host(0, 1), "a/plain.zst": CLEAN})
    runs = [[str(f.path.relative_to(tmp_path)) for f in run.files] for run in runs_in([tmp_path])]
    assert sorted(runs) == [
        ["a/alone.zst"],
        ["a/host0/trace.zst", "a/host1/trace.zst"],
        ["a/plain.zst"],
        ["b/host0/trace.zst", "b/host1/trace.zst"],
    ]


def test_each_run_is_judged_alone_whatever_befalls_another(tmp_path):
    unpacked(tmp_path / "runs", {"bad.zst": CRASH, "good.zst": CLEAN})
    result = tracerec(tmp_path, "analyze", "runs", "--each", "--format", "html=report.html")
    assert result.returncode == 1
    assert "== runs/good.zst ==\n\nNo findings" in result.stdout
    assert sorted(page.name for page in tmp_path.glob("*.html")) == [
        "report-1-runs-bad.html",
        "report-2-runs-good.html",
    ]
    (tmp_path / "runs" / "empty.zst").touch()
    result = tracerec(tmp_path, "analyze", "runs", "--each", "--format", "json")
    runs = json.loads(result.stdout)["runs"]
    assert result.returncode == 2
    assert [(run["name"], len(run["findings"]), run["complete"]) for run in runs] == [
        ("runs/bad.zst", 1, True),
        ("runs/empty.zst", 0, False),
        ("runs/good.zst", 0, True),
    ]


def test_several_reports_from_one_call(tmp_path):
    (tmp_path / "trace.zst").write_bytes(CRASH)
    formats = [
        "--format",
        "text=trace.zst/x",
        "--format",
        "json=out/a=b.json",
        "--format",
        "github",
    ]
    result = tracerec(tmp_path, "analyze", "trace.zst", *formats)
    assert (result.returncode, "cannot write" in result.stderr) == (2, True)
    assert result.stdout.startswith("::error ")
    assert json.loads((tmp_path / "out/a=b.json").read_text()) == as_json(tmp_path, "analyze")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--format json --format sarif", "sarif=report.sarif"),
        ("--format json=x --format sarif=./x", "overwrite another report"),
        ("--format json=a.zip", "holds a trace"),
        ("--baseline x --update-baseline -o x", "overwrite the baseline"),
        ("--each --format html", "-o report.html"),
    ],
)
def test_reports_that_would_collide(tmp_path, flags, words):
    before = zipped(tmp_path / "a.zip", {"a.zst": CRASH}).read_bytes()
    result = tracerec(tmp_path, "analyze", "a.zip", *flags.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
