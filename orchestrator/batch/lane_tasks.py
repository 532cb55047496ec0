"""Turns a fleet into what its lanes are started with, and a decision into the task that a lane is sent."""

import time
from dataclasses import replace

from sweepfleet.base.units import parse_duration
from sweepfleet.base.values import key_of, to_json
from sweepfleet.orchestrator.batch.history import SweepHistory
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.batch.work import Work
from sweepfleet.orchestrator.fleet.definition import prepare_limit
from sweepfleet.orchestrator.lanes import shipping
from sweepfleet.orchestrator.lanes.evaluation import EvaluationTask, Rule
from sweepfleet.orchestrator.lanes.faults import Shortage
from sweepfleet.orchestrator.lanes.forecast import ForecastTask
from sweepfleet.orchestrator.lanes.messages import LaneConfig, StoredRows, SweepSettings
from sweepfleet.orchestrator.lanes.sweep import SweepTask
from sweepfleet.orchestrator.policy.stored import NIGHTLY_PARTS
from sweepfleet.orchestrator.records.attempts import Attempt
from sweepfleet.orchestrator.records.models import Opening, StoredProposal


def lane_config(spec: BatchSpec, batch: str, *, same_machine: bool) -> LaneConfig:
    fleet, project = spec.fleet, spec.project
    tuning = {name: getattr(fleet, name) for name in ("search", "scheduler", "stop", "callbacks")}
    tuning["space"] = spec.space
    names = ["train", "prepare", "evaluate", "promote"] if spec.request.trains else []
    names += ["predict", "fallback"] if spec.target else []
    functions = {name: getattr(fleet, name) for name in names if callable(getattr(fleet, name))}
    return LaneConfig(
        batch=batch,
        store=spec.store,
        node_dir=spec.settings.cluster.node_dir,
        node_cache=spec.settings.limits.node_cache,
        runtime_env=spec.settings.cluster.runtime_env,
        code=shipping.Code.of(project, spec.identity.sources, same_machine=same_machine),
        for_driver=shipping.dump(tuning, project, "The space, the searcher, the scheduler or a callback"),
        for_hosts=shipping.dump(functions, project, " or ".join(f"`{name}`" for name in functions)),
        prepare_timeout=prepare_limit(fleet),
        forced_by=batch if spec.request.force else None,
    )


def stored_rows(spec: BatchSpec, work: Work) -> StoredRows:
    subset, rows, parts = work.subset, work.rows, spec.identity.parts
    key = spec.identity.prepared_key(subset.id, rows.digest)
    if params := [parts[name] for name in ("params", NIGHTLY_PARTS[1]) if name in parts]:
        key = key_of(key, params)
    is_prepared = spec.fleet.prepare and not work.predicts
    return StoredRows(subset.values, rows.snapshot, key if is_prepared else None, spec.params_of(subset), rows.tables)


def evaluation_task(spec: BatchSpec, work: Work, can_grow: frozenset[Shortage]) -> EvaluationTask:
    fleet, run, serving = spec.fleet, work.run, work.found.serving
    assert run is not None
    assert run.model is not None
    assert serving is not None
    rule = Rule(fleet.mode, fleet.tolerance, evaluates=fleet.evaluate is not None, asks=callable(fleet.promote))
    return EvaluationTask(stored_rows(spec, work), Attempt(spec.store, run.attempt), can_grow, run.model, serving, rule)


def forecast_task(spec: BatchSpec, work: Work, can_grow: frozenset[Shortage]) -> ForecastTask:
    """The model is looked up again, since the subset may have waited through a rollback."""
    assert work.to_forecast is not None
    records, subset = spec.records, work.subset.id
    model = records.serving_model(subset) or work.to_forecast.model
    return ForecastTask(stored_rows(spec, work), Attempt(spec.store, records.forecast_folder(subset)), can_grow, model)


def opened_task(
    spec: BatchSpec, batch: str, history: SweepHistory, work: Work, can_grow: frozenset[Shortage]
) -> SweepTask:
    """Open the attempt. A refit and a final fit are sweeps of one given trial, so they resume in the same way."""
    fleet, subset, run, stored = spec.fleet, work.subset, work.run, work.found
    assert run is not None
    attempt, basis = Attempt(spec.store, run.attempt), run.model.basis if run.model else stored.basis
    given = [StoredProposal(point=basis.point, origin=run.task)] if basis and run.task != "sweep" else None
    opening = attempt.opening() or attempt.open(
        Opening(
            subset=subset.json,
            metric=fleet.metric,
            mode=fleet.mode,
            parts=dict(stored.parts),
            space=spec.space.describe(),
            starts=given or history.starts(subset, seed=spec.seed(subset, stored.rows.snapshot)),
            batch=batch,
            time=time.time(),
        )
    )
    settings = SweepSettings(
        fleet.name,
        fleet.metric,
        fleet.mode,
        fleet.trials,
        fleet.patience,
        trial_timeout=None if fleet.trial_timeout is None else parse_duration(fleet.trial_timeout, "trial_timeout"),
        checkpoint_every=parse_duration(fleet.checkpoint_every, "checkpoint_every"),
        params={name: to_json(value) for name, value in spec.params_of(subset).items()},
        run_date=spec.params.run_date,
    )
    if given:
        settings = replace(settings, trials=1, patience=None, searches=False, held_out=run.model)
    seed = spec.seed(subset, stored.rows.snapshot)
    return SweepTask(stored_rows(spec, work), attempt, can_grow, subset.label, settings, opening.starts, seed)
