"""Scores a fleet: it fetches the actuals with one query, and reads from the targets what the ledger lacks."""

from collections.abc import Sequence
from contextlib import closing

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache.rows.access import SourceAccess
from sweepfleet.cache.sources import blaming
from sweepfleet.cache.sql import Query, parameters
from sweepfleet.orchestrator.accuracy.ledger import Ledger, Standing, Unread
from sweepfleet.orchestrator.batch.params import as_date
from sweepfleet.orchestrator.batch.queries import require_values
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.fleet.actuals import Actuals
from sweepfleet.orchestrator.fleet.definition import Fleet
from sweepfleet.orchestrator.fleet.param_reads import RUN_DATE
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.forecasts import Author, open_target

MAX_ACTUALS = 50_000_000


def expect_forecasts(spec: BatchSpec, batch: str) -> None:
    """Call it before any forecast is written. If the batch is then killed, the next scoring reads them."""
    if spec.target and spec.scores:
        Ledger(spec.store, spec.fleet.name).add_unread(batch, Unread(target=spec.target, day=spec.date.day))


def score(spec: BatchSpec, access: SourceAccess, subsets: Sequence[Subset], batch: str | None = None) -> Standing:
    """Whatever goes wrong is kept and given as the standing's `error`, beside the figures from before."""
    ledger = Ledger(spec.store, spec.fleet.name)
    with ledger.lease.held(access.cancel):
        try:
            standing = _score(spec, access, subsets[0], ledger, batch)
        except SweepfleetError as error:
            standing = (ledger.standing() or Standing()).model_copy(update={"error": str(error)})
        ledger.save_standing(standing)
    return standing


def require_actuals(fleet: Fleet) -> Actuals:
    if fleet.actuals is None:
        raise SweepfleetError(
            f'"{fleet.name}" has no `actuals`. Add the query for what really happened, as in '
            'actuals=sf.Actuals("select region, day, units from sales", on="day", value="units").'
        )
    return fleet.actuals


def score_now(spec: BatchSpec) -> None:
    """Score a fleet in this process, with no batch."""
    require_actuals(spec.fleet)
    access = spec.snapshots_here()
    subsets = spec.list_subsets(lambda query, max_rows: access.query(query, max_rows=max_rows))
    if error := score(spec, access, subsets).error:
        raise SweepfleetError(error)


def _score(spec: BatchSpec, access: SourceAccess, subset: Subset, ledger: Ledger, batch: str | None) -> Standing:
    # DuckDB is slow to import, and a fleet on Snowflake needs it for nothing else.
    from sweepfleet.orchestrator.accuracy.database import database
    from sweepfleet.orchestrator.accuracy.scoring import DuplicatesError, Labelling, Scoring

    fleet, params = spec.fleet, spec.params_of(subset)
    assert fleet.actuals is not None
    bound = parameters(sql := fleet.actuals.query)
    if keys := [name for name in bound if name in subset.values]:
        raise SweepfleetError(f"The actuals query uses :{keys[0]}, but it must give every subset. Select {keys[0]}.")
    require_values(sql, "The actuals query", params, "is not in params")
    with blaming("The actuals query"):
        actuals = access.query(Query(sql, params, {"fleet": fleet.name}), max_rows=MAX_ACTUALS)
    labels = Labelling(
        list(subset.values),
        {name: value for name, value in spec.params.defaults.items() if not as_date(value)},
        {name: value for name, value in params.items() if name != RUN_DATE},
        [name for name in bound if not as_date(params[name])],
    )
    # A batch that has ended by now has written all that it ever will.
    unread = ledger.unread()
    running = {each.id for each in spec.records.running_batches()} - {batch} if unread.keys() - {batch} else set()
    targets = [*_last_target(spec), *(each.target for each in unread.values())]
    with database(spec.store) as db:
        scoring, faults = Scoring(db, ledger, fleet.actuals, labels, actuals), {}
        for name in dict.fromkeys(targets):
            with closing(open_target(name, Author(fleet.name), spec.source, spec.store, access.cancel)) as target:
                for text in target.issued_days([{**subset.values, **params}]):
                    if (day := as_date(text)) is None:
                        raise SweepfleetError(f'{name} has the run_date "{text}", and scoring needs a date there.')
                    if scoring.wants(name, day) or Unread(target=name, day=day) in unread.values():
                        try:
                            scoring.add(name, day, target.issued(text))
                        except DuplicatesError as error:
                            faults[Unread(target=name, day=day)] = str(error)
        standing = scoring.finish()
    for writer, each in unread.items():
        if writer not in running and each not in faults:
            ledger.remove_unread(writer)
    return standing.model_copy(update={"error": next(iter(faults.values()), None)})


def _last_target(spec: BatchSpec) -> list[str]:
    """A fleet that has only now got `actuals` has left no other word of where its forecasts are."""
    if spec.target:
        return [spec.target]
    last = (batch := spec.records.last_batch("forecasts")) and spec.records.batch(batch)
    return [last.to] if last and last.to else []
