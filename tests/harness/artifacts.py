"""Builds folders and zips of traces, like the artifacts of a CI job."""

import zipfile

from tracerec.traces.records import events

from harness.commands import ROOT
from harness.streams import trace_bytes

CRASH_BYTES = (ROOT / "tests" / "compatibility" / "traces" / "v1.zst").read_bytes()
ONE_STEP = [events.Batch(0, 0), events.Return(), events.StepEnd(1), events.Exit()]
CLEAN_BYTES = trace_bytes(ONE_STEP)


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
