"""`sweepfleet.run`."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sweepfleet.orchestrator.fleet.definition import Fleet

if TYPE_CHECKING:
    from sweepfleet.orchestrator.records.summary import BatchResult


def run(
    fleet: Fleet | str | os.PathLike[str],
    *,
    subsets: Sequence[Mapping[str, Any]] | None = None,
    params: Mapping[str, Any] | None = None,
    refresh: bool = False,
    force: bool = False,
    priority: int = 0,
) -> "BatchResult":
    """Run a batch: pull what is not fresh, and train what has changed. Running it again does what is left.

    Args:
        fleet: A Fleet, or a reference such as "demand.py" or "demand.py:name".
        subsets: Run only these, which the fleet need not list.
        params: Values for the query's `:name`s and for `data.params`, over the fleet's own.
        refresh: Pull again, however fresh the snapshots are.
        force: Train again, although nothing has changed.
        priority: A batch with a higher number gets lanes first.

    Raises:
        SweepfleetError: For bad input, or after the batch if a subset failed. Then its `result` has every subset.
    """
    from sweepfleet.base.overrides import steady_environment
    from sweepfleet.display.progress import showing
    from sweepfleet.orchestrator.batch.spec import Request
    from sweepfleet.orchestrator.fleet.project import load_project
    from sweepfleet.orchestrator.launch import launched

    request = Request(subsets, params=params or {}, refresh=refresh, force=force, priority=priority)
    # Only a program that has imported Prefect can be in a flow run, and any other should not wait for that import.
    if "prefect" in sys.modules:
        from sweepfleet.flows.flow import scheduled_date

        request = replace(request, scheduled_for=scheduled_date())
    with launched(load_project(fleet), request) as batch, showing(batch.state):
        with steady_environment:
            from sweepfleet.flows.flow import follow

        return follow(batch)
