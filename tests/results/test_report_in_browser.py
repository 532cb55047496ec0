import shutil
from contextlib import contextmanager
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect, sync_playwright

from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.serving import promote
from sweepfleet.orchestrator.results.report import write_report
from tests.support.history import SPACE, History
from tests.support.played_nights import PlayedNights

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = '</script><a href="#x">$x$ %{y}&amp;</a><img src=x>'
STORES = 30

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Open a fleet's report, and see to it that nothing complains and that nothing else is asked for."""

    @contextmanager
    def open_report(history):
        file = tmp_path_factory.mktemp("report") / "report.html"
        write_report(history.records, file)
        page, trouble = browser.new_page(viewport={"width": 1280, "height": 900}), []
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("request", lambda request: request.url == file.as_uri() or trouble.append(request.url))
        page.goto(file.as_uri(), timeout=120_000)
        page.wait_for_selector("body:not([aria-busy])", timeout=120_000)
        yield page
        page.close()
        assert trouble == []

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        yield open_report


@pytest.fixture(scope="module")
def loaded(opened, tmp_path_factory):
    """Store n scores 100 - n in the first batch. In the second, store 3 gets better, 4 worse, and 5 and 30 fail."""
    history = History(tmp_path_factory.mktemp("store"))
    first = history.batch(ago=9000)
    for store in range(STORES):
        first.done({"store": store}, [200.0, 100.0 - store], configs=[{"lr": 0.001}, {"lr": 0.09}], lane=store % 8)
    first.end()
    second = history.batch(ago=900).done({"store": 3}, [90.0, None, 95.0, 48.5, 60.0]).done({"store": 4}, [120.0])
    second.failed({"store": 5}, "only 2 rows", lane=4).failed({"store": STORES}, "only 1 rows", lane=4).end()
    with opened(history) as page:
        yield page


@pytest.fixture
def page(loaded):
    loaded.evaluate("""() => {
        find("#filter").value = find("#state").value = "";
        update({ column: null, page: 0, open: null });
    }""")
    return loaded


def column(page, position):
    return page.locator(f"tr.subset > td:nth-child({position})").all_inner_texts()


def point_at(page, shape):
    """Plotly lays a sheet over its shapes, so the mouse is moved to them by position."""
    shape.scroll_into_view_if_needed()
    box = shape.bounding_box()
    centre = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.mouse.move(*centre)
    return centre


def test_summary_counts_outcomes_and_hints_at_the_edge(page):
    assert page.locator("#outcomes li").all_inner_texts() == ["29 done", "2 failed"]
    assert "1 stale winner" in page.inner_text("#outcomes")
    assert "1 better, 1 worse" in page.inner_text("#gain")
    assert "gain from tuning is optimistic" in page.inner_text("#summary")
    assert page.locator(".hint").all_inner_texts() == [
        "28 of 30 crowd at the high end. Try above 0.1, if that is valid."
    ]


def test_sorting_spans_all_pages_and_puts_blanks_last(page):
    assert column(page, 1) == [f"store={store}" for store in range(20)]
    page.get_by_role("button", name="loss").click()
    assert column(page, 3)[:3] == ["48.5", "71", "72"]
    page.get_by_role("button", name="loss").click()
    assert column(page, 3)[:3] == ["120", "100", "99"]
    page.get_by_role("button", name="Next").click()
    assert column(page, 3)[-2:] == ["48.5", ""]
    page.get_by_role("button", name="Change").click()
    assert column(page, 4)[:2] == ["▲ 25.0%", "▼ 50.0%"]
    assert page.locator("tr.subset .worse").first.inner_text() == "▲ 25.0%"


def test_filtering_is_by_key_error_and_status(page):
    page.fill("#filter", "STORE=3")
    assert column(page, 1) == ["store=3", "store=30"]
    page.fill("#filter", "only")
    assert column(page, 1) == ["store=5", "store=30"]
    page.select_option("#state", "stale")
    assert column(page, 1) == ["store=5"]
    page.fill("#filter", "nothing like it")
    assert page.inner_text("#count") == "No subset to show."


def test_row_opens_its_trials_and_its_curve_from_the_keyboard_too(page):
    page.locator("tr.subset").nth(3).click()
    scores = page.locator(".trials tbody td:nth-child(2)").all_inner_texts()
    assert scores == ["90", "failed", "95", "48.5", "60"]
    assert page.inner_text(".trials .why") == "RuntimeError: the loss is <nan>"
    assert page.inner_text(".trials .winner td:first-child") == "3"
    assert page.evaluate("find('.curve').data[0].y") == [90, 90, 48.5, 48.5]
    expect(page.locator(".curve .point")).to_have_count(4)
    page.locator("tr.open button").press("Enter")
    assert page.locator(".panel").count() == 0
    page.keyboard.press("Enter")
    assert page.locator(".panel").count() == 1


def test_failure_shows_its_traceback_and_leads_to_each_log(page):
    assert page.locator("#failures details").count() == 1
    assert 'File "fleet.py", line 31, in <module>' in page.inner_text("#failures pre")
    page.fill("#filter", "store=1")
    page.click("#failures [data-subset='store=30']")
    assert page.inner_text("tr.open button") == "store=30"
    assert "/logs/trial-0.log" in page.inner_text(".panel")


def test_timeline_follows_the_batch_zooms_and_leads_to_a_sweep(page):
    bars = page.locator("#lanes .trace").first.locator(".point path")
    assert bars.count() == 2
    page.select_option("#batch", index=1)
    expect(bars).to_have_count(STORES)
    assert page.locator("#lanes .ytick").count() == 2
    assert "No sweep left its node." in page.inner_text("#timeline")
    assert "30 made" in page.locator(".pulls:visible").inner_text()

    x, y = point_at(page, bars.nth(1))
    page.mouse.down()
    page.mouse.move(x + 100, y, steps=2)
    page.mouse.up()
    expect(bars).to_have_count(8)
    page.get_by_role("button", name="Show the whole batch").click()
    expect(bars).to_have_count(STORES)
    page.mouse.click(*point_at(page, bars.nth(3)))
    expect(page.locator("tr.open button")).to_have_text("store=24")


def test_nothing_sticks_out_of_a_narrow_window(page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.locator("tr.subset").nth(3).click()
    expect(page.locator("#lanes svg").first).to_have_attribute(
        "width", str(page.evaluate("find('#lanes').clientWidth"))
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.set_viewport_size({"width": 1280, "height": 900})


def test_markup_stays_text_everywhere(opened, history):
    space = {**SPACE, MARKUP: {"kind": "choice", "values": ["<b>x</b>", MARKUP]}}
    configs = [{MARKUP: "<b>x</b>"}, {MARKUP: MARKUP}]
    history.batch(ago=9000, metric="<i>m</i>", space=space).done(MARKUP).end()
    batch = history.batch(metric="<i>m</i>", space=space, to=MARKUP)
    batch.done(MARKUP, [2.0, 1.0], configs=configs, seconds=600, held=(2, 1)).failed("<!--<script>", MARKUP)
    batch.forecast(MARKUP, "failed", error=MARKUP).end(error=MARKUP)
    with opened(history) as page:
        assert column(page, 1) == ["region=<!--<script>", f"region={MARKUP}"]
        for place in (
            ".notice",
            "#failures summary",
            "#failures pre",
            "figure:last-child figcaption",
            "#held",
            ".target",
        ):
            assert MARKUP in page.inner_text(place)
        assert page.locator("#lanes .bartext").all_text_contents() == [MARKUP]
        assert page.locator("figure:last-child .xtick text").first.text_content() == "<b>x</b>"

        point_at(page, page.locator("#lanes .point path").first)
        expect(page.locator("#lanes .hovertext")).to_contain_text(f"region={MARKUP}")
        point_at(page, page.locator("figure:last-child .point path").last)
        expect(page.locator("figure:last-child .hovertext")).to_contain_text(MARKUP)
        page.locator("tr.subset").last.click()
        assert MARKUP in page.inner_text(".panel .trials thead")
        assert MARKUP in page.inner_text(".trials .winner")
        assert page.inner_text(".panel dl").count(MARKUP) >= 2
        assert "<i>m</i>" in page.text_content(".curve .ytitle")
        point_at(page, page.locator(".curve .point").first)
        expect(page.locator(".curve .hovertext")).to_contain_text(MARKUP)
        assert page.locator("main a, img").count() == 0


def test_serving_held_back_models_forecasts_and_failed_trials_are_shown(opened, history):
    history.batch(ago=3 * 86400).done("amer").done("apac").done("emea").end()
    batch = history.batch(ago=900, to="/out").done("amer", seconds=30).done("apac", held=(1.5, 1.25))
    batch.failed("emea", configs=[{"lr": 0.5}, {"lr": 0.25}]).failed("latam", configs=[{"lr": 0.5}], seconds=300)
    batch.forecast("amer").forecast("apac").forecast("emea", "failed", error="'price'").forecast("latam", "fallback")
    batch.end()
    promote(history.records, Subset({"region": "amer"}).id, pin=True)
    apac = history.records.latest(Subset({"region": "apac"}).id)
    old, new, since = apac.serving.model.id, apac.winner.id, datetime.fromtimestamp(apac.serving.since, UTC)

    with opened(history) as page:
        served = ["2 by the latest winner", "1 by an earlier model", "1 without a model", "1 pinned"]
        assert page.locator("#served li").all_inner_texts() == served
        assert page.locator(".target li").all_inner_texts() == ["2 done", "1 fallback", "1 failed"]
        held = ["region=apac", new, "1.5", old, "1.25", "the same rows", f"{since:%Y-%m-%d %H:%M} UTC"]
        assert page.locator("#held td").all_inner_texts() == [*held, "it is over 10% worse on the same rows"]
        assert "1 forecast to /out, 1 cause" in page.inner_text("#failures")

        page.click("#served [data-state=pinned]")
        assert column(page, 1) == ["region=amer"]
        page.select_option("#state", "forecast_failed")
        page.click("tr.subset")
        assert "KeyError: 'price'" in page.inner_text(".panel dl")
        assert page.locator(".failed-sweep tr.lost td:nth-child(3)").all_inner_texts() == ["0.5", "0.25"]
        assert page.locator(".curve + .trials tbody tr").count() == 3
        page.click("#held button")
        assert page.locator("tr.open .serves").inner_text().split() == [f"{since:%Y-%m-%d}", old]
        assert f"1.5 against 1.25 of {old}" in page.inner_text(".panel dl")
        assert f"/out: 7 rows from {old}" in page.inner_text(".panel dl")
        assert "sweep 1m 00s, forecast 2.0s" in page.inner_text(".panel dl")
        page.get_by_role("button", name="Lane time").click()
        assert column(page, 10) == ["22.0s", "32.0s", "1m 02s", "5m 02s"]
        page.locator("tr.subset").last.click()
        assert page.inner_text(".failed-sweep .why") == "RuntimeError: the loss is <nan>"


def test_thousands_of_tasks_are_joined_but_for_a_failure_and_a_click_zooms_in(opened, history):
    batch = history.batch(ago=9000, trains=False, to="/out")
    for store in range(3000):
        batch.forecast({"store": store}, "failed" if store == 1234 else "fallback", lane=store % 30)
    batch.end()

    with opened(history) as page:
        drawn = "find('#lanes').data.flatMap((trace) => trace.customdata)"
        bars = page.evaluate(drawn)
        assert len(bars) < 1100
        assert "store=1234" in bars
        page.mouse.click(*point_at(page, page.locator("#lanes .point path").nth(100)))
        expect(page.get_by_role("button", name="Show the whole batch")).to_be_visible()
        assert 30 < len([each for each in page.evaluate(drawn) if isinstance(each, str)]) < 1000


def test_batch_that_has_only_begun_has_a_report(opened, history):
    history.batch().lists("amer", "pulling").save()
    with opened(history) as page:
        assert "still running: 1 pulling" in page.inner_text(".notice")
        assert "has trained nothing" in page.inner_text("#timeline")
        page.click("tr.subset")
        assert "None yet." in page.inner_text(".panel")


def test_a_subset_s_nights_are_drawn_with_its_sweeps_marked(opened, tmp_path):
    nights = PlayedNights(tmp_path, 3, retune="never")
    for _ in range(3):
        nights.play()

    with opened(nights) as page:
        expect(page.locator("tr.subset svg circle")).to_have_count(1)
        page.locator("tr.subset").click()
        expect(page.locator(".nights .point")).to_have_count(3)
        expect(page.locator(".trials tr.winner td").first).to_have_text("2")
        expect(page.locator(".sweep dl")).to_contain_text("bias = 0.25")
