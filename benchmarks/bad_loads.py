"""Replays a year of flights through the checks, with incidents planted at random, and measures what the checks cost.

    python -m benchmarks.bad_loads [--seed 0] [--subsets 10000]

Each destination is a subset, and its forecast is its last week's mean delay and flights a day. A night with an incident
is run again on the corrected load. A false alarm is counted, and then accepted.
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sweepfleet.base.collector import collector_paused
from sweepfleet.cache.rows.digest import RowDigest
from sweepfleet.cache.rows.index import Snapshot
from sweepfleet.cache.rows.profile import Profiler
from sweepfleet.cache.store import Blob
from sweepfleet.demo import write_project
from sweepfleet.orchestrator.fleet.checks import Checks
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.norms import Norm
from sweepfleet.orchestrator.policy.batch_checks import BatchChecks
from sweepfleet.orchestrator.policy.forecast_checks import measure
from sweepfleet.orchestrator.policy.row_checks import CheckedQuery, RowChecks

WINDOWS = (7, 28, 400)
FIRST_NIGHT, LAST_NIGHT = date(2013, 1, 8), date(2014, 1, 1)
# The checks need a week of nights before they can tell a late load.
FIRST_INCIDENT, SHARE_WITH_INCIDENT = FIRST_NIGHT + timedelta(7), 0.25
NUMBERS = ("distance", "air_time", "dep_delay", "arr_delay")
NO_FILE = Blob(path="", size=0, checksum="")


def scaled(rows: pa.Table, since: date) -> pa.Table:
    factor = pc.if_else(pc.greater_equal(rows["day"], since), 1000, 1)
    return rows.set_column(rows.column_names.index("distance"), "distance", pc.multiply(rows["distance"], factor))


BAD_LOADS: Mapping[str, Callable[[pa.Table, date], pa.Table]] = {
    "rows doubled": lambda rows, day: rows.take(np.arange(len(rows)).repeat(2)),
    "a column 1,000 times too large": lambda rows, day: scaled(rows, date.min),
    "the same, for yesterday alone": lambda rows, day: scaled(rows, day - timedelta(1)),
    "an empty table": lambda rows, day: rows.slice(0, 0),
    "only two subsets": lambda rows, day: rows.filter(pc.field("dest").isin(["ATL", "ORD"])),
    "no new rows": lambda rows, day: rows.filter(pc.field("day") < day - timedelta(1)),
}
BAD_FORECASTS: Mapping[str, Callable[[pa.Table], pa.Table]] = {
    "a forecast of NaN": lambda made: pa.table({name: [np.nan] for name in made.column_names}),
    "an infinite forecast": lambda made: pa.table({name: [np.inf] for name in made.column_names}),
    "a forecast with no rows": lambda made: made.slice(0, 0),
    "a forecast 1,000 times too large": lambda made: pa.table(
        {n: pc.multiply(made[n], 1000) for n in made.column_names}
    ),
}


def flights() -> pa.Table:
    with tempfile.TemporaryDirectory() as folder:
        write_project(Path(folder))
        table = pq.read_table(Path(folder, "data/flights.parquet"))
    days = list(map(date, *(table[name].to_pylist() for name in ("year", "month", "day"))))
    return table.select(["dest", *NUMBERS]).append_column("day", pa.array(days)).sort_by("dest")


def snapshots(rows: pa.Table, counts: list[int]) -> list[Snapshot]:
    """As a pull of many subsets takes them."""
    batch, profiler = (
        pa.record_batch([each.combine_chunks() for each in rows.columns], rows.schema),
        Profiler(rows.schema, len(counts)),
    )
    profiler.update(batch, counts)
    digests = RowDigest(rows.schema).of_parts(batch, np.array(counts, np.int64))
    found = zip(digests, counts, profiler.profiles(), strict=True)
    return [Snapshot(digest=digest, rows=count, memory=0, file=NO_FILE, profile=its) for digest, count, its in found]


def default_checks(norm: Norm, day: date, subsets: Mapping[str, Subset]) -> BatchChecks:
    limits, query = Checks(), CheckedQuery("query", "flights", binds_date=True)
    rows = RowChecks(query, day, subsets, norm, limits.rows, limits.coverage, bool(limits.late))
    return BatchChecks((rows,), norm, limits.forecast, teaches_on=day)


def forecast(rows: pa.Table, day: date) -> pa.Table:
    is_recent = rows["day"].to_numpy() >= np.datetime64(day - timedelta(7))
    delays = rows["arr_delay"].to_numpy()[is_recent]
    return pa.table({"flights": [is_recent.sum() / 7], "delay": [np.nansum(delays) / max(len(delays), 1)]})


def batch(norm: Norm, rows: pa.Table, day: date, spoil: str = "", *, accept: bool = False) -> tuple[Norm, list[str]]:
    """Give the norm that a batch leaves, and its objections. `spoil` strikes the forecast for Atlanta."""
    listed = pc.value_counts(rows["dest"]).to_pylist()
    subsets, counts = [Subset({"dest": each["values"]}) for each in listed], [each["counts"] for each in listed]
    checks = replace(default_checks(norm, day, {each.id: each for each in subsets}), accept=accept)
    seen = [dict(zip(checks.queries[0].subsets, snapshots(rows, counts), strict=True))]
    objections = [] if accept else checks.of_rows(seen)
    told, written = [each.message for each in objections], {}
    if any(each.stops_the_batch for each in objections):
        return norm, told
    for subset, count, end in zip(subsets, counts, np.cumsum(counts), strict=True):
        made = forecast(own := rows.slice(end - count, count), day)
        made = BAD_FORECASTS[spoil](made) if spoil and subset.values["dest"] == "ATL" else made
        if suspicion := checks.of_forecast(subset, found := measure(made, lambda: own)):
            told.append(f"{subset.label}: {suspicion.reason}")
        else:
            written[subset.id] = found
    return checks.norm_after(norm, seen, frozenset(seen[0].keys() - written.keys()), written), told


def replay(table: pa.Table, seed: int) -> None:
    draw, planted, caught, false_alarms, nights = random.Random(seed), Counter[str](), Counter[str](), 0, 0
    for window in WINDOWS:
        norm = Norm()
        for day in map(date.fromordinal, range(FIRST_NIGHT.toordinal(), LAST_NIGHT.toordinal() + 1)):
            rows = table.filter((pc.field("day") < day) & (pc.field("day") >= day - timedelta(window)))
            if day >= FIRST_INCIDENT and draw.random() < SHARE_WITH_INCIDENT:
                incident = draw.choice([*BAD_LOADS, *BAD_FORECASTS])
                load, spoil = (BAD_LOADS[incident](rows, day), "") if incident in BAD_LOADS else (rows, incident)
                norm, told = batch(norm, load, day, spoil)
                planted[incident] += 1
                caught[incident] += any("ATL" in each or not spoil for each in told)
            (after, told), nights = batch(norm, rows, day), nights + 1
            if told:
                print(f"False alarm on {day}, in a window of {window} days. {told[0]}", flush=True)
                after, false_alarms = batch(after, rows, day, accept=True)[0], false_alarms + 1
            norm = after
    for incident in (*BAD_LOADS, *BAD_FORECASTS):
        print(f"{incident:<36}{caught[incident]:3} of {planted[incident]} caught")
    print(f"False alarms: {false_alarms} in {nights:,} nights, or {false_alarms / nights * 365:.2f} a year")


def cost(count: int) -> None:
    """Time all that the checks add to a night, for subsets like those of the `night` benchmark."""
    draw, spent, text = np.random.default_rng(0), Counter[str](), Norm().model_dump_json()
    subsets = {(subset := Subset({"store": number})).id: subset for number in range(count)}

    @contextmanager
    def timing(part: str) -> Iterator[None]:
        began = time.process_time()
        yield
        spent[part] += time.process_time() - began

    # Only the last night counts, by which the norm has seven forecasts of each subset.
    for day in (FIRST_NIGHT + timedelta(night) for night in range(8)):
        spent.clear()
        numbers = {f"x{number}": draw.normal(size=73_000) for number in range(10)}
        rows = pa.record_batch({"day": pa.array([day] * 73_000), **numbers})
        made, profiles = pa.table(rows.slice(0, 28).select(["day", "x0"])), []
        with timing("profiles"):
            for _ in range(0, count, 100):
                (profiler := Profiler(rows.schema, 100)).update(rows, [730] * 100)
                profiles += profiler.profiles()
        found = (Snapshot(digest=str(day), rows=730, memory=0, file=NO_FILE, profile=each) for each in profiles)
        seen = [dict(zip(subsets, found, strict=False))]
        with timing("the norm"), collector_paused():
            norm = Norm.model_validate_json(text)
        with timing("rows"):
            # Once for a sample, and once when all have come.
            checks = default_checks(norm, day, subsets)
            objections = checks.of_rows(seen) + checks.of_rows(seen)
        with timing("forecasts"):
            written = {subset: measure(made, lambda: made) for subset in subsets}  # noqa: B023
            suspicions = [checks.of_forecast(subset, written[key]) for key, subset in subsets.items()]
        with timing("the norm"), collector_paused():
            text = checks.norm_after(Norm.model_validate_json(text), seen, frozenset(), written).model_dump_json()
        assert not objections
        assert not any(suspicions)
    parts = ", ".join(f"{part} {seconds / count * 1000:.3f}" for part, seconds in spent.items())
    print(f"CPU for each of {count:,} subsets: {spent.total() / count * 1000:.3f} ms ({parts})")
    print(f"The norm takes {len(text) / count:.0f} bytes a subset")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--subsets", type=int, default=10_000, help="for the cost")
    options = parser.parse_args()
    replay(flights(), options.seed)
    cost(options.subsets)


if __name__ == "__main__":
    main()
