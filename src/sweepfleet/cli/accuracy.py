"""`sweepfleet accuracy` and `sweepfleet backtest`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from sweepfleet.base.errors import SUBSET_FAILED
from sweepfleet.cli.common import BatchFlags, FleetFile, Json, Output, Params, StoreOption, records_of, warn

if TYPE_CHECKING:
    from sweepfleet.orchestrator.accuracy.figures import Accuracy
    from sweepfleet.orchestrator.accuracy.ledger import Ledger

By = Annotated[Literal["subset", "horizon", "run_date", "model"], Parameter(help="What each line is about.")]
Out = Annotated[Path | None, Parameter(help="Write the groups to a .csv or a .parquet file.")]


def accuracy(
    fleet: Annotated[str, Parameter(help="The fleet's name, or its file to fetch new actuals first.")],
    /,
    *,
    last: Annotated[str | None, Parameter(help="Only this long back from the newest scored run date: 28d.")] = None,
    by: By = "subset",
    against: Annotated[list[str] | None, Parameter(help="Compare with this fleet. May be repeated.")] = None,
    param: Params = None,
    out: Out = None,
    store: StoreOption = None,
    json: Json = False,
) -> None:
    """Score the forecasts that were issued against what really happened."""
    from sweepfleet.orchestrator.accuracy.figures import accuracy_of, check_view

    check_view(by, last)
    own = _ledger(fleet, store, param)
    rivals = [_ledger(each, own.store.url, param) for each in against or ()]
    _show(accuracy_of(own, by=by, last=last, against=rivals), out, json=json)


def backtest(
    fleet: FleetFile,
    /,
    *,
    start: Annotated[str, Parameter(name="--from", help="The first night's run_date, such as 2026-01-01.")],
    end: Annotated[str, Parameter(name="--to", help="The last night's.")],
    every: Annotated[str, Parameter(help="The time from one night to the next.")] = "1d",
    against: Annotated[list[str] | None, Parameter(help="Play this fleet's file too, and compare.")] = None,
    param: Params = None,
    by: By = "subset",
    force: Annotated[bool, Parameter(help="Play every night again, although nothing has changed.")] = False,
    accept: Annotated[bool, Parameter(help="Run every night with --accept.")] = False,
    out: Out = None,
    json: Json = False,
) -> int:
    """Play past nights with the fleet's own policy, and score their forecasts. Nothing that serves is changed."""
    from sweepfleet import api
    from sweepfleet.orchestrator.backtest import BacktestFailedError

    params, rivals, status = BatchFlags(param=param).request().params, against or (), 0
    try:
        found = api.backtest(
            fleet, start=start, end=end, every=every, against=rivals, params=params, by=by, force=force, accept=accept
        )
    except BacktestFailedError as error:
        found, status = error.result, SUBSET_FAILED
    _show(found, out, json=json)
    return status


def _ledger(fleet: str, store: str | None, params: list[str] | None) -> "Ledger":
    """Given a fleet's file, score it first."""
    from sweepfleet.orchestrator.accuracy.ledger import Ledger

    if not (fleet.endswith(".py") or ":" in fleet):
        return Ledger(records_of(fleet, store).store, fleet)

    from dataclasses import replace

    from sweepfleet.orchestrator.batch.executors.scorer import score_now
    from sweepfleet.orchestrator.batch.spec import BatchSpec
    from sweepfleet.orchestrator.fleet.project import load_project

    project = load_project(fleet)
    opened = records_of(project.fleet.name, store or project.settings.store).store
    project = replace(project, settings=project.settings.model_copy(update={"store": opened.url}))
    score_now(BatchSpec(project, BatchFlags(param=params).request()))
    return Ledger(opened, project.fleet.name)


def _show(found: "Accuracy", out: Path | None, *, json: bool) -> None:
    from sweepfleet.display.accuracy import print_accuracy
    from sweepfleet.orchestrator.results.export import export

    warn(found.warnings)
    if out:
        export(found.table(), out)
    Output.json(found.to_json()) if json else print_accuracy(found)
    if out:
        print(f"Wrote {out}.")
