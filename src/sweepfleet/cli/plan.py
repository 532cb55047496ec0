"""`sweepfleet plan`."""

import time
from collections import defaultdict
from dataclasses import astuple
from typing import TYPE_CHECKING

from sweepfleet.base.units import counted, format_duration
from sweepfleet.cli.common import BatchFlags, FleetFile, Json, Output

if TYPE_CHECKING:
    from sweepfleet.orchestrator.preview import Preview


def plan(fleet: FleetFile, /, *, flags: BatchFlags | None = None, json: Json = False) -> None:
    """Say what a batch would run and why, how long it takes and what it costs. Changes nothing."""
    began = time.monotonic()
    from sweepfleet.display.words import console, table
    from sweepfleet.orchestrator.batch.spec import BatchSpec
    from sweepfleet.orchestrator.fleet.project import load_project
    from sweepfleet.orchestrator.preview import preview
    from sweepfleet.orchestrator.results.overview import some_of

    spec = BatchSpec(load_project(fleet), (flags or BatchFlags()).request())
    found = preview(spec, loading_seconds=time.monotonic() - began)
    if json:
        Output.json(found.to_json())
        return
    out, groups = console(), defaultdict(list)
    to_run = sum(each.action == "run" for each in found.subsets)
    out.print(f"{to_run:,} of {counted(len(found.subsets), 'subset')} would run for {spec.date.day}.", end="\n\n")
    for each in found.subsets:
        groups[each.work or "nothing", each.reason].append(each.subset.label)
    rows = ((work, f"{len(labels):,}", why, some_of(labels)) for (work, why), labels in sorted(groups.items()))
    out.print(table(("work", "subsets", "why", "which"), rows, right=("subsets",)))
    out.print(f"\n{_time_and_cost(found)}\n")
    out.print("\n".join(found.explanation))


def _time_and_cost(found: "Preview") -> str:
    from sweepfleet.orchestrator.journal.cost import format_cost

    if (expected := found.expected) is None:
        return "Time and cost can be estimated after a first batch."
    tonight, typical, sweeping = (format_duration(hours * 3600) for hours in astuple(expected.lane_hours))
    other_nights = f"A typical night with new rows takes {typical} of lane time, and a night of sweeps {sweeping}."
    if expected.seconds is None:
        return other_nights
    return (
        f"Going by earlier batches, it takes about {format_duration(expected.seconds)} from start to end, with "
        f"{tonight} of lane time, and costs {format_cost(expected.cost, found.cost_unit)}.\n{other_nights}"
    )
