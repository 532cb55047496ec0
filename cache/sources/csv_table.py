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
from sweepfleet.cache.delimited import MISSING_MARKS, DelimitedFile
from sweepfleet.cache.sources.base import raise_if_cancelled
from sweepfleet.cache.spellings import TABLE_SPELLINGS, Candidates, usual_habits

log = logging.getLogger(__name__)

_ROUGHLY_A_NUMBER = r"^[-+(\p{Sc} ]*\p{Nd}[\p{Nd}.,\x{FF0E}]*[-)%\p{Sc} ]*$"


class CsvTable:
    """A typed copy of a CSV file. `doubts` says, for each ambiguous column, why it cannot be read."""

    def __init__(self, path: Path, cancel: threading.Event) -> None:
        file = DelimitedFile(path)
        self.columns: list[str] = file.table.column_names
        self.doubts: dict[str, str] = {}
        typed = {name: file.table[name] for name in self.columns}
        found = {name: Candidates(file, name, _values(texts), TABLE_SPELLINGS) for name, texts in typed.items()}
        spoilt = {name: text for name in typed if (text := _spoiler(typed[name], found[name]))}
        habits = usual_habits(file.separator, found.values())
        for name, texts in typed.items():
            raise_if_cancelled(cancel)
            if found[name].left and found[name].texts and name not in spoilt:
                try:
                    typed[name] = found[name].choose(habits).read(pc.if_else(pc.equal(texts, ""), None, texts))
                except SweepfleetError as doubt:
                    self.doubts[name] = str(doubt)
        if spoilt:
            name, text = next(iter(spoilt.items()))
            log.warning(
                '%s: "%s" stays as typed. Values like it make these columns text: %s. '
                "Write plain values and leave missing ones empty, or use try_cast in the query.",
                *(file.locate(name, text), text, ", ".join(spoilt)),
            )
        # A file with no name leaves nothing behind when the process is killed.
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, copy.close)
        pq.write_table(pa.table(typed), copy, row_group_size=1 << 17)
        copy.flush()
        self.parquet = f"/dev/fd/{copy.fileno()}"


def _values(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    return texts.filter(pc.invert(pc.is_in(texts, pa.array([None, "", *MISSING_MARKS]))))


def _spoiler(texts: pa.ChunkedArray, candidates: Candidates) -> str | None:
    """Give a value that keeps a column text, where the user will have expected a type."""
    values = candidates.texts
    if not values or not (
        candidates.left or pc.mean(pc.match_substring_regex(values, _ROUGHLY_A_NUMBER)).as_py() > 0.5
    ):
        return None
    odd = None if candidates.left else values.filter(pc.match_substring_regex(values, "^[^-+0-9.,]|.[^0-9.,]"))
    return next(map(str, odd or texts.filter(pc.is_in(texts, pa.array(MISSING_MARKS)))), None)
