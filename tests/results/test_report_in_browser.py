"""The report in Chromium. Most tests look at the real nights of market.py, and the rest at made-up records."""

import shutil
import signal
from contextlib import chdir, contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

import sweepfleet as sf
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.cost import format_cost
from sweepfleet.orchestrator.journal.models import Deferral
from sweepfleet.orchestrator.results.report import accuracy, sweeps, write_report
from sweepfleet.orchestrator.results.results import open_records
from tests.results import market
from tests.results.market import CLOSED, LONG_NAME, PINNED, ROLLED_BACK, STORES, day, label, sold
from tests.support.history import SPACE, publish
from tests.support.no_cluster import no_cluster

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = '</script><a href="#x">{{x}}&amp;</a><img src=x>'
DEVICES = {
    "desktop": {"viewport": {"width": 1280, "height": 800}},
    "phone": {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True},
}
# Gives the texts that are cut off, that break inside a word, or that are too faint against what is behind them.
UNREADABLE = """() => {
    const faults = [], canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const lightness = (colours) => {
        for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((each) => (each / 255) ** 2.2);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = (part) => (part ? [...behind(part.parentElement), getComputedStyle(part).backgroundColor] : []);
    const texts = document.createTreeWalker(find("main"), NodeFilter.SHOW_TEXT), range = new Range();
    for (let text; (text = texts.nextNode()); ) {
        const part = text.parentElement;
        if (!text.data.trim() || !part.checkVisibility() || part.closest("pre, select, .caption")) continue;
        range.selectNode(text);
        const box = range.getBoundingClientRect();
        for (const holder of ["td", "button", ".scroller", ".card"].map((name) => part.closest(name)).filter(Boolean)) {
            const { left, right } = holder.getBoundingClientRect();
            if (box.left < left - 1 || box.right > right + 1) faults.push(`cut off: ${text.data}`);
        }
        for (const word of text.data.matchAll(/[A-Za-z_]{2,35}/g)) {
            range.setStart(text, word.index);
            range.setEnd(text, word.index + word[0].length);
            if (range.getClientRects().length > 1 && !text.data.includes("/")) faults.push(`broken: ${word[0]}`);
        }
        const ratio = lightness(behind(part)) / lightness([...behind(part), getComputedStyle(part).color]);
        if (Math.max(ratio, 1 / ratio) < 4.5) faults.push(`faint: ${text.data}`);
    }
    return document.documentElement.scrollWidth > screen.width ? [...faults, "the page is too wide"] : faults;
}"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    """The folder with both reports, and what `run --json` said of each night."""
    folder, handler = tmp_path_factory.mktemp("market"), signal.getsignal(signal.SIGTERM)
    with chdir(folder), no_cluster():
        runs = market.play()
    signal.signal(signal.SIGTERM, handler)
    return folder, runs


@pytest.fixture(scope="module")
def tabs(nights):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        yield {name: browser.new_page(**device) for name, device in DEVICES.items()}


@contextmanager
def opened(page, file):
    """Load a report, and see to it that nothing complains and that nothing else is asked for."""
    trouble = []
    listeners = {
        "console": lambda message: trouble.append(message.text),
        "pageerror": lambda error: trouble.append(error),
        "request": lambda request: request.url == file.as_uri() or trouble.append(request.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    page.goto("about:blank")
    page.goto(file.as_uri(), timeout=120_000)
    page.wait_for_selector("body:not([aria-busy])", timeout=120_000)
    yield page
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert trouble == []


@pytest.fixture
def page(tabs, nights):
    with opened(tabs["desktop"], nights[0] / "bad.html") as page:
        yield page


@pytest.fixture
def phone(tabs, nights):
    with opened(tabs["phone"], nights[0] / "bad.html") as page:
        yield page


@pytest.fixture
def report_of(tabs, tmp_path):
    def write_and_open(records):
        write_report(records, tmp_path / "report.html")
        return opened(tabs["desktop"], tmp_path / "report.html")

    return write_and_open


def stores(page):
    return [each.rpartition("=")[2] for each in page.locator("tr.subset .name").all_text_contents()]


def row(page, store):
    return page.locator("tr.subset", has_text=label(store))


def open_row(page, store):
    row(page, store).click()
    panel = row(page, store).locator("+ .opened")
    panel.wait_for()
    return panel


def chart(panel, title):
    return panel.locator(".chart", has_text=title)


def readings(figure, steps):
    """Step through a chart from its start."""
    return figure.evaluate(
        """(figure, keys) => keys.map((key) => {
            figure.querySelector(".plot").dispatchEvent(new KeyboardEvent("keydown", { key }));
            return figure.querySelector(".readout").innerText;
        })""",
        ["Home", *["ArrowRight"] * (steps - 1)],
    )


def top_of_scale(figure):
    return float(figure.locator(".scale span").first.inner_text().replace(",", ""))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("night", ["good", "bad"])
def test_first_screen_is_the_night_that_run_told_of_and_all_is_readable(tabs, nights, night, device):
    folder, runs = nights
    summary, height = runs[night]["night"], DEVICES[device]["viewport"]["height"]
    with opened(tabs[device], folder / f"{night}.html") as page:
        assert " ".join(page.inner_text("#night h2").split()).lower() in summary["headline"].lower()
        tiles = {each.get_attribute("data-count"): each for each in page.locator("[data-count]").all()}
        shown = {name: int(each.locator("b").inner_text()) for name, each in tiles.items()}
        assert shown == {name: summary["counts"][name] for name in shown}
        assert all(each.bounding_box()["y"] + each.bounding_box()["height"] < height for each in tiles.values())
        assert f"{summary['counts']['rows']} rows" in page.inner_text(".night-facts")

        for store in ("Bergen", "Bilbao", "Brno", LONG_NAME):
            open_row(page, store)
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate(UNREADABLE) == [], scheme


def test_check_of_readability_finds_each_kind_of_fault(phone):
    phone.add_style_tag(
        content=".counts b { color: #ddd } .counts span { font-size: 40px } #losers .key { width: 3em }"
    )
    assert {each.partition(":")[0] for each in phone.evaluate(UNREADABLE)} >= {"faint", "cut off", "broken"}


def test_good_night_shows_its_zeros_and_nothing_of_the_nights_before(tabs, nights):
    with opened(tabs["desktop"], nights[0] / "good.html") as page:
        assert page.inner_text("#night h2").strip() == f"The night of {day(4)} went well."
        counts = ["22 trained", "0 unchanged", "0 held back", "0 suspect", "0 failed", "22 written"]
        assert page.locator("[data-count]").all_text_contents() == counts
        assert page.locator("#night .notice, #others, #failures").count() == 0


def test_bad_night_says_why_and_each_count_leads_to_its_subsets(page, nights):
    told = page.inner_text("#night")
    for words in ("went wrong", "the till sent Tuesday twice", "too few rows to split", "'price'", label(CLOSED)):
        assert words in told
    assert ("/moved" in told, "/forecasts" in told) == (True, False)
    assert page.locator(".target h2").all_inner_texts() == [f"Forecasts of {day(5)}", f"Forecasts of {day(4)}"]
    for count, expected in {
        "failed": ["Bilbao", "Dijon"],
        "suspect": ["Bremen"],
        "held_back": ["Brno", PINNED],
    }.items():
        page.click(f"[data-count={count}]")
        assert stores(page) == expected
        expect(page.locator("tr.subset").first).to_be_in_viewport()


def test_rows_say_what_became_of_each_subset_and_date_what_is_older(page):
    marks = {
        "Aalborg": ["done"],
        "Bilbao": ["failed", "stale"],
        "Brno": ["done", "held back"],
        "Dijon": ["done", "forecast failed"],
        PINNED: ["done", "held back", "pinned"],
        ROLLED_BACK: ["done", "rolled back"],
        CLOSED: [f"done {day(4)}", "unlisted"],
    }
    assert {store: row(page, store).locator(".pill").all_inner_texts() for store in marks} == marks
    assert row(page, "Bremen").locator(".pill").first.inner_text() == "suspect"
    assert "ValueError: too few rows to split" in open_row(page, "Bilbao").inner_text()


def test_accuracy_names_the_subsets_that_lose_to_the_baseline(page, nights):
    standing = nights[1]["bad"]["accuracy"]
    assert page.inner_text("#standing .figure").startswith(f"{abs(standing['skill']):.1%} more error")
    losers = [label(each["subset"]["store"]) for each in standing["losing"]]
    assert page.locator("#losers button").all_text_contents() == losers[:5]
    assert losers[:2] == [label("Bergen"), label("Lille")]
    assert [each[:10] for each in readings(chart(page, "by run date"), 5)] == [str(day(night)) for night in range(5)]
    nearest = sf.results("market", store=nights[0] / ".sweepfleet").accuracy(by="horizon").groups[0]
    figures = f"baseline {nearest['baseline_mae']:.5g} · forecasts {nearest['mae']:.5g}"
    assert readings(chart(page, "by days ahead"), 1)[0].startswith(f"0 days ahead · {figures}")
    page.locator("#losers button").nth(1).click()
    expect(page.locator("tr.open")).to_contain_text("Lille")
    expect(page.locator("tr.open")).to_be_in_viewport()


def test_row_plots_the_forecasts_that_were_written_against_what_was_sold(page, nights):
    written = market.written(nights[0], "Aalborg")
    figure = chart(open_row(page, "Aalborg"), "Forecasts and actuals")
    found = {each[:10]: each for each in readings(figure, 28 + 7)}

    assert found[str(day(-1))] == f"{day(-1)} · actual {sold('Aalborg', -1)}"
    assert found[str(day(0))] == f"{day(0)} · actual {sold('Aalborg', 0)} · forecast {written[0, 0]:.5g} · sweep"
    assert found[str(day(4))] == f"{day(4)} · actual {sold('Aalborg', 4)} · forecast {written[4, 4]:.5g}"
    assert found[str(day(11))] == f"{day(11)} · forecast {written[5, 11]:.5g}"


def test_rolled_back_night_is_marked_and_out_of_the_scale_and_so_is_an_objection(page):
    panel = open_row(page, "Bergen")
    forecasts, scores = chart(panel, "Forecasts and actuals"), chart(panel, "Score by night")

    assert top_of_scale(forecasts) < 2 * sold("Bergen", 6)
    assert top_of_scale(scores) < 40
    for figure in (forecasts, scores):
        assert [figure.locator(f".plot .flag.{kind}").count() for kind in ("sweep", "rolled-back", "objection")] == [
            1
        ] * 3
        assert figure.locator(".off-scale").count() >= 1
    _, _, spike, objected = readings(scores, 4)
    assert (spike[:10], spike.endswith("rolled back")) == (str(day(2)), True)
    assert objected == f'{day(3)} · the check "custom" objected'
    assert row(page, "Bergen").locator(".spark .dots.rolled-back").count() == 1
    assert chart(open_row(page, "Aalborg"), "Score by night").locator(".flag.objection").count() == 0


def test_model_is_compared_with_the_last_on_the_same_rows_whatever_its_own_score_did(page):
    assert row(page, "Cork").locator(".wide .better").inner_text() == "7.0% better"
    assert row(page, "Cork").locator(".wide .worse").count() == 0
    assert "9.3 against 10" in open_row(page, "Cork").inner_text()
    assert row(page, "Brno").locator(".wide .worse").inner_text() == "50% worse"
    assert f"15 {day(5)} against 10 {day(4)}, on the same rows" in page.inner_text("#held li:has-text('Brno')")


def test_night_and_each_subset_have_their_cost(page, nights):
    run = nights[1]["bad"]
    assert format_cost(run["cost"], run["cost_unit"]) in page.inner_text(".night-facts")
    costs = {each["subset"]["store"]: each["cost"] for each in run["subsets"]}
    place = page.locator("#table > thead th").all_inner_texts().index("Node-hours")
    assert float(row(page, "Bilbao").locator("td").nth(place).inner_text()) == pytest.approx(costs["Bilbao"], rel=0.06)
    assert row(page, CLOSED).locator("td").nth(place).inner_text() == ""


def test_filter_finds_keys_marks_errors_and_a_forecast_s_model(page, nights):
    model = next(each for each in nights[1]["good"]["subsets"] if each["subset"]["store"] == "Riga")["forecast"][
        "model"
    ]
    found = {
        "STORE=BR": ["Bremen", "Brno"],
        "unlisted": [CLOSED],
        "rolled back": ["Bergen", ROLLED_BACK],
        "price": ["Dijon"],
        model: ["Riga"],
    }
    for text, expected in found.items():
        page.fill("#filter", text)
        assert stores(page) == expected
    page.select_option("#state", "marks:pinned")
    assert page.inner_text("#count") == "No subset to show."
    page.click("#failures summary:has-text('too few')")
    assert 'raise ValueError("too few rows to split")' in page.inner_text("#failures details[open] pre")
    page.click("#failures details[open] [data-subset]")
    expect(page.locator("tr.open")).to_contain_text("Bilbao")


def test_keyboard_sorts_pages_and_opens_rows_without_losing_its_place(page):
    page.get_by_role("button", name="Against baseline").press("Enter")
    assert stores(page)[:2] == ["Bergen", "Lille"]
    page.get_by_role("button", name="Subset", exact=True).press("Enter")
    page.locator("#next").press("Enter")
    page.keyboard.press("Enter")
    assert stores(page) == STORES[20:]
    expect(page.locator("#next")).to_be_focused()
    for key in ("Shift+Tab", "Shift+Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("tr.open button")).to_be_focused()
    expect(page.locator("tr.open")).to_contain_text(STORES[-1])
    assert page.locator(".trials tbody tr").count() == 3
    for key in ("Tab", "Tab", "ArrowLeft"):
        page.keyboard.press(key)
    expect(chart(page, "Score by night").locator(".readout")).to_contain_text(str(day(4)))
    page.locator("tr.open button").focus()
    page.keyboard.press("Enter")
    expect(page.locator(".opened")).to_have_count(0)


def test_row_that_is_opened_below_an_open_one_stays_where_it_was(page):
    open_row(page, "Aalborg")
    row(page, "Bilbao").evaluate("row => row.scrollIntoView()")
    before = row(page, "Bilbao").bounding_box()["y"]
    open_row(page, "Bilbao")
    assert row(page, "Bilbao").bounding_box()["y"] == before


def test_finger_reads_a_chart_with_a_tap_and_scrolls_the_page_with_a_swipe(phone):
    phone.tap("[data-count=held_back]")
    row(phone, "Brno").tap()
    figure, session = chart(phone.locator(".opened"), "Score by night"), phone.context.new_cdp_session(phone)
    figure.locator(".plot").tap(position={"x": 2, "y": 60})
    expect(figure.locator(".readout")).to_contain_text(str(day(0)))

    for plot in (figure.locator(".plot"), phone.locator("#errors .plot").first, phone.locator("#lanes .plot")):
        plot.evaluate("plot => plot.scrollIntoView({ block: 'center' })")
        box, before = plot.bounding_box(), phone.evaluate("scrollY")
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        for kind, down in (("touchStart", 0), ("touchMove", 40), ("touchMove", 80), ("touchCancel", None)):
            points = [] if down is None else [{"x": x, "y": y + down}]
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        phone.wait_for_function(f"() => scrollY < {before}")


def test_report_says_what_it_leaves_out_to_stay_small(nights, report_of, monkeypatch):
    assert "are left out" not in (nights[0] / "bad.html").read_text()
    monkeypatch.setattr(accuracy, "MOST_POINTS", 15 * len(STORES))
    monkeypatch.setattr(sweeps, "MOST_CELLS", 0)
    monkeypatch.setattr(sweeps, "_FEWEST_TRIALS", 2)
    with report_of(open_records("market", nights[0] / ".sweepfleet")) as page:
        assert f"only the 15 points nearest to {day(5)}" in page.inner_text("#left-out")
        assert "only their best trials, and 23 are left out" in page.inner_text("#left-out")
        panel = open_row(page, "Aalborg")
        assert readings(chart(panel, "Forecasts and actuals"), 1)[0].startswith(str(day(-3)))
        assert panel.locator("caption").inner_text() == "The best 2 of 3 trials"
        assert panel.locator(".winner").count() == 1


def test_timeline_tells_batches_apart_and_leads_to_a_subset_s_times_in_that_batch(report_of, history):
    dated = {"params": {"run_date": "2026-01-02"}}
    first = history.batch(ago=9000, **dated).done("amer", seconds=100).done("apac", seconds=200)
    first.done("emea", seconds=300, lane=4).end()
    second = history.batch(ago=900, **dated).done("amer").done("apac", [4.0, None, 2.0, 3.0]).done("emea").end()

    with report_of(history.records) as page:
        entries = [f"2026-01-02 · 3 trained · {batch.id}" for batch in (second, first)]
        assert page.locator("#batch option").all_inner_texts() == entries
        page.select_option("#batch", index=1)
        plot, readout = page.locator("#lanes .plot"), page.locator("#lanes .readout")
        expect(readout).to_contain_text("region=amer · sweep: done, 1m 40s")
        for key, subset in (("ArrowDown", "emea"), ("ArrowUp", "amer"), ("ArrowRight", "apac")):
            plot.press(key)
            expect(readout).to_contain_text(subset)
        plot.press("+")
        assert plot.locator(".caption").all_inner_texts() == ["apac", "emea"]
        plot.press("Enter")
        expect(page.locator(".panel dd").first).to_contain_text("sweep: done, 3m 20s")
        expect(page.locator(".panel dd").first).to_contain_text(first.id)
        assert f"sweep 1m 00s, in the batch {second.id}" in page.inner_text(".panel")
        assert page.locator(".trials tr:not(.why) td:nth-child(2)").all_inner_texts() == ["4", "failed", "2", "3"]
        assert page.inner_text(".trials .why") == "RuntimeError: the loss is <nan>"
        assert readings(chart(page, "The sweep's trials"), 3)[2].startswith("trial 3 · loss 3 · best so far 2")
        assert "does not say which model is better" in page.inner_text(".panel")

        page.click("#zoom-out")
        box = plot.bounding_box()
        page.mouse.move(box["x"] + 0.1 * box["width"], box["y"] + 10)
        page.mouse.down()
        page.mouse.move(box["x"] + 0.3 * box["width"], box["y"] + 10)
        page.mouse.up()
        assert plot.locator(".caption").all_inner_texts() == ["amer", "emea"]
        plot.click(position={"x": 50, "y": box["height"] - 10})
        expect(page.locator("tr.open")).to_contain_text("emea")


def test_what_is_not_last_night_s_comes_after_it_with_its_date(report_of, history):
    earlier = history.batch(ago=90000, params={"run_date": "2026-01-01"}).done("amer").failed("apac", "only 2 rows")
    earlier.end(warnings=("The query has no key.",))
    history.batch(params={"run_date": "2026-01-02"}).done("amer", configs=[{"lr": 0.0001}] * 3).end()

    with report_of(history.records) as page:
        assert "2026-01-02 went well" in " ".join(page.inner_text("#night h2").split())
        assert page.locator("#night .notice").count() == 0
        assert "for 2026-01-01: The query has no key." in page.inner_text("#others")
        assert "only 2 rows 2026-01-01" in page.inner_text("#failures summary")
        assert chart(page, "log scale").locator(".ends span").all_inner_texts() == ["0.0001", "0.1"]


def test_deferred_sweep_is_marked_and_is_no_failure(report_of, history):
    batch, amer = history.batch().done("amer").done("apac"), Subset({"region": "amer"})
    put_off = Deferral(kind="due", due=day(0), put_off=day(1))
    publish(history.records, amer, "done", batch.id, history.records.latest(amer.id).winner, deferred=put_off)
    batch.end()
    with report_of(history.records) as page:
        assert "went well" in " ".join(page.inner_text("#night h2").split())
        page.select_option("#state", "marks:deferred")
        assert stores(page) == ["amer"]
        page.click("tr.subset")
        expect(page.locator(".panel")).to_contain_text(f"kept its sweep from finishing since {day(1)}")


def test_markup_stays_text_everywhere(report_of, history):
    space = {**SPACE, MARKUP: {"kind": "choice", "values": ["<b>x</b>", MARKUP]}}
    configs = [{MARKUP: "<b>x</b>"}, {MARKUP: MARKUP}]
    history.batch(ago=9000, metric="<i>m</i>", space=space).done(MARKUP).end()
    batch = history.batch(metric="<i>m</i>", space=space, to=MARKUP)
    batch.done(MARKUP, [2.0, 1.0], configs=configs, seconds=600, held=(2, 1)).failed("<!--<script>", MARKUP)
    batch.forecast(MARKUP, "failed", error=MARKUP).end(error=MARKUP, warnings=(MARKUP,))
    with report_of(history.records) as page:
        assert page.locator("tr.subset .name").all_text_contents() == ["region=<!--<script>", f"region={MARKUP}"]
        page.click("#held button")
        places = "#night .cause, #night .warning, .night-facts, #failures summary, #held, .target, #lanes .caption"
        places += ", #lanes .readout, .spreads figure:last-child b, .trials thead, .trials .winner, .panel dl"
        for place in places.split(", "):
            assert MARKUP in page.inner_text(place), place
        assert MARKUP in readings(chart(page, "The sweep's trials"), 2)[1]
        assert "<i>m</i>" in page.inner_text("#table thead")
        assert page.locator("main a, img").count() == 0


def test_batch_that_has_only_begun_has_a_report(report_of, history):
    history.batch().lists("amer", "pulling").save()
    with report_of(history.records) as page:
        assert "is still running" in " ".join(page.inner_text("#night h2").split())
        assert "has trained nothing" in page.inner_text("#timeline")
        page.click("tr.subset")
        expect(page.locator(".panel")).to_contain_text("None yet.")
