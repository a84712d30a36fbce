"""JUnit XML: a suite for each run, and a test case for each finding and for every other rule."""

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ....analyzers.engine.findings import Report, Severity
from ....traces.untrusted_text import printable
from .annotations import INCOMPLETE, Annotation, annotate, incomplete_message
from .repo_paths import Checkout

_COUNTED_TAGS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render(reports: Sequence[Report]) -> str:
    root, checkout = Element("testsuites", name="tracerec"), Checkout()
    for report in reports:
        # GitLab drops a case whose class and name it has already seen.
        name = printable(f"tracerec.{report.name}") if len(reports) > 1 else "tracerec"
        suite = SubElement(root, "testsuite", name=name)
        for case in _cases(report, checkout):
            case.set("classname", name)
            suite.append(case)
        if report.caveats:
            SubElement(suite, "system-err").text = "\n".join(map(printable, report.caveats))
        _set_counts(suite)
    _set_counts(root)
    indent(root)
    # Pure ASCII is valid UTF-8, so the declaration is true whatever the encoding of stdout.
    body = tostring(root, encoding="us-ascii").decode()
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n'


def _cases(report: Report, checkout: Checkout) -> Iterator[Element]:
    yield from map(_finding, annotate([report], checkout))
    # This case is written even when it passes, so that a server can show it as fixed, and so that
    # no suite is empty.
    completeness = Element("testcase", name=INCOMPLETE)
    if not report.complete:
        message = incomplete_message(report)
        SubElement(completeness, "error", message=message, type=INCOMPLETE).text = message
    yield completeness
    for rule in report.passed:
        yield Element("testcase", name=rule)
    skipped = {rule: f"explained by {cause}" for rule, cause in report.explained.items()}
    skipped |= report.not_checked
    for each in report.suppressed:
        name = f"{each.finding.rule} at {checkout.place(each.finding.location)}"
        skipped[printable(name)] = each.reason.value
    for name, reason in skipped.items():
        case = Element("testcase", name=name)
        SubElement(case, "skipped", message=printable(reason))
        yield case


def _finding(annotation: Annotation) -> Element:
    finding = annotation.finding
    case = Element("testcase", name=f"{finding.rule} at {annotation.place}")
    if annotation.in_repository:
        case.attrib |= {"file": printable(annotation.path), "line": str(annotation.line)}
    if finding.severity is Severity.NOTE:
        body = SubElement(case, "system-out")
    else:
        body = SubElement(case, "failure", message=annotation.message, type=finding.severity.label)
    body.text = f"{finding.severity.label}: {annotation.full_message()}"
    if annotation.source:
        body.text += f"\n{finding.location.line} | {annotation.source}"
    return case


def _set_counts(parent: Element) -> None:
    parent.set("tests", str(len(parent.findall(".//testcase"))))
    for attribute, tag in _COUNTED_TAGS.items():
        parent.set(attribute, str(len(parent.findall(f".//{tag}"))))
