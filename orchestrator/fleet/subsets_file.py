"""Reads a list of subsets as people save it."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from datetime import datetime, time
from pathlib import Path

import pyarrow as pa

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.values import Kind, Value, parse
from sweepfleet.cache.delimited import DelimitedFile, sniff, tidy_name
from sweepfleet.cache.spellings import Ambiguity, Candidates, Spelling, booleans, moments, numbers, usual_habits
from sweepfleet.orchestrator.fleet.subsets import MAX_SUBSETS

_NULLS = (None, "NULL", "\\N")
_NUMBERS = [spelling for spelling in numbers(padded=True) if spelling.kind == "float"]
_MOMENTS = [spelling for spelling in moments(compact=True) if spelling.kind == "timestamp"]
_SPELLINGS: dict[Kind | None, tuple[list[Spelling], str]] = {
    "integer": (_NUMBERS, "a whole number, such as 42"),
    "float": (_NUMBERS, "a number, such as 1.5"),
    "decimal": (_NUMBERS, "a number, such as 1.5"),
    "boolean": (list(booleans(loose=True)), "true or false"),
    "date": (_MOMENTS, "a date, such as 2024-01-31"),
    "timestamp": (_MOMENTS, "a timestamp, such as 2024-01-31 09:30:00"),
}


def read_subsets_file(path: Path, kinds: Mapping[str, Kind | None]) -> list[dict[str, Value]]:
    """Give the file's distinct subsets in order. `kinds` has the key columns; one of unknown kind stays text."""
    file = sniff(path, list(kinds))
    rows = _distinct_rows(file, kinds)
    columns = [
        _Column(file, tidy_name(key), kind, texts)
        for (key, kind), texts in zip(kinds.items(), zip(*rows, strict=True), strict=True)
    ]
    habits = usual_habits(file.separator, [group for column in columns for group, _ in column.groups])
    meanings = [column.meanings(habits) for column in columns]
    subsets = dict.fromkeys(tuple(meaning[text] for meaning, text in zip(meanings, row, strict=True)) for row in rows)
    return [dict(zip(kinds, subset, strict=True)) for subset in subsets]


def _distinct_rows(file: DelimitedFile, keys: Iterable[str]) -> list[tuple[str | None, ...]]:
    names = [tidy_name(key) for key in keys]
    rows: dict[tuple[str | None, ...], None] = {}
    for batch in file.batches():
        distinct = pa.table(batch.select(names)).group_by(names, use_threads=False).aggregate([])
        if distinct.num_rows <= MAX_SUBSETS:
            rows |= dict.fromkeys(zip(*(batch[name].to_pylist() for name in names), strict=True))
        if max(distinct.num_rows, len(rows)) > MAX_SUBSETS:
            raise SweepfleetError(f"{file.path} lists more than {MAX_SUBSETS:,} subsets. Split it into shorter lists.")
    if not rows:
        raise SweepfleetError(f"{file.path} has a header but no subsets. List one on each line below it.")
    return list(rows)


class _Column:
    """The texts of one key, and the spellings that fit them."""

    def __init__(self, file: DelimitedFile, name: str, kind: Kind | None, texts: Iterable[str | None]) -> None:
        self._file, self._name, self._kind = file, name, kind
        self._texts = [text for text in dict.fromkeys(texts) if text is not None and text not in _NULLS]
        self.groups: list[tuple[Candidates, list[str]]] = []
        if kind not in _SPELLINGS:
            return
        # A list that grew by hand may spell its dates in several ways, so each shape is read by itself.
        shapes: dict[str, list[str]] = {}
        for text in filter(None, self._texts):
            shape = re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", re.sub(r"^\d{4}", "#", text)))
            shapes.setdefault(shape if kind in ("date", "timestamp") else "", []).append(text)
        for group in shapes.values():
            self.groups.append((self._candidates(group), group))

    def meanings(self, habits: set[str | None]) -> dict[str | None, Value]:
        meanings: dict[str | None, Value] = dict.fromkeys(_NULLS)
        if self._kind not in _SPELLINGS:
            return meanings | {text: text for text in self._texts}
        for candidates, texts in self.groups:
            try:
                spelling = candidates.choose(habits) or candidates.left[0]
            except Ambiguity as doubt:
                raise SweepfleetError(f"{self._file.locate(self._name, doubt.text)}: {doubt}") from None
            # Numbers go by way of their digits, which a float would round.
            read = spelling.standard if spelling.kind == "float" else spelling.read
            meanings.update(zip(texts, map(self._value, texts, read(pa.array(texts)).to_pylist()), strict=True))
        return meanings | {"": None}

    def _candidates(self, texts: list[str]) -> Candidates:
        def fitting(count: int) -> Candidates:
            candidates = Candidates(_SPELLINGS[self._kind][0])
            candidates.narrow(pa.array(texts[:count]))
            return candidates

        candidates = fitting(len(texts))
        if not candidates.left:
            raise self._misfit(texts[bisect_left(range(len(texts)), True, key=lambda at: not fitting(at + 1).left)])
        return candidates

    def _value(self, text: str, reading: Value) -> Value:
        if isinstance(reading, datetime) and self._kind == "date":
            if reading.time() != time():
                raise self._misfit(text)
            return reading.date()
        if isinstance(reading, str) and self._kind:
            # 1.23457E+11 is what a spreadsheet leaves of a long number.
            if self._kind == "integer" and "e" in reading.lower():
                raise self._misfit(text)
            try:
                return parse(reading, self._kind)
            except ValueError:
                raise self._misfit(text) from None
        return reading

    def _misfit(self, text: str) -> SweepfleetError:
        return SweepfleetError(
            f'{self._file.locate(self._name, text)}: "{text:.100}" is not {_SPELLINGS[self._kind][1]}, or is spelt '
            "unlike the values above it. Correct it or remove the line; for no value, write NULL."
        )
