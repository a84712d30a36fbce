"""Plays a finished trace into a live analysis, a few events at a time."""

import io

from tracerec.analyzers.filters.suppression import Scope
from tracerec.analyzers.live import LiveAnalysis
from tracerec.traces.format import codec, frames
from tracerec.traces.sources.growing import GrowingTrace


def in_parts(path, count):
    """Cut every stream's events into so many frames. Definitions and supervisors come whole."""
    found = [each for each in frames.scan(path.read_bytes()) if isinstance(each, frames.Frame)]
    parts, rows, encoder = [io.BytesIO() for _ in range(count + 1)], {}, codec.Encoder()
    for frame in found:
        header = frame.header
        if header.content == frames.Content.DEFINITIONS or not header.stream:
            is_early = header.content == frames.Content.DEFINITIONS
            parts[0 if is_early else -1].write(frame.renumbered(header.sequence))
        else:
            decoded = codec.decode(frame.unpack())
            rows.setdefault(header[4:6], []).extend(encoder.encode(r, t) for t, r in decoded)
    for stream, encoded in rows.items():
        for n in range(count):
            payload = b"".join(encoded[len(encoded) * n // count : len(encoded) * (n + 1) // count])
            parts[n].write(frames.pack(payload, frames.Content.EVENTS, *stream, n, n == count - 1))
    return [part.getvalue() for part in parts]


def watched(path, copy, count=4):
    """Return the findings that were called final along the way, and the last report."""
    analysis, early = LiveAnalysis(GrowingTrace([copy]), (), Scope()), []
    with copy.open("wb", buffering=0) as file:
        for part in in_parts(path, count):
            for half in (part[: len(part) // 2], part[len(part) // 2 :]):
                file.write(half)
                analysis.advance()
            early += analysis.final_findings()
    return early, analysis.finish()


def place_of(finding):
    return finding.rule, finding.severity, finding.location.file, finding.location.line
