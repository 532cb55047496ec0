"""Reads a list of subsets as people save it, and gives each key its type."""

import re
from collections.abc import Iterator
from datetime import datetime, time
from decimal import Decimal
from pathlib import Path

import pyarrow as pa

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.values import Kind, Value, parse, unescape_formula
from sweepfleet.cache.sources.files.delimited import DelimitedFile, tidy_name
from sweepfleet.cache.sources.files.spellings import (
    KEY_BOOLEANS,
    KEY_MOMENTS,
    KEY_NUMBERS,
    Candidates,
    first_misfit,
    usual_habits,
)
from sweepfleet.orchestrator.fleet.subsets import EXAMPLES, MAX_SUBSETS, Kinds

_NULLS = (None, "NULL", "\\N")
_SPELLINGS = {"boolean": KEY_BOOLEANS, "date": KEY_MOMENTS, "timestamp": KEY_MOMENTS}


def read_subsets_file(path: Path, kinds: Kinds) -> list[dict[str, Value]]:
    """Give the file's distinct subsets in order. `kinds` has the key columns; one of unknown kind stays text."""
    file = DelimitedFile(path, list(kinds))
    # `best --out` puts "subset." before a key that is named like one of its own columns.
    names = [
        f"subset.{name}" if f"subset.{name}" in file.table.column_names else name for name in map(tidy_name, kinds)
    ]
    if not file.table:
        raise SweepfleetError(f"{path} has a header but no subsets. List one on each line below it.")
    if len(file.table.group_by(names).aggregate([])) > MAX_SUBSETS:
        raise SweepfleetError(f"{path} lists more than {MAX_SUBSETS:,} subsets. Split it into shorter lists.")
    typed = {name: kind for name, kind in zip(names, kinds.values(), strict=True) if kind and kind != "text"}
    groups = [(name, group) for name, kind in typed.items() for group in _groups(file, name, kind)]
    habits = usual_habits(file, [group for _, group in groups])
    meanings: dict[str, dict[str | None, Value]] = {
        name: dict.fromkeys(_NULLS + ("",) * (name in typed)) for name in names
    }
    for name, group in groups:
        spelling = group.choose(habits)
        # Numbers go by way of their digits, which a float would round.
        readings = (spelling.standard if spelling in KEY_NUMBERS else spelling.read)(group.texts)
        for text, reading in zip(group.texts.to_pylist(), readings.to_pylist(), strict=True):
            try:
                meanings[name][text] = _value(reading, typed[name])
            except ValueError:
                raise _misfit(file, name, typed[name], text) from None
    columns = (
        [meanings[name].get(text, text and unescape_formula(text)) for text in file.table[name].to_pylist()]
        for name in names
    )
    return [dict(zip(kinds, subset, strict=True)) for subset in dict.fromkeys(zip(*columns, strict=True))]


def _groups(file: DelimitedFile, name: str, kind: Kind) -> Iterator[Candidates]:
    """A list that grew by hand may spell its dates in several ways, so each shape is read by itself."""
    spellings = _SPELLINGS.get(kind, KEY_NUMBERS)
    shapes: dict[str, list[str]] = {}
    for text in file.table[name].unique().to_pylist():
        if text and text not in _NULLS:
            shape = re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", re.sub(r"^\d{4}", "#", text)))
            shapes.setdefault(shape if kind in ("date", "timestamp") else "", []).append(text)
    for texts in map(pa.array, shapes.values()):
        if not (group := Candidates(file, name, texts, spellings)).left:
            raise _misfit(file, name, kind, str(texts[first_misfit(texts, spellings)]))
        yield group


def _value(reading: Value, kind: Kind) -> Value:
    if isinstance(reading, datetime) and kind == "date":
        return reading.date() if reading.time() == time() else parse(str(reading), kind)
    # 7E+00 has all of its digits, but 1.23457E+11 is what a spreadsheet leaves of a long number.
    if kind == "integer" and "E+" in str(Decimal(str(reading))):
        raise ValueError(reading)
    return parse(reading, kind) if isinstance(reading, str) else reading


def _misfit(file: DelimitedFile, name: str, kind: Kind, text: str) -> SweepfleetError:
    return SweepfleetError(
        f'{file.locate(name, text)}: "{text:.100}" is not {EXAMPLES[kind]}, or is spelt unlike the values above it. '
        "Correct it or remove the line; for no value, write NULL."
    )
