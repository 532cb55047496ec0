"""Turns a CSV file into a typed Parquet file, so that it is decoded once however many subsets are pulled from it."""

import logging
import tempfile
import threading
import weakref
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache.sources.base import raise_if_cancelled
from sweepfleet.cache.sources.files.catalog import Use
from sweepfleet.cache.sources.files.delimited import MISSING_MARKS, DelimitedFile
from sweepfleet.cache.sources.files.spellings import (
    TABLE_MOMENTS,
    TABLE_NUMBERS,
    TABLE_SPELLINGS,
    Candidates,
    Spelling,
    first_misfit,
    usual_habits,
)

log = logging.getLogger(__name__)

_ROUGHLY_A_NUMBER = r"^[-+(\p{Sc} ]*\p{Nd}[\p{Nd}.,\x{FF0E}]*[-)%\p{Sc} ]*$"
_SAMPLE = 25


class CsvTable:
    """A typed copy of a CSV file. `doubts` has the error for each use of a column that could give wrong rows."""

    def __init__(self, path: Path, cancel: threading.Event) -> None:
        file = DelimitedFile(path)
        self.columns: list[str] = file.table.column_names
        self.header_doubt = file.header_doubt
        self.doubts: dict[tuple[str, Use], str] = {}
        found = {name: Candidates(file, name, _values(file.table[name]), TABLE_SPELLINGS) for name in self.columns}
        habits, typed = usual_habits(file, found.values()), {name: file.table[name] for name in self.columns}
        for name, candidates in found.items():
            raise_if_cancelled(cancel)
            try:
                typed[name] = self._typed(file, name, candidates, habits)
            except SweepfleetError as doubt:
                self.doubts[name, "any"] = str(doubt)
        # A file with no name leaves nothing behind when the process is killed.
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, copy.close)
        pq.write_table(pa.table(typed), copy, row_group_size=1 << 17)
        copy.flush()
        self.parquet = f"/dev/fd/{copy.fileno()}"

    def _typed(self, file: DelimitedFile, name: str, found: Candidates, habits: set[str | None]) -> pa.ChunkedArray:
        texts, values = file.table[name], found.texts
        if not values:
            return texts
        if not found.left:
            _refuse_mixed(file, name, values)
        if not (found.left and pa.types.is_temporal(found.left[0].type)) and (odd := _spoiler(texts, found)):
            cause = f'{file.locate(name, odd)}: "{odd}" stays as typed, and makes the column text.'
            fix = f"Write plain values and leave missing ones empty, or write try_cast({name} as double) in the query."
            log.warning("%s %s", cause, fix)
            if found.left and found.left[0] in TABLE_NUMBERS:
                self.doubts[name, "sorted"] = f"{cause} As text, 10 would sort before 9. {fix}"
            return texts
        if not found.left:
            return texts
        spelling = found.choose(habits)
        if spelling in TABLE_NUMBERS and (twins := _twins(values.unique(), spelling)):
            self.doubts[name, "key"] = (
                f'{file.locate(name, twins[1])}: "{twins[1]}" and "{twins[0]}" are one number, but may be two keys. '
                f"Spell them alike, or read the table as read_csv('{file.path.name}', types = {{'{name}': 'varchar'}})."
            )
        return spelling.read(pc.if_else(_is_missing(texts), None, texts))


def _is_missing(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.is_in(texts, pa.array([None, "", *MISSING_MARKS]))


def _values(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    return texts.filter(pc.invert(_is_missing(texts)))


def _refuse_mixed(file: DelimitedFile, name: str, values: pa.ChunkedArray) -> None:
    """A column that no one spelling fits is no text if it is mostly dates, or has numbers with both decimal marks."""
    sample = [pa.array([text]) for text in values[:_SAMPLE].to_pylist()]
    for spellings in (TABLE_MOMENTS, TABLE_NUMBERS):
        fitting = {
            each: sum(map(each.fits, sample)) for each in spellings if any(each.matches(values[:_SAMPLE]).to_pylist())
        }
        if 2 * sum(any(each.fits(text) for each in fitting) for text in sample) > len(sample):
            usual = [each for each, count in fitting.items() if count == max(fitting.values())]
            odd = (distinct := values.unique()).slice(first_misfit(distinct, usual), 1)
            if spellings is TABLE_MOMENTS or any(each.fits(odd) for each in spellings):
                kind, form = ("date", "YYYY-MM-DD") if spellings is TABLE_MOMENTS else ("number", "1234.5")
                raise SweepfleetError(
                    f'{file.locate(name, str(odd[0]))}: "{odd[0]}" is not a {kind} spelt like the others. '
                    f"Write every one as {form}, and leave missing ones empty."
                )


def _spoiler(texts: pa.ChunkedArray, candidates: Candidates) -> str | None:
    """Give a value that keeps a column text, where the user will have expected a type."""
    values = candidates.texts
    if not (candidates.left or pc.mean(pc.match_substring_regex(values, _ROUGHLY_A_NUMBER)).as_py() > 0.5):
        return None
    odd = None if candidates.left else values.filter(pc.match_substring_regex(values, "^[^-+0-9.,]|.[^0-9.,]"))
    return next(map(str, odd or texts.filter(pc.is_in(texts, pa.array(MISSING_MARKS)))), None)


def _twins(distinct: pa.Array, spelling: Spelling) -> list[str]:
    """Give two texts that are read as one number, if there are any."""
    numbers = spelling.read(distinct)
    firsts = distinct.take(pc.index_in(numbers, numbers))
    at = pc.index(pc.equal(firsts, distinct), False).as_py()
    return [] if at < 0 else [str(firsts[at]), str(distinct[at])]
