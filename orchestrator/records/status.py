"""Where a whole fleet stands: the subsets' outcomes, with what its recent batches say laid over them."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from pathlib import PurePosixPath
from typing import Literal

from sweepfleet.base.collector import collector_paused
from sweepfleet.base.values import Scalar
from sweepfleet.cache.backends import FileInfo
from sweepfleet.cache.store import DamagedRecordError
from sweepfleet.orchestrator.fleet.subsets import Subset, label_of
from sweepfleet.orchestrator.records.batches import (
    FINAL_STATES,
    SILENCE_SECONDS,
    STATES,
    BatchState,
    ForecastState,
    State,
)
from sweepfleet.orchestrator.records.damage import damage_warning
from sweepfleet.orchestrator.records.export import skip_reason
from sweepfleet.orchestrator.records.failures import Cause, by_cause
from sweepfleet.orchestrator.records.fleet_records import FleetRecords
from sweepfleet.orchestrator.records.models import (
    Failure,
    FleetSummary,
    Night,
    Serving,
    SubsetOutcome,
    Verdict,
    WinnerRecord,
)
from sweepfleet.orchestrator.records.nights import next_sweep
from sweepfleet.orchestrator.records.overview import (
    ForecastStage,
    forecast_counts,
    forecast_of,
    is_predicting,
    rows_written,
    seconds_left,
)
from sweepfleet.orchestrator.records.results import key_order

RECENT_BATCHES = 10

Phase = Literal["running", "finished", "cancelled", "stopped", "died"]

_LEFT_BECAUSE: Mapping[Phase, str] = {
    "finished": "its batch ended first",
    "cancelled": "its batch was cancelled",
    "stopped": "its batch stopped",
    "died": "its batch died",
}


@dataclass(frozen=True)
class BatchStatus:
    """Whether a batch still lives is asked once, so that all that is said of it agrees."""

    state: BatchState
    phase: Phase

    @classmethod
    def of(cls, state: BatchState) -> "BatchStatus":
        if state.ended is None:
            return cls(state, "running" if state.is_running else "died")
        if state.cancelled:
            return cls(state, "cancelled")
        return cls(state, "stopped" if state.error or state.stopped_early else "finished")

    @property
    def until(self) -> float:
        """When it ended, or was last heard of."""
        return self.state.ended or self.state.updated

    @property
    def error(self) -> str | None:
        return self.state.error or self.state.stopped_early

    @property
    def seconds_left(self) -> float | None:
        return seconds_left(self.state) if self.phase == "running" else None

    def shown(self, state: State) -> State:
        """What a dead batch had under way is under way no longer."""
        return state if self.phase == "running" or state in FINAL_STATES else "not_run"

    def counts(self) -> dict[State, int]:
        return _in_order(Counter(self.shown(each.state) for each in self.state.subsets))

    def forecasts(self) -> list[ForecastState]:
        is_over = self.phase != "running"
        return [forecast_of(each, is_over=is_over) for each in self.state.subsets] if self.state.to else []


@dataclass(frozen=True)
class LastForecast:
    """What became of a subset's last forecast for one target."""

    batch: BatchStatus
    made: ForecastState

    @property
    def to(self) -> str:
        return str(self.batch.state.to)

    @property
    def reason(self) -> str | None:
        if self.made.state == "not_run":
            return _LEFT_BECAUSE.get(self.batch.phase)
        return self.made.reason or (self.batch.state.waiting_for if self.made.state == "waiting" else None)


@dataclass(frozen=True)
class SubsetStatus:
    subset: dict[str, Scalar]
    state: State
    batch: str
    trials: int
    reason: str | None = None
    outcome: SubsetOutcome | None = None
    trials_wanted: int = 0
    listed: bool = True
    next_sweep: date | None = None
    forecasts: Sequence[LastForecast] = ()

    @cached_property
    def label(self) -> str:
        return label_of(self.subset)

    @property
    def winner(self) -> WinnerRecord | None:
        return self.outcome.winner if self.outcome else None

    @cached_property
    def serving(self) -> Serving | None:
        return self.outcome.serving if self.outcome else None

    @property
    def pinned(self) -> bool:
        return self.serving is not None and self.serving.pinned

    @property
    def held_back(self) -> Verdict | None:
        return self.outcome.held_back if self.outcome else None

    @property
    def backtest(self) -> WinnerRecord | None:
        return self.outcome.backtest if self.outcome else None

    @property
    def stale(self) -> bool:
        return self.outcome is not None and self.outcome.stale

    @property
    def nights(self) -> Sequence[Night]:
        return self.outcome.nights if self.outcome else ()

    @property
    def failed_trials(self) -> int | None:
        return self.winner.failed_trials if self.winner else None

    @property
    def error(self) -> Failure | None:
        return self.outcome.error if self.outcome and self.state == "failed" else None


@dataclass(frozen=True)
class TargetStatus:
    """The last forecasts that were meant for one target."""

    to: str
    forecasts: list[tuple[SubsetStatus, LastForecast]]

    @property
    def batch(self) -> BatchStatus:
        return max((last.batch for _, last in self.forecasts), key=lambda batch: batch.state.id)

    @property
    def rows(self) -> int:
        return rows_written(last.made for _, last in self.forecasts)

    def counts(self) -> dict[ForecastStage, int]:
        return forecast_counts(last.made for _, last in self.forecasts)

    @cached_property
    def causes(self) -> list[Cause]:
        return by_cause((each.subset, last.made.error) for each, last in self.forecasts if last.made.error)


@dataclass(frozen=True)
class FleetStatus:
    """`batches` are the recent ones, newest first."""

    fleet: str
    batches: list[BatchStatus]
    subsets: list[SubsetStatus]
    damage: list[str] = field(default_factory=list)

    @property
    def is_running(self) -> bool:
        return any(batch.phase == "running" for batch in self.batches)

    def counts(self) -> dict[State, int]:
        return _in_order(Counter(each.state for each in self.subsets))

    def causes(self) -> list[Cause]:
        return by_cause((each.subset, each.error) for each in self.subsets if each.error)

    @cached_property
    def targets(self) -> list[TargetStatus]:
        """The one that was last predicted to comes first."""
        found = defaultdict(list)
        for each in self.subsets:
            for last in each.forecasts:
                found[last.to].append((each, last))
        targets = (TargetStatus(to, forecasts) for to, forecasts in found.items())
        return sorted(targets, key=lambda target: target.batch.state.id, reverse=True)

    def serving_counts(self) -> dict[str, int]:
        """A subset is served by its `latest` winner, by another since that is `held_back`, or by `none`."""
        found = Counter(
            "held_back" if each.held_back else "latest" if each.serving else "none" for each in self.subsets
        )
        counts = {name: found[name] for name in ("latest", "held_back", "none")}
        return counts | {"pinned": sum(each.pinned for each in self.subsets)}

    def held_back(self) -> list[SubsetStatus]:
        """Those whose `evaluate` or `promote` raised come first, and then those that lost by most."""

        def urgency(verdict: Verdict) -> tuple[bool, float]:
            new, old = verdict.score or 0, verdict.rival_score or 0
            return verdict.error is None, -abs(new - old) / (abs(old) or 1) if verdict.evaluated else 0

        held = [(urgency(each.held_back), each) for each in self.subsets if each.held_back]
        return [each for _, each in sorted(held, key=lambda entry: entry[0])]

    def trial_causes(self) -> list[tuple[int, Cause]]:
        """Why trials failed in subsets that still got a winner, and how many."""
        won = [(each, each.winner) for each in self.subsets if each.winner and each.failed_trials and not each.stale]
        counts = {each.label: winner.failed_trials for each, winner in won}
        causes = by_cause((each.subset, Failure.of("", winner.trial_error or "")) for each, winner in won)
        return [(sum(counts[label_of(subset)] for subset, _ in cause.subsets), cause) for cause in causes]

    def warnings(self) -> list[str]:
        own = (batch for batch in self.current_batches() if not batch.state.no_promote)
        told = (warning for batch in own for warning in batch.state.warnings)
        return list(dict.fromkeys([*self.damage, *told]))

    def current_batches(self) -> list[BatchStatus]:
        """The newest, the newest that trains, those that run, and those that had the last word on some subset."""
        own = [batch for batch in self.batches if not batch.state.no_promote]
        newest = [*self.batches[:1], *own[:1], *[batch for batch in own if batch.state.trains][:1]]
        speaking = {each.batch for each in self.subsets} | {batch.state.id for batch in newest}
        speaking |= {last.batch.state.id for each in self.subsets for last in each.forecasts}
        return [batch for batch in self.batches if batch.phase == "running" or batch.state.id in speaking]


class StatusReader:
    """Reads one small file per subset and a few batches. Asked again, it reads only what has changed."""

    def __init__(self, records: FleetRecords) -> None:
        self._records = records
        self._ended: dict[str, BatchState] = {}

    @collector_paused()
    def read(self) -> FleetStatus:
        # An outcome is written before its batch tells of it. In this order, no batch tells of one that is missing.
        records, damaged = self._records, list[DamagedRecordError]()
        batches = [BatchStatus.of(state) for state in self._read_batches(damaged)]
        subsets = _combine(
            records.outcomes(), [each for each in batches if not each.state.no_promote], records.summary()
        )
        return FleetStatus(records.fleet, batches, subsets, [damage_warning(records.store, each) for each in damaged])

    def _read_batches(self, damaged: list[DamagedRecordError]) -> list[BatchState]:
        folder = f"{self._records.folder}/batches"
        names = [name for name in self._records.store.names(folder) if name.endswith(".json")]
        recent = [f"{folder}/{name}" for name in reversed(names[-RECENT_BATCHES:])]
        # A long batch may still run when many short ones have come and gone.
        marks = (file for file in self._listed("running") if file.modified > time.time() - 2 * SILENCE_SECONDS)
        lively = [f"{folder}/{PurePosixPath(file.path).name}" for file in marks]
        if len(names) > RECENT_BATCHES:
            last = {f"{self._records.last_batch(kind)}.json" for kind in ("training", "forecasts")}
            recent += [f"{folder}/{name}" for name in names[:-RECENT_BATCHES] if name in last]
        paths = sorted({*recent, *lively}, reverse=True)
        unread = [path for path in paths if path not in self._ended]
        found = self._ended | self._records.store.read_all(unread, BatchState, damaged)
        states = {path: found[path] for path in paths if path in found}
        self._ended = {path: state for path, state in states.items() if state.ended}
        return [state for path, state in states.items() if path in recent or not state.ended]

    def _listed(self, folder: str) -> list[FileInfo]:
        files = self._records.store.walk(f"{self._records.folder}/{folder}")
        return [file for file in files if file.path.endswith(".json")]


def _combine(
    outcomes: Mapping[str, SubsetOutcome], batches: list[BatchStatus], summary: FleetSummary
) -> list[SubsetStatus]:
    subsets = {key: _at_rest(outcome) for key, outcome in outcomes.items() if outcome.status != "not_run"}
    id_of = _remembered_ids()
    for batch in (each for each in reversed(batches) if each.state.trains):
        for entry in batch.state.subsets:
            key, state = id_of(entry.subset), batch.shown(entry.state)
            known = subsets.get(key)
            if known and not _overrules(batch.state, state, known):
                continue
            reason = _LEFT_BECAUSE.get(batch.phase) if state == "not_run" else batch.state.why_waiting(entry)
            outcome = known.outcome if known else None
            wanted = batch.state.trials_wanted(entry)
            subsets[key] = SubsetStatus(entry.subset, state, batch.state.id, entry.trials, reason, outcome, wanted)
    forecasts: dict[str, dict[str | None, LastForecast]] = defaultdict(dict)
    trained = set(subsets)
    for batch in reversed(batches):
        # While a batch trains, the forecasts of the one before it are still the news.
        if not batch.state.to or (batch.phase == "running" and not is_predicting(batch.state)):
            continue
        for entry, made in zip(batch.state.subsets, batch.forecasts(), strict=True):
            key, last = id_of(entry.subset), LastForecast(batch, made)
            if key not in trained:
                subsets[key] = SubsetStatus(entry.subset, "not_run", batch.state.id, 0, "it has never been trained")
            if (earlier := forecasts[key].get(batch.state.to)) is None or _replaces(last, earlier):
                forecasts[key][batch.state.to] = last
    described = (_described(key, each, summary, [*forecasts[key].values()]) for key, each in subsets.items())
    return sorted(described, key=lambda each: key_order(each.subset))


def _remembered_ids() -> Callable[[dict[str, Scalar]], str]:
    """Every recent batch lists much the same subsets, and an id is a digest."""
    known: dict[str, str] = {}
    return lambda subset: known.get(text := repr(subset)) or known.setdefault(text, Subset(subset).id)


def _replaces(last: LastForecast, earlier: LastForecast) -> bool:
    """A failure stays in sight until its own rows, or a later day's, have been tried again."""
    if not earlier.made.has_ended:
        return not last.made.has_ended
    new, old = last.batch.state.params, earlier.batch.state.params
    covers = new == old or str(new.get("run_date")) > str(old.get("run_date"))
    if last.made.state == "kept":
        # It changed no row.
        return covers and not earlier.made.has_failed
    if not earlier.made.has_failed:
        return True
    is_undated = "run_date" not in new or "run_date" not in old
    return last.made.has_failed or (last.made.has_ended and last.made.state != "not_run" and (covers or is_undated))


def _described(key: str, status: SubsetStatus, summary: FleetSummary, forecasts: list[LastForecast]) -> SubsetStatus:
    winner, days, listed = status.winner, summary.retune_days, summary.lists(key)
    due = next_sweep(key, winner.swept_on, days) if winner and days and listed else None
    return replace(status, listed=listed, next_sweep=due, forecasts=forecasts)


def _at_rest(outcome: SubsetOutcome) -> SubsetStatus:
    trials = outcome.winner.trials if outcome.winner and not outcome.stale else 0
    return SubsetStatus(outcome.subset, outcome.status, outcome.batch, trials, skip_reason(outcome), outcome)


def _overrules(batch: BatchState, state: State, known: SubsetStatus) -> bool:
    """Say whether a batch's word on a subset counts for more than its outcome and the batches begun before."""
    if state not in FINAL_STATES:
        # Of two batches that want one subset, the one that has got further tells what happens to it.
        return known.state in FINAL_STATES or STATES.index(state) >= STATES.index(known.state)
    if known.state not in FINAL_STATES:
        return False
    outcome = known.outcome
    if outcome is None:
        return True
    is_news = outcome.time < batch.started or (outcome.batch == batch.id and state != "not_run")
    if state == "not_run":
        # A failure stays in sight until a sweep has mended it.
        return is_news and outcome.status != "failed"
    return is_news and outcome.status == ("done" if state == "unchanged" else state)


def _in_order(found: Mapping[State, int]) -> dict[State, int]:
    return {state: found[state] for state in STATES if state in found}
