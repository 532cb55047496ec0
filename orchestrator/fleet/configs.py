"""A trial's config as strict JSON from which it comes back as it was, with its tuples and its integer keys."""

import math
from collections.abc import Callable, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

_TYPE = "$type"
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "dict": dict,
    "float": float,
    "complex": complex,
    "decimal": Decimal,
    "bytes": bytes.fromhex,
    "path": Path,
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    "timedelta": lambda parts: timedelta(*parts),
    "range": lambda parts: range(*parts),
    "numpy": lambda parts: np.array(parts[2], dtype=parts[0]).reshape(parts[1])[()],
}


def encode(value: Any, label: Callable[[Any], Any]) -> Any:
    """`label` names what only a pickle could hold, such as a function or a class. It comes back as that name."""

    def tagged(kind: str, content: Any) -> dict[str, Any]:
        return {_TYPE: kind, "value": encode(content, label)}

    match value:
        case np.ndarray() | np.generic() if value.dtype.kind in "biufcU":
            return tagged("numpy", [value.dtype.str, list(value.shape), value.tolist()])
        case float() if not math.isfinite(value):
            return tagged("float", str(value))
        case _ if value is None or type(value) in (bool, int, float, str):
            return value
        case Mapping() if all(type(key) is str for key in value) and _TYPE not in value:
            return {key: encode(each, label) for key, each in value.items()}
        case Mapping():
            return tagged("dict", [[key, each] for key, each in value.items()])
        case list():
            return [encode(each, label) for each in value]
        case tuple():
            return tagged("tuple", list(value))
        case set() | frozenset():
            return tagged("set" if isinstance(value, set) else "frozenset", sorted(value, key=repr))
        case complex() | Decimal():
            return tagged("complex" if isinstance(value, complex) else "decimal", str(value))
        case Path():
            return tagged("path", str(value))
        case bytes():
            return tagged("bytes", value.hex())
        case date():
            return tagged("datetime" if isinstance(value, datetime) else "date", value.isoformat())
        case timedelta():
            return tagged("timedelta", [value.days, value.seconds, value.microseconds])
        case range():
            return tagged("range", [value.start, value.stop, value.step])
    return label(value)


def decode(stored: Any) -> Any:
    if isinstance(stored, list):
        return [decode(each) for each in stored]
    if not isinstance(stored, dict):
        return stored
    if _TYPE in stored:
        return _DECODERS[stored[_TYPE]](decode(stored["value"]))
    return {key: decode(each) for key, each in stored.items()}
