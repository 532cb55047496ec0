"""Where a whole fleet stands: the subsets' outcomes, with what its recent batches say laid over them.

Subsets are counted and ranked by columns. One is read in full only if it is asked for, which a terminal does for few.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from sweepfleet.base.collector import collector_paused
from sweepfleet.base.values import Scalar
from sweepfleet.cache.store import DamagedRecordError
from sweepfleet.orchestrator.accuracy.ledger import Ledger, Standing
from sweepfleet.orchestrator.fleet.subsets import label_of
from sweepfleet.orchestrator.journal.batches import STATES, ForecastState, State
from sweepfleet.orchestrator.journal.damage import damage_warning
from sweepfleet.orchestrator.journal.entry_tables import Entry, facts_table
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.journal.models import (
    Failure,
    FleetSummary,
    Night,
    Serving,
    SubsetOutcome,
    Verdict,
    WinnerRecord,
)
from sweepfleet.orchestrator.journal.nights import next_sweep
from sweepfleet.orchestrator.journal.objections import Objection
from sweepfleet.orchestrator.journal.saved_batches import SavedBatch, latest_nights
from sweepfleet.orchestrator.results.export import skip_reason
from sweepfleet.orchestrator.results.failures import Cause, by_cause
from sweepfleet.orchestrator.results.night import NightSummary, last_night, night_of
from sweepfleet.orchestrator.results.overlay import (
    FIRST_FINAL,
    NONE,
    STAGES,
    BatchStatus,
    Column,
    LastWord,
    coded,
    lay_forecasts,
    lay_training,
    numbered,
    open_objections,
    tally,
)
from sweepfleet.orchestrator.results.overview import ForecastStage
from sweepfleet.orchestrator.results.results import key_order

RECENT_BATCHES = 10

# Sorting reads every subset. A larger fleet's examples come in the order in which they were first trained.
_MOST_TO_SORT = 300
_NEVER_TRAINED = "it has never been trained"

T = TypeVar("T")


class Lazy(Sequence[T]):
    """`make` of each of `items`, called only for those that are looked at."""

    def __init__(self, items: Sequence[Any], make: Callable[[Any], T]) -> None:
        self._items, self._make = items, make

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, at: Any) -> Any:
        return list(map(self._make, self._items[at])) if isinstance(at, slice) else self._make(self._items[at])


@dataclass(frozen=True)
class LastForecast:
    """What became of a subset's last forecast for one target."""

    batch: BatchStatus
    made: ForecastState

    @property
    def to(self) -> str:
        return str(self.batch.heading.to)

    @property
    def reason(self) -> str | None:
        return self.batch.reason(self.made.state, self.made.reason)


@dataclass(frozen=True)
class SubsetStatus:
    subset: dict[str, Scalar]
    state: State
    batch: str
    run_date: date
    """That of `batch` or, if that is no recent one, the day on which it gave the subset its state."""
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

    def forecast_to(self, target: str) -> LastForecast:
        return next(each for each in self.forecasts if each.to == target)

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


# Subsets by their state and the reason for it.
Groups = dict[tuple[str, str | None], Sequence[SubsetStatus]]


@dataclass(frozen=True)
class TargetStatus:
    """The last forecasts that were meant for one target."""

    to: str
    _fleet: "FleetStatus"
    _word: LastWord

    @cached_property
    def batch(self) -> BatchStatus:
        return self._fleet.batches[int(self._word.batches[self._word.batches != NONE].min())]

    @property
    def rows(self) -> int:
        return int(self._word.gather(self._fleet.batches, "forecast_rows", 0).sum())

    def counts(self) -> dict[ForecastStage, int]:
        return tally(self._word.states, STAGES)

    def unsettled(self) -> Groups:
        """Group the forecasts that are neither done nor have failed."""
        word, batches = self._word, self._fleet.batches
        wanted = ~np.isin(word.states, [NONE, STAGES.index("done")]) & ~word.gather(batches, "forecast_failed", False)
        return self._fleet.grouped(wanted, word, STAGES, word.gather(batches, "forecast_reason", None))

    def failed(self) -> Sequence[SubsetStatus]:
        return self._fleet.where(self._word.gather(self._fleet.batches, "forecast_failed", False))

    @cached_property
    def causes(self) -> list[Cause]:
        made = ((each.subset, each.forecast_to(self.to).made) for each in self.failed())
        return by_cause((subset, each.error) for subset, each in made if each.error)


class FleetStatus:
    """`batches` are the recent ones, newest first. Side runs are among them, but say nothing of any subset."""

    def __init__(
        self,
        fleet: str,
        batches: list[BatchStatus],
        entries: Sequence[Entry],
        summary: FleetSummary,
        damage: list[str],
        accuracy: Standing | None,
    ) -> None:
        self.fleet, self.batches, self.damage, self.accuracy = fleet, batches, damage, accuracy
        self._entries, self._summary, self._read = entries, summary, dict[int, SubsetStatus]()
        self._run_dates = {each.heading.id: each.run_date for each in batches}
        own = [(place, each) for place, each in reversed(list(enumerate(batches))) if not each.heading.no_promote]
        ids, (_, *positions) = numbered(
            [pa.array([each.subset for each in entries], pa.string()), *(each.ids for _, each in own)]
        )
        self._ids: list[str] = ids.to_pylist()
        laid = [(place, batch, subsets) for (place, batch), subsets in zip(own, positions, strict=True)]

        facts = facts_table(entries)
        # A subset that only side runs have trained has no outcome to show.
        is_shown = np.flatnonzero(coded(facts["status"], ["not_run"]) == NONE)
        rows = np.full(len(self._ids), NONE)
        rows[is_shown] = is_shown
        self._facts = facts.take(pa.array(rows, mask=rows == NONE))
        self._has_outcome, self._word = rows != NONE, LastWord(coded(self._facts["status"], STATES))
        lay_training(self._word, self._facts, (each for each in laid if each[1].heading.trains))
        self._is_trained, self._forecasts = self._word.states != NONE, dict[str, LastWord]()
        for place, batch, subsets in laid:
            if to := batch.heading.to:
                word = self._forecasts.setdefault(to, LastWord.empty(len(self._ids)))
                lay_forecasts(word, batches, place, subsets)
                not_run = np.full(len(subsets), STATES.index("not_run"))
                self._word.take(place, subsets, not_run, ~self._is_trained[subsets])

    def __len__(self) -> int:
        return len(self._order)

    @cached_property
    @collector_paused()
    def subsets(self) -> list[SubsetStatus]:
        return sorted(map(self._subset, self._order.tolist()), key=lambda each: key_order(each.subset))

    @cached_property
    def night(self) -> NightSummary | None:
        """Last night. There is none until a batch that is no side run has begun."""
        return last_night(self.batches, self.accuracy)

    @cached_property
    def last_training(self) -> NightSummary | None:
        """The night that last trained, if last night only predicted."""
        if self.night is None or self.night.trains:
            return None
        found = last_night([each for each in self.batches if each.heading.trains], None)
        return night_of(found.run_date, self.batches) if found and found.run_date != self.night.run_date else None

    @property
    def is_running(self) -> bool:
        return any(batch.phase == "running" for batch in self.batches)

    def counts(self, *, only_listed: bool = False) -> dict[State, int]:
        return tally(self._word.states[self._is_listed] if only_listed else self._word.states, STATES)

    def failed(self) -> Sequence[SubsetStatus]:
        return self.where(self._word.states == STATES.index("failed"))

    def causes(self) -> list[Cause]:
        return by_cause((each.subset, each.error) for each in self.failed() if each.error)

    @cached_property
    def targets(self) -> list[TargetStatus]:
        """The one that was last predicted to comes first."""
        found = (TargetStatus(to, self, word) for to, word in self._forecasts.items() if (word.batches != NONE).any())
        return sorted(found, key=lambda target: target.batch.heading.id, reverse=True)

    def unsettled(self) -> Groups:
        """Group the subsets that are under way, skipped, suspect or not run."""
        word = self._word
        wanted = (word.states < FIRST_FINAL) | np.isin(
            word.states, [*map(STATES.index, ("skipped", "suspect", "not_run"))]
        )
        reasons = np.where(word.batches == NONE, self._fact("reason"), word.gather(self.batches, "reason", None))
        groups = self.grouped(wanted & self._is_trained, word, STATES, reasons)
        untrained = self.where(~self._is_trained)
        return groups | ({("not_run", _NEVER_TRAINED): untrained} if untrained else {})

    def stale(self) -> dict[str, Sequence[SubsetStatus]]:
        """By the status of their outcomes."""
        stale, statuses = self._is("stale"), coded(self._facts["status"], STATES)
        return {
            status: self.where(stale & (statuses == STATES.index(status)))
            for status in reversed(tally(statuses[stale], STATES))
        }

    def unlisted(self) -> Sequence[SubsetStatus]:
        return self.where(~self._is_listed)

    def with_backtest(self) -> Sequence[SubsetStatus]:
        return self.where(self._is("backtest"))

    def serving_counts(self) -> dict[str, int]:
        """A subset is served by its `latest` winner, by another since that is `held_back`, or by `none`."""
        served, held = int(self._has("since").sum()), int(self._has("lost_by").sum())
        counts = {"latest": served - held, "held_back": held, "none": len(self) - served}
        return counts | {"pinned": int(self._is("pinned").sum())}

    def served(self) -> Sequence[SubsetStatus]:
        """The pinned come first, and then those whose models have served longest."""
        return self.where(self._has("since"), ~self._is("pinned"), np.floor(self._fact("since") / 60))

    def held_back(self) -> Sequence[SubsetStatus]:
        """Those whose `evaluate` or `promote` raised come first, and then those that lost by most."""
        return self.where(self._has("lost_by"), ~self._is("verdict_failed"), -self._fact("lost_by"))

    def switched_by_hand(self, since: float) -> Sequence[SubsetStatus]:
        """Those that a rollback or `promote` has given a model other than their winner, since this time."""
        return self.where(self._has("lost_by") & (self._fact("since") >= since))

    def trends(self, *, worst_first: bool) -> Sequence[SubsetStatus]:
        """The listed subsets that have had more than one night."""
        return self.where(self._has("worse_by") & self._is_listed, *[-self._fact("worse_by")] * worst_first)

    def deferred(self) -> Sequence[SubsetStatus]:
        """Those whose sweeps a deadline has put off or cut short."""
        return self.where(self._word.gather(self.batches, "deferred", False) & self._is_listed)

    def sweeps_due(self) -> Counter[date]:
        """Without those that were deferred."""
        if not (days := self._summary.retune_days):
            return Counter()
        wanted = self._is_listed & ~self._word.gather(self.batches, "deferred", False)
        known = zip(self._ids, self._facts["swept_on"].to_pylist(), wanted.tolist(), strict=True)
        return Counter(next_sweep(each, date.fromordinal(day), days) for each, day, counts in known if day and counts)

    def trial_causes(self) -> list[tuple[int, Cause]]:
        """Why trials failed in subsets that still got a winner, and how many."""
        won = self.where((self._fact("failed_trials") > 0) & ~self._is("stale"))
        counts = {each.label: each.failed_trials or 0 for each in won}
        causes = by_cause((each.subset, Failure.of("", each.winner.trial_error or "")) for each in won if each.winner)
        return [(sum(counts[label_of(subset)] for subset, _ in cause.subsets), cause) for cause in causes]

    def objections(self) -> list[tuple[BatchStatus, Objection]]:
        return open_objections(self.batches)

    def other_objections(self) -> list[str]:
        """Those that are not last night's, each with its date."""
        found = ((batch, each) for batch, each in self.objections() if not self.is_last_night_s(batch))
        return [f"In {batch.title}: {objection.headline(self.fleet)}" for batch, objection in found]

    def warnings(self) -> list[str]:
        return [*(self.night.warnings if self.night else ()), *self.other_warnings()]

    def other_warnings(self) -> list[str]:
        """Damage, and with its date each warning of another batch that last night did not give too."""
        told, found = set(self.night.warnings if self.night else ()), dict[str, str]()
        for batch in (each for each in self.other_batches() if not each.heading.no_promote):
            for warning in (each for each in batch.heading.warnings if each not in told):
                found.setdefault(warning, f"In {batch.title}: {warning}")
        return [*self.damage, *found.values()]

    def is_last_night_s(self, batch: BatchStatus) -> bool:
        return self.night is not None and any(batch is each for each in self.night.batches)

    def other_batches(self) -> list[BatchStatus]:
        """The current batches that are not last night's."""
        return [each for each in self.current_batches() if not self.is_last_night_s(each)]

    def current_batches(self) -> list[BatchStatus]:
        """The newest, the newest that trains, those that run, and those that had the last word on some subset."""
        own = [batch for batch in self.batches if not batch.heading.no_promote]
        newest = [*self.batches[:1], *own[:1], *[batch for batch in own if batch.heading.trains][:1]]
        places = {place for word in (self._word, *self._forecasts.values()) for place in word.batches.tolist()}
        speaking = {batch.heading.id for batch in (*newest, *(self.batches[place] for place in places - {NONE}))}
        speaking.update(self._facts["batch"].filter(self._word.batches == NONE).unique().to_pylist())
        return [batch for batch in self.batches if batch.phase == "running" or batch.heading.id in speaking]

    def where(self, wanted: Column, *sort_keys: Column) -> Sequence[SubsetStatus]:
        positions = self._order[wanted[self._order]]
        if sort_keys:
            positions = positions[np.lexsort([key[positions] for key in reversed(sort_keys)])]
        return Lazy(positions.tolist(), self._subset)

    def grouped(self, wanted: Column, word: LastWord, names: Sequence[str], reasons: Column) -> Groups:
        positions, found = self._order[wanted[self._order]], defaultdict(list)
        positions = positions[np.argsort(word.states[positions], kind="stable")]
        columns = (each[positions].tolist() for each in (word.states, word.batches, reasons))
        for position, code, place, given in zip(positions.tolist(), *columns, strict=True):
            reason = given if place == NONE else self.batches[place].reason(names[code], given)
            found[names[code], reason].append(position)
        return {key: Lazy(group, self._subset) for key, group in found.items()}

    @cached_property
    def _order(self) -> Column:
        positions = np.flatnonzero(self._word.states != NONE)
        if len(positions) > _MOST_TO_SORT:
            return positions
        return np.array(sorted(positions.tolist(), key=lambda each: key_order(self._subset(each).subset)), int)

    @cached_property
    def _is_listed(self) -> Column:
        return np.fromiter(map(self._summary.lists, self._ids), bool)

    def _fact(self, name: str) -> Column:
        return np.asarray(self._facts[name])

    def _is(self, name: str) -> Column:
        return np.asarray(self._facts[name].fill_null(False))

    def _has(self, name: str) -> Column:
        return np.asarray(self._facts[name].is_valid())

    def _subset(self, position: int) -> SubsetStatus:
        if position not in self._read:
            self._read[position] = self._read_subset(position)
        return self._read[position]

    def _read_subset(self, position: int) -> SubsetStatus:
        outcome = self._entries[position].outcome() if self._has_outcome[position] else None
        key, state, winner = self._ids[position], STATES[self._word.states[position]], outcome and outcome.winner
        listed, days = self._summary.lists(key), self._summary.retune_days
        facts: dict[str, Any] = {"outcome": outcome, "listed": listed, "forecasts": [*self._last_forecasts(position)]}
        facts["next_sweep"] = next_sweep(key, winner.swept_on, days) if winner and days and listed else None
        if outcome and outcome.deferred and listed:
            facts["next_sweep"] = outcome.deferred.due
        if outcome and self._word.batches[position] == NONE:
            trials, reason = winner.trials if winner and not outcome.stale else 0, skip_reason(outcome)
            day = self._run_dates.get(outcome.batch) or datetime.fromtimestamp(outcome.time, UTC).date()
            return SubsetStatus(outcome.subset, state, outcome.batch, day, trials, reason, **facts)
        batch = self.batches[self._word.batches[position]]
        entry, heading = batch.saved.subset(self._word.rows[position]), batch.heading
        if not self._is_trained[position]:
            return SubsetStatus(entry.subset, state, heading.id, batch.run_date, 0, _NEVER_TRAINED, **facts)
        facts["trials_wanted"] = heading.trials_wanted(entry)
        return SubsetStatus(
            entry.subset, state, heading.id, batch.run_date, entry.trials, batch.reason(state, entry.reason), **facts
        )

    def _last_forecasts(self, position: int) -> Iterable[LastForecast]:
        for word in (word for word in self._forecasts.values() if word.batches[position] != NONE):
            batch = self.batches[word.batches[position]]
            yield LastForecast(batch, batch.forecast(word.rows[position]))


class StatusReader:
    """Reads the journal and a few batches. Asked again, it reads only what has changed."""

    def __init__(self, records: FleetRecords) -> None:
        self._records = records
        self._ended: dict[str, SavedBatch] = {}

    @collector_paused()
    def read(self) -> FleetStatus:
        # An outcome is committed before its batch tells of it. In this order, no batch tells of one that is missing.
        records, damaged = self._records, list[DamagedRecordError]()
        batches = [BatchStatus.of(each) for each in self._read_batches(damaged)]
        records.catch_up()
        warnings = [damage_warning(records.store, each) for each in damaged]
        entries, accuracy = list(records.journal.latest.values()), Ledger(records.store, records.fleet).standing()
        return FleetStatus(records.fleet, batches, entries, records.summary(), warnings, accuracy)

    def _read_batches(self, damaged: list[DamagedRecordError]) -> list[SavedBatch]:
        records, known = self._records, self._records.batch_ids()
        wanted = set(known[-RECENT_BATCHES:])
        if len(known) > RECENT_BATCHES:
            # A long batch may still run when many short ones have come and gone.
            wanted |= {each.id for each in records.running_batches()}
            wanted |= {records.last_batch(kind) or "" for kind in ("training", "forecasts")}.intersection(known)
            wanted |= latest_nights(records.store, records.folder).batches.intersection(known)
        found = []
        for batch in sorted(wanted, reverse=True):
            try:
                if saved := self._ended.get(batch) or records.saved_batch(batch):
                    found.append(saved)
            except DamagedRecordError as error:
                damaged.append(error)
        self._ended = {each.heading.id: each for each in found if each.heading.ended}
        return found
