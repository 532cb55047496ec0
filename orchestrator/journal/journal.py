"""A fleet's journal: every outcome that its subsets have had, in one numbered log. docs/store.md gives its format.

Each subset's latest entry is held in memory. A fold holds the latest entries, and names the history tables that hold
the earlier ones, so opening the journal reads one fold and the commits since, however old the fleet is.
"""

import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain

from sweepfleet.base.record import Record
from sweepfleet.cache.store import DamagedRecordError, Store, StoreError
from sweepfleet.cache.store.log import Log
from sweepfleet.orchestrator.journal.entry_tables import Entry, HistoryTable, decode, encode, fold_of
from sweepfleet.orchestrator.journal.models import FleetSummary

ROWS_IN_A_TABLE = 2**15

# Reading one more commit costs about as much as reading this many entries.
_ENTRIES_PER_COMMIT = 50
_LEAST_TO_FOLD = 1000


class _Heading(Record, frozen=True):
    """The first line of a commit. Its entries follow."""

    tables: tuple[HistoryTable, ...] = ()
    """Only in a fold. Oldest first."""
    removing: tuple[str, ...] | None = None
    """The packs and folders that `gc` is deleting. None leaves them as they were, as it does the summary."""
    summary: FleetSummary | None = None


class Journal:
    """To change it, hold `lock`, catch up, decide and commit. If another process has come first, do so again."""

    def __init__(self, store: Store, folder: str) -> None:
        self.lock = threading.RLock()
        self.latest: dict[str, Entry] = {}
        self.removing: frozenset[str] = frozenset()
        self.summary = FleetSummary()
        self._store, self._tables_folder = store, f"{folder}/tables"
        self._log = Log(store, f"{folder}/journal")
        self._tables: tuple[HistoryTable, ...] = ()
        self._replaced: list[Entry] = []
        self._unfolded_entries = 0

    @property
    def number(self) -> int:
        return self._log.number

    def catch_up(self) -> None:
        with self.lock:
            for commit in self._log.read_on():
                (self._begin_with if commit.is_fold else self._add)(*_parsed(commit.content))

    def commit(
        self,
        entries: Sequence[Entry] = (),
        removing: Collection[str] | None = None,
        summary: FleetSummary | None = None,
    ) -> bool:
        """False means that another process has come first."""
        heading = _Heading(removing=None if removing is None else tuple(sorted(removing)), summary=summary)
        if not self._log.append(_content(heading, entries)):
            return False
        self._add(heading, entries)
        # A fold writes an entry for each subset. Waiting until as much has been added keeps the work linear.
        added = self._unfolded_entries + _ENTRIES_PER_COMMIT * self._log.unfolded
        if added >= max(_LEAST_TO_FOLD, len(self.latest)):
            # The commit counts all the same, and the next one tries again.
            with suppress(StoreError):
                self.fold()
        return True

    def fold(self) -> bool:
        tables, entries = list(self._tables), list(self._replaced)
        # A table is merged only into one of twice its size, up to a limit, so no entry is rewritten often.
        with suppress(DamagedRecordError):
            while tables and tables[-1].rows <= min(len(entries), ROWS_IN_A_TABLE - len(entries)):
                entries += list(tables[-1].backwards(self._store))
                tables.pop()
        return self._fold([*tables, *self._written(entries)], list(self.latest.values()))

    def backwards(self, subsets: Collection[str] | None = None, *, after: int = 0) -> Iterator[Entry]:
        """Give each subset's entries, newest first, as far back as the commit that follows `after`.

        The caller may take subsets out of `subsets` as it goes, and no more is read for those.
        """
        reached: dict[str, int] = {}
        while True:
            with self.lock:
                latest, number = self.latest, self.number
                newest = [latest[each] for each in (latest if subsets is None else subsets) if each in latest]
                entries = chain(newest, self._earlier(subsets, after))
            try:
                for entry in entries:
                    is_wanted = entry.commit > after and (subsets is None or entry.subset in subsets)
                    if is_wanted and entry.sequence < reached.get(entry.subset, entry.sequence + 1):
                        reached[entry.subset] = entry.sequence
                        yield entry
                return
            except DamagedRecordError:
                # Another process may have merged that table into a new one.
                self.catch_up()
                if self.number == number:
                    raise

    def _earlier(self, subsets: Collection[str] | None, after: int) -> Iterator[Entry]:
        tables = [each for each in reversed(self._tables) if each.newest_commit > after]
        unread = (each.backwards(self._store, subsets) for each in tables if subsets is None or subsets)
        return chain(self._replaced[::-1], chain.from_iterable(unread))

    def _written(self, entries: Sequence[Entry]) -> list[HistoryTable]:
        return [HistoryTable.write(self._store, self._tables_folder, self.number + 1, entries)] if entries else []

    def _fold(self, tables: Sequence[HistoryTable], latest: Sequence[Entry]) -> bool:
        heading = _Heading(tables=tuple(tables), removing=tuple(sorted(self.removing)), summary=self.summary)
        if not self._log.fold(content := _content(heading, latest)):
            return False
        # Read back, they stay packed until they are needed.
        self._begin_with(*_parsed(content))
        # These were merged, or their fold lost its race. No later fold can name one of them.
        names = (name for name in self._store.names(self._tables_folder) if 0 < (fold_of(name) or 0) <= self.number)
        spent = {f"{self._tables_folder}/{name}" for name in names} - {each.file.path for each in tables}
        self._store.delete_all(sorted(spent))
        return True

    def _begin_with(self, heading: _Heading, entries: Iterable[Entry]) -> None:
        self.latest = {entry.subset: entry for entry in entries}
        self.removing, self._tables = frozenset(heading.removing or ()), heading.tables
        self.summary, self._replaced, self._unfolded_entries = heading.summary or FleetSummary(), [], 0

    def _add(self, heading: _Heading, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if replaced := self.latest.get(entry.subset):
                self._replaced.append(replaced)
            self.latest[entry.subset] = entry
            self._unfolded_entries += 1
        if heading.removing is not None:
            self.removing = frozenset(heading.removing)
        self.summary = heading.summary or self.summary


def _content(heading: _Heading, entries: Sequence[Entry]) -> bytes:
    return heading.model_dump_json().encode() + b"\n" + encode(entries)


def _parsed(content: bytes) -> tuple[_Heading, list[Entry]]:
    line, _, entries = content.partition(b"\n")
    return _Heading.model_validate_json(line), decode(entries)
