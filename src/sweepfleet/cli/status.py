"""`sweepfleet status`."""

import time
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from sweepfleet.base.errors import INTERRUPTED
from sweepfleet.cli.common import FleetOrName, Json, Output, StoreOption, records_of

if TYPE_CHECKING:
    from sweepfleet.cache.store import Store
    from sweepfleet.orchestrator.results.status import FleetStatus, StatusReader

_REFRESH_SECONDS = 2


def status(
    fleet: FleetOrName,
    /,
    *,
    watch: Annotated[bool, Parameter(help="Keep the view up to date until no batch is running.")] = False,
    store: StoreOption = None,
    json: Json = False,
) -> int:
    """Show how last night went, what runs, what waits and why, and what has failed."""
    from rich.text import Text

    from sweepfleet.display.status import status_document, status_view
    from sweepfleet.display.words import console
    from sweepfleet.orchestrator.results.status import StatusReader

    records = records_of(fleet, store)
    reader = StatusReader(records)
    try:
        found = _watched(reader, records.store) if watch else reader.read()
    except KeyboardInterrupt:
        # The usual message would suggest that the batch was interrupted too.
        Output.json({"error": "Interrupted."})
        return INTERRUPTED
    if json:
        Output.json(status_document(found, records.store))
        return 0
    out = console()
    for part in status_view(found, records.store):
        # A log's path must stay on one line, to be copied.
        out.print(part, soft_wrap=isinstance(part, Text))
    return 0


def _watched(reader: "StatusReader", store: "Store") -> "FleetStatus":
    """Show the status on standard error while a batch runs: live on a terminal, and elsewhere a line per change."""
    from rich.console import Group
    from rich.live import Live

    from sweepfleet.display.status import fleet_line, status_view
    from sweepfleet.display.words import console

    out, told = console(stderr=True), None
    with Live(console=out, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        while (found := reader.read()).is_running:
            if out.is_terminal:
                live.update(Group(*status_view(found, store)), refresh=True)
            elif (line := fleet_line(found)) != told:
                out.print(told := line)
            time.sleep(_REFRESH_SECONDS)
    return found
