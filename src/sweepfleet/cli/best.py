"""`sweepfleet best`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cli.common import FleetOrName, Json, Output, StoreOption, records_of, warn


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
    from sweepfleet.cache.store import DamagedRecordError
    from sweepfleet.display.winners import print_winners, winners_document
    from sweepfleet.orchestrator.fleet.subsets import parse_subset
    from sweepfleet.orchestrator.records.damage import damage_warning
    from sweepfleet.orchestrator.records.export import export, winners_table
    from sweepfleet.orchestrator.records.results import Results, find_outcome, sorted_outcomes, winning_outcomes

    if subset is None and (history or download):
        raise SweepfleetError("--history and --download are for one subset. Name it with --subset k=v.")
    records, damaged = records_of(fleet, store), list[DamagedRecordError]()
    summary = records.summary(damaged)
    if subset is None:
        outcomes = sorted_outcomes(records, damaged)
    else:
        key, outcome = find_outcome(records, parse_subset(subset), damaged)
        outcomes = winning_outcomes(records, key, damaged) if history else [outcome]
        if download:
            Results(records).best(parse_subset(subset)).download(download)
    warnings = [damage_warning(records.store, error) for error in damaged]
    warn(warnings)
    if out:
        export(winners_table(outcomes, summary), out)
    if json:
        Output.json(winners_document(records, outcomes, summary, earlier=history) | {"warnings": warnings})
    elif not out:
        print_winners(outcomes, summary, in_full=subset is not None)
    for written in filter(None, (download, out)):
        print(f"Wrote {written}.")
