"""Fills the report's template, and puts its style, its scripts and the chart library in the same file."""

import base64
import gzip
import hashlib
import json
import statistics
import time
from collections.abc import Iterable
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path

import jinja2

from sweepfleet.base.collector import collector_paused
from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.units import counted, format_duration
from sweepfleet.cache.store import DamagedRecordError
from sweepfleet.orchestrator.fleet.subsets import label_of
from sweepfleet.orchestrator.journal.damage import damage_warning
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.results.overview import counts_in_words, reason_for, scored_on
from sweepfleet.orchestrator.results.report.ranges import Ranges, read_ranges
from sweepfleet.orchestrator.results.report.sweeps import read_sweeps
from sweepfleet.orchestrator.results.report.timeline import Timeline, first_shown, lane_times, read_timelines
from sweepfleet.orchestrator.results.status import StatusReader

_PACKAGE = "sweepfleet.orchestrator.results.report"
_SCRIPTS = ("common.js", "sweep.js", "nights.js", "subsets.js", "timeline.js", "ranges.js", "main.js")


def write_report(records: FleetRecords, file: Path) -> None:
    if file.suffix.lower() not in (".html", ".htm"):
        raise SweepfleetError(f"The report is one HTML file, and {file} is not named like one. End its name in .html.")
    page = _render(records)
    try:
        file.write_bytes(page.encode())
    except OSError as error:
        raise SweepfleetError(f"{file} cannot be written: {error.strerror or error}. Choose another place.") from None


@collector_paused()
def _render(records: FleetRecords) -> str:
    status = StatusReader(records).read()
    damaged: list[DamagedRecordError] = []
    sweeps = list(read_sweeps(records, status.subsets, damaged))
    try:
        ranges = read_ranges(records, sweeps)
    except DamagedRecordError as error:
        damaged.append(error)
        ranges = Ranges([], 0, 0)
    try:
        timelines = read_timelines(records, status)
    except DamagedRecordError as error:
        damaged.append(error)
        timelines = [Timeline(batch) for batch in status.batches]
    warnings = dict.fromkeys([*status.warnings(), *(damage_warning(records.store, error) for error in damaged)])
    winners = [each.winner for each in status.subsets if each.winner]
    goals = {(each.metric, each.mode) for each in winners}
    goals = goals or {(batch.state.metric, batch.state.mode) for batch in status.batches[:1]}
    changes = [each.change for each in sweeps if each.change is not None]
    times = lane_times(timelines)
    scripts = [
        files("plotly").joinpath("package_data", "plotly.min.js").read_text("utf-8"),
        "\n".join(map(_asset, _SCRIPTS)),
    ]
    template = _environment().get_template("page.html.j2")
    return template.render(
        status=status,
        warnings=list(warnings),
        objections=[(batch.heading.id, each) for batch, each in status.objections()],
        store=records.store,
        written=time.time(),
        goal=goals.pop() if len(goals) == 1 else None,
        trials=sum(each.trials for each in sweeps),
        gain_over_first=_median(each.gain_over_first for each in sweeps),
        gain_over_median=_median(each.gain_over_median for each in sweeps),
        largest_gain=max((each.gain_over_first or 0 for each in sweeps), default=0),
        better=sum(change > 0 for change in changes),
        worse=sum(change < 0 for change in changes),
        timelines=timelines,
        shown=first_shown(timelines),
        ranges=ranges,
        data=_packed(
            {
                "subsets": [each.row | {"laneTime": times.get(each.status.label)} for each in sweeps],
                "spreads": [asdict(each) for each in ranges.spreads],
            }
        ),
        style=_asset("style.css"),
        scripts=scripts,
        script_digests=[base64.b64encode(hashlib.sha256(each.encode()).digest()).decode() for each in scripts],
    )


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        counted=counted,
        duration=format_duration,
        label=label_of,
        number=lambda count: f"{count:,}",
        packed=_packed,
        percent=lambda share, digits=0: f"{share:,.{digits}%}",
        reason=reason_for,
        score=lambda score: "no score" if score is None else f"{score:.5g}",
        scored_on=scored_on,
        slug=lambda name: name.replace(" ", "-").replace("_", "-"),
        tally=counts_in_words,
        when=lambda seconds: f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC",
        words=lambda state: state.replace("_", " "),
    )
    return environment


def _packed(document: object) -> str:
    """JSON as `unpack` in common.js reads it. It is far smaller, and no text in it can end its element."""
    text = json.dumps(document, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=4)).decode()


def _asset(name: str) -> str:
    return files(_PACKAGE).joinpath("assets", name).read_text("utf-8")


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
