"""Turns a CSV file into typed Parquet, so that it is decoded once however many subsets are pulled from it."""

import logging
import tempfile
import threading
import weakref
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sweepfleet.cache.delimited import DelimitedFile, sniff
from sweepfleet.cache.sources.base import raise_if_cancelled
from sweepfleet.cache.spellings import Ambiguity, Candidates, Spelling, booleans, moments, numbers, usual_habits

log = logging.getLogger(__name__)

_SPELLINGS = (*booleans(loose=False), *numbers(padded=False), *moments(compact=False))
_MISSING_MARKS = ("NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N", "-", "?")
_DIGITS = r"^[-+]?[0-9.,]+$"
_ROUGHLY_A_NUMBER = r"^[-+(\p{Sc} ]*\p{Nd}[\p{Nd}.,\x{FF0E}]*[-)%\p{Sc} ]*$"


class CsvTable:
    """A typed copy of a CSV file. `doubts` says, for each ambiguous column, why it cannot be read."""

    def __init__(self, path: Path, cancel: threading.Event) -> None:
        # A file with no name leaves nothing behind when the process is killed.
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, copy.close)
        self.parquet = f"/dev/fd/{copy.fileno()}"
        self.doubts: dict[str, str] = {}

        file = sniff(path)
        spellings = self._survey(file, cancel)
        self.columns = list(spellings)
        schema = pa.schema({name: spelling.type if spelling else pa.string() for name, spelling in spellings.items()})
        with pq.ParquetWriter(copy, schema) as writer:
            for batch in file.batches():
                raise_if_cancelled(cancel)
                columns = [
                    spelling.read(_empty_as_null(batch[name])) if spelling else batch[name]
                    for name, spelling in spellings.items()
                ]
                writer.write_batch(pa.record_batch(columns, schema))
        copy.flush()

    def _survey(self, file: DelimitedFile, cancel: threading.Event) -> dict[str, Spelling | None]:
        """Choose each column's type from all of its values, since the last row may be the one with a fraction."""
        columns = {name: _Survey() for name in file.names}
        for batch in file.batches():
            raise_if_cancelled(cancel)
            for name, column in columns.items():
                column.add(_empty_as_null(batch[name]))

        habits = usual_habits(file.separator, [column.candidates for column in columns.values()])
        spellings: dict[str, Spelling | None] = {}
        for (name, column), title in zip(columns.items(), file.header, strict=True):
            if not title and column.candidates.example is None:
                continue
            try:
                spellings[name] = None if column.mark else column.candidates.choose(habits)
            except Ambiguity as doubt:
                spellings[name], self.doubts[name] = None, f"{file.locate(name, doubt.text)}: {doubt}"

        if spoilt := {name: column.spoiler for name, column in columns.items() if column.spoiler}:
            name, text = next(iter(spoilt.items()))
            log.warning(
                '%s: "%s" stays as typed. Values like it make these columns text: %s. '
                "Write plain values and leave missing ones empty, or use try_cast in the query.",
                *(file.locate(name, text), text, ", ".join(spoilt)),
            )
        return spellings


class _Survey:
    """What one column's values have shown so far."""

    def __init__(self) -> None:
        self.candidates = Candidates(_SPELLINGS)
        self.mark: str | None = None
        self._odd: str | None = None
        self._values = self._numeric = 0

    def add(self, texts: pa.Array) -> None:
        marked = pc.is_in(texts, pa.array(_MISSING_MARKS))
        self.mark = self.mark or _first(texts.filter(marked))
        texts = texts.filter(pc.invert(marked)).drop_null()
        self.candidates.narrow(texts)
        self._values += len(texts)
        if self.candidates.left:
            self._numeric += len(texts)
        else:
            self._numeric += pc.match_substring_regex(texts, _ROUGHLY_A_NUMBER).true_count
            self._odd = self._odd or _first(texts.filter(pc.invert(pc.match_substring_regex(texts, _DIGITS))))

    @property
    def spoiler(self) -> str | None:
        """A value that keeps the column text, where the user will have expected a type."""
        return (self._odd or self.mark) if self._numeric * 2 > self._values else None


def _first(texts: pa.Array) -> str | None:
    return str(texts[0].as_py()) if len(texts) else None


def _empty_as_null(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(texts, ""), None, texts)
