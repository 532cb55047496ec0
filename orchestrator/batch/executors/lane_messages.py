"""Turns a fleet into what its lanes are started with, and a subset into the visit that a lane is sent."""

from dataclasses import replace

from sweepfleet.base.units import parse_duration
from sweepfleet.base.values import key_of
from sweepfleet.orchestrator.batch.loop.work import Work
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.fleet.definition import prepare_limit
from sweepfleet.orchestrator.lanes import shipping
from sweepfleet.orchestrator.lanes.messages import LaneConfig, SweepSettings, Visit
from sweepfleet.orchestrator.policy.stored import NIGHTLY_PARTS


def lane_config(spec: BatchSpec, batch: str, *, same_machine: bool) -> LaneConfig:
    fleet, project = spec.fleet, spec.project
    tuning = {name: getattr(fleet, name) for name in ("search", "scheduler", "stop", "callbacks")}
    tuning["space"] = spec.space
    names = ["train", "prepare", "evaluate", "promote"] if spec.request.trains else []
    names += ["predict", "fallback"] if spec.target else []
    functions = {name: getattr(fleet, name) for name in names if callable(getattr(fleet, name))}
    functions |= {"checks": fleet.checks} if fleet.checks.custom else {}
    sweep = SweepSettings(
        fleet.name,
        fleet.metric,
        fleet.mode,
        fleet.trials,
        fleet.patience,
        trial_timeout=None if fleet.trial_timeout is None else parse_duration(fleet.trial_timeout, "trial_timeout"),
        checkpoint_every=parse_duration(fleet.checkpoint_every, "checkpoint_every"),
        run_date=spec.date.day,
    )
    return LaneConfig(
        batch=batch,
        store=spec.store,
        models_folder=spec.records.models_folder,
        logs_folder=f"{spec.records.logs_folder}/{batch}",
        policy=spec.policy,
        sweep=sweep,
        space=spec.space.describe(),
        node_dir=spec.settings.cluster.node_dir,
        node_cache=spec.settings.limits.node_cache,
        runtime_env=spec.settings.cluster.runtime_env,
        code=shipping.Code.of(project, spec.identity.sources, same_machine=same_machine),
        for_runner=shipping.dump(tuning, project, "The space, the searcher, the scheduler or a callback"),
        for_hosts=shipping.dump(functions, project, " or ".join(f"`{name}`" for name in functions)),
        prepare_timeout=prepare_limit(fleet),
        forced_by=batch if spec.request.force else None,
    )


def visit_of(spec: BatchSpec, work: Work) -> Visit:
    subset, found = work.subset, None if work.forecast else work.to_forecast
    visit = Visit(work.position, subset, spec.params_of(subset), work.training, to_forecast=found, own=work.own)
    visit = replace(visit, until=work.until, forecast_by=work.first_pass and work.first_pass.model)
    # In a batch that trains, the custom check is given only the rows of `query`.
    has_its_rows = work.training or not (spec.request.trains and spec.fleet.predict_query)
    if spec.fleet.checks.custom and not work.is_checked and has_its_rows:
        visit = replace(visit, to_check=work.rows)
    if work.training is None:
        return visit
    return replace(visit, prepared=prepared_key(spec, work), seed=spec.seed(subset, work.rows.snapshot))


def prepared_key(spec: BatchSpec, work: Work) -> str | None:
    if not (spec.fleet.prepare and work.training):
        return None
    key, parts = spec.identity.prepared_key(work.subset.id, work.rows.digest), spec.identity.parts
    params = [parts[name] for name in ("params", NIGHTLY_PARTS[1]) if name in parts]
    return key_of(key, params) if params else key
