"""`sweepfleet report`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from sweepfleet.cli.common import FleetOrName, StoreOption, records_of

REPORT_FILE = Path("report.html")


def report(
    fleet: FleetOrName,
    /,
    *,
    out: Annotated[Path, Parameter(help="The .html file to write.")] = REPORT_FILE,
    store: StoreOption = None,
) -> None:
    """Write one HTML file with the outcomes, the timeline, the trials and the failures. It needs no network."""
    from sweepfleet.orchestrator.results.report import write_report

    write_report(records_of(fleet, store), out)
    print(f"The report is in {out.absolute()}")
