"""One call of a fleet's function in this process, where a debugger works. Nothing but snapshots is stored."""

import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, chdir
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.cache.data import Data, Staged
from sweepfleet.cache.model import Model
from sweepfleet.cache.node_cache import NodeCache, node_folder
from sweepfleet.orchestrator import search
from sweepfleet.orchestrator.batch.executors.rows import RowsFinder
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.fleet.configs import decode
from sweepfleet.orchestrator.fleet.definition import Fleet
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.models import WinnerRecord
from sweepfleet.orchestrator.journal.stored_models import fetch_model
from sweepfleet.orchestrator.lanes.evaluation import score_with
from sweepfleet.orchestrator.lanes.faults import classify
from sweepfleet.orchestrator.lanes.forecast import forecast_with
from sweepfleet.orchestrator.lanes.recorder import NO_FINAL_MODEL
from sweepfleet.orchestrator.lanes.scoring import NO_MODEL, BestScores
from sweepfleet.orchestrator.lanes.staging import on_this_node, prepare_here
from sweepfleet.orchestrator.policy.stored import ChosenRows
from sweepfleet.orchestrator.single_trial.in_process import TrialInProcess, TriedTrial, train_placement_here

__all__ = ["Call", "TriedTrial", "try_once"]


@dataclass(frozen=True)
class Call:
    """What to try. `config` goes over a sampled one or, with `best`, over the serving model's."""

    kind: Literal["trial", "final", "evaluate", "predict"] = "trial"
    config: Mapping[str, Any] | None = None
    best: bool = False


def try_once(
    spec: BatchSpec, call: Call, on_start: Callable[[TriedTrial], None], on_report: Callable[[dict[str, Any]], None]
) -> TriedTrial:
    """Use the first subset that has rows."""
    fleet, store = spec.fleet, spec.store
    if call.kind in ("evaluate", "predict") and getattr(fleet, call.kind) is None:
        raise SweepfleetError(f'"{fleet.name}" has no `{call.kind}`. Add {call.kind}=, a function of (model, data).')
    store.initialise()
    subset, rows = _first_with_rows(spec, predicts=call.kind == "predict")
    serving = _serving_model(spec, subset, call)
    config = _config(spec, call, serving)
    tried = TriedTrial(subset, rows.snapshot.rows, search.plain(config), warnings=list(spec.warnings))
    tried.model = serving.id if serving else None
    if serving and call.kind in spec.policy.unpaired(serving):
        tried.warnings.append(
            f"Both the training code and {call.kind} have changed since the model {serving.id} last ran, "
            f"so {call.kind} may misread it. A batch would not pair them."
        )
    on_start(tried)
    cache = NodeCache(node_folder(None) / "cache", spec.settings.limits.node_cache)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        files = on_this_node(store, cache, folder, subset, spec.params_of(subset), rows)
        staged, model = stack.enter_context(files), None
        if serving and call.kind != "trial":
            model = fetch_model(
                store, serving if call.kind == "predict" else serving.before_final_fit, folder / "model"
            )
        trains = call.kind in ("trial", "final")
        placement = train_placement_here(fleet, folder, stack) if trains and fleet.resources.workers_per_trial else None
        # As under Tune, a trial works in a folder of its own.
        stack.enter_context(chdir(folder))
        try:
            if trains:
                data = Data(replace(_prepare(fleet, staged, folder), final=model), placement)
                TrialInProcess(fleet, tried, on_report).run(config, data, folder)
                _judge(fleet, tried, model)
            elif call.kind == "evaluate":
                assert model is not None
                score = score_with(vars(fleet), model, Data(_prepare(fleet, staged, folder)))
                tried.scores = BestScores().after(score, fleet.mode, has_checkpoint=True)
            else:
                tried.forecast = forecast_with(vars(fleet), model, Data(staged))
        except (Exception, SystemExit) as error:
            tried.failure, tried.exception = classify(error), error
    return tried


def _first_with_rows(spec: BatchSpec, *, predicts: bool) -> tuple[Subset, ChosenRows]:
    snapshots = spec.snapshots_here()
    finder = RowsFinder(spec, snapshots, predicts=predicts)
    for subset in spec.list_subsets(lambda query, rows: snapshots.query(query, max_rows=rows)):
        if (rows := finder.at_hand(subset) or finder.obtain(subset)[0]).snapshot.rows:
            return subset, rows
    raise SweepfleetError(f"The query gives no rows for {subset.label}. Try another with --subset.")


def _serving_model(spec: BatchSpec, subset: Subset, call: Call) -> WinnerRecord | None:
    if call.kind == "trial" and not call.best:
        return None
    if (model := spec.records.serving_model(subset.id)) or (call.kind == "predict" and spec.fleet.fallback):
        return model
    raise SweepfleetError(f"No model serves {subset.label} yet. Train it first, with `sweepfleet run`.")


def _config(spec: BatchSpec, call: Call, serving: WinnerRecord | None) -> dict[str, Any]:
    if call.kind in ("evaluate", "predict"):
        return serving.config if serving else {}
    config = _as_sampled(spec, serving) if serving else spec.space.sample(spec.fleet.seed)
    return _overridden(config, call.config or {})


def _as_sampled(spec: BatchSpec, model: WinnerRecord) -> dict[str, Any]:
    """A stored config names what only a pickle could hold. Its point gives the objects themselves, as in a refit."""
    if model.basis and model.parts.get("space") == spec.identity.parts.get("space"):
        return spec.space.config(model.basis.point)
    return dict(model.config if model.exact_config is None else decode(model.exact_config))


def _overridden(config: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    config = dict(config)
    for name, value in given.items():
        if name not in config:
            fix = did_you_mean(name, map(str, config)) or f" It has: {', '.join(map(str, config))}."
            raise SweepfleetError(f'The space has no "{name}", which --config gives.{fix}')
        is_nested = isinstance(value, Mapping) and isinstance(config[name], dict)
        config[name] = _overridden(config[name], value) if is_nested else value
    return config


def _prepare(fleet: Fleet, staged: Staged, folder: Path) -> Staged:
    return prepare_here(staged, folder, vars(fleet)) if fleet.prepare else staged


def _judge(fleet: Fleet, tried: TriedTrial, held_out: Model | None) -> None:
    """A final fit needs no score, but must leave a model."""
    if held_out:
        tried.failure = None if tried.has_model else NO_FINAL_MODEL
    elif tried.scores.score is None:
        tried.failure = tried.reported.lack_of_score(fleet.metric)
    else:
        tried.warnings += tried.reported.unused_stop_keys(fleet.stop) + ([] if tried.has_model else [NO_MODEL])
