"""The files of a Parquet target. What sweepfleet must know of each lies in its footer, where readers ignore it.

0-columns.parquet               the head: the columns and no rows
part-2026-01-31-00000.parquet   a part: the forecasts of many subsets for one run date
forecast-emea-...parquet        one forecast, as release 0.2 wrote it. It counts as a part that is full.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sweepfleet.base.values import key_of
from sweepfleet.orchestrator.forecasts.base import RUN_DATE
from sweepfleet.orchestrator.forecasts.rules import Stamp

# As Parquet, it does not disturb a reader that takes every file in the folder. Most take their columns from the first.
HEAD = "0-columns.parquet"
PARTS, SINGLES = "part-", "forecast-"
OUR_FILE = re.compile(r"part-.+-\d{5,}\.parquet|forecast-.*[0-9a-f]{32}\.parquet")

_KEY, _KEY_OF_0_2 = b"sweepfleet", b"sweepfleet.labels"
_DATE = r"\d{4}-\d{2}-\d{2}"
# Release 0.2 cut the labels in a file's name at 120 characters, so a name of this length may lack its date.
_CUT_NAME = len("forecast--.parquet") + 120 + 32


@dataclass(frozen=True)
class Head:
    labels: list[str]
    revision: int = 0
    """Counts the changes of the columns."""
    days: list[str] = field(default_factory=list)
    """The run dates that were written, the last written last."""
    old_days: list[str] = field(default_factory=list)
    """The run dates that have files of release 0.2."""
    next_schema: str | None = None
    """The columns that every file is being given. Nothing else is written until that is done."""


@dataclass(frozen=True)
class Part:
    """Only a date's last part is ever open, and only an open part takes more forecasts."""

    labels: list[str]
    day: str
    stamps: Mapping[str, Stamp]
    """By series, in the order of their rows."""
    revision: int = 0
    is_open: bool = False
    size: int = 0
    """The bytes of its rows in memory."""


def encode(rows: pa.Table, about: Head | Part) -> bytes:
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, rows.schema) as writer:
        writer.write_table(rows)
        writer.add_key_value_metadata({_KEY: json.dumps(asdict(about) if isinstance(about, Head) else vars(about))})
    return bytes(sink.getvalue())


def footer_size(end: bytes) -> int:
    return int.from_bytes(end[-8:-4], "little") + 8


def about(end: bytes) -> dict[str, Any]:
    """Read our entry from a file's last bytes. In a file of release 0.2 it has only the labels."""
    entries = pq.read_metadata(pa.BufferReader(end)).metadata or {}
    return dict(json.loads(entries[_KEY])) if _KEY in entries else {"labels": json.loads(entries[_KEY_OF_0_2])}


def part_of(found: Mapping[str, Any]) -> Part:
    return Part(**{**found, "stamps": {series: Stamp(*stamp) for series, stamp in found["stamps"].items()}})


def schema_of(end: bytes) -> pa.Schema:
    return pq.read_schema(pa.BufferReader(end)).remove_metadata()


def rows_of(content: bytes, columns: list[str] | None = None) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(content)).read(columns, use_threads=False).replace_schema_metadata(None)


def schema_to_text(schema: pa.Schema) -> str:
    return str(schema.serialize().to_pybytes().hex())


def schema_from_text(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(text)))


def part_prefix(day: str) -> str:
    return f"{PARTS}{day if re.fullmatch(_DATE, day) else key_of(day)[:16]}-"


def part_name(day: str, number: int) -> str:
    return f"{part_prefix(day)}{number:05}.parquet"


def part_number(name: str) -> int:
    return int(name.removesuffix(".parquet").rpartition("-")[2])


def day_in_name(name: str, schema: pa.Schema) -> str | None:
    """Give a file's run date, if its name leaves no doubt of it."""
    is_dated = any(each.name.lower() == RUN_DATE and each.type == pa.date32() for each in schema)
    dates = re.findall(rf"(?=-({_DATE})-)", name)
    return dates[0] if is_dated and len(dates) == 1 and len(name) < _CUT_NAME else None
