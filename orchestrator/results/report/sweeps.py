"""The sweep behind each subset's winner: what tuning gained, and as many of its trials as the file has room for."""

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
from sweepfleet.orchestrator.results.status import SubsetStatus

# The cells of all the tables of trials. Each takes two or three bytes of the file.
MOST_CELLS = 2_000_000

_FEWEST_TRIALS = 3
_LONGEST_TRIAL_ERROR = 200


@dataclass(frozen=True)
class SweepSummary:
    """`point` is the winner's. The gains are shares of what they are over, and above zero is better in either mode."""

    winner: WinnerRecord | None
    point: dict[str, Any] | None
    gain_over_first: float | None
    gain_over_median: float | None


@dataclass(frozen=True)
class TrialTable:
    """JSON for panel.js. Trials are most of the file, so each is a bare list, without what all of them share."""

    parameters: list[str]
    trials: list[list[Any]]
    best: int | None
    left_out: int


def read_sweeps(
    records: FleetRecords, subsets: Sequence[SubsetStatus], damaged: list[DamagedRecordError]
) -> Iterator[tuple[SweepSummary, TrialTable | None, TrialTable | None]]:
    """Give each subset's sweep, its trials, and the trials of a later sweep in which all failed."""
    behind = trials_behind(records, [each.winner.sweep for each in subsets if each.winner], damaged)
    for each in subsets:
        trials, failed = next(behind) if each.winner else [], _failed_trials(each, records.store, damaged)
        mode, cells = each.winner.mode if each.winner else "min", MOST_CELLS // len(subsets) // (1 + bool(failed))
        yield _sweep(each.winner, trials, mode), _table(trials, mode, cells), _table(failed, mode, cells)


def short(value: Any, *, digits: int) -> Any:
    """Round a float, since its last digits would be most of its size in the file. It keeps its whole part."""
    if isinstance(value, float):
        return round(value) if 10**digits <= abs(value) < 1e12 else float(f"{value:.{digits}g}")
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict | bool) else value


def _failed_trials(status: SubsetStatus, store: Store, damaged: list[DamagedRecordError]) -> list[Trial]:
    if not (status.error and status.error.attempt):
        return []
    try:
        result = Attempt(store, status.error.attempt).result()
    except DamagedRecordError as error:
        damaged.append(error)
        return []
    return result.trials if result else []


def _sweep(winner: WinnerRecord | None, trials: list[Trial], mode: Mode) -> SweepSummary:
    """A refit's score is on other rows than its sweep's, so gains are taken within the sweep."""
    scores = [badness(trial.score, mode) for trial in trials if trial.score is not None]
    if (best := best_trial(trials, mode)) is None:
        return SweepSummary(winner, None, None, None)
    if len(scores) == 1:
        return SweepSummary(winner, best.point, None, None)
    first, median = (
        (each - min(scores)) / abs(each) if each else None for each in (scores[0], statistics.median(scores))
    )
    return SweepSummary(winner, best.point, first, median)


def _table(trials: list[Trial], mode: Mode, cells: int) -> TrialTable | None:
    if not trials:
        return None
    configs = {trial.number: dict(flatten(trial.config)) for trial in trials}
    first, names = configs[trials[0].number], dict.fromkeys(name for config in configs.values() for name in config)
    varied = [name for name in names if any(config.get(name) != first.get(name) for config in configs.values())]
    ranked = sorted(trials, key=lambda trial: (trial.score is None, badness(trial.score or 0, mode), trial.number))
    kept = ranked[: max(_FEWEST_TRIALS, cells // (5 + len(varied)))]
    rows = [
        [
            trial.number,
            short(trial.score, digits=5),
            round(trial.ended - trial.started, 2),
            trial.origin,
            trial.error and trial.error.summary[:_LONGEST_TRIAL_ERROR],
            *(short(configs[trial.number].get(name), digits=3) for name in varied),
        ]
        for trial in sorted(kept, key=lambda trial: trial.number)
    ]
    return TrialTable(varied, rows, None if kept[0].score is None else kept[0].number, len(trials) - len(kept))
