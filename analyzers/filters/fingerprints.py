"""Fingerprints identify a finding across runs and across edits elsewhere in its file.

The base fingerprint is the first 32 hex digits of the SHA-256 of the JSON list `[rule, file,
function, code]`, where `code` is the source line without whitespace or comment. The line number,
step, rank and message are left out, because they change while the fault stays the same. Identical
lines in one function share a base fingerprint. Where a report needs unique values, the first such
finding in the file keeps it, and the later ones get the same hash of `[base, 1]`, `[base, 2]` and
so on.

Baselines and code-scanning services store fingerprints, so this recipe must never change: every
accepted finding would come back as new.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence

from ...traces.ignore_comments import normalized_code
from ..engine.findings import Finding

_HEX_DIGITS = 32


def fingerprints(findings: Sequence[Finding]) -> list[str]:
    """Return a distinct fingerprint for each finding."""
    bases = [base_fingerprint(finding) for finding in findings]
    occurrences: Counter[str] = Counter()
    unique = list(bases)
    for index in sorted(range(len(findings)), key=lambda index: findings[index].location.line):
        if earlier := occurrences[bases[index]]:
            unique[index] = _digest(bases[index], earlier)
        occurrences[bases[index]] += 1
    return unique


def base_fingerprint(finding: Finding) -> str:
    """Return the fingerprint that a baseline stores, which identical lines of a function share."""
    site = finding.location
    # Without source text, only the line number can tell two lines apart.
    return _digest(
        finding.rule, site.file, site.function, normalized_code(site.source) or site.line
    )


def _digest(*parts: str | int) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:_HEX_DIGITS]
