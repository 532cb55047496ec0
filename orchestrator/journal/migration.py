"""Brings a store of format 1 or 2 forward. All knowledge of those formats is here.

They kept a file for each outcome, in history/<subset>/<sequence>.json, and a copy of the newest in current/. Readers
read those files until the fleet is first written to. The writer then takes three steps, each of which may be repeated:

1. It raises the store's format, so that earlier releases refuse the store.
2. It commits all of the fleet's outcomes as the journal's first fold. From then on, the old files do not count.
3. It deletes them.
"""

import json
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache.store import FORMAT, DamagedRecordError, Store
from sweepfleet.orchestrator.journal.attempts import Attempt
from sweepfleet.orchestrator.journal.batches import SILENCE_SECONDS, BatchState
from sweepfleet.orchestrator.journal.entry_tables import Entry, HistoryTable
from sweepfleet.orchestrator.journal.journal import ROWS_IN_A_TABLE, Journal
from sweepfleet.orchestrator.journal.models import (
    AttemptResult,
    FleetSummary,
    Mode,
    RefitBasis,
    RollbackModel,
    Serving,
    SubsetOutcome,
    Verdict,
    WinnerRecord,
    best_trial,
    commonest_error,
)
from sweepfleet.orchestrator.journal.nights import nights_after
from sweepfleet.orchestrator.journal.unfinished import UnfinishedSweeps

# Snapshots are pulled once more. They give the same digests, so nothing trains again.
_OLD_IN_THE_STORE = ("pulls", "scans", "hints")
_OLD_IN_A_FLEET = ("pins", "current", "history", "fleet.json", "scheduled.json")
# Format 1 had no params, so none of them can have changed its models.
_PARAM_PARTS = ("params", "the query's params")
_THREADS = 16


class MigratingJournal(Journal):
    """A journal that begins with what an earlier release stored of its fleet."""

    def __init__(self, store: Store, folder: str) -> None:
        super().__init__(store, folder)
        self._folder, self._is_migrated, self.is_open = folder, False, False
        self._old: _OldFleet | None = None

    def catch_up(self) -> None:
        with self.lock:
            super().catch_up()
            if not (self.number or self._is_migrated):
                self._read_old_files()
            self.is_open = True

    def prepare_to_write(self) -> None:
        with self.lock:
            if self._is_migrated:
                return
            _migrate_store(self._store)
            if old := [name for name in self._store.names(self._folder) if name in _OLD_IN_A_FLEET]:
                self.catch_up()
                while self._old and not self.number and not self._commit_all(self._old):
                    self.catch_up()
                for path in (f"{self._folder}/{name}" for name in old):
                    self._store.delete(path) if path.endswith(".json") else self._store.delete_tree(path)
            self._old, self._is_migrated = None, True

    def _read_old_files(self) -> None:
        """Another process may migrate the fleet meanwhile, and delete them."""
        try:
            old = _OldFleet(self._store, self._folder)
            latest, summary = old.latest(), old.summary()
        except DamagedRecordError:
            super().catch_up()
            if not self.number:
                raise
        super().catch_up()
        if not self.number:
            self._old, self.latest, self.summary = old, latest, summary

    def _commit_all(self, old: "_OldFleet") -> bool:
        tables, entries, published = list[HistoryTable](), list[Entry](), set[str]()
        for entry in self.backwards():
            if entry.sequence < self.latest[entry.subset].sequence:
                entries.append(entry)
            published.update(model.attempt for model in entry.outcome().models if model.work == "sweep")
            if len(entries) == ROWS_IN_A_TABLE:
                tables, entries = [*self._written(entries), *tables], []
        # Reading back catches up if it misses a file, which another migration has then deleted.
        if self.number:
            return False
        old.note_unfinished_sweeps(published)
        return self._fold([*self._written(entries), *tables], list(self.latest.values()))

    def _earlier(self, subsets: Collection[str] | None, after: int) -> Iterator[Entry]:
        if self.number or self._old is None:
            return super()._earlier(subsets, after)
        return self._old.backwards(list(self.latest if subsets is None else subsets))


def _migrate_store(store: Store) -> None:
    if 0 < store.check_format() < FORMAT:
        # It would go on writing the old files, and its results would be lost.
        if (running := _running_batch(store)) and store.check_format() < FORMAT:
            raise SweepfleetError(
                f"The store {store.url} must be brought to a new format, but an earlier sweepfleet is running the "
                f'batch {running.id} of "{running.fleet}" on it. Wait for that batch to end, or cancel it.'
            )
        store.raise_format()
    for name in set(store.names("")).intersection(_OLD_IN_THE_STORE):
        store.delete_tree(f"leases/{name}")
        store.delete_tree(name)


def _running_batch(store: Store) -> BatchState | None:
    files = (file for fleet in store.names("fleets") for file in store.walk(f"fleets/{fleet}/batches"))
    recent = [file.path for file in files if file.modified > time.time() - 2 * SILENCE_SECONDS]
    return next((state for state in store.read_all(recent, BatchState, []).values() if state.is_running), None)


class _OldFleet:
    def __init__(self, store: Store, folder: str) -> None:
        self._store, self._folder = store, folder
        names = (
            name.removesuffix(".json") for top in ("history", "current") for name in store.names(f"{folder}/{top}")
        )
        subsets = sorted({name for name in names if name.isalnum()})
        with ThreadPoolExecutor(_THREADS) as threads:
            sequences = threads.map(store.numbers, (f"{folder}/history/{subset}" for subset in subsets))
            self._sequences = dict(zip(subsets, sequences, strict=True))

    def summary(self) -> FleetSummary:
        # The next full batch says it all again.
        with suppress(DamagedRecordError):
            return self._store.read(f"{self._folder}/fleet.json", FleetSummary) or FleetSummary()
        return FleetSummary()

    def latest(self) -> dict[str, Entry]:
        with ThreadPoolExecutor(_THREADS) as threads:
            return {entry.subset: entry for entry in threads.map(self._latest, self._sequences) if entry}

    def backwards(self, subsets: Sequence[str]) -> Iterator[Entry]:
        for subset in filter(self._sequences.__contains__, subsets):
            history = _upgraded(self._store, self._read(subset, self._sequences[subset]))
            yield from (Entry.of(subset, outcome, 1) for outcome in reversed(history))

    def note_unfinished_sweeps(self, published: set[str]) -> None:
        """Each had a pin, whose name is a digest. So they are looked for only if there is one."""
        if not self._store.names(f"{self._folder}/pins"):
            return
        newest: dict[str, str] = {}
        for file in sorted(self._store.walk(f"{self._folder}/sweeps"), key=lambda file: file.modified):
            attempt, _, name = file.path.rpartition("/")
            if name == "opening.json" and len(parts := attempt.split("/")) == 6 and attempt not in published:
                newest |= {} if "-" in parts[4] else {parts[3]: attempt}
        notes = UnfinishedSweeps(self._store, self._folder)
        for subset, attempt in newest.items():
            notes.begin(subset, attempt)

    def _latest(self, subset: str) -> Entry | None:
        outcomes = self._read(subset, self._sequences[subset][-1:])
        if outcomes and _lacks_facts(outcomes[-1]):
            outcomes = _upgraded(self._store, self._read(subset, self._sequences[subset]))
        return Entry.of(subset, outcomes[-1], 1) if outcomes else None

    def _read(self, subset: str, sequences: Sequence[int]) -> list[SubsetOutcome]:
        """The copy in current/ stands in for an entry that is lost. It lags if its writer was killed."""
        paths = {sequence: f"{self._folder}/history/{subset}/{sequence}.json" for sequence in sequences}
        contents = self._store.read_many([*paths.values(), f"{self._folder}/current/{subset}.json"])
        found = {outcome.sequence: outcome for outcome in map(_parsed, reversed(contents)) if outcome}
        for sequence, path in paths.items():
            if sequence not in found:
                advice = "Restore it from a backup, or remove it to give up what it held."
                raise DamagedRecordError(f"{self._store.locate(path)} is damaged. {advice}", path)
        return [found[sequence] for sequence in sorted(found)]


def _parsed(content: bytes | None) -> SubsetOutcome | None:
    with suppress(ValueError, TypeError):
        fields = dict(json.loads(content or b""))
        return SubsetOutcome.model_validate(fields | {"serving": fields.get("promoted")})
    return None


def _lacks_facts(outcome: SubsetOutcome) -> bool:
    return bool(outcome.winner and not outcome.serving) or any(model.params is None for model in outcome.models)


def _upgraded(store: Store, history: Sequence[SubsetOutcome]) -> list[SubsetOutcome]:
    """Add what format 1 did not record. There, each winner served in its turn."""

    @cache
    def facts_of(attempt: str, trials: int, mode: Mode) -> dict[str, Any]:
        path = Attempt(store, attempt).result_path(trials)
        sweep = store.read_all([path], AttemptResult, []).get(path)
        if sweep is None or (best := best_trial(sweep.trials, mode)) is None:
            return {}
        error, failed = commonest_error(sweep.trials), sum(trial.error is not None for trial in sweep.trials)
        basis = RefitBasis.of(attempt, sweep, best)
        return {"basis": basis, "failed_trials": failed, "trial_error": error and error.summary}

    def completed(model: WinnerRecord) -> WinnerRecord:
        facts = {} if model.basis else facts_of(model.attempt, model.trials, model.mode)
        return model.model_copy(update=facts | {"unread_parts": _PARAM_PARTS if model.params is None else ()})

    upgraded, served_before = list[SubsetOutcome](), dict[str, RollbackModel]()
    for outcome in history:
        last, serving, nights = upgraded[-1] if upgraded else None, outcome.serving, outcome.nights
        if winner := outcome.winner and completed(outcome.winner):
            nights = nights or nights_after(last.nights if last else (), last.winner if last else None, winner)
        if winner and not serving:
            verdict = Verdict(serves=True, why="it is the latest winner", model=winner.id, score=winner.score)
            serving = Serving(model=winner, since=winner.time, verdict=verdict, batch=winner.batch)
            if last and last.serving and last.serving.model.id != winner.id:
                served_before[winner.id] = RollbackModel(id=last.serving.model.id, sequence=last.sequence)
        if serving:
            before = serving.before or served_before.get(serving.model.id)
            serving = serving.model_copy(update={"model": completed(serving.model), "before": before})
        models = {"winner": winner, "serving": serving, "backtest": outcome.backtest and completed(outcome.backtest)}
        upgraded.append(outcome.model_copy(update={**models, "nights": nights}))
    return upgraded
