"""Times the report of a large fleet in Chromium, beside that of a fleet of 100 subsets.

    python -m benchmarks.report [--subsets 10000] [--trials 20]

The stores are local folders with two batches of made-up records, of which the second also predicts. Each action is
timed in the page, up to the frame after it. Each figure but the writing is the median of five.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from sweepfleet.base.overrides import attributes_set
from sweepfleet.orchestrator.results.report import write_report
from tests.support.history import large_fleet

SMALL = 100
REPEATS = 5
ACTIONS = {
    "sort": """findAll("th button").find((each) => each.textContent === "Lane time").click()""",
    "filter": """find("#filter").value = "store=1"; find("#filter").dispatchEvent(new Event("input"))""",
    "open a row": """find("tr.subset").click()""",
    "zoom": "zoomTo([0, timeline.seconds / 2])",
    "another batch": """find("#batch").selectedIndex = 1; await showBatch()""",
}
TIMED = """async () => {{
    const began = performance.now();
    {};
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    return (performance.now() - began) / 1000;
}}"""


def in_browser(browser: Browser, file: Path) -> dict[str, float]:
    page = browser.new_page(viewport={"width": 1320, "height": 900})
    began = time.perf_counter()
    page.goto(file.as_uri(), timeout=0)
    page.wait_for_selector("body:not([aria-busy])", timeout=0)
    seconds = {"load": time.perf_counter() - began}
    seconds |= {name: page.evaluate(TIMED.format(action)) for name, action in ACTIONS.items()}
    page.close()
    return seconds


def measure(browser: Browser, folder: Path, subsets: int, trials: int) -> dict[str, float]:
    with attributes_set(os, fsync=lambda _: None):
        records, file = large_fleet(folder, subsets, trials).records, folder / "report.html"
    began = time.perf_counter()
    write_report(records, file)
    figures = {"size, MB": file.stat().st_size / 1e6, "write, s": time.perf_counter() - began}
    runs = [in_browser(browser, file) for _ in range(REPEATS)]
    return figures | {f"{name}, s": statistics.median(run[name] for run in runs) for name in runs[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--subsets", type=int, default=10_000)
    parser.add_argument("--trials", type=int, default=20)
    sizes = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        small = measure(browser, Path(folder, "small"), SMALL, sizes.trials)
        large = measure(browser, Path(folder, "large"), sizes.subsets, sizes.trials)
    print(f"{'subsets':<18}{SMALL:10,}{sizes.subsets:10,}{'ratio':>8}")
    for name in small:
        print(f"{name:<18}{small[name]:10.2f}{large[name]:10.2f}{large[name] / small[name]:8.1f}")


if __name__ == "__main__":
    main()
