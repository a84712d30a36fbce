import pytest
from harness.commands import ROOT, tracerec, write
from tracerec.analyzers.analysis import analyze
from tracerec.analyzers.scrub import free_text, records
from tracerec.replayer.engine.run import Run
from tracerec.replayer.reexecute import arguments
from tracerec.replayer.reexecute.outcome import Result
from tracerec.traces.format import codec, frames
from tracerec.traces.format.writer import TraceWriter
from tracerec.traces.records import definitions, events, ops
from tracerec.traces.sources.trace import Trace

SAMPLES = sorted((ROOT / "traces" / "samples").glob("*.zst"))

PROGRAM = """
    import sys, threading, torch

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = [("NEVER-in-data", torch.tensor(list(b"NEVER-in-a-batch"), dtype=torch.uint8))] * 4
    threading.Thread(target=threading.Event().wait, name="PRIVATE-thread", daemon=True).start()
    for _, batch in torch.utils.data.DataLoader(data):
        with torch.profiler.record_function("PRIVATE-label"):
            model(batch.float().view(4, 4)).sum().backward()  # PRIVATE-source
        optimizer.step()  # tracerec: ignore[optimizer/stale-gradient] PRIVATE-reason
    raise ValueError("PRIVATE-message")
"""


def unpacked(path):
    found = frames.scan(path.read_bytes())
    return b"".join(frame.unpack() for frame in found if isinstance(frame, frames.Frame))


def scrubbed(path, folder):
    with (folder / "public.zst").open("wb") as copy:
        records.scrub(Trace([path]), copy)
    return folder / "public.zst"


def summary(path):
    report = analyze(Trace([path]))
    return [(f.rule, f.severity, f.location.line) for f in report.findings], report.complete


@pytest.mark.slow
def test_secrets_are_never_recorded_and_private_words_are_scrubbed(tmp_path):
    write(tmp_path, PROGRAM, "PRIVATE-folder/train.py")
    (project := tmp_path / "project").mkdir()
    secrets = ["--api-key", "NEVER-flag", "--token=NEVER-inline", "s3://me:NEVER-url@bucket"]
    command = ["python", tmp_path / "PRIVATE-folder/train.py", "PRIVATE-argument", *secrets]
    env = {"HF_TOKEN": "NEVER-env", "MASTER_ADDR": "PRIVATE-host", "PBS_JOBID": "7.PRIVATE-job"}
    tracerec(project, "run", "-o", "trace.zst", "--run-id=PRIVATE-run", "--", *command, env=env)
    assert tracerec(project, "scrub", "trace.zst", "-o", "public.zst").returncode == 0

    recorded, public = unpacked(project / "trace.zst"), unpacked(project / "public.zst")
    assert b"NEVER" not in recorded
    for place in ("folder", "argument", "host", "job", "run", "label", "source", "message"):
        assert f"PRIVATE-{place}".encode() in recorded
    assert b"PRIVATE" not in public
    assert str(tmp_path).encode() not in public
    assert b"# tracerec: ignore[optimizer/stale-gradient]" in public
    assert summary(project / "public.zst") == summary(project / "trace.zst")


def test_every_text_field_has_a_policy():
    fields = {kind: set(records.text_fields(kind)) for kind in codec.TYPES.values()}
    decided = {kind: set(policies) for kind, policies in records.FIELD_POLICIES.items()}
    assert {kind: names for kind, names in fields.items() if names} == decided


def test_rare_hiding_places_and_unknown_records(tmp_path):
    encode = codec.Encoder().encode
    known = [
        definitions.Process(1, 0, "alice-pc", ("/home/alice/a.py",), "3.11.7", 0, ()),
        definitions.Library("torch", "2.6.0+alice"),
        definitions.Site(1, "users/alice/a.py", 1, "f", "users.alice.a", False, ""),
        definitions.Site(2, "<eval_with_key>.5 from /home/alice/a.py", 1, "f", "", True, ""),
    ]
    happened = [
        events.ProbeOff("windows", "OSError: alice"),
        events.LeakedAllocations(0, "cpu", 1, "a list of 9 items in the global variable `alice`"),
        ops.Op(0, 0, "heads./home/alice/x", True, (("list", "alice"), b"alice"), (), (), ()),
    ]
    later = b"\x93\xcc\xfa\x00\xa5alice" + b"\x94\x18\x00\x01\xa5alice"  # a kind, and a field
    with (tmp_path / "trace.zst").open("wb") as file:
        stream = TraceWriter(file).open_stream()
        stream.append(b"".join(map(encode, known)), b"".join(map(encode, happened)) + later)
        stream.close()
    public = unpacked(scrubbed(tmp_path / "trace.zst", tmp_path))
    assert b"alice" not in public
    assert b"a list of 9 items" in public


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_findings_and_times_survive(sample, tmp_path):
    def times(path):
        return [[time for time, _ in stream.events()] for stream in Trace([path]).streams]

    public = scrubbed(sample, tmp_path)
    assert summary(public) == summary(sample)
    assert times(public) == times(sample)


@pytest.mark.parametrize("where", [0.1, 0.3, 0.5, 0.7, 0.99])
@pytest.mark.parametrize("is_cut", [True, False])
def test_damage_survives(tmp_path, where, is_cut):
    content = SAMPLES[-1].read_bytes()
    at = int(len(content) * where)
    damaged = tmp_path / "damaged.zst"
    damaged.write_bytes(content[:at] + (b"" if is_cut else b"PRIVATE" + content[at + 7 :]))
    public = scrubbed(damaged, tmp_path)
    if len(Trace([damaged]).streams) > 1:
        assert summary(public) == summary(damaged)
    else:  # no process is left to analyze
        assert Run(Trace([public])).missing_data()
    assert b"PRIVATE" not in public.read_bytes()


def test_a_failure_still_reproduces(tmp_path):
    public = scrubbed(ROOT / "traces/samples/two_losses.zst", tmp_path)
    result = tracerec(tmp_path, "replay", public, "--execute", "--format", "json")
    assert f'"{Result.REPRODUCED.value}"' in result.stdout
    assert arguments._STRING_OPTIONS <= records.OP_STRING_OPTIONS


def test_messages_keep_what_rules_read():
    message = "job 7 of alice: CUDA out of memory. Tried to allocate 2.00 GiB. Process 4 has 1 GiB"
    kept = "... CUDA ... out of memory ... Tried to allocate 2.00 GiB ..."
    assert free_text.message(message) == kept


@pytest.mark.parametrize(
    "start",
    [
        "unscale_() has already",
        "unscale_() is being called after",
        "step() has already",
        "No inf checks were recorded prior",
        "No inf checks were recorded for",
        "Attempted",
    ],
)
def test_a_grad_scaler_phrase_is_kept_only_at_the_start_of_a_message(start):
    assert free_text.message(f"{start} alice").startswith(start)
    assert not free_text.message(f"alice {start}").startswith(start)
