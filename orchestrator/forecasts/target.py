"""What every target does alike: it reads who wrote its rows, decides, widens its columns and writes.

Nothing is locked meanwhile. A write succeeds only if what was read still holds, and otherwise all is decided again.
"""

import random
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime

import pyarrow as pa

from sweepfleet.orchestrator.forecasts.base import RUN_DATE, ChangedError, Forecast, Labels, Outcome, TargetError
from sweepfleet.orchestrator.forecasts.columns import Columns, Slot, slot_of
from sweepfleet.orchestrator.forecasts.fitting import Fitting, Placed
from sweepfleet.orchestrator.forecasts.rules import Author, Stamp, date_of, decide, why_kept

_TRIES_WITHOUT_PROGRESS = 100


class Target(ABC):
    """One batch's way to a target, for one thread at a time. Its `name` is absolute, and holds no secret."""

    def __init__(self, name: str, author: Author) -> None:
        self.name, self._author = name, author
        self._first = Columns.first(name, [])
        self._heeded_days: dict[str, bool] = {}
        self._possible: dict[pa.Field, bool] = {}

    @property
    def waiting_for(self) -> str | None:
        """What holds up a write just now. Any thread may ask."""
        return None

    def check(self, labels: Sequence[Labels], witness: Callable[[], Iterable[tuple[str, Labels]]] = list) -> None:
        """Refuse a batch that could not write forecasts with these labels. It comes once, before `replace`.

        `witness` gives the forecasts that other fleets are known to have written here. It speaks for unstamped rows.
        """
        self._first = Columns.first(self.name, labels)
        if columns := self._checked_columns():
            self._check_owners(columns, [slot_of(columns.fit_labels(each)) for each in labels], witness)
        self._try_writing(columns)

    def replace(self, forecasts: Sequence[Forecast]) -> list[Outcome]:
        """Write each forecast in place of the rows that have its labels, where the rules allow."""
        outcomes: dict[Forecast, Outcome] = {}
        tries = 0
        while left := [each for each in forecasts if each not in outcomes]:
            if (tries := tries + 1) > _TRIES_WITHOUT_PROGRESS:
                raise TargetError(f"{self.name} keeps changing while it is written. Stop whatever else writes to it.")
            time.sleep(random.uniform(0, 0.01 * max(0, tries - 3)))
            with suppress(ChangedError):
                for forecast, outcome in self._try_replacing(left):
                    outcomes[forecast], tries = outcome, 0
        return [outcomes[each] for each in forecasts]

    def issued_days(self, labels: Sequence[Labels]) -> list[str]:
        """Give the run dates that may have rows. It comes before `issued`, and in place of `check`."""
        self._first = Columns.first(self.name, labels)
        return sorted(self._days()) if self._read_columns() else []

    def issued(self, day: str) -> pa.Table:
        """Give a date's rows, but for those of other fleets and of side runs."""
        columns, rows = self._read_columns(), self._rows(day)
        # Read after the rows, the stamps cover them all.
        others = {series for series, stamp in self._stamps(day).items() if not self._author.heeds(stamp)}
        if not (columns and rows and others):
            return rows
        wanted = {name.lower() for name in columns.labels}
        labels = rows.select([name for name in rows.column_names if name.lower() in wanted])
        groups = labels.append_column("", pa.array(range(len(rows)))).group_by(labels.column_names)
        found = groups.aggregate([("", "list")]).to_pylist()
        own = (places for each in found if (places := each.pop("_list")) and slot_of(each).series not in others)
        return rows.take(pa.array([place for places in own for place in places], pa.int64()))

    @abstractmethod
    def close(self) -> None: ...

    def _checked_columns(self) -> Columns | None:
        if columns := self._read_columns():
            columns.check(self._first.labels)
        return columns

    def _check_owners(
        self, columns: Columns, slots: Sequence[Slot], witness: Callable[[], Iterable[tuple[str, Labels]]]
    ) -> None:
        """A series belongs to the fleet that has its rows for this batch's date, or for the target's latest."""
        own_days, series, accept = {each.day for each in slots}, {each.series for each in slots}, self._author.accept
        days = self._days()
        latest = max(days, key=lambda day: (date_of(day, _today()) or date.min, day), default=None)
        for day in sorted(days & own_days | ({latest} if latest is not None and not accept else set())):
            if self._is_stamped(day):
                owners = {
                    key: each.fleet for key, each in self._stamps(day).items() if self._author.is_stranger_to(each)
                }
            else:
                owners = {} if accept else dict(_series_of(columns, witness()))
            if taken := sorted(series & owners.keys()):
                raise self._not_ours(owners[taken[0]])

    def _not_ours(self, fleet: str | None) -> TargetError:
        return TargetError(
            f'{self.name} holds the forecasts of the fleet "{fleet}" for the same subsets and params, and '
            f'"{self._author.fleet}" cannot replace them. Give it a target of its own. If it takes over from '
            f'"{fleet}", run it once with --accept, on a run date that "{fleet}" has not written.'
        )

    def _try_replacing(self, forecasts: Sequence[Forecast]) -> Iterator[tuple[Forecast, Outcome]]:
        found = self._checked_columns()
        columns, by_slot = found or self._first, dict[Slot, Placed]()
        for forecast in forecasts:
            labels = columns.fit_labels(forecast.labels)
            # A second forecast for a slot waits for the next try.
            by_slot.setdefault(slot := slot_of(labels), Placed(forecast, labels, slot))
        for day, placed in _by_day(by_slot.values()).items() if found else ():
            for each, reason in self._kept(day, placed):
                yield by_slot.pop(each.slot).forecast, Outcome(kept=reason)
        fitting = Fitting(columns, list(by_slot.values()), self._can_have_once)
        for slot, error in fitting.errors.items():
            yield by_slot[slot].forecast, Outcome(error=error)
        if not fitting.schema.equals(columns.schema):
            self._possible.clear()
            self._widen(fitting.schema) if found else self._create(fitting.schema)
        elif not found:
            # They have no rows to write, and the target has none to take away.
            yield from ((each.forecast, Outcome()) for each in fitting.fitted)
        else:
            for day, placed in _by_day(fitting.fitted).items():
                yield from ((each.forecast, Outcome(error)) for each, error in self._write(found, day, placed))

    def _kept(self, day: str, placed: Sequence[Placed]) -> Iterator[tuple[Placed, str]]:
        stamps = self._stamps(day, placed)
        # A key named run_date is no batch's date.
        is_dated = RUN_DATE in placed[0].forecast.params
        is_past = is_dated and any(each.slot.series in stamps for each in placed) and self._has_later_rows(day)
        for each in placed:
            old = stamps.get(each.slot.series)
            decision = decide(self._author, each.forecast.as_of, old, is_past=is_past)
            if old and decision == "another fleet's":
                raise self._not_ours(old.fleet)
            if decision != "replace":
                yield each, why_kept(decision, self.name, day)

    def _has_later_rows(self, day: str) -> bool:
        if (own := date_of(day, today := _today())) is None:
            return False
        for other in sorted(each for each in self._days(after=day) if (date_of(each, today) or own) > own):
            if other not in self._heeded_days and (stamps := self._stamps(other)):
                self._heeded_days[other] = any(each.rows and self._author.heeds(each) for each in stamps.values())
            if self._heeded_days.get(other):
                return True
        return False

    def _can_have_once(self, field: pa.Field) -> bool:
        if field not in self._possible:
            self._possible[field] = self._can_have(field)
        return self._possible[field]

    def _stamp(self, placed: Placed) -> Stamp:
        return self._author.stamp(placed.forecast.rows.num_rows, placed.forecast.as_of)

    @abstractmethod
    def _read_columns(self) -> Columns | None:
        """Read the columns afresh, having finished any change of them that was begun. A new target has none."""

    @abstractmethod
    def _create(self, schema: pa.Schema) -> None:
        """Make the target with these columns, unless another batch was first."""

    @abstractmethod
    def _can_have(self, field: pa.Field) -> bool:
        """Say whether this column could be added or, if there is one of its name, all its values cast to its type."""

    @abstractmethod
    def _widen(self, schema: pa.Schema) -> None:
        """Give all rows these columns. It may do less if another batch changes them too."""

    @abstractmethod
    def _days(self, after: str | None = None) -> set[str]:
        """Give the run dates that may have rows. Those up to `after` may be left out."""

    @abstractmethod
    def _rows(self, day: str) -> pa.Table:
        """Give all of a date's rows."""

    @abstractmethod
    def _is_stamped(self, day: str) -> bool:
        """Say whether the target knows who wrote any rows for this date."""

    @abstractmethod
    def _stamps(self, day: str, placed: Sequence[Placed] | None = None) -> Mapping[str, Stamp]:
        """Give a date's stamps by series: all of them, or at least those that these forecasts would replace."""

    @abstractmethod
    def _try_writing(self, columns: Columns | None) -> None:
        """Do what a write does, and change no row."""

    @abstractmethod
    def _write(self, columns: Columns, day: str, fitted: Sequence[Placed]) -> Iterator[tuple[Placed, str | None]]:
        """Write, and give each forecast with its error. Raises ChangedError if its stamps or the columns are stale."""


def _series_of(columns: Columns, forecasts: Iterable[tuple[str, Labels]]) -> Iterator[tuple[str, str]]:
    for fleet, labels in forecasts:
        with suppress(KeyError, TargetError):
            yield slot_of(columns.fit_labels(labels)).series, fleet


def _by_day(forecasts: Iterable[Placed]) -> dict[str, list[Placed]]:
    found = defaultdict(list)
    for each in forecasts:
        found[each.slot.day].append(each)
    return found


def _today() -> date:
    return datetime.now(UTC).date()
