"""The values that subset keys and query parameters may take, and their one spelling."""

import hashlib
import json
import numbers
import re
from collections.abc import Callable
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any, Literal, TypeAlias

from sweepfleet.base.errors import SweepfleetError

Value: TypeAlias = str | int | float | Decimal | bool | date | datetime | None
Kind: TypeAlias = Literal["text", "integer", "float", "decimal", "boolean", "date", "timestamp"]
Scalar: TypeAlias = str | int | float | bool | None

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
# With any apostrophes before it, so that a text which has one of its own comes back as it was.
_FORMULA = re.compile(r"'*\s*[=+\-@]")
_SORTED_JSON = json.JSONEncoder(sort_keys=True)
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def as_value(thing: object) -> Value:
    """Accept a Python, NumPy or pandas scalar as a value, or refuse it."""
    if thing is None or isinstance(thing, bool):
        return thing
    if isinstance(thing, str):
        return str.__str__(thing)
    if isinstance(thing, numbers.Integral):
        return int(thing)
    if isinstance(thing, float | Decimal) and Decimal(thing).is_finite():
        return float(thing) if isinstance(thing, float) else thing
    if isinstance(thing, datetime):
        # That is NaN for pandas' NaT.
        if getattr(thing, "nanosecond", 0) == 0:
            return datetime.combine(thing.date(), thing.timetz())
    elif isinstance(thing, date):
        return thing
    elif type(thing).__module__ == "numpy" and getattr(thing, "ndim", None) == 0:
        scalar: Any = thing
        # NumPy would give a timestamp in nanoseconds as an integer.
        plain = scalar.astype("datetime64[us]") if scalar.dtype == "datetime64[ns]" else scalar
        if plain is scalar or plain == scalar:
            return as_value(plain.item())
    raise SweepfleetError(
        f"{thing!r:.80} cannot be bound in SQL. Use text, a finite number, a boolean, a date, "
        "a timestamp in whole microseconds, or None."
    )


def kind_of(value: Value) -> Kind | None:
    """Name a value's type. NULL has none."""
    kinds: tuple[tuple[type, Kind], ...] = (
        (str, "text"),
        (bool, "boolean"),
        (int, "integer"),
        (float, "float"),
        (Decimal, "decimal"),
        (datetime, "timestamp"),
        (date, "date"),
    )
    return next((kind for cls, kind in kinds if isinstance(value, cls)), None)


def spell(value: Value) -> str | None:
    """Give the text that stands for a value, so that 7, 7.0 and "7" agree while "007" differs."""
    match value:
        case None | str():
            return value
        case bool():
            return "true" if value else "false"
        case int() | float() | Decimal():
            # Decimal.normalize() would round to 28 digits, and Snowflake's numbers have 38.
            digits = format(Decimal(str(value)), "f")
            return "0" if value == 0 else digits.rstrip("0").rstrip(".") if "." in digits else digits
        case datetime():
            return (value.astimezone(UTC) if value.tzinfo else value).isoformat()
        case date():
            return value.isoformat()


def to_json(value: Value) -> Scalar:
    """Give a value as JSON holds it: decimals, dates and timestamps become their spelling."""
    return spell(value) if isinstance(value, Decimal | date) else value


def parse(text: str, kind: Kind) -> Value:
    """Read the spelling of a value of a known kind. Raises ValueError if it is none."""
    parsers: dict[Kind, Callable[[str], Value]] = {
        "integer": _integer,
        "float": lambda digits: float(_decimal(digits)),
        "decimal": _decimal,
        "boolean": _boolean,
        "date": date.fromisoformat,
        "timestamp": _timestamp,
    }
    return text if kind == "text" else parsers[kind](text.strip())


def escape_formula(cell: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unescape_formula(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def key_of(*parts: object) -> str:
    """Digest JSON-able parts into a name that is short and safe in any path."""
    return hashlib.sha256(_SORTED_JSON.encode(parts).encode()).hexdigest()[:32]


def _decimal(text: str) -> Decimal:
    if not _NUMBER.fullmatch(text):
        raise ValueError(f"{text!r} is not a number")
    return Decimal(text)


def _integer(text: str) -> int:
    number = _decimal(text)
    if number != int(number):
        raise ValueError(f"{text!r} is not a whole number")
    return int(number)


def _timestamp(text: str) -> datetime:
    if re.search(r"[.,]\d{6}0*[1-9]", text):
        raise ValueError(f"{text!r} has digits below a microsecond")
    return datetime.fromisoformat(text)


def _boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError(f"{text!r} is neither true nor false")
    return _BOOLEANS[text.lower()]
