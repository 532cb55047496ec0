"""Each subset with the sweep behind its winner: a row of the report's table, and what that row opens."""

import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sweepfleet.cache.store import DamagedRecordError, Store
from sweepfleet.orchestrator.journal.attempts import Attempt
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.journal.models import Mode, Trial, WinnerRecord, badness, best_trial
from sweepfleet.orchestrator.results.export import flatten, trials_behind
from sweepfleet.orchestrator.results.report.serving import serving_facts
from sweepfleet.orchestrator.results.status import SubsetStatus

_LONGEST_TRIAL_ERROR = 200


@dataclass(frozen=True)
class SweepView:
    """`point` is the winner's, and `row` is JSON for subsets.js. The gains are shares of what they are over."""

    status: SubsetStatus
    point: dict[str, Any] | None
    trials: int
    gain_over_first: float | None
    gain_over_median: float | None
    change: float | None
    row: dict[str, Any]


def read_sweeps(
    records: FleetRecords, subsets: Sequence[SubsetStatus], damaged: list[DamagedRecordError]
) -> Iterator[SweepView]:
    trials = trials_behind(records, [each.winner.sweep for each in subsets if each.winner], damaged)
    for each in subsets:
        failed = _failed_trials(each, records.store, damaged)
        yield _sweep(each, next(trials) if each.winner else [], failed, records.store)


def _failed_trials(status: SubsetStatus, store: Store, damaged: list[DamagedRecordError]) -> list[Trial]:
    if not (status.error and status.error.attempt):
        return []
    try:
        result = Attempt(store, status.error.attempt).result()
    except DamagedRecordError as error:
        damaged.append(error)
        return []
    return result.trials if result else []


def _sweep(status: SubsetStatus, trials: list[Trial], failed: list[Trial], store: Store) -> SweepView:
    winner, error = status.winner, status.error
    scores = [trial.score for trial in trials if trial.score is not None]
    first, median = (scores[0], statistics.median(scores)) if scores else (None, None)
    previous = status.outcome.previous_score if status.outcome else None
    # A refit's score is on other rows than its sweep's, so gains are taken within the sweep.
    mode = winner.mode if winner else "min"
    best = best_trial(trials, mode)
    over_first, over_median = (_gain(best.score if best else None, other, mode) for other in (first, median))
    change = _gain(winner.score if winner else None, previous, mode)
    row = {
        "label": status.label,
        "state": status.state,
        "stale": status.stale,
        "reason": status.reason,
        "error": error and error.summary,
        "log": store.locate(error.log) if error and error.log else None,
        "previous": previous,
        "change": change,
        "gain": over_first,
        "winner": winner and _winner(winner, store),
        "bestTrial": best and best.number,
        "listed": status.listed,
        "nights": [[str(each.run_date), _short(each.score, digits=7), each.work] for each in status.nights],
        "nextSweep": status.next_sweep and str(status.next_sweep),
        "failedSweep": _trials(failed) if failed else None,
        **_trials(trials),
        **serving_facts(status, store),
    }
    return SweepView(status, best.point if best else None, len(trials), over_first, over_median, change, row)


def _gain(score: float | None, other: float | None, mode: Mode) -> float | None:
    """How much better a score is than another. Above zero is better in either mode."""
    if score is None or not other:
        return None
    return (badness(other, mode) - badness(score, mode)) / abs(other)


def _winner(winner: WinnerRecord, store: Store) -> dict[str, Any]:
    return {
        **winner.model_dump(include={"metric", "mode", "score", "trial", "batch", "rows", "work", "metrics", "params"}),
        "id": winner.id,
        "sweptOn": str(winner.swept_on),
        "seconds": round(winner.trial_seconds, 2),
        "config": json.dumps(winner.config, ensure_ascii=False),
        "snapshot": winner.parts["rows"][:8],
        "code": winner.code[:8],
        "checkpoint": winner.checkpoint and store.locate(winner.checkpoint.location),
    }


def _trials(trials: list[Trial]) -> dict[str, Any]:
    """Trials are most of the file, so each is a bare list, without what all of them share."""
    configs = [dict(flatten(trial.config)) for trial in trials]
    names = dict.fromkeys(name for config in configs for name in config)
    varied = [name for name in names if any(config.get(name) != configs[0].get(name) for config in configs)]
    return {
        "parameters": varied,
        "trials": [
            [
                trial.number,
                _short(trial.score, digits=7),
                round(trial.ended - trial.started, 2),
                trial.origin,
                trial.error and trial.error.summary[:_LONGEST_TRIAL_ERROR],
                *(_short(config.get(name), digits=4) for name in varied),
            ]
            for trial, config in zip(trials, configs, strict=True)
        ],
    }


def _short(value: Any, *, digits: int) -> Any:
    if isinstance(value, float):
        return float(f"{value:.{digits}g}")
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict | bool) else value
