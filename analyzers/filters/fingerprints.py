"""Names for findings that outlast edits elsewhere in the file.

Baselines and code-scanning services store these, so the recipe must never change.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence

from ...traces.ignore_comments import normalized_code
from ..engine.findings import Finding

_DIGITS = 32


def fingerprints(findings: Sequence[Finding]) -> list[str]:
    """One for each finding, all different. Twins are numbered from the top of their file."""
    identities = [identity(finding) for finding in findings]
    met: Counter[str] = Counter()
    unique = list(identities)
    for index in sorted(range(len(findings)), key=lambda index: findings[index].location.line):
        if earlier := met[identities[index]]:
            unique[index] = _digest(identities[index], earlier)
        met[identities[index]] += 1
    return unique


def identity(finding: Finding) -> str:
    """Shared by twins: findings of one rule on lines of one function that read the same."""
    site = finding.location
    # Without source text, only its number tells one line from another.
    return _digest(
        finding.rule, site.file, site.function, normalized_code(site.source) or site.line
    )


def _digest(*parts: str | int) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:_DIGITS]
