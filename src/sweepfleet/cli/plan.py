"""`sweepfleet plan`."""

import time
from collections import defaultdict

from sweepfleet.base.units import counted, format_duration
from sweepfleet.cli.common import BatchFlags, FleetFile, Json, Output


def plan(fleet: FleetFile, /, *, flags: BatchFlags | None = None, json: Json = False) -> None:
    """Say what a batch would run and why, and how it fits the cluster. Changes nothing."""
    began = time.monotonic()
    from sweepfleet.display.words import console, table
    from sweepfleet.orchestrator.batch.spec import BatchSpec
    from sweepfleet.orchestrator.fleet.project import load_project
    from sweepfleet.orchestrator.journal.cost import format_cost
    from sweepfleet.orchestrator.preview import preview
    from sweepfleet.orchestrator.results.overview import some_of

    spec = BatchSpec(load_project(fleet), (flags or BatchFlags()).request())
    found = preview(spec, loading_seconds=time.monotonic() - began)
    if json:
        Output.json(found.to_json())
        return
    out = console()
    out.print("\n".join(found.explanation), end="\n\n")
    groups = defaultdict(list)
    for each in found.subsets:
        groups[each.work or "nothing", each.reason].append(each.subset.label)
    rows = ((work, f"{len(labels):,}", why, some_of(labels)) for (work, why), labels in sorted(groups.items()))
    out.print(table(("work", "subsets", "why", "which"), rows, right=("subsets",)))
    to_run = sum(each.action == "run" for each in found.subsets)
    out.print(f"\n{to_run:,} of {counted(len(found.subsets), 'subset')} would run.")
    if (expected := found.expected) is None:
        out.print("Its time and cost can be estimated after a first batch.")
        return
    if expected.seconds is not None:
        out.print(
            f"Going by earlier batches, it takes about {format_duration(expected.seconds)} from start to end, "
            f"and costs {format_cost(expected.cost, found.cost_unit)}."
        )
    hours = expected.lane_hours
    out.print(
        f"Lane-hours: {hours.tonight:.3g} tonight. A typical night with new rows takes {hours.typical_night:.3g}, "
        f"and sweeping every night would take {hours.sweeping_every_night:.3g}."
    )
