"""`sweepfleet best`."""

from itertools import compress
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
    history: Annotated[bool, Parameter(help="With --subset: every model that it has had, oldest first.")] = False,
    model: Annotated[str | None, Parameter(help="The model with this id, whether or not it serves.")] = None,
    download: Annotated[
        Path | None, Parameter(help="Copy the model into this folder, or each into one inside it.")
    ] = None,
    out: Annotated[Path | None, Parameter(help="Write the winners to a .csv or a .parquet file.")] = None,
    store: StoreOption = None,
    json: Json = False,
) -> None:
    """Show the models that serve, export their scores and configs, or download them."""
    from sweepfleet.display.winners import print_winners, winners_document
    from sweepfleet.orchestrator.fleet.subsets import label_of, parse_subset
    from sweepfleet.orchestrator.results import results
    from sweepfleet.orchestrator.results.downloads import download_all
    from sweepfleet.orchestrator.results.export import export, winners_table
    from sweepfleet.orchestrator.results.overview import some_of

    if history and (subset is None or model):
        raise SweepfleetError("--history lists one subset's models. Name it with --subset k=v, and leave out --model.")
    records = records_of(fleet, store)
    found = results.find_outcome(records, parse_subset(subset)) if subset else None
    if model is not None:
        outcomes = [results.outcome_with_model(records, found[0] if found else None, model)]
    elif found:
        outcomes = results.winning_outcomes(records.history(found[0])) if history else [results.as_served(found[1])]
    else:
        outcomes = results.served_outcomes(records)
    summary, warnings = records.summary(), []
    folders: list[Path | None] = [None] * len(outcomes)
    if download and model is not None:
        folders = [results.winner_of(records, outcomes[0]).download(download)]
    elif download and subset:
        results.Results(records).best(parse_subset(subset)).download(download)
        folders = folders if history else [download]
    elif download:
        stored = [bool(each.winner and each.winner.checkpoint) for each in outcomes]
        made = iter(download_all([results.winner_of(records, each) for each in compress(outcomes, stored)], download))
        folders = [next(made) if has_one else None for has_one in stored]
        if lacking := [label_of(each.subset) for each, has_one in zip(outcomes, stored, strict=True) if not has_one]:
            warnings.append(f"These subsets have no checkpoint to download: {some_of(lacking)}.")
    warn(warnings)
    if out:
        export(winners_table(outcomes, summary), out)
    if json:
        document = winners_document(records, outcomes, summary, earlier=history or model is not None)
        for each, folder in zip(document["subsets"], folders if download else (), strict=False):
            each["downloaded"] = folder and str(folder)
        Output.json(document | {"warnings": warnings})
    elif not out:
        print_winners(outcomes, summary, in_full=bool(subset or model))
    for written in filter(None, (download, out)):
        print(f"Wrote {written}.")
