"""What `tracerec diff --any-seed` prints. Keys may be added to its JSON; none is ever removed."""

import json

from ...analyzers.diff.any_seed import Changes
from ...replayer import formatting
from ...traces.untrusted_text import printable
from .diff import SCHEMA_VERSION
from .replay.json import location


def as_json(found: Changes) -> str:
    document = {
        "schema_version": SCHEMA_VERSION,
        "match": not found.changes and not found.missing_data,
        "differences": [
            {"kind": kind, "what": what, "good": good, "bad": bad, "location": location(site)}
            for kind, what, good, bad, site in found.changes
        ],
        "settings": [setting._asdict() for setting in found.context],
        "complete": not found.missing_data,
        "warnings": found.missing_data + found.not_compared,
    }
    return json.dumps(document, indent=2) + "\n"


def as_text(found: Changes) -> str:
    count = (
        formatting.plural(len(found.changes), "difference") if found.changes else "No difference"
    )
    lines = [f"{count} that a seed does not explain{' (good -> bad):' if found.changes else '.'}"]
    for kind, what, good, bad, site in found.changes:
        where = f"  ({formatting.place(site)})" if site else ""
        lines.append(f"  {kind + ':':9} {what}: {good or '(none)'} -> {bad or '(none)'}{where}")
    if found.context:
        lines += ["", "not counted:"]
        lines += [f"  {n}: {a or '(none)'} -> {b or '(none)'}" for n, a, b in found.context]
    return "".join(f"{printable(line)}\n" for line in lines)
