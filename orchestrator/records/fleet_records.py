"""All that the store holds of one fleet: its attempts, where each subset stands, and its batches."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.record import Record
from sweepfleet.cache.leases import Lease
from sweepfleet.cache.snapshots import Snapshot
from sweepfleet.cache.store import DamagedRecordError, Store
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.records.attempts import Attempt
from sweepfleet.orchestrator.records.batches import BatchState
from sweepfleet.orchestrator.records.damage import lost
from sweepfleet.orchestrator.records.models import (
    Conclusion,
    Failure,
    FleetSummary,
    Pin,
    SubsetOutcome,
    WinnerRecord,
)
from sweepfleet.orchestrator.records.outcomes import News, after_news

R = TypeVar("R", bound=Record)


def damage(error: DamagedRecordError) -> Failure:
    return Failure.of("Damaged record", f"{error.path} in the store cannot be read. Run this subset with --force.")


@dataclass(frozen=True)
class FleetRecords:
    store: Store
    fleet: str

    @property
    def folder(self) -> str:
        return f"fleets/{self.fleet}"

    def sweep_folder(self, subset: str, sweep: str) -> str:
        return f"{self.folder}/sweeps/{subset}/{sweep}"

    def sweep_lease(self, subset: str, sweep: str) -> Lease:
        return Lease(self.store, f"sweeps/{self.fleet}/{subset}-{sweep}")

    def forecast_folder(self, subset: str) -> str:
        """Holds the log of the subset's last forecast."""
        return f"{self.folder}/forecasts/{subset}"

    def pinned(self, key: str) -> Pin | None:
        return self._read_if_sound(self._pin_path(key), Pin)

    def pin(self, key: str, pin: Pin) -> None:
        self.store.replace(self._pin_path(key), pin)

    def unpin(self, key: str, snapshot: Snapshot) -> None:
        """Remove a pin, unless another batch has moved it to other rows."""
        if (pin := self.pinned(key)) and pin.snapshot.digest == snapshot.digest:
            self.store.delete(self._pin_path(key))

    def outcomes(self, damaged: list[DamagedRecordError] | None = None) -> dict[str, SubsetOutcome]:
        """Where every subset stands, by subset id. This reads one small file per subset.

        If that file is damaged or missing, its error is put in `damaged`, and the subset's history stands in for it.
        """
        found = self.store.read_folder(f"{self.folder}/current", SubsetOutcome, [])
        return self.completed({Subset(outcome.subset).id: outcome for outcome in found}, damaged)

    def completed(
        self, current: dict[str, SubsetOutcome], damaged: list[DamagedRecordError] | None = None
    ) -> dict[str, SubsetOutcome]:
        """Add the subsets that have a history, but no sound copy of its newest entry."""
        others = (name for name in self.store.names(f"{self.folder}/history") if name.isalnum() and name not in current)
        last = {subset: self._last(subset) for subset in others}
        if damaged is not None:
            # A subset's first copy may have been written just now.
            paths = (self._current_path(subset) for subset, (number, _) in last.items() if number)
            damaged += [lost(self.store, path) for path in paths if not self._read_if_sound(path, SubsetOutcome)]
        return current | {subset: outcome for subset, (_, outcome) in last.items() if outcome}

    def some_outcomes(self, subsets: Iterable[str]) -> dict[str, SubsetOutcome]:
        """Read these subsets' outcomes side by side, leaving out those that are damaged or missing."""
        paths = {self._current_path(subset): subset for subset in subsets}
        return {paths[path]: found for path, found in self.store.read_all(list(paths), SubsetOutcome, []).items()}

    def outcome(self, subset: str) -> SubsetOutcome | None:
        try:
            return self.store.read(self._current_path(subset), SubsetOutcome)
        except DamagedRecordError:
            return self._last(subset)[1]

    def history(
        self, subset: str, damaged: list[DamagedRecordError] | None = None, *, after: int = 0
    ) -> list[SubsetOutcome]:
        """Oldest first, without the entries that are damaged or missing."""
        numbers = range(after + 1, self.last_sequence(subset) + 1)
        paths = [f"{self._history(subset)}/{number}.json" for number in numbers]
        found = self.store.read_all(paths, SubsetOutcome, [])
        if damaged is not None:
            damaged += [lost(self.store, path) for path in paths if path not in found]
        return list(found.values())

    def last_sequence(self, subset: str) -> int:
        return self.store.last_number(self._history(subset))

    def mark_removed(self, checkpoint: str) -> None:
        """Say that `gc` removes this checkpoint folder, so that no batch publishes it again."""
        self.store.replace(self._removal_path(checkpoint), b"")

    def is_removed(self, checkpoint: str) -> bool:
        return self.store.exists(self._removal_path(checkpoint))

    def conclusions(self, winners: list[WinnerRecord]) -> dict[str, Conclusion]:
        """The trials behind each winner, by its attempt, unless they are gone or damaged."""
        paths = {Attempt(self.store, each.attempt).conclusion_path(each.trials): each.attempt for each in winners}
        return {paths[path]: found for path, found in self.store.read_all(list(paths), Conclusion, []).items()}

    def publish(self, news: News) -> SubsetOutcome:
        """Add to a subset's history, unless it says so already. Raises what `after_news` does."""

        def next_outcome(last: SubsetOutcome | None) -> SubsetOutcome:
            outcome, known = after_news(last, news, time.time()), last.protected if last else ()
            if any(self.is_removed(folder) for folder in outcome.protected if folder not in known):
                raise SweepfleetError(f"gc removed the model of {news.subset.label} during this batch. Run it again.")
            return outcome

        return self.update(news.subset.id, next_outcome)

    def update(self, subset: str, next_outcome: Callable[[SubsetOutcome | None], SubsetOutcome]) -> SubsetOutcome:
        """Append what follows the newest outcome. If another writer comes first, `next_outcome` is asked again."""
        while True:
            number, last = self._last(subset)
            if (outcome := next_outcome(last)) is last:
                break
            outcome = outcome.model_copy(update={"sequence": number + 1})
            if self.store.append(self._history(subset), outcome.sequence, outcome):
                break
        self._make_current(subset, outcome)
        return outcome

    def latest(self, subset: str) -> SubsetOutcome | None:
        """Unlike `outcome`, this cannot lag behind a writer that has died."""
        return self._last(subset)[1]

    def serving_model(self, subset: str) -> WinnerRecord | None:
        return outcome.serving.model if (outcome := self.latest(subset)) and outcome.serving else None

    def entry(self, subset: str, sequence: int) -> SubsetOutcome | None:
        return self.store.read(f"{self._history(subset)}/{sequence}.json", SubsetOutcome)

    def summary(self, damaged: list[DamagedRecordError] | None = None) -> FleetSummary:
        try:
            return self.store.read(f"{self.folder}/fleet.json", FleetSummary) or FleetSummary()
        except DamagedRecordError as error:
            if damaged is not None:
                damaged.append(error)
            return FleetSummary()

    def update_summary(self, **fields: Any) -> None:
        if (updated := (summary := self.summary()).model_copy(update=fields)) != summary:
            self.store.replace(f"{self.folder}/fleet.json", updated)

    def save_batch(self, state: BatchState) -> None:
        self.store.replace(self.batch_path(state.id), state, durable=state.ended is not None)
        # With this mark, `status` finds a long batch without looking at the age of every batch that there has been.
        mark = f"{self.folder}/running/{state.id}.json"
        if state.ended is None:
            self.store.replace(mark, b"{}", durable=False)
        else:
            self.store.delete(mark)
        if state.ended or not state.subsets:
            # Hourly forecasts would otherwise push the night's training out of sight, and backfills its forecasts.
            for kind in ("training",) * state.trains + ("forecasts",) * bool(state.to):
                self.store.replace(f"{self.folder}/last/{kind}", state.id.encode(), durable=False)

    def last_batch(self, kind: Literal["training", "forecasts"]) -> str | None:
        """Give the id of the batch of this kind that last began or ended."""
        return (self.store.read_bytes(f"{self.folder}/last/{kind}") or b"").decode(errors="replace") or None

    def batch(self, batch: str) -> BatchState | None:
        return self.store.read(self.batch_path(batch), BatchState)

    def batch_path(self, batch: str) -> str:
        return f"{self.folder}/batches/{batch}.json"

    def _make_current(self, subset: str, outcome: SubsetOutcome | None) -> None:
        """Copy the newest outcome to where readers look, also after a crash or a race with another batch."""
        while outcome and outcome != self._read_if_sound(self._current_path(subset), SubsetOutcome):
            self.store.replace(self._current_path(subset), outcome)
            if self.last_sequence(subset) == outcome.sequence:
                return
            outcome = self._last(subset)[1]

    def _last(self, subset: str) -> tuple[int, SubsetOutcome | None]:
        """Give the number of the newest outcome too. If no sound copy of it is left, the subset counts as failed."""
        number = self.store.last_number(self._history(subset))
        try:
            return number, self.store.read(f"{self._history(subset)}/{number}.json", SubsetOutcome) if number else None
        except DamagedRecordError as error:
            copy = self._read_if_sound(self._current_path(subset), SubsetOutcome)
            if copy and copy.sequence == number:
                return number, copy
            failed = {"sequence": number, "status": "failed", "error": damage(error)}
            return number, next((each.model_copy(update=failed) for each in reversed(self.history(subset))), None)

    def _read_if_sound(self, path: str, kind: type[R]) -> R | None:
        try:
            return self.store.read(path, kind)
        except DamagedRecordError:
            return None

    def _history(self, subset: str) -> str:
        return f"{self.folder}/history/{subset}"

    def _current_path(self, subset: str) -> str:
        return f"{self.folder}/current/{subset}.json"

    def _removal_path(self, checkpoint: str) -> str:
        attempt, _, name = checkpoint.rsplit("/", 2)
        return f"{attempt}/removed/{name}"

    def _pin_path(self, key: str) -> str:
        return f"{self.folder}/pins/{key}.json"
