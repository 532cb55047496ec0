"""Writes a Parquet target. Plain readers take every file, so each write replaces or creates one file whole.

A forecast's first write gives it a home in one part, and it never moves, since no write can change two files at once.
A date's parts are numbered. New forecasts go into the last while it is open, and only then into the next. So two
batches that add the same subset write the same file, and one of them loses and reads the other's.
"""

import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from sweepfleet.orchestrator.forecasts.base import ChangedError, TargetError
from sweepfleet.orchestrator.forecasts.casts import CANNOT
from sweepfleet.orchestrator.forecasts.columns import Columns
from sweepfleet.orchestrator.forecasts.fitting import Placed, joined
from sweepfleet.orchestrator.forecasts.parquet import layout, widening
from sweepfleet.orchestrator.forecasts.parquet.data_set import DataSet
from sweepfleet.orchestrator.forecasts.parquet.layout import HEAD, Head, Part
from sweepfleet.orchestrator.forecasts.rules import Author, Stamp
from sweepfleet.orchestrator.forecasts.target import Target

# Replacing one forecast rewrites its whole part, which these keep cheap. A larger forecast gets a part to itself.
FULL_AT, MOST_FORECASTS, MOST_BYTES = 64, 128, 4 * 2**20

# A batch moves its date among the head's last so many before each write.
_LIVE_DAYS = 16


@dataclass
class _Day:
    """A date's parts, as this batch last saw them."""

    parts: dict[str, Part] = field(default_factory=dict)
    homes: dict[str, str] = field(default_factory=dict)
    stamps: dict[str, Stamp] = field(default_factory=dict)
    last: int = -1
    revision: int = 0

    def note(self, name: str, part: Part | None) -> None:
        for series in self.parts.pop(name).stamps if name in self.parts else ():
            self.homes.pop(series, None)
            self.stamps.pop(series, None)
        if part:
            self.parts[name] = part
            self.homes |= dict.fromkeys(part.stamps, name)
            self.stamps |= part.stamps
            self.revision = max(self.revision, part.revision)
            if name.startswith(layout.PARTS):
                self.last = max(self.last, layout.part_number(name))

    def next_home(self, day: str) -> str:
        last = self.parts.get(name := layout.part_name(day, self.last))
        return name if last and last.is_open else layout.part_name(day, self.last + 1)


class ParquetTarget(Target):
    def __init__(self, name: str, author: Author) -> None:
        super().__init__(name, author)
        self._files = DataSet(name)
        self._head, self._schema = Head([]), pa.schema([])
        self._head_version: str | None = None
        self._seen: dict[str, _Day] = {}

    def close(self) -> None:
        self._files.close()

    def _try_writing(self, columns: Columns | None) -> None:
        # Readers pass over a file that is hidden, empty and not named as Parquet.
        probe = f".probe-{uuid.uuid4().hex}"
        self._files.swap(probe, b"", None)
        self._files.delete(probe)

    # The head

    def _read_columns(self) -> Columns | None:
        while self._read_head():
            if self._head.next_schema is None:
                return Columns(self.name, self._schema, self._head.labels)
            with suppress(ChangedError):
                self._finish_widening(layout.schema_from_text(self._head.next_schema))
        return None

    def _read_head(self) -> bool:
        content, version = self._files.read(HEAD) or (None, None)
        if content is None:
            # Each file has the columns, so the data set outlives a rule that removes its oldest files.
            names = [name for name in self._files.names("") if not name.startswith(".")]
            if others := [name for name in names if name != HEAD and not layout.OUR_FILE.fullmatch(name)]:
                raise TargetError(
                    f'{self.name} holds other things than forecasts, such as "{others[0]}". '
                    "Choose a new or empty folder."
                )
            if HEAD in names:
                return self._read_head()
            if not names or (content := self._files.footer(names[-1])) is None:
                return False
        elif version == self._head_version:
            return True
        with self._files.parsing(HEAD if version else names[-1]):
            self._schema, found = layout.schema_of(content), layout.about(content)
            self._head = Head(**found) if "days" in found else self._head_from_files(found)
        self._head_version = version
        return True

    def _head_from_files(self, found: Mapping[str, Any]) -> Head:
        days: dict[bool, set[str]] = {True: set(), False: set()}
        for name, day in self._files.dated(self._schema):
            days[name.startswith(layout.PARTS)].add(day)
        head = Head(found["labels"], found.get("revision", 0))
        return replace(head, days=sorted(days[True]), old_days=sorted(days[False]))

    def _write_head(self, head: Head, schema: pa.Schema) -> None:
        if not self._files.swap(HEAD, layout.encode(schema.empty_table(), head), self._head_version):
            raise ChangedError

    def _create(self, schema: pa.Schema) -> None:
        self._files.swap(HEAD, layout.encode(schema.empty_table(), Head(self._first.labels)), None)

    # Reading

    def _days(self, after: str | None = None) -> set[str]:
        return {*self._head.days, *self._head.old_days}

    def _is_stamped(self, day: str) -> bool:
        return day in self._head.days

    def _stamps(self, day: str, placed: Sequence[Placed] | None = None) -> Mapping[str, Stamp]:
        if placed is None or (seen := self._seen.get(day)) is None:
            names, seen = self._names(day), _Day()
            for name, part in zip(names, self._files.threads.map(self._files.read_part, names), strict=True):
                seen.note(name, part)
            self._seen.setdefault(day, seen)
        return seen.stamps

    def _names(self, day: str) -> list[str]:
        names = self._files.names(layout.part_prefix(day)) if day in self._head.days else []
        if day in self._head.old_days:
            names += [name for name, its_day in self._files.dated(self._schema, layout.SINGLES) if its_day == day]
        return names

    def _rows(self, day: str) -> pa.Table:
        def rows_in(name: str) -> list[pa.Table]:
            found = self._files.read(name)
            with self._files.parsing(name):
                return [widening.conformed(layout.rows_of(found[0]), self._schema)] if found else []

        parts = self._files.threads.map(rows_in, self._names(day))
        return joined([rows for each in parts for rows in each], self._schema)

    # Writing forecasts

    def _write(self, columns: Columns, day: str, fitted: Sequence[Placed]) -> Iterator[tuple[Placed, None]]:
        seen = self._seen[day]
        if day not in self._head.days[-_LIVE_DAYS:] or self._head_version is None:
            head = replace(self._head, days=[*(each for each in self._head.days if each != day), day])
            self._write_head(head, self._schema)
            raise ChangedError
        if seen.revision > self._head.revision:
            raise ChangedError
        by_home: dict[str | None, list[Placed]] = defaultdict(list)
        for each in fitted:
            by_home[seen.homes.get(each.slot.series)].append(each)
        new = by_home.pop(None, [])
        homes = {str(name): placed for name, placed in by_home.items()}
        results = self._files.threads.map(lambda name: self._rewrite(name, seen.parts[name], day, homes[name]), homes)
        parts = dict(zip(homes, results, strict=True))
        for name, part in parts.items():
            seen.note(name, part or self._files.read_part(name))
            yield from ((each, None) for each in homes[name] if part)
        if None in parts.values():
            raise ChangedError
        while new:
            known = seen.parts.get(name := seen.next_home(day))
            taken, new = _as_many_as_fit(known, new)
            if (part := self._rewrite(name, known, day, taken, full=bool(new))) is None:
                self._catch_up(day)
                raise ChangedError
            seen.note(name, part)
            yield from ((each, None) for each in taken)

    def _catch_up(self, day: str) -> None:
        """Read the parts that other batches have added to."""
        seen = self._seen[day]
        while True:
            name = seen.next_home(day)
            seen.note(name, part := self._files.read_part(name))
            if part is None or part.is_open:
                return

    def _rewrite(
        self, name: str, known: Part | None, day: str, fitted: Sequence[Placed], *, full: bool = False
    ) -> Part | None:
        """Put forecasts into a part, or into a new one if none is `known`. Gives None if the part has changed."""
        stamps, tables, version = dict[str, Stamp](), list[pa.Table](), None
        if known:
            content, version = self._files.read(name) or (None, None)
            if content is None or self._files.parse(name, content) != known:
                return None
            with self._files.parsing(name):
                stamps, tables = _without(known, content, {each.slot.series for each in fitted}, self._schema)
        stamps |= {each.slot.series: self._stamp(each) for each in fitted}
        rows = joined([*tables, *(each.rows for each in fitted if each.rows)], self._schema).combine_chunks()
        is_open = (not known or known.is_open) and not full and len(stamps) < FULL_AT and rows.nbytes < MOST_BYTES
        part = Part(self._head.labels, day, stamps, self._head.revision, is_open, rows.nbytes)
        return part if self._files.swap(name, layout.encode(rows, part), version) else None

    # Changing the columns

    def _can_have(self, field: pa.Field) -> bool:
        try:
            layout.encode(pa.schema([field]).empty_table(), self._head)
        except CANNOT:
            return False
        if field.name not in self._schema.names or self._schema.field(field.name).type == pa.null():
            return True
        return widening.can_cast(self._files, field)

    def _widen(self, schema: pa.Schema) -> None:
        # Until all files are done, pyarrow and DuckDB cast each to the head's columns, and cannot cast to null.
        meanwhile = pa.schema(schema.field(each.name) if each.type == pa.null() else each for each in self._schema)
        head = replace(self._head, revision=self._head.revision + 1, next_schema=layout.schema_to_text(schema))
        self._write_head(head, meanwhile)

    def _finish_widening(self, schema: pa.Schema) -> None:
        """Any batch that finds a change begun does this, so a kill leaves nothing that the next cannot finish."""
        self._seen.clear()
        try:
            widening.rewrite_all(self._files, self._head, schema, live_days=self._head.days[-_LIVE_DAYS:])
        except widening.LossError as error:
            # Another batch wrote such a value just before the change began.
            place = schema.get_field_index(name := error.args[0])
            self._widen(schema.set(place, self._schema.field(name)))
        else:
            self._write_head(replace(self._head, next_schema=None), schema)


def _as_many_as_fit(part: Part | None, new: list[Placed]) -> tuple[list[Placed], list[Placed]]:
    held, size = (len(part.stamps), part.size) if part else (0, 0)
    count = 0
    for each in new[: MOST_FORECASTS - held]:
        size += each.size
        if size > MOST_BYTES and held + count:
            break
        count += 1
    return new[:count], new[count:]


def _without(part: Part, content: bytes, gone: set[str], schema: pa.Schema) -> tuple[dict[str, Stamp], list[pa.Table]]:
    """Give a part's stamps and rows, but for these series."""
    stamps = {series: stamp for series, stamp in part.stamps.items() if series not in gone}
    if not stamps:
        return {}, []
    rows, tables, start, end = widening.conformed(layout.rows_of(content), schema), [], 0, 0
    for series, stamp in part.stamps.items():
        if series in gone:
            tables.append(rows.slice(start, end - start))
            start = end + stamp.rows
        end += stamp.rows
    if end != rows.num_rows:
        raise ValueError("the stamps do not count these rows")
    return stamps, [*tables, rows.slice(start)]
