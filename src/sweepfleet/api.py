"""`sweepfleet.run`, `predict`, `backtest`, `promote` and `rollback`."""

import os
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.fleet.definition import Fleet

if TYPE_CHECKING:
    from sweepfleet.orchestrator.accuracy.figures import Accuracy
    from sweepfleet.orchestrator.batch.spec import Request
    from sweepfleet.orchestrator.journal.serving import Change, Rollback
    from sweepfleet.orchestrator.results.summary import BatchResult, PredictResult, Result

FleetReference: TypeAlias = Fleet | str | os.PathLike[str]


def run(
    fleet: FleetReference,
    *,
    subsets: Sequence[Mapping[str, Any]] | None = None,
    params: Mapping[str, Any] | None = None,
    refresh: bool = False,
    force: bool = False,
    priority: int = 0,
    predict_to: str | os.PathLike[str] | None = None,
    no_promote: bool = False,
    accept: bool = False,
    finish_by: str | timedelta | None = None,
) -> "BatchResult":
    """Run a batch: pull what is not fresh, and train what has changed. Running it again does what is left.

    Args:
        fleet: A Fleet, or a reference such as "demand.py" or "demand.py:name".
        subsets: Run only these, which the fleet need not list.
        params: Values for the query's `:name`s and for `data.params`, over the fleet's own.
        refresh: Pull again, however fresh the snapshots are.
        force: Train again, although nothing has changed.
        priority: A batch with a higher number gets lanes first.
        predict_to: After training, write forecasts to this folder, URL or "snowflake:DB.SCHEMA.TABLE".
        no_promote: Train, but change neither what serves nor when sweeps are due.
        accept: Go on with what would otherwise be refused, such as replacing the forecasts of an earlier date.
        finish_by: End by this time, such as "06:00" or "90m". Forecasts come first, and sweeps get the rest.

    Raises:
        SweepfleetError: For bad input, or after the batch if a subset failed. Then its `result` has every subset.
    """
    from sweepfleet.orchestrator.batch.spec import Request

    request = Request(subsets, params=params or {}, refresh=refresh, force=force, priority=priority)
    request = replace(request, predict_to=_as_text(predict_to), no_promote=no_promote, accept=accept)
    return cast("BatchResult", _run(fleet, request, finish_by))


def predict(
    fleet: FleetReference,
    *,
    to: str | os.PathLike[str],
    subsets: Sequence[Mapping[str, Any]] | None = None,
    params: Mapping[str, Any] | None = None,
    refresh: bool = False,
    priority: int = 0,
    accept: bool = False,
) -> "PredictResult":
    """Write each subset's forecast from the model that serves it. The other arguments are those of `run`.

    Args:
        to: A folder or URL for a Parquet data set, or "snowflake:DB.SCHEMA.TABLE".

    Raises:
        SweepfleetError: For bad input, or after the batch if a subset failed or has no model. See its `result`.
    """
    from sweepfleet.orchestrator.batch.spec import Request

    request = Request(subsets, None, params or {}, refresh, priority=priority, predict_to=_as_text(to), trains=False)
    return cast("PredictResult", _run(fleet, replace(request, accept=accept)))


def backtest(
    fleet: FleetReference,
    *,
    start: date | str,
    end: date | str,
    every: str | timedelta = "1d",
    against: FleetReference | Sequence[FleetReference] = (),
    params: Mapping[str, Any] | None = None,
    by: str = "subset",
    force: bool = False,
    accept: bool = False,
) -> "Accuracy":
    """Play past nights with the fleet's own policy, and score their forecasts. Running it again does what is left.

    Args:
        start: The first night's `run_date`.
        end: The last night's, at the latest.
        every: The time from one night to the next, in whole days.
        against: Other fleets, which are played too and compared with.
        by: What each group of the result is: "subset", "horizon", "run_date" or "model".
        force: Play every night again, although nothing has changed.
        accept: Run every night as `run` does with `accept`.

    Raises:
        SweepfleetError: For bad input, or at the end if a night had failures. Then its `result` has the figures.
    """
    from sweepfleet.display.backtest import NightWatcher
    from sweepfleet.orchestrator import backtest
    from sweepfleet.orchestrator.fleet.project import load_project

    rivals = [against] if isinstance(against, Fleet | str | os.PathLike) else against or ()
    request = backtest.BacktestRequest(start, end, every, params or {}, by, force, accept)
    return backtest.backtest([partial(load_project, each) for each in (fleet, *rivals)], request, NightWatcher())


def promote(
    fleet: FleetReference,
    *,
    subset: Mapping[str, Any],
    model: str | None = None,
    pin: bool | None = None,
    store: str | os.PathLike[str] | None = None,
) -> "Change":
    """Make one of a subset's models serve.

    Args:
        fleet: A Fleet, its file or its name.
        model: A model's id. By default, the newest.
        pin: True keeps any batch from replacing the model. False takes the pin off and, with no `model`, does no more.
        store: The store's folder or URL. By default, the settings name it.
    """
    from sweepfleet.orchestrator.journal import serving
    from sweepfleet.orchestrator.results.results import find_outcome, records_of

    records = records_of(fleet, store)
    return serving.promote(records, find_outcome(records, subset)[0], model, pin=pin)


def rollback(
    fleet: FleetReference,
    *,
    subset: Mapping[str, Any] | None = None,
    batch: str | None = None,
    store: str | os.PathLike[str] | None = None,
) -> "Rollback":
    """Go back to the model that served before, for one subset or for all that one batch promoted.

    The result's `forecasts` are those that came from the withdrawn models. They stay until you predict again.
    """
    from sweepfleet.orchestrator.journal import serving
    from sweepfleet.orchestrator.results.results import find_outcome, records_of

    if (subset is None) == (batch is None):
        raise SweepfleetError("Say what to roll back: either one subset, or one batch. `status` lists the batches.")
    records = records_of(fleet, store)
    if subset is None:
        return serving.rollback_batch(records, str(batch))
    return serving.rollback_subset(records, find_outcome(records, subset)[0])


def _as_text(target: str | os.PathLike[str] | None) -> str | None:
    return os.fspath(target) if isinstance(target, os.PathLike) else target


def _run(fleet: FleetReference, request: "Request", finish_by: str | timedelta | None = None) -> "Result":
    now = time.time()
    from sweepfleet.base.overrides import steady_environment
    from sweepfleet.display.progress import showing
    from sweepfleet.orchestrator.batch.finish_by import deadline_of
    from sweepfleet.orchestrator.fleet.project import load_project
    from sweepfleet.orchestrator.launch import launched

    request = replace(request, finish_by=deadline_of(finish_by, now=now))
    # Only a program that has imported Prefect can be in a flow run, and any other should not wait for that import.
    if "prefect" in sys.modules:
        from sweepfleet.flows.run_date import as_deployed

        request = as_deployed(request, finish_by, now=now)
    with launched(load_project(fleet), request) as batch, showing(batch.state):
        with steady_environment:
            from sweepfleet.flows.following import follow_to_end

        return follow_to_end(batch)
