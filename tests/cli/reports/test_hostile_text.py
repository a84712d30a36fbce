"""Whatever a job calls its files and parameters, and whatever it raises, stays text."""

import json
import re
from urllib.parse import unquote

import pytest
from harness.commands import tracerec, write
from harness.streams import line, trace_bytes
from hypothesis import given, settings
from hypothesis import strategies as st
from junitparser import JUnitXml
from markdown_it import MarkdownIt
from tracerec.analyzers.engine.findings import Evidence, Finding, Report, Severity
from tracerec.cli.reports.findings import github as github_report
from tracerec.cli.reports.findings import gitlab as gitlab_report
from tracerec.cli.reports.findings import junit as junit_report
from tracerec.cli.reports.findings import markdown as markdown_report
from tracerec.cli.reports.findings import sarif as sarif_report
from tracerec.traces.records import events
from tracerec.traces.records.definitions import Site
from tracerec.traces.untrusted_text import printable

SCRIPT = "a <b></script>\"q' 100%0A,x=1: 学习\x1b[31m\n::error::##[group].py"
PARAMETER = "</script>\"'%25 вес\x07\r\n::warning::`x`"
ERROR = (
    "</script><img src=x> \"' %0A 错误\x00\x1b]0;t\x07\u202e\uffff ##[error] [a](b) @all {0} ]]>"
)
PROGRAM = f"""
    import torch

    def main():
        model = torch.nn.Linear(2, 1, bias=False)
        model.register_parameter({PARAMETER!r}, torch.nn.Parameter(torch.ones(1)))
        optimizer = torch.optim.SGD([model.weight], lr=0.1)
        for _ in range(12):
            optimizer.zero_grad()
            (model(torch.ones(2)) * getattr(model, {PARAMETER!r})).sum().backward()
            optimizer.step()
        raise ValueError({ERROR!r})  # ``` </script> \x1b[2J
"""
FORMATS = ("text", "json", "sarif", "junit", "github", "gitlab", "markdown")
OUR_ELEMENTS = {"h2", "h3", "p", "strong", "code", "pre", "ol", "ul", "li", "blockquote"}
OUR_ELEMENTS |= {"details", "summary"}


@pytest.fixture(scope="module")
def outputs(recorder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    (folder / ".git").mkdir()
    write(folder, PROGRAM, SCRIPT)
    assert recorder.run(folder / SCRIPT, "main", folder).status == 1
    results = {form: tracerec(folder, "analyze", "trace.zst", "--format", form) for form in FORMATS}
    assert {result.returncode for result in results.values()} == {1}
    return {form: result.stdout for form, result in results.items()}


def assert_inert(log):
    """On a terminal, and to GitHub's runner."""
    assert log.replace("\n", "").isprintable()
    assert not re.search(r"^\s*::|##\[", log, re.MULTILINE)


def assert_all_shown(text):
    assert [part for part in (SCRIPT, PARAMETER, ERROR) if printable(part) not in text] == []


def commands(log):
    """As GitHub's runner reads them."""
    for entry in log.split("\n"):
        if match := re.fullmatch(r"\s*::(\S+) (.*?)::(.*)", entry):
            pairs = (pair.split("=", 1) for pair in match[2].split(","))
            yield match[1], {key: unquote(value) for key, value in pairs}, unquote(match[3])
        else:
            assert_inert(entry)


def read_markdown(page):
    """The text of the page, which holds no markup but ours, and no mention or address."""
    parser = MarkdownIt().enable(["table", "strikethrough"])
    assert set(re.findall(r"</?(\w+)", parser.render(page))) <= OUR_ELEMENTS
    tokens = [part for block in parser.parse(page) for part in block.children or [block]]
    assert not any(token.type == "html_inline" for token in tokens)
    assert not any(re.search(r"[@#$]|://|www\.", t.content) for t in tokens if t.type == "text")
    return "".join(token.content for token in tokens)


@pytest.mark.parametrize("form", [form for form in FORMATS if form != "github"])
def test_printing_a_report_does_nothing(outputs, form):
    assert_inert(outputs[form])


def test_text(outputs):
    assert_all_shown(outputs["text"])


def test_json_keeps_every_character(outputs):
    findings = json.loads(outputs["json"])["findings"]
    (file,) = {finding["location"]["file"] for finding in findings}
    assert file.endswith(SCRIPT)
    messages = "".join(finding["message"] for finding in findings)
    assert PARAMETER in messages
    assert ERROR in messages


def test_sarif(outputs):
    results = json.loads(outputs["sarif"])["runs"][0]["results"]
    uris = {r["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] for r in results}
    assert list(map(unquote, uris)) == [SCRIPT]
    messages = "".join(result["message"]["text"] for result in results)
    assert "](" not in messages
    assert_all_shown(messages.format().replace("]\\(", "]("))


def test_junit(outputs):
    (suite,) = JUnitXml.fromstring(outputs["junit"].encode())
    assert_all_shown("".join(result.text or "" for case in suite for result in case.result))


def test_github(outputs):
    annotations = list(commands(outputs["github"]))
    assert len(annotations) == len(json.loads(outputs["json"])["findings"])
    assert {properties["file"] for _, properties, _ in annotations} == {printable(SCRIPT)}
    assert_all_shown("".join(message for *_, message in annotations))


def test_gitlab(outputs):
    issues = json.loads(outputs["gitlab"])
    assert {issue["location"]["path"] for issue in issues} == {SCRIPT}
    descriptions = "".join(issue["description"] for issue in issues)
    assert printable(PARAMETER) in descriptions
    assert printable(ERROR) in descriptions


def test_markdown(outputs):
    assert_all_shown(read_markdown(outputs["markdown"]))


@pytest.mark.parametrize("options", [(), ("--each",)], ids=["one", "each"])
@pytest.mark.parametrize("damage", [slice(-20), slice(0)], ids=["cut", "empty"])
def test_stderr_and_the_names_of_traces(tmp_path, options, damage):
    name = "::error::\x1b[2J\n::error::##[error].zst"
    forward = [events.Forward(5, 0, True, True, 0), events.Return()]
    whole = trace_bytes([*line(5), events.Rank(0, 1), *forward, events.Exit()])
    (tmp_path / name).write_bytes(whole[damage])
    (tmp_path / "other.zst").write_bytes(whole)
    result = tracerec(tmp_path, "analyze", name, *(["other.zst", *options] if options else []))
    assert result.returncode == 2
    assert printable(name).removeprefix("\\x3a") in result.stderr
    assert_inert(result.stderr)
    assert_inert(result.stdout)


SPECIAL = [*"`\\<>&*_~|$@#%,:[](){}! \n\r\t\0\x85\u2028\udc80\ud800\ufffe", "::", "##[", "www.a.b"]
SPECIAL += ["```", "<b>", "&lt;", "http://a.b", "1. ", "a", ".."]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(SPECIAL) | st.characters(), max_size=12).map("".join))
def test_any_text_in_any_field(text):
    site = Site(1, text, 1, text, text, False, text)
    evidence = [Evidence(site, 0, 0, text)]
    finding = Finding("run/crashed", Severity.ERROR, text, site, [0], 0, 1, evidence, text)
    report = Report([finding], [], {"run/stalled": text}, 1, 1, [text], [text], name=text)
    for reports in ([report], [report, report]):
        assert len(list(commands(github_report.render(reports)))) == 1 + 2 * len(reports)
        assert JUnitXml.fromstring(junit_report.render(reports).encode()).errors == len(reports)
        read_markdown(markdown_report.render(reports))
        for renderer in (sarif_report, gitlab_report):
            assert json.loads(renderer.render(reports).encode("ascii"))
        for renderer in (junit_report, markdown_report):
            assert_inert(renderer.render(reports))
