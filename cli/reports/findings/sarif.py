"""SARIF 2.1.0, as GitHub's code scanning accepts it: one run, and a location for every result."""

import json
from collections.abc import Sequence
from importlib import metadata
from typing import Any
from urllib.parse import quote

from ....analyzers import rules
from ....analyzers.engine.findings import Report
from ....traces.records.definitions import Site
from ....traces.untrusted_text import printable
from .annotations import (
    INCOMPLETE,
    Annotation,
    annotate,
    incomplete_fingerprint,
    incomplete_message,
    trace_path,
)
from .json import checks
from .repo_paths import Checkout

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
# Not `primaryLocationLineHash`, which GitHub's upload action computes itself.
_FINGERPRINT = "tracerec/v1"
_MAX_DESCRIPTION_LENGTH = 1024  # GitHub's limit

_INCOMPLETE_PAGE = """Part of the trace is missing, so the run was not fully checked.

The trace was cut or damaged, events were dropped, or a rank is absent. `tracerec info` lists what
is missing. Pass the traces of all hosts together, or record the job again."""

_Object = dict[str, Any]


def render(reports: Sequence[Report]) -> str:
    checkout = Checkout()
    incomplete = [report for report in reports if not report.complete]
    results = [_result(annotation, checkout) for annotation in annotate(reports, checkout)]
    results += map(_incomplete, incomplete)
    pages = {rule.id: rule.page() for rule in rules.ALL} | {INCOMPLETE: _INCOMPLETE_PAGE}
    indices = {rule: index for index, rule in enumerate(pages)}
    warnings = [incomplete_message(report) for report in incomplete]
    warnings += [printable(caveat) for report in reports for caveat in report.caveats]
    driver = {
        "name": "tracerec",
        "version": metadata.version("torch-tracerec"),
        "rules": [_rule(rule, page) for rule, page in pages.items()],
    }
    invocation = {
        # GitHub refuses a file in which this is false. An incomplete trace is a result instead.
        "executionSuccessful": True,
        "toolExecutionNotifications": [
            {"level": "warning", "message": _message(text)} for text in dict.fromkeys(warnings)
        ],
    }
    run = {
        "tool": {"driver": driver},
        "invocations": [invocation],
        "properties": {"checks": [_checks(report) for report in reports]},
        "columnKind": "unicodeCodePoints",
        "results": [result | {"ruleIndex": indices[result["ruleId"]]} for result in results],
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _checks(report: Report) -> _Object:
    name = {"run": printable(report.name)} if report.name else {}
    return {**name, "found": report.found, **checks(report)}


def _rule(rule: str, page: str) -> _Object:
    paragraphs = [" ".join(paragraph.split()) for paragraph in page.split("\n\n")]
    return {
        "id": rule,
        "shortDescription": {"text": paragraphs[0][:_MAX_DESCRIPTION_LENGTH]},
        "fullDescription": {"text": " ".join(paragraphs[:2])[:_MAX_DESCRIPTION_LENGTH]},
        "help": {"text": page, "markdown": page},
        "properties": {"tags": [rule.partition("/")[0]]},
    }


def _result(annotation: Annotation, checkout: Checkout) -> _Object:
    finding = annotation.finding
    result = {
        "ruleId": finding.rule,
        "level": finding.severity.label,
        "message": _message(annotation.full_message()),
        "locations": [_location(annotation.path, _region(annotation.site))],
        "partialFingerprints": {_FINGERPRINT: annotation.fingerprint},
        "properties": {"ranks": finding.ranks, "step": finding.step, "count": finding.count},
    }
    flow = [
        _location(checkout.path(evidence.site), _region(evidence.site))
        | {"message": _message(evidence.note or evidence.place)}
        for evidence in annotation.evidence
    ]
    if flow:
        result["codeFlows"] = [{"threadFlows": [{"locations": [{"location": s} for s in flow]}]}]
    return result


def _incomplete(report: Report) -> _Object:
    return {
        "ruleId": INCOMPLETE,
        "level": "warning",
        "message": _message(incomplete_message(report)),
        "locations": [_location(trace_path(report), {"startLine": 1})],
        "partialFingerprints": {_FINGERPRINT: incomplete_fingerprint(report)},
    }


def _location(path: str, region: _Object) -> _Object:
    try:
        uri = quote(path, errors="surrogateescape")  # keeps the bytes of a non-UTF-8 name
    except UnicodeEncodeError:
        uri = quote(path, errors="replace")
    artifact = {"uri": uri, "uriBaseId": "%SRCROOT%"}
    return {"physicalLocation": {"artifactLocation": artifact, "region": region}}


def _region(site: Site) -> _Object:
    region: _Object = {"startLine": max(site.line, 1), "endLine": max(site.line, 1)}
    if 0 <= site.column < site.end_column:
        region |= {"startColumn": site.column + 1, "endColumn": site.end_column + 1}
    return region


def _message(text: str) -> _Object:
    """Escape a message. SARIF reads `{0}` as a placeholder and `[text](target)` as a link."""
    return {"text": text.replace("{", "{{").replace("}", "}}").replace("](", "]\\(")}
