"""The HTML report in headless Chromium."""

import re
import shutil
import textwrap

import pytest
from harness import html_jobs
from harness.commands import ROOT
from harness.html_jobs import START, training
from harness.streams import line, trace_bytes
from playwright.sync_api import expect, sync_playwright
from tracerec.analyzers.analysis import analyze
from tracerec.analyzers.engine.findings import Evidence, Finding, Report, Severity
from tracerec.cli.reports.html.page import render
from tracerec.traces.records import definitions, events
from tracerec.traces.sources.trace import Trace

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [
    pytest.mark.xdist_group("browser"),
    pytest.mark.slow,
    pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on PATH"),
]

HOSTILE = "</script><img src=x onerror=alert(1)><!--\"'%s{0}&amp;模型\x1b[31m\u202e"
SPELLED_OUT = HOSTILE.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")


def write_report(trace_path, path=None, report=None):
    trace, path = Trace([trace_path]), path or trace_path.with_name("report.html")
    path.write_text(render(report or analyze(trace), trace), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def report_of(recorder, tmp_path_factory):
    """Records each program once."""
    paths = {}

    def get(program):
        if program not in paths:
            folder = tmp_path_factory.mktemp(program.__name__)
            paths[program] = write_report(recorder.call(program, folder).path)
        return paths[program]

    return get


@pytest.fixture
def faulty(report_of):
    return report_of(html_jobs.two_faults)


@pytest.fixture
def of_streams(tmp_path):
    def write(*streams, keep=1.0, report=None, **options):
        whole = trace_bytes(*streams, **options)
        (tmp_path / "trace.zst").write_bytes(whole[: int(len(whole) * keep)])
        return write_report(tmp_path / "trace.zst", report=report)

    return write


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
        for event in ("pageerror", "dialog"):
            page.on(event, problems.append)
        # Reading pixels, as some tests do, draws a hint.
        page.on("console", lambda each: "getImageData" in each.text or problems.append(each))
        page.on("request", lambda r: r.url.startswith(path.as_uri()) or problems.append(r))
        page.goto(path.as_uri() + fragment)
        return ready(page) if options.get("java_script_enabled", True) else page

    yield open_page
    for page in pages:
        page.close()
    assert not problems


def ready(page):
    page.wait_for_selector("body[aria-busy=false]")
    return page


def picture(canvas):
    return canvas.evaluate("canvas => canvas.toDataURL()")


def steps_in(element):
    ends = re.search(r"steps? ([\d,]+)\N{EN DASH}?([\d,]*)", element.inner_text()).groups()
    first, last = (int((end or ends[0]).replace(",", "")) for end in ends)
    return range(first, last + 1)


def steps_in_view(page):
    return steps_in(page.locator("#range"))


def chart(page, title):
    return page.locator("#charts figure").filter(has=page.get_by_role("heading", name=title))


def drawn(figure, expression):
    return figure.locator("canvas").evaluate(
        f"canvas => (chart => {expression})(Chart.getChart(canvas))"
    )


def point_of(figure, step):
    figure.scroll_into_view_if_needed()
    box = figure.locator(".plot").bounding_box()
    return box["x"] + drawn(figure, f"chart.scales.x.getPixelForValue({step})"), box["y"] + 50


def focused(page):
    return page.locator(":focus")


def test_selecting_a_finding_moves_the_timeline_to_it(visit, faulty):
    page = visit(faulty)
    expect(page.locator("#story")).to_contain_text("The job finished 60 steps on 2 ranks")
    expect(page.locator("article:visible")).to_contain_text("optimizer/stale-gradient")
    assert 20 in steps_in_view(page)
    assert 45 not in steps_in_view(page)
    before = picture(page.locator("#lanes canvas"))

    page.get_by_role("link", name="autograd/non-finite").click()
    expect(page.locator("article:visible mark")).to_have_text("loss.backward()")
    expect(page.locator("#readout")).to_contain_text(re.compile(r"step 45 .* loss.backward\(\)"))
    assert 20 not in steps_in_view(page)
    assert picture(page.locator("#lanes canvas")) != before
    assert 45 in steps_in_view(visit(faulty, "#" + page.url.partition("#")[2]))


def test_dragging_zooms_all_charts_and_the_timeline(visit, report_of):
    page = visit(report_of(html_jobs.scheduler_stepped_per_batch))
    rate, charts = chart(page, "Learning rate"), page.locator("#charts figure").all()
    lowest = drawn(rate, "chart.scales.y.min")
    page.mouse.move(*point_of(rate, 0))
    page.mouse.down()
    page.mouse.move(*point_of(rate, 20), steps=3)
    page.mouse.up()
    assert len(charts) == 5
    assert {drawn(each, "chart.scales.x.max") for each in charts} == {20.5}
    assert drawn(rate, "chart.scales.y.min") > 1e20 * lowest
    assert steps_in_view(page) == range(21)
    page.mouse.move(*point_of(rate, 3))
    expect(rate.locator(".chart-readout")).to_have_text("step 3 · 0.001")
    expect(chart(page, "Loss").locator(".chart-readout")).to_contain_text("step 3 · ")
    expect(page).to_have_url(re.compile("steps=0-20"))
    assert steps_in(ready(page.reload() and page).locator("#view")) == range(21)
    page.get_by_role("button", name="Reset zoom").click()
    assert {drawn(each, "chart.scales.x.max") for each in charts} == {120.5}


def test_any_step_of_a_healthy_run_can_be_reached(visit, of_streams):
    measured = {"a/rule": "all 4 trained weights moved"}
    path = of_streams(training(8000), report=Report([], [], {}, 1, 8000, measured=measured))
    page = visit(path)
    expect(page.locator("header")).to_contain_text("all 4 trained weights moved")
    assert steps_in_view(page) == range(8000)
    page.get_by_label("Go to step").fill("9000")
    page.keyboard.press("Enter")
    expect(page.locator("#step-problem")).to_have_text("Give a step from 0 to 7,999.")
    page.get_by_label("Go to step").fill(" 5,000")
    page.keyboard.press("Enter")
    calls = "step 5,000: forward module, backward, SGD.step"
    expect(page.locator("#readout")).to_contain_text(calls)
    expect(page.locator("#readout")).to_contain_text("repeats the calls of step 63")
    expect(chart(page, "Learning rate")).to_contain_text("step 5,000 · 0.0002")
    expect(page).to_have_url(re.compile("#step=5000$"))
    page.keyboard.press("ArrowRight")
    expect(page.locator("#readout")).to_contain_text("train.py:10  model(x)")
    expect(visit(path, "#step=5000").locator("#readout")).to_contain_text(calls)
    assert steps_in(visit(path, "#step=50&steps=600-400").locator("#view")) == range(400, 601)


def test_a_skipped_backward_and_the_wait_that_followed(visit, report_of):
    page = visit(report_of(html_jobs.one_rank_skips))
    expect(page.locator("#readout")).to_contain_text(
        re.compile(r"rank 1, step 2 .* if \(rank, step")
    )
    page.get_by_role("button", name="issued barrier").click()
    expect(page.locator("#readout")).to_contain_text(
        re.compile(r"then [23][\d.]* s until the next")
    )
    expect(page.locator("#range")).to_contain_text(re.compile(r"· [234][\d.]* s$"))


def test_a_crash_has_its_message_and_one_step_number(visit, report_of):
    page = visit(report_of(html_jobs.two_losses))
    expect(page.locator(".exception")).to_contain_text("modified by an inplace operation")
    assert set(re.findall(r"step (\d+)", page.locator("body").inner_text())) == {"0"}


@pytest.mark.parametrize(
    "program",
    [
        *(html_jobs.two_faults, html_jobs.two_losses, html_jobs.one_rank_skips),
        *(html_jobs.running_total, html_jobs.scheduler_stepped_per_batch),
    ],
)
def test_each_piece_of_evidence_is_there_once_and_selects_its_line(visit, report_of, program):
    page = visit(report_of(program))
    for article in page.locator("article").all():
        said = article.locator("h2, .said").all_text_contents()
        assert not any(a in b for n, a in enumerate(said) for b in said[:n] + said[n + 1 :])
        assert sum("memory gr" in each for each in said) <= 1
        for button in article.locator(".evidence button").all():
            button.click()
            place, step = (
                button.locator(".where span").inner_text(),
                steps_in(button.locator(".when")),
            )
            expect(page.locator("#readout")).to_contain_text(f"step {step[0]}   {place} ")
        page.keyboard.press("j")


def test_the_header_counts_the_rules_that_were_not_checked(visit, faulty):
    page = visit(faulty)
    count = re.search(r"(\d+) not checked", page.locator("header").inner_text())[1]
    page.get_by_text(f"{count} rules not checked").click()
    expect(page.locator("#checks dt:visible")).to_have_count(int(count))


def test_each_loss_has_a_line_and_each_parameter_a_row(visit, report_of):
    page = visit(report_of(html_jobs.a_line_for_each_loss))
    loss = chart(page, "Loss")
    assert len(set(loss.locator(".legend li").all_inner_texts())) == 2
    lines = drawn(loss, "chart.data.datasets.filter(d => d.label).map(d => d.data.map(p => p.y))")
    assert max(lines[0]) < 100 < min(lines[1])
    page.get_by_text("5 of 8 parameters moved").click()
    page.get_by_label("Filter parameters").fill("frozen")
    expect(page.locator("#parameters tbody tr:visible")).to_have_count(3)


def test_marks_cover_nothing_and_select_their_finding(visit, faulty):
    page = visit(faulty)
    for figure in page.locator("#charts figure").all():
        expect(figure.locator(".marks button")).to_have_count(page.locator("article").count())
        above, below = (figure.locator(part).bounding_box() for part in ("figcaption", ".plot"))
        for mark in (each.bounding_box() for each in figure.locator(".marks button").all()):
            assert above["y"] + above["height"] <= mark["y"] <= below["y"] - mark["height"]
    chart(page, "Loss").get_by_title("non-finite").click()
    assert 45 in steps_in_view(page)


def test_steps_that_were_not_finite_are_shaded(visit, of_streams):
    loss = chart(visit(of_streams(training(100, loss=html_jobs.with_nan))), "Loss")
    expect(loss.locator(".non-finite")).to_have_text("NaN or ∞, first at step 70")
    pixel = "[...chart.ctx.getImageData(chart.scales.x.getPixelForValue({}), 30, 1, 1).data]"
    (red, green, _, _), unshaded = (drawn(loss, pixel.format(step)) for step in (75, 85))
    assert red > 2 * green
    assert unshaded[0] <= unshaded[1]


def test_a_slow_a_drifting_and_a_dead_rank_stand_out(visit, of_streams):
    streams = (training(150 if r == 6 else 200, r, 8, slow=2, drifting=4) for r in range(8))
    drift = Finding(
        "distributed/replica-drift", Severity.ERROR, "", line(12)[0], [*range(8)], 64, 1, [], ""
    )
    page = visit(of_streams(*streams, statuses={6: -9}, report=Report([drift], [], {}, 8, 200)))
    dead, drifting, slow = page.locator("#outliers button").all()
    expect(dead).to_have_text("rank 6 failed first: it was killed by SIGKILL in step 149")
    expect(drifting).to_contain_text(
        "rank 4 had other weights than the rest, first seen at step 64"
    )
    expect(slow).to_contain_text("rank 2 is slow: its own work takes 2.0 times")
    colors = page.locator("#map canvas").evaluate(
        """canvas => [...Array(8).keys()].map(row =>
            canvas.getContext("2d").getImageData(canvas.width * 0.85, 16 * row + 8, 1, 1).data + ""
        )"""
    )
    assert [rank for rank, color in enumerate(colors) if color != colors[0]] == [2, 4, 6]
    dead.click()
    expect(page.locator("#readout")).to_contain_text("rank 6, step 149")


def test_a_restart_has_a_lane_of_its_own(visit, of_streams):
    first, second = training(50), training(60, start=START + 10**6)
    page = visit(of_streams(first, second, statuses={0: -9}))
    expect(page.locator("#readout")).to_contain_text("rank 0, step 49")
    expect(chart(page, "Loss").locator(".legend li")).to_have_text(["rank 0", "rank 0 (2)"])
    expect(page.locator("#story")).to_contain_text("It was restarted.")
    page.get_by_label("Go to step").fill("40")
    page.keyboard.press("Enter")
    expect(page.locator("#readout")).to_contain_text("rank 0, step 40")
    page.keyboard.press("ArrowDown")
    expect(page.locator("#range")).to_contain_text("rank 0 (2)")


def test_device_memory_is_charted(visit, tmp_path):
    path = write_report(ROOT / "tests/cli/reports/stand-in.zst", tmp_path / "report.html")
    memory = chart(visit(path), "GPU memory")
    sizes = drawn(memory, "chart.data.datasets.at(-1).data.map(point => point.y)")
    assert sizes[-1] - sizes[0] > 100 << 20
    expect(memory.locator(".chart-readout")).to_contain_text("MiB")


def test_a_cut_trace_shows_its_intact_part_and_says_so(visit, of_streams):
    page = visit(of_streams(training(1000), keep=0.5))
    expect(page.locator("h1")).to_have_text("No findings in the intact part")
    expect(page.locator("#story")).to_contain_text("The trace ends after")
    expect(page.locator("aside")).to_contain_text("its end is missing")
    assert 100 < steps_in_view(page).stop < 900


def test_the_keyboard_alone_is_enough(visit, faulty):
    page = visit(faulty)
    readout, press = page.locator("#readout"), page.keyboard.press
    press("j")
    expect(focused(page)).to_have_id("finding-2")
    press("k")
    press("Tab")
    evidence = focused(page).inner_text()
    press("Enter")
    expect(focused(page)).to_have_id("lanes")
    expect(readout).to_contain_text("loss.backward()")
    press("ArrowRight")
    press("ArrowDown")
    expect(readout).to_contain_text("rank 1")
    press("Escape")
    assert focused(page).inner_text() == evidence
    for key in ("g", "7", "Enter"):
        press(key)
    expect(readout).to_contain_text("rank 1, step 7")
    for key in ("Tab", "Home", "ArrowRight", "ArrowRight", "+", "Enter"):
        press(key)
    expect(readout).to_contain_text("step 2 ")
    assert len(steps_in(page.locator("#view"))) < 40
    press("Escape")
    expect(focused(page)).to_have_attribute("aria-label", "Loss by step")


def test_the_theme_is_the_systems_until_the_button_is_pressed(visit, faulty):
    def looks(page):
        color = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return color, *map(picture, page.locator("canvas").all()[:2])

    light, dark = visit(faulty, color_scheme="light"), visit(faulty, color_scheme="dark")
    assert all(ours != theirs for ours, theirs in zip(looks(light), looks(dark), strict=True))
    light.get_by_role("button", name="Dark theme").click()
    assert looks(light) == looks(dark)
    light.reload()
    assert looks(ready(light)) == looks(dark)


def test_a_phone_needs_no_sideways_scrolling(visit, faulty):
    page = visit(faulty, viewport={"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_findings_can_be_read_where_scripts_are_blocked(visit, faulty):
    page = visit(faulty, java_script_enabled=False)
    for rule in ("stale-gradient", "non-finite"):
        expect(page.locator("article", has_text=rule)).to_be_visible()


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
    expect(page.locator("script")).to_have_count(3)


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
