"""The HTML report in headless Chromium."""

import shutil
import textwrap

import pytest
import torch
from harness.models import batches, mse, trainable
from harness.ranks import on_ranks, replicate
from harness.streams import line, trace_bytes
from playwright.sync_api import expect, sync_playwright
from tracerec.analyzers.analysis import analyze
from tracerec.analyzers.engine.findings import Evidence, Finding, Report, Severity
from tracerec.cli.reports.html.page import render
from tracerec.traces.records import definitions, events
from tracerec.traces.sources.trace import Trace

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on PATH"),
]

HOSTILE = "</script><img src=x onerror=alert(1)><!--\"'%s{0}&amp;模型\x1b[31m\u202e"
SPELLED_OUT = HOSTILE.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")


@on_ranks(2)
def two_faults(rank):
    model, optimizer = trainable()
    model = replicate(model)
    for step, (x, y) in enumerate(batches(60)):
        if step != 20:
            optimizer.zero_grad()
        loss = mse(model(x), y) * (torch.inf if step == 45 else 1)
        loss.backward()
        optimizer.step()


def no_fault():
    model, optimizer = trainable()
    for x, y in batches(30):
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()


def write_report(trace_path):
    trace, path = Trace([trace_path]), trace_path.with_name("report.html")
    path.write_text(render(analyze(trace), trace), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def faulty(recorder, tmp_path_factory):
    return write_report(recorder.call(two_faults, tmp_path_factory.mktemp("faulty")).path)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])


@pytest.fixture
def visit(browser):
    """Opens a report. The test fails on any console message, dialog or further request."""
    pages, problems = [], []

    def open_page(path, fragment="", **options):
        pages.append(page := browser.new_page(offline=True, **options))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, problems.append)
        page.on("request", lambda r: r.url.startswith(path.as_uri()) or problems.append(r))
        page.goto(path.as_uri() + fragment)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not problems


def picture(page):
    return page.locator("canvas").evaluate("canvas => canvas.toDataURL()")


def steps_in_view(page):
    steps = page.locator("#range").inner_text().split(" · ")[0].rpartition(" ")[2]
    ends = [int(end) for end in steps.split("\N{EN DASH}")]
    return range(ends[0], ends[-1] + 1)


def test_selecting_a_finding_moves_the_timeline_to_it(visit, faulty):
    page = visit(faulty)
    expect(page.locator("article:visible")).to_contain_text("optimizer/stale-gradient")
    assert 20 in steps_in_view(page)
    assert 45 not in steps_in_view(page)
    before = picture(page)

    page.get_by_role("link", name="autograd/non-finite").click()
    expect(page.locator("article:visible mark")).to_have_text("loss.backward()")
    expect(page.locator("#readout")).to_contain_text("step 45")
    expect(page.locator("#readout")).to_contain_text("loss.backward()")
    assert 45 in steps_in_view(page)
    assert 20 not in steps_in_view(page)
    assert picture(page) != before
    assert 45 in steps_in_view(visit(faulty, "#" + page.url.partition("#")[2]))


def test_charts_mark_the_findings_and_a_loss_that_is_not_finite(visit, faulty):
    page = visit(faulty)
    charts = page.locator("#charts figure")
    expect(charts.locator("h2")).to_have_text(["Loss", "Host memory", "Learning rate", "Step time"])
    for chart in charts.all():
        expect(chart.locator(".mean")).not_to_have_count(0)
        expect(chart.locator(".finding")).to_have_count(page.locator("article").count())
    expect(charts.first.locator(".non-finite")).to_contain_text("first at step 45")
    charts.first.locator(".finding", has_text="non-finite").locator("text").click()
    assert 45 in steps_in_view(page)


def test_the_keyboard_alone_is_enough(visit, faulty):
    page = visit(faulty)
    readout, press = page.locator("#readout"), page.keyboard.press
    press("j")
    assert 45 in steps_in_view(page)
    press("k")
    for _ in range(20):
        press("Tab")
        if page.evaluate("document.activeElement.id") == "lanes":
            break
    expect(readout).to_contain_text("optimizer.step()")
    press("ArrowRight")
    expect(readout).to_contain_text("rank 0, step 21")
    press("ArrowDown")
    expect(readout).to_contain_text("rank 1")
    press("0")
    assert {0, 59} <= set(steps_in_view(page))
    for key in ("Tab", "Home", "ArrowRight", "ArrowRight", "Enter"):
        press(key)
    expect(page.locator(".chart-readout").first).to_contain_text("step 2 ")
    assert 2 in steps_in_view(page)
    assert 20 not in steps_in_view(page)


def test_the_theme_is_the_systems_until_the_button_is_pressed(visit, faulty):
    def looks(page):
        return page.evaluate("getComputedStyle(document.body).backgroundColor"), picture(page)

    light, dark = visit(faulty, color_scheme="light"), visit(faulty, color_scheme="dark")
    assert all(ours != theirs for ours, theirs in zip(looks(light), looks(dark), strict=True))
    light.get_by_role("button", name="Dark theme").click()
    assert looks(light) == looks(dark)


def test_a_phone_needs_no_sideways_scrolling(visit, faulty):
    page = visit(faulty, viewport={"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_findings_can_be_read_where_scripts_are_blocked(visit, faulty):
    page = visit(faulty, java_script_enabled=False)
    for rule in ("stale-gradient", "non-finite"):
        expect(page.locator("article", has_text=rule)).to_be_visible()


def test_a_clean_run_opens_at_the_whole_run(visit, recorder, tmp_path):
    page = visit(write_report(recorder.call(no_fault, tmp_path).path))
    expect(page.locator("h1")).to_have_text("No findings")
    assert {0, 29} <= set(steps_in_view(page))


def test_a_crash_before_any_training_has_a_report(visit, tmp_path):
    crash = [events.Failure(1, 0, "KeyError", "'lr'"), events.Uncaught(1)]
    (tmp_path / "trace.zst").write_bytes(trace_bytes(crash, status=1))
    page = visit(write_report(tmp_path / "trace.zst"))
    expect(page.locator("article")).to_contain_text("KeyError")


def test_hostile_text_stays_text(visit, recorder, tmp_path):
    script = tmp_path / f"{HOSTILE}.py"  # the slash of its tag makes a folder
    script.parent.mkdir()
    program = f"""
        import torch
        def main():
            name = {HOSTILE!r}
            model = type(name, (torch.nn.Linear,), {{}})(2, 2)
            model.register_parameter(name, torch.nn.Parameter(torch.ones(2)))
            optimizer = type(name, (torch.optim.SGD,), {{}})([model.weight, model.bias], lr=0.1)
            for _ in range(12):
                model.zero_grad()
                (model(torch.ones(2)) * getattr(model, name)).sum().backward()
                optimizer.step()  # </script><b>bold</b>
            raise ValueError(name)
    """
    script.write_text(textwrap.dedent(program), encoding="utf-8")
    page = visit(write_report(recorder.run(script, "main", tmp_path).path))

    unoptimized = page.locator("article", has_text="unoptimized-parameters")
    expect(unoptimized.locator("h2")).to_contain_text(SPELLED_OUT)
    expect(unoptimized.locator("figcaption")).to_contain_text(f"{SPELLED_OUT}.py")
    expect(page.locator("article", has_text="run/crashed")).to_contain_text(
        f"ValueError: {SPELLED_OUT}"
    )
    page.get_by_role("link", name="run/crashed").click()
    expect(page.locator("#readout")).to_contain_text("uncaught ValueError")
    page.locator("#lanes").press("ArrowLeft")
    expect(page.locator("#readout")).to_contain_text(f"{SPELLED_OUT}.step")
    expect(page.locator("#readout")).to_contain_text("# </script><b>bold</b>")
    expect(page.locator("img, b")).to_have_count(0)
    expect(page.locator("script")).to_have_count(2)


def test_a_hang_opens_at_the_rank_that_diverged(visit, tmp_path):
    def stream(rank):
        yield from (*line(5, "dist.barrier()"), *line(6, "dist.all_reduce(x)"))
        yield definitions.ProcessGroup(1, "0", "gloo", tuple(range(40)))
        yield from (events.Clock(10**15), events.Rank(rank, 40))
        place, operation = (5, "barrier") if rank == 33 else (6, "all_reduce")
        yield events.Collective(place, 1, operation, (), "", None, False)
        yield events.Clock(10**15 + 10**7)

    (tmp_path / "trace.zst").write_bytes(trace_bytes(*map(stream, range(40)), status=-9))
    trace, path = Trace([tmp_path / "trace.zst"]), tmp_path / "report.html"
    barrier, reduction = line(5)[0], line(6)[0]
    evidence = [Evidence(reduction, 0, 0, "most reduced"), Evidence(barrier, 33, 0, "one did not")]
    finding = Finding("a/rule", Severity.ERROR, "", barrier, list(range(40)), 0, 1, evidence, "")
    path.write_text(render(Report([finding], [], {}, ranks=40, steps=0), trace), encoding="utf-8")
    page = visit(path)
    expect(page.locator("#readout")).to_contain_text("barrier never returned")
    expect(page.locator("#readout")).to_contain_text("rank 33")
    assert page.locator("#lanes").evaluate("lanes => lanes.scrollTop") > 0
    page.get_by_role("button", name="most reduced").click()
    expect(page.locator("#readout")).to_contain_text("all_reduce never returned")
    assert page.locator("#lanes").evaluate("lanes => lanes.scrollTop") == 0
