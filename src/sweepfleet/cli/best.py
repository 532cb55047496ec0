"""`sweepfleet best`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from sweepfleet.cache.errors import SweepfleetError
from sweepfleet.cli.common import FleetOrName, Json, Output, StoreOption, ledger_of


def best(
    fleet: FleetOrName,
    /,
    *,
    subset: Annotated[str | None, Parameter(help="Only this subset: k=v, k=v,k=v or a JSON object.")] = None,
    history: Annotated[bool, Parameter(help="With --subset: every winner that it has had, oldest first.")] = False,
    download: Annotated[Path | None, Parameter(help="With --subset: copy its model into this folder.")] = None,
    out: Annotated[Path | None, Parameter(help="Write the winners to a .csv or a .parquet file.")] = None,
    store: StoreOption = None,
    json: Json = False,
) -> None:
    """Show the winners, export them, or download one's model."""
    from sweepfleet.display.winners import print_winners, winners_document
    from sweepfleet.orchestrator.fleet.subsets import parse_subset
    from sweepfleet.orchestrator.records.export import export, winners_table
    from sweepfleet.orchestrator.records.results import Results, find_standing, sorted_standings, winning_standings

    if subset is None and (history or download):
        raise SweepfleetError("--history and --download are for one subset. Name it with --subset k=v.")
    ledger = ledger_of(fleet, store)
    if subset is None:
        standings = sorted_standings(ledger)
    else:
        key, standing = find_standing(ledger, parse_subset(subset))
        standings = winning_standings(ledger, key) if history else [standing]
        if download:
            Results(ledger).best(parse_subset(subset)).download(download)
    if out:
        export(winners_table(standings), out)
    if json:
        Output.json(winners_document(ledger, standings))
    elif not out:
        print_winners(standings, in_full=subset is not None)
    for written in filter(None, (download, out)):
        print(f"Wrote {written}.")
