"""Fills the report's template, and puts its style, its scripts and its data in the same file."""

import base64
import hashlib
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable
from datetime import date
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from sweepfleet.base.collector import collector_paused
from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.units import counted, format_duration
from sweepfleet.cache.store import DamagedRecordError
from sweepfleet.orchestrator.accuracy.ledger import STANDING_DAYS, Ledger
from sweepfleet.orchestrator.fleet.subsets import Subset, label_of
from sweepfleet.orchestrator.journal.cost import format_cost
from sweepfleet.orchestrator.journal.damage import damage_warning
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.journal.nights import NIGHTS_KEPT
from sweepfleet.orchestrator.results.failures import Cause, by_cause
from sweepfleet.orchestrator.results.overview import counts_in_words, reason_for, scored_on
from sweepfleet.orchestrator.results.report.accuracy import DAYS_SHOWN, FleetAccuracy
from sweepfleet.orchestrator.results.report.facts import score_text, when
from sweepfleet.orchestrator.results.report.objections import BATCHES_READ
from sweepfleet.orchestrator.results.report.packing import packed
from sweepfleet.orchestrator.results.report.ranges import Ranges, read_ranges
from sweepfleet.orchestrator.results.report.subsets import FILTERS, PANELS_IN_A_PACK, SubsetTable
from sweepfleet.orchestrator.results.report.timeline import Timeline, first_shown, read_timelines
from sweepfleet.orchestrator.results.status import FleetStatus, StatusReader

_PACKAGE = "sweepfleet.orchestrator.results.report"
_SCRIPTS = ("common.js", "chart.js", "accuracy.js", "panel.js", "subsets.js", "timeline.js", "ranges.js", "main.js")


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
    """A damaged record costs only the part of the page that needs it, and the page says so."""
    status, damaged = StatusReader(records).read(), list[DamagedRecordError]()
    try:
        timelines = read_timelines(records, status)
    except DamagedRecordError as error:
        damaged.append(error)
        timelines = [Timeline(batch) for batch in status.batches]
    try:
        accuracy, accuracy_error = _read_accuracy(records, status), None
    except SweepfleetError as error:
        accuracy, accuracy_error = None, str(error)
    table = SubsetTable(records, status, timelines, accuracy, damaged)
    try:
        ranges = read_ranges(records, table.sweeps)
    except DamagedRecordError as error:
        damaged.append(error)
        ranges = Ranges([], 0, 0)

    warnings = [*status.other_warnings(), *(damage_warning(records.store, error) for error in damaged)]
    goals = {(each.winner.metric, each.winner.mode) for each in table.sweeps if each.winner}
    goals = goals or {(batch.heading.metric, batch.heading.mode) for batch in status.batches[:1]}
    script = "\n".join(map(_asset, _SCRIPTS))
    template = _environment().get_template("page.html.j2")
    return template.render(
        status=status,
        night=status.night,
        failed_on=_failed_on(status),
        night_causes=_night_causes(status),
        other_warnings=list(dict.fromkeys(warnings)),
        accuracy=accuracy,
        accuracy_error=accuracy_error,
        table=table,
        store=records.store,
        written=time.time(),
        goal=goals.pop() if len(goals) == 1 else None,
        gain_over_first=_median(each.gain_over_first for each in table.sweeps),
        gain_over_median=_median(each.gain_over_median for each in table.sweeps),
        timelines=timelines,
        shown=first_shown(timelines),
        ranges=ranges,
        data=packed(_data(status, table, accuracy, ranges)),
        style=_asset("style.css"),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _read_accuracy(records: FleetRecords, status: FleetStatus) -> FleetAccuracy | None:
    ledger = Ledger(records.store, records.fleet)
    return FleetAccuracy(ledger, index, status) if (index := ledger.index()) and index.days else None


def _night_causes(status: FleetStatus) -> list[Cause]:
    """Say why last night's subsets failed, each at the first of its steps that did."""
    failed, found = set(status.night.subsets_in("failed") if status.night else ()), []
    for each in (each for each in status.subsets if failed and Subset(each.subset).id in failed):
        errors = [each.error, *(last.made.error for last in each.forecasts if status.is_last_night_s(last.batch))]
        found += [(each.subset, error) for error in errors if error][:1]
    return by_cause(found)


def _failed_on(status: FleetStatus) -> dict[str | None, dict[str, date]]:
    """Give the run dates of the last forecasts by target and label, and under None those of the last training."""
    days: dict[str | None, dict[str, date]] = defaultdict(dict)
    for each in status.subsets:
        days[None][each.label] = each.run_date
        for last in each.forecasts:
            days[last.to][each.label] = last.batch.run_date
    return days


def _data(status: FleetStatus, table: SubsetTable, accuracy: FleetAccuracy | None, ranges: Ranges) -> dict[str, Any]:
    withdrawn = (model for each in status.subsets if each.outcome for model in each.outcome.withdrawn)
    return {
        "night": status.night and status.night.run_date,
        "subsets": table.rows,
        "panelsInAPack": PANELS_IN_A_PACK,
        "objections": table.objections.listed,
        "rolledBack": sorted({model.night.run_date for model in withdrawn}),
        "accuracy": accuracy and accuracy.to_json(),
        "spreads": ranges.spreads,
    }


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        FILTERS=FILTERS,
        STANDING_DAYS=STANDING_DAYS,
        DAYS_SHOWN=DAYS_SHOWN,
        NIGHTS_KEPT=NIGHTS_KEPT,
        BATCHES_READ=BATCHES_READ,
    )
    environment.filters.update(
        cost=format_cost,
        counted=counted,
        duration=format_duration,
        label=label_of,
        lookup=lambda key, mapping: mapping[key],
        number=lambda count: f"{count:,}",
        packed=packed,
        percent=lambda share, digits=0: f"{share:,.{digits}%}",
        reason=reason_for,
        score=score_text,
        scored_on=scored_on,
        sentence=lambda text: text[:1].upper() + text[1:],
        slug=lambda name: name.replace(" ", "-").replace("_", "-"),
        tally=counts_in_words,
        when=when,
        words=lambda state: state.replace("_", " "),
    )
    return environment


def _asset(name: str) -> str:
    return files(_PACKAGE).joinpath("assets", name).read_text("utf-8")


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
