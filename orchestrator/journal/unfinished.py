"""Notes which subsets have a sweep under way, so that a batch need not look into every subset's folders to find one."""

from sweepfleet.base.record import Record
from sweepfleet.cache.store import Store


class _Note(Record, frozen=True):
    subset: str
    attempt: str


class UnfinishedSweeps:
    """Each subset's latest sweep whose result has not been published. A lost note only costs work."""

    def __init__(self, store: Store, fleet_folder: str) -> None:
        self._store, self._folder = store, f"{fleet_folder}/unfinished"
        self.attempts = {note.subset: note.attempt for note in store.read_folder(self._folder, _Note, [])}

    def begin(self, subset: str, attempt: str) -> None:
        if self.attempts.get(subset) != attempt:
            self._store.replace(f"{self._folder}/{subset}.json", _Note(subset=subset, attempt=attempt))
            self.attempts[subset] = attempt

    def end(self, subset: str) -> None:
        if self.attempts.pop(subset, None):
            self._store.delete(f"{self._folder}/{subset}.json")
