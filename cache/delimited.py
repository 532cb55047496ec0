"""Splits a delimited text file into named columns of text, however it was saved."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.cache.text import encoding_of, open_text

_SEPARATORS = ("\t", ";", "|", ",")  # On a tie the rarer wins: "1,5;2,5" has two cells.
_NO_SEPARATOR = "\x1f"
_HEAD_LINES = 200
_BLOCK = 8 << 20  # also the longest row
_DATUM = re.compile(r"[-+]?\d[\d\s.,:/-]*")
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


def tidy_name(name: str) -> str:
    """Spell a header as SQL would: " Store ID" is store_id."""
    return "_".join(name.lower().split())


@dataclass(frozen=True)
class _Row:
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def data(self) -> int:
        return sum(bool(_DATUM.fullmatch(cell)) for cell in self.cells)


@dataclass(frozen=True)
class DelimitedFile:
    """A file whose encoding, separator and header are known."""

    path: Path
    encoding: str
    separator: str
    header: tuple[str, ...]
    header_line: int
    quotes_all: bool

    @property
    def names(self) -> list[str]:
        return [tidy_name(cell) or f"column{place}" for place, cell in enumerate(self.header, 1)]

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Give the rows as trimmed text, with null for an empty cell, leaving out blank rows and repeated headers."""
        spans_lines, last, empties = False, {}, Counter[str]()
        for raw in self._raw_batches():
            columns = list(map(_trimmed, raw.columns))
            for place, column in enumerate(columns):
                if pc.match_substring_regex(column, "[\r\n]").true_count:
                    columns[place], spans_lines = pc.replace_substring_regex(column, "\r\n?", "\n"), True
            cells = [column.fill_null("") for column in columns]
            blank = reduce(pc.and_, (pc.equal(column, "") for column in cells))
            repeated = reduce(pc.and_, map(pc.equal, cells, self.header))
            batch = pa.record_batch(columns, self.names).filter(pc.invert(pc.or_(blank, repeated)))
            if batch.num_rows:
                last = batch[-1:].to_pylist()[0]
                empties.update({name: batch[name].null_count for name in last})
                yield batch
        if spans_lines:
            # Arrow lets a stray quote swallow the rows after it. The slower reader objects.
            for _ in self._rows(strict=True):
                pass
        self._refuse_total(last, empties)

    def _refuse_total(self, last: dict[str, str | None], empties: Counter[str]) -> None:
        """A last row that says "Total", and is empty where no other row is, was added by a spreadsheet."""
        name, text = next(((name, text) for name, text in last.items() if text), ("", ""))
        if _TOTAL.fullmatch(text) and any(cell is None and empties[each] == 1 for each, cell in last.items()):
            raise SweepfleetError(
                f'{self.locate(name, text)}: "{text}" looks like a sum of the rows above. '
                "Remove the line or, if it is data, move it up."
            )

    def locate(self, name: str, text: str) -> str:
        """Say where a value first stands, for a message."""
        place = self.names.index(name)
        line = next((row.last_line for row in self._rows() if row.cells[place : place + 1] == [text]), None)
        return f'{self.path}, {f"line {line}, " if line else ""}column "{name}"'

    def _raw_batches(self) -> Iterator[pa.RecordBatch]:
        if not any(row.filled for row in self._rows()):
            return
        try:
            with pyarrow.csv.open_csv(
                self.path,
                pyarrow.csv.ReadOptions(
                    encoding=self.encoding.removesuffix("-sig"),
                    skip_rows=self.header_line,
                    column_names=self.names,
                    block_size=_BLOCK,
                    use_threads=False,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.separator,
                    newlines_in_values=True,
                    invalid_row_handler=lambda row: "error" if row.text.strip(f'{self.separator} \t"\x1a') else "skip",
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(self.names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                    quoted_strings_can_be_null=self.quotes_all,
                ),
            ) as reader:
                yield from reader
        except pa.ArrowInvalid as error:
            for row in self._rows(strict=True):
                if row.filled and len(row.cells) != len(self.header):
                    raise SweepfleetError(
                        f"{self.path}, line {row.last_line}: {self.separator.join(row.cells)!r:.100} does not have "
                        f"the {len(self.header)} cells of the header on line {self.header_line}. Complete or remove "
                        f"the line, and put quotes straight around any value that holds {self.separator!r}."
                    ) from None
            raise SweepfleetError(f"{self.path} cannot be read as CSV: {error}. Save it again as CSV.") from error

    def _rows(self, *, strict: bool = False) -> Iterator[_Row]:
        with open_text(self.path, self.encoding) as file:
            reader = csv.reader(islice(file, self.header_line, None), delimiter=self.separator, strict=strict)
            line = self.header_line
            try:
                for cells in reader:
                    line = self.header_line + reader.line_num
                    yield _Row(line, [cell.strip() for cell in cells])
            except csv.Error as error:
                raise SweepfleetError(
                    f"{self.path}, line {line + 1}: a quote is not closed where its cell ends ({error}). "
                    'Close it, and write a quote inside a value as "".'
                ) from None


def sniff(path: Path, columns: Collection[str] = ()) -> DelimitedFile:
    """Find a file's layout. With `columns`, the header is the first row that names them all."""
    # The default of 128 kB is less than a JSON cell may hold.
    csv.field_size_limit(max(csv.field_size_limit(), _BLOCK))
    encoding = encoding_of(path)
    with open_text(path, encoding) as file:
        lines = list(islice(file, _HEAD_LINES))
    splits = {separator: _split(path, lines, separator) for separator in (_NO_SEPARATOR, *_SEPARATORS)}
    if not any(splits[","]):
        raise SweepfleetError(f"{path} is empty. It needs a header that names its columns, and then its rows.")
    separator, header = _named_header(path, splits, columns) if columns else _likely_header(path, splits)

    # Some programs end every line with a separator, except the header, or only the header.
    body = [row for row in splits[separator] if row.last_line > header.last_line]
    width, cells = _usual_width(body or [header]), header.cells
    if not any(cell for row in [header, *body] for cell in row.cells[min(width, len(cells)) :]):
        cells = (cells + [""] * width)[:width]
    quoted = re.compile(rf'"(?:[^"]|"")*"(?:{re.escape(separator)}"(?:[^"]|"")*")*\s*')
    quotes_all = all(quoted.fullmatch(line) for line in lines[header.last_line :] if line.strip(f"{separator} \n"))

    found = DelimitedFile(path, encoding, separator, tuple(cells), header.last_line, quotes_all)
    for name, count in Counter(found.names).items():
        if count > 1:
            raise SweepfleetError(f'{path}, line {header.last_line}: {count} columns are named "{name}". Rename one.')
    return found


def _trimmed(raw: pa.Array) -> pa.Array:
    """Drop the padding around values. Padding around nothing is null."""
    trimmed = pc.utf8_trim_whitespace(raw)
    padded = pc.not_equal(trimmed, raw)
    if not padded.true_count:
        return raw
    trimmed = pc.if_else(pc.and_(padded, pc.equal(trimmed, "")), None, trimmed)
    # After a space, Arrow takes quotes for part of the value.
    unquoted = pc.replace_substring(pc.utf8_slice_codeunits(trimmed, 1, -1), '""', '"')
    return pc.if_else(pc.match_substring_regex(raw, r'^ +".*" *$'), unquoted, trimmed)


def _split(path: Path, lines: list[str], separator: str) -> list[_Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        rows = [_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise SweepfleetError(f"{path} cannot be read as CSV: {error}. Save it again as CSV.") from None
    return [row for row in rows if row.filled]


def _usual_width(rows: Sequence[_Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _named_header(path: Path, splits: dict[str, list[_Row]], columns: Collection[str]) -> tuple[str, _Row]:
    wanted = set(map(tidy_name, columns))
    rows = [(separator, row) for separator, split in splits.items() for row in split]
    separator, best = max(rows, key=lambda it: (len(wanted & set(map(tidy_name, it[1].cells))), -it[1].last_line))
    missing = sorted(wanted - set(map(tidy_name, best.cells)))
    if missing:
        near = did_you_mean(missing[0], (cell for _, row in rows if row.last_line < 10 for cell in row.cells))
        raise SweepfleetError(
            f'{path} has no column "{missing[0]}".{near} Put this header above its rows: {",".join(columns)}'
        )
    return separator, best


def _likely_header(path: Path, splits: dict[str, list[_Row]]) -> tuple[str, _Row]:
    def merit(separator: str) -> tuple[bool, int]:
        rows = splits[separator]
        width = _usual_width(rows) if rows else 1
        regular = sum(len(row.cells) == width for row in rows)
        return width > 1, regular

    separator = max(_SEPARATORS, key=merit)
    if not merit(separator)[0]:
        separator = ","
    rows = splits[separator]
    width = _usual_width(rows)
    used = len({place for row in rows if len(row.cells) == width for place, cell in enumerate(row.cells) if cell})
    # A header names every column in use, but for an index's. A title has fewer cells, though it may be padded.
    full = [
        row for row in rows if row.filled >= max(used - 1, min(used, 2)) or (len(row.cells) == 2 and not row.cells[0])
    ]
    header, *after = full or rows
    # "Exported,2024-05-01" above "region,units" above "emea,3".
    if len(after) > 1 and header.data and not after[0].data and all(row.data for row in after[1:]):
        header = after[0]
    if header.data == header.filled and header.cells != [str(place) for place in range(width)]:
        raise SweepfleetError(
            f"{path}, line {header.last_line}: {separator.join(header.cells)!r:.100} looks like data, not a header. "
            "Put a line with the names of the columns above it."
        )
    return separator, header
