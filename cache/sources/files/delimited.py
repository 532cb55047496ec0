"""Finds the header of a CSV file, and has DuckDB read the rows below it as text."""

import csv
import re
import tempfile
from collections.abc import Collection, Iterator
from functools import reduce
from itertools import islice
from pathlib import Path
from statistics import multimode
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.cache.text import read_text

MISSING_MARKS = ("NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N", "-", "?")
_SEPARATORS = "\t;|,"  # On a tie the rarer wins: "1,5;2,5" has two cells.
_NO_SEPARATOR = "\x1f"
_HEAD_ROWS = 200
_LONGEST_ROW = 8 << 20
_DATUM = re.compile(r"[-+]?\d[\d\s.,:/-]*")
_TOTAL = re.compile(r"(?i)((grand |sub)?total[es]?|totaal|sum|summe|gesamt(summe|ergebnis)?)\W*(\(.*\))?")
_READ = """from read_csv($file, columns = $columns, delim = $separator, quote = '"', escape = '"', header = false,
    auto_detect = false, allow_quoted_nulls = $quotes_all, max_line_size = $longest, store_rejects = true)"""


def tidy_name(name: str) -> str:
    """Spell a header as SQL would: " Store ID" is store_id."""
    return "_".join(name.lower().split())


class _Row(NamedTuple):
    last_line: int
    cells: list[str]


class DelimitedFile:
    """`table` has the rows as trimmed text. With `keys`, the header is the first row that names them all.

    Without them, `header_doubt` says so if a line that was skipped could be the header too.
    """

    def __init__(self, path: Path, keys: Collection[str] = ()) -> None:
        self.path, self._text = path, read_text(path)
        if (hole := self._text.find("\0")) >= 0:
            line = self._text.count("\n", 0, hole) + 1
            raise SweepfleetError(f"{path}, line {line}: a zero byte is not text. The file is damaged: save it again.")
        heads = {each: list(islice(self._rows(each), _HEAD_ROWS)) for each in _NO_SEPARATOR + _SEPARATORS}
        if not heads[","]:
            raise SweepfleetError(f"{path} is empty. It needs a header that names its columns, and then its rows.")
        self.separator, header = _named_header(path, heads, keys) if keys else _likely_header(path, heads)
        self._header_line, titles = header
        self.header_doubt = None if keys else _header_doubt(path, heads[self.separator], header)
        # Some programs end only the header with a separator.
        width = _usual_width([row for row in heads[self.separator] if row > header] or [header])
        titles = titles if any(titles[width:]) else titles[:width]
        self._names = [tidy_name(title) or f"column{place}" for place, title in enumerate(titles, 1)]
        if (count := self._names.count(name := multimode(self._names)[0])) > 1:
            raise SweepfleetError(f'{path}, line {header.last_line}: {count} columns are named "{name}". Rename one.')

        columns = list(map(_trimmed, self._read().columns))
        cells = [column.fill_null("") for column in columns]
        blank, repeated = (reduce(pc.and_, map(pc.equal, cells, row)) for row in ([""] * len(titles), titles))
        used = [title or pc.any(pc.not_equal(column, "")).as_py() for title, column in zip(titles, cells, strict=True)]
        table = pa.table(columns, self._names).filter(pc.invert(pc.or_(blank, repeated)))
        self.table = table.select([place for place, is_used in enumerate(used) if is_used])
        self._refuse_total()

    def locate(self, name: str, text: str) -> str:
        """Say where a value first stands, for a message."""
        at, rows = self._names.index(name), self._rows(self.separator)
        line = next((line for line, cells in rows if line > self._header_line and cells[at : at + 1] == [text]), None)
        return f'{self.path}, {f"line {line}, " if line else ""}column "{name}"'

    def _rows(self, separator: str) -> Iterator[_Row]:
        csv.field_size_limit(max(csv.field_size_limit(), len(self._text)))
        lines = (line[0] for line in re.finditer(r".*\n?", self._text))
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        return (_Row(reader.line_num, cells) for row in reader if any(cells := [cell.strip() for cell in row]))

    def _read(self) -> pa.Table:
        import duckdb

        separator, skipped = self.separator, self._header_line
        body = b"".join(self._text.encode().split(b"\n", skipped)[skipped:])
        quoted = re.compile(rf'"(?:[^"]|"")*"(?:{re.escape(separator)}"(?:[^"]|"")*")*\s*|[\s{separator}]*'.encode())
        quotes_all = all(quoted.fullmatch(line[0]) for line in islice(re.finditer(b".+", body), _HEAD_ROWS))
        options = {"separator": separator, "quotes_all": quotes_all, "longest": _LONGEST_ROW}
        with tempfile.TemporaryFile() as file, duckdb.connect() as session:
            file.write(body)
            file.flush()
            options |= {"file": f"/dev/fd/{file.fileno()}", "columns": dict.fromkeys(self._names, "varchar")}
            table = session.sql(_READ, params=options).to_arrow_table()
            session.execute("select line_byte_position, csv_line, error_type from reject_errors order by 1")
            for start, row, fault in iter(session.fetchone, None):
                if row.strip(f'{separator} \t\n"\x1a') or fault == "UNQUOTED VALUE":
                    line = skipped + 1 + body.count(b"\n", 0, body.find(row.strip().encode(), max(start - 1, 0)))
                    raise SweepfleetError(f"{self.path}, line {line}: {self._explain(row.strip(), fault)}")
        return table

    def _explain(self, row: str, fault: str) -> str:
        if fault == "UNQUOTED VALUE":
            return 'a quote is not closed where its cell ends. Close it, and write a quote inside a value as "".'
        return (
            f"{row!r:.100} does not have the {len(self._names)} cells of the header on line {self._header_line}. "
            f"Complete or remove the line, and put quotes straight around any value that holds {self.separator!r}."
        )

    def _refuse_total(self) -> None:
        """A spreadsheet adds its sum as a last row, labelled in its first cell of text. No other row has that label."""
        for last in self.table[-1:].to_pylist():
            name, label = next(((name, text) for name, text in last.items() if not _is_value(text)), ("", ""))
            if _TOTAL.fullmatch(label) and pc.index(self.table[name], label).as_py() == len(self.table) - 1:
                fix = "Remove the line or, if it is data, move it up."
                raise SweepfleetError(f'{self.locate(name, label)}: "{label}" looks like a sum of other rows. {fix}')


def _trimmed(raw: pa.ChunkedArray) -> pa.ChunkedArray:
    """Drop the padding around values, and the quotes that it hid from DuckDB. Padding around nothing is null."""
    trimmed = pc.utf8_trim_whitespace(raw)
    if trimmed == raw:
        return raw
    unquoted = pc.replace_substring(pc.utf8_slice_codeunits(trimmed, 1, -1), '""', '"')
    trimmed = pc.if_else(pc.utf8_is_space(raw), None, trimmed)
    return pc.if_else(pc.match_substring_regex(raw, r'^ +".*" *$'), unquoted, trimmed)


def _usual_width(rows: list[_Row]) -> int:
    return max(multimode(len(row.cells) for row in rows), default=1)


def _named_header(path: Path, heads: dict[str, list[_Row]], keys: Collection[str]) -> tuple[str, _Row]:
    def missing(row: _Row) -> list[str]:
        return sorted(set(map(tidy_name, keys)) - set(map(tidy_name, row.cells)))

    rows = [(separator, row) for separator, head in heads.items() for row in head]
    separator, header = min(rows, key=lambda it: (len(missing(it[1])), it[1].last_line))
    for key in missing(header):
        near = did_you_mean(key, (cell for _, row in rows if row.last_line < 10 for cell in row.cells))
        raise SweepfleetError(f'{path} has no column "{key}".{near} Put this header above its rows: {",".join(keys)}')
    return separator, header


def _is_value(cell: str | None) -> bool:
    """Say whether a cell is a number, a date or missing, and so no name."""
    return bool(not cell or cell in MISSING_MARKS or _DATUM.fullmatch(cell))


def _filled(row: _Row) -> set[int]:
    return {place for place, cell in enumerate(row.cells) if cell}


def _likely_header(path: Path, heads: dict[str, list[_Row]]) -> tuple[str, _Row]:
    """DuckDB's own sniffer takes a padded title for the header, and skips rows that it finds irregular."""
    widths = {each: _usual_width(heads[each]) for each in _SEPARATORS}
    regular = {each: [row for row in heads[each] if len(row.cells) == width] for each, width in widths.items()}
    separator = max((each for each in widths if widths[each] > 1), key=lambda each: len(regular[each]), default=",")
    rows, used = heads[separator], set().union(*map(_filled, regular[separator]))
    # A header may leave an index's columns unnamed, or one other. A title stops short of the last column.
    full = [row for row in rows if max(used) in _filled(row) or len(_filled(row)) >= max(len(used) - 1, 2)]
    header, *below = full
    # The line that names every column goes before one that does not, as "region,units" below "Exported,2024-05-01".
    if len(below) > 1 and not _names_all(header, used) and _names_all(below[0], used):
        columns = zip(*(row.cells for row in below[1:]), strict=False)
        header = below[0] if any(any(column) and all(map(_is_value, column)) for column in columns) else header
    if all(map(_DATUM.fullmatch, filter(None, header.cells))) and header.cells != list(map(str, range(len(used)))):
        raise SweepfleetError(
            f"{path}, line {header.last_line}: {separator.join(header.cells)!r:.100} looks like data, not a header. "
            "Put a line with the columns' names above it."
        )
    return separator, header


def _names_all(row: _Row, used: set[int]) -> bool:
    return used <= {place for place, cell in enumerate(row.cells) if not _is_value(cell)}


def _header_doubt(path: Path, rows: list[_Row], header: _Row) -> str | None:
    """A skipped line is surely a title if it has one cell, or if it is shorter than a header of nothing but names."""
    is_plain = _names_all(header, _filled(header))
    for row in rows[: rows.index(header)]:
        if len(row.cells) == len(header.cells) > 1 and (row.cells[-1] or (len(_filled(row)) > 1 and not is_plain)):
            return (
                f"{path}: the header may be line {row.last_line} ({', '.join(row.cells):.80}) or line "
                f"{header.last_line} ({', '.join(header.cells):.80}). Name every column in the first, or remove it."
            )
    return None
