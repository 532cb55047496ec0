"""All that the store holds of one fleet: where each subset stands, its attempts, and its batches."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, TypeVar

from sweepfleet.base.collector import collector_paused
from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache.store import DamagedRecordError, Store
from sweepfleet.cache.store.leases import Lease
from sweepfleet.orchestrator.fleet.subsets import label_of
from sweepfleet.orchestrator.journal.attempts import Attempt
from sweepfleet.orchestrator.journal.batches import SILENCE_SECONDS, BatchState
from sweepfleet.orchestrator.journal.entry_tables import Entry
from sweepfleet.orchestrator.journal.migration import MigratingJournal
from sweepfleet.orchestrator.journal.models import (
    AttemptResult,
    Checkpoint,
    Failure,
    FleetSummary,
    SubsetOutcome,
    WinnerRecord,
)
from sweepfleet.orchestrator.journal.outcomes import ServingChangedError, SubsetUpdate, SupersededError, after_update
from sweepfleet.orchestrator.journal.saved_batches import SavedBatch, add_to_its_night, write_batch

T = TypeVar("T")
NextOutcome = Callable[[SubsetOutcome | None], SubsetOutcome]

_MARK_SECONDS = SILENCE_SECONDS / 5


def damage(error: DamagedRecordError) -> Failure:
    return Failure.of("Damaged record", f"{error.path} in the store cannot be read. Run this subset with --force.")


class UnchangeableError(SweepfleetError):
    """One subset's outcome cannot be changed as was asked."""


class RemovedModelError(UnchangeableError):
    def __init__(self, model: str, label: str) -> None:
        super().__init__(f"gc removed the model of {label} during this batch. Run it again.")
        self.model, self.label = model, label


@dataclass(frozen=True)
class FleetRecords:
    """Threads may share it. `latest`, `serving_model` and `summary` answer from memory, as of the last `catch_up`."""

    store: Store
    fleet: str
    journal: MigratingJournal = field(init=False, repr=False, compare=False)
    _marked: dict[str, float] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "journal", MigratingJournal(self.store, self.folder))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.store, self.fleet)

    @property
    def folder(self) -> str:
        return f"fleets/{self.fleet}"

    @property
    def models_folder(self) -> str:
        """Holds the checkpoints of blocks: packs of small ones, and a folder for each large one."""
        return f"{self.folder}/models"

    @property
    def logs_folder(self) -> str:
        return f"{self.folder}/logs"

    def sweep_folder(self, subset: str, sweep: str) -> str:
        return f"{self.folder}/sweeps/{subset}/{sweep}"

    def sweep_lease(self, subset: str, sweep: str) -> Lease:
        return Lease(self.store, f"sweeps/{self.fleet}/{subset}-{sweep}")

    # Reading

    def catch_up(self) -> None:
        """Read what other processes have committed."""
        self.journal.catch_up()

    def latest(self, subset: str) -> SubsetOutcome | None:
        return entry.outcome() if (entry := self._opened().latest.get(subset)) else None

    def serving_model(self, subset: str) -> WinnerRecord | None:
        return outcome.serving.model if (outcome := self.latest(subset)) and outcome.serving else None

    def summary(self) -> FleetSummary:
        return self._opened().summary

    @collector_paused()
    def outcomes(self, subsets: Iterable[str] | None = None) -> dict[str, SubsetOutcome]:
        """Catch up, and say where these subsets stand, or all. They are named by their ids, here and below."""
        self.catch_up()
        latest = self.journal.latest.copy()
        return {each: latest[each].outcome() for each in (latest if subsets is None else subsets) if each in latest}

    def history(self, subset: str) -> list[SubsetOutcome]:
        return self.histories([subset]).get(subset, [])

    def histories(self, subsets: Iterable[str]) -> dict[str, list[SubsetOutcome]]:
        """Catch up, and give all of each subset's outcomes, oldest first."""
        self.catch_up()
        found = defaultdict(list)
        for entry in self.journal.backwards(set(subsets)):
            found[entry.subset].append(entry.outcome())
        return {subset: outcomes[::-1] for subset, outcomes in found.items()}

    def newest_entries(
        self, subsets: Iterable[str], wanted: Callable[[SubsetOutcome], bool]
    ) -> dict[str, SubsetOutcome]:
        """Give each subset's newest outcome that `wanted` accepts, reading no further back than it must."""
        unanswered, found = set(subsets), {}
        for entry in self._opened().backwards(unanswered):
            if wanted(outcome := entry.outcome()):
                found[entry.subset] = outcome
                unanswered.remove(entry.subset)
        return found

    def entries(self, sequences: Mapping[str, int]) -> dict[str, SubsetOutcome]:
        """Give the outcome of each subset that has this number in its history."""
        unanswered, found = set(sequences), {}
        for entry in self._opened().backwards(unanswered):
            if entry.sequence == sequences[entry.subset]:
                found[entry.subset] = entry.outcome()
                unanswered.remove(entry.subset)
        return found

    def results(self, winners: list[WinnerRecord]) -> dict[str, AttemptResult]:
        """The trials behind each winner, by its attempt, unless they are gone or damaged."""
        paths = {Attempt(self.store, each.attempt).result_path(each.trials): each.attempt for each in winners}
        return {paths[path]: found for path, found in self.store.read_all(list(paths), AttemptResult, []).items()}

    def is_removed(self, checkpoint: Checkpoint) -> bool:
        """Say whether any of its files is gone, or is being deleted by `gc`."""
        return self._removal_check()(checkpoint)

    # Writing

    def publish(self, update: SubsetUpdate) -> SubsetOutcome:
        return raised(*self.publish_all([update]))

    def publish_all(self, updates: Sequence[SubsetUpdate]) -> list[SubsetOutcome | Exception]:
        """Add what is new to the subsets' histories, in one commit. The answers are those of `update_all`."""

        def next_outcome(each: SubsetUpdate) -> NextOutcome:
            return lambda last: after_update(last, each, time.time())

        return self.update_all([(each.subset.id, next_outcome(each)) for each in updates])

    def update_all(self, changes: Sequence[tuple[str, NextOutcome]]) -> list[SubsetOutcome | Exception]:
        """Commit what follows each subset's latest outcome. If another writer comes first, all are asked again.

        A function that gives its argument back changes nothing. Nor does one that refuses: its error is its answer.
        """
        journal = self.journal
        with journal.lock:
            journal.prepare_to_write()
            while True:
                journal.catch_up()
                entries, answers = self._decide(changes)
                if not entries or journal.commit(entries):
                    return answers

    def update_summary(self, **fields: Any) -> None:
        """`pairs` are added to those that are stored."""
        journal = self.journal
        with journal.lock:
            journal.prepare_to_write()
            while True:
                journal.catch_up()
                pairs = sorted({*journal.summary.pairs, *fields.get("pairs", ())})
                updated = FleetSummary.model_validate(journal.summary.model_dump() | fields | {"pairs": pairs})
                if updated.model_dump() == journal.summary.model_dump() or journal.commit(summary=updated):
                    return

    # Batches

    def save_batch(self, state: BatchState) -> None:
        self.journal.prepare_to_write()
        write_batch(self.store, self.batch_path(state.id), state)
        mark = f"{self.folder}/running/{state.id}.json"
        if state.ended:
            self.store.delete(mark)
        elif abs(state.updated - self._marked.get(state.id, 0)) > _MARK_SECONDS:
            self.store.replace(mark, state.model_copy(update={"subsets": (), "lanes": ()}), durable=False)
            self._marked[state.id] = state.updated
        if (state.ended or not state.subsets) and not state.no_promote:
            # Hourly forecasts would otherwise push the night's training out of sight, and backfills its forecasts.
            for kind in ("training",) * state.trains + ("forecasts",) * bool(state.to):
                self.store.replace(f"{self.folder}/last/{kind}", state.id.encode(), durable=False)
            add_to_its_night(self.store, self.folder, state)

    def running_batches(self, damaged: list[DamagedRecordError] | None = None) -> list[BatchState]:
        """Give them without their subsets and lanes."""
        marks = (file for file in self.store.walk(f"{self.folder}/running") if file.path.endswith(".json"))
        recent = [file.path for file in marks if file.modified > time.time() - 2 * SILENCE_SECONDS]
        states = self.store.read_all(recent, BatchState, [] if damaged is None else damaged).values()
        return [state for state in states if state.is_running]

    def other_batch_is_training(self, batch: str) -> bool:
        return any(each.id != batch and each.trains and not each.no_promote for each in self.running_batches())

    def last_batch(self, kind: Literal["training", "forecasts"]) -> str | None:
        """Give the id of the batch of this kind that last began or ended."""
        return (self.store.read_bytes(f"{self.folder}/last/{kind}") or b"").decode(errors="replace") or None

    def batch(self, batch: str) -> BatchState | None:
        return saved.state if (saved := self.saved_batch(batch)) else None

    def saved_batch(self, batch: str) -> SavedBatch | None:
        return SavedBatch.read(self.store, self.batch_path(batch))

    def batch_ids(self) -> list[str]:
        """Oldest first."""
        names = self.store.names(f"{self.folder}/batches")
        return [name.removesuffix(".json") for name in names if name.endswith(".json")]

    def batch_path(self, batch: str) -> str:
        return f"{self.folder}/batches/{batch}.json"

    def _opened(self) -> MigratingJournal:
        if not self.journal.is_open:
            self.catch_up()
        return self.journal

    def _decide(
        self, changes: Sequence[tuple[str, NextOutcome]]
    ) -> tuple[list[Entry], list[SubsetOutcome | Exception]]:
        entries, answers, decided = list[Entry](), list[SubsetOutcome | Exception](), dict[str, SubsetOutcome]()
        is_removed = self._removal_check()
        for subset, next_outcome in changes:
            last = decided.get(subset) or self.latest(subset)
            try:
                outcome = next_outcome(last)
            except (SupersededError, ServingChangedError, UnchangeableError) as refusal:
                answers.append(refusal)
                continue
            # A side run that gave a new subset no model leaves nothing to record.
            if outcome is not last and outcome.sequence:
                if gone := _removed_model(last, outcome, is_removed):
                    answers.append(RemovedModelError(gone.id, label_of(outcome.subset)))
                    continue
                outcome = decided[subset] = outcome.model_copy(update={"sequence": last.sequence + 1 if last else 1})
                entries.append(Entry.of(subset, outcome, self.journal.number + 1))
            answers.append(outcome)
        return entries, answers

    def _removal_check(self) -> Callable[[Checkpoint], bool]:
        """`gc` commits a removal before it deletes. So what is whole now stays so, if the next commit names it."""
        removing, pack_exists = self._opened().removing, cache(self.store.exists)

        def is_removed(checkpoint: Checkpoint) -> bool:
            packs = {blob.path for blob in checkpoint.files.values() if blob.offset is not None}
            files = {blob.path for blob in checkpoint.files.values()} - packs
            if files:
                files -= {file.path for file in self.store.walk(checkpoint.folder)}
            return bool(files) or not removing.isdisjoint(checkpoint.places) or not all(map(pack_exists, packs))

        return is_removed


def _removed_model(
    last: SubsetOutcome | None, outcome: SubsetOutcome, is_removed: Callable[[Checkpoint], bool]
) -> WinnerRecord | None:
    """`gc` leaves the models of the latest outcome, so only others are looked for."""
    seen = {checkpoint.folder for model in (last.models if last else ()) for checkpoint in model.checkpoints}
    for model in outcome.models:
        for checkpoint in model.checkpoints:
            if checkpoint.folder not in seen and is_removed(checkpoint):
                return model
            seen.add(checkpoint.folder)
    return None


def raised(answer: T | Exception) -> T:
    if isinstance(answer, Exception):
        raise answer
    return answer
