"""All that the store holds of one fleet: its attempts, where each subset stands, and its batches."""

import time
from dataclasses import dataclass
from typing import Literal

from sweepfleet.cache.leases import Lease
from sweepfleet.cache.snapshots import Snapshot
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.records.attempts import Attempt
from sweepfleet.orchestrator.records.batches import BatchState
from sweepfleet.orchestrator.records.models import Conclusion, Failure, Pin, SubsetOutcome, WinnerRecord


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

    def pinned(self, key: str) -> Pin | None:
        return self.store.read(self._pin_path(key), Pin)

    def pin(self, key: str, snapshot: Snapshot, as_of: float) -> None:
        self.store.replace(self._pin_path(key), Pin(snapshot=snapshot, time=as_of))

    def unpin(self, key: str, snapshot: Snapshot) -> None:
        """Remove a pin, unless another batch has moved it to other rows."""
        if (pin := self.pinned(key)) and pin.snapshot.digest == snapshot.digest:
            self.store.delete(self._pin_path(key))

    def outcomes(self) -> dict[str, SubsetOutcome]:
        """Where every subset stands, by subset id. This reads one small file per subset."""
        outcomes = self.store.read_folder(f"{self.folder}/current", SubsetOutcome)
        return {Subset(outcome.subset).id: outcome for outcome in outcomes}

    def winners(self) -> dict[str, WinnerRecord]:
        return {subset: outcome.winner for subset, outcome in self.outcomes().items() if outcome.winner}

    def outcome(self, subset: str) -> SubsetOutcome | None:
        return self.store.read(self._current_path(subset), SubsetOutcome)

    def history(self, subset: str) -> list[SubsetOutcome]:
        return sorted(self.store.read_folder(self._history(subset), SubsetOutcome), key=lambda each: each.sequence)

    def conclusions(self, winners: list[WinnerRecord]) -> dict[str, Conclusion]:
        """The trials behind each winner, by its attempt."""
        paths = {Attempt(self.store, each.attempt).conclusion_path(each.trials): each.attempt for each in winners}
        return {paths[path]: found for path, found in self.store.read_all(list(paths), Conclusion).items()}

    def publish(
        self,
        subset: Subset,
        status: Literal["done", "empty", "failed"],
        batch: str,
        *,
        winner: WinnerRecord | None = None,
        error: Failure | None = None,
        as_of: float | None = None,
    ) -> bool:
        """Add to a subset's history, unless it says so already. Without a new winner, the earlier one stays.

        Returns False, and adds nothing, if the history has a result on rows that are newer than `as_of`.
        """
        while True:
            last = self._last(subset.id)
            earlier = last.winner if last else None
            if last and (last.status, last.error, earlier) == (status, error, winner or earlier):
                outcome = last
                break
            # A time in the future comes from a wrong clock, and must not hold back every result until then.
            if last and as_of and as_of < (last.as_of or 0) <= time.time():
                return False
            previous_score = last.previous_score if last else None
            if winner and earlier and winner != earlier:
                previous_score = earlier.score if earlier.metric == winner.metric else None
            outcome = SubsetOutcome(
                sequence=last.sequence + 1 if last else 1,
                subset=subset.json,
                kinds=subset.kinds,
                status=status,
                error=error,
                winner=winner or earlier,
                previous_score=previous_score,
                batch=batch,
                time=time.time(),
                as_of=as_of or (last.as_of if last else None),
            )
            if self.store.create(f"{self._history(subset.id)}/{outcome.sequence}.json", outcome):
                break
        self._make_current(subset.id, outcome)
        return True

    def save_batch(self, state: BatchState) -> None:
        self.store.replace(self.batch_path(state.id), state, durable=state.ended is not None)

    def batch(self, batch: str) -> BatchState | None:
        return self.store.read(self.batch_path(batch), BatchState)

    def batch_path(self, batch: str) -> str:
        return f"{self.folder}/batches/{batch}.json"

    def _make_current(self, subset: str, outcome: SubsetOutcome | None) -> None:
        """Copy the newest outcome to where readers look, also after a crash or a race with another batch."""
        while outcome and outcome != self.outcome(subset):
            self.store.replace(self._current_path(subset), outcome)
            outcome = self._last(subset)

    def _last(self, subset: str) -> SubsetOutcome | None:
        number = max(self.store.numbers(self._history(subset)), default=None)
        return None if number is None else self.store.read(f"{self._history(subset)}/{number}.json", SubsetOutcome)

    def _history(self, subset: str) -> str:
        return f"{self.folder}/history/{subset}"

    def _current_path(self, subset: str) -> str:
        return f"{self.folder}/current/{subset}.json"

    def _pin_path(self, key: str) -> str:
        return f"{self.folder}/pins/{key}.json"
