"""Readable names for the objects in a search space. Stored points hold them, so their spelling must not change."""

import dataclasses
import enum
import functools
import hashlib
import inspect
import math
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from sweepfleet.base.values import Scalar
from sweepfleet.orchestrator.fleet.fingerprint import compiled, steady_repr
from sweepfleet.orchestrator.fleet.origins import library_of

_LONGEST = 120
_DEEPEST = 20


def plain(config: Mapping[str, Any]) -> dict[str, Any]:
    """Give a nested configuration as strict JSON, for people to read."""
    return {str(key): _plain(value) for key, value in config.items()}


def label(thing: object) -> Scalar:
    """Give a JSON scalar as itself, and anything else as a short text."""
    thing = native(thing)
    if thing is None or isinstance(thing, bool | int | float | str):
        return thing if is_json(thing) else _text(thing, 0)
    text = _text(thing, 0)
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 12]}... {_digest(text)}"


def native(thing: object) -> Any:
    """Turn a NumPy scalar into Python's own."""
    return thing.item() if isinstance(thing, np.generic) else thing


def is_json(thing: object) -> bool:
    """Say whether a scalar or a list comes back from strict JSON just as it went in."""
    if type(thing) is list:
        return all(map(is_json, thing))
    if type(thing) is float:
        return math.isfinite(thing)
    return thing is None or type(thing) in (bool, int, str)


def _plain(thing: object) -> Any:
    if isinstance(thing, Mapping):
        return plain(thing)
    if isinstance(thing, np.ndarray):
        return _plain(thing.tolist())
    if isinstance(thing, list | tuple):
        return [_plain(item) for item in thing]
    return label(thing)


def _text(thing: Any, depth: int) -> str:
    def inner(item: object) -> str:
        return _text(item, depth + 1)

    def call(name: str, args: Iterable[object], keywords: Mapping[str, object]) -> str:
        parts = [*map(inner, args), *(f"{key}={inner(value)}" for key, value in sorted(keywords.items()))]
        return f"{name}({', '.join(parts)})"

    thing = native(thing)
    if depth > _DEEPEST:
        return "..."
    match thing:
        case enum.Enum():
            return f"{type(thing).__name__}.{thing.name}"
        case list():
            return f"[{', '.join(map(inner, thing))}]"
        case tuple():
            return f"({', '.join(map(inner, thing))}{',' if len(thing) == 1 else ''})"
        case set() | frozenset():
            return f"{{{', '.join(sorted(map(inner, thing)))}}}"
        case Mapping():
            return f"{{{', '.join(sorted(f'{inner(key)}: {inner(value)}' for key, value in thing.items()))}}}"
        case functools.partial():
            return call("partial", (thing.func, *thing.args), thing.keywords)
        case CodeType():
            return inner(compiled(thing))
        case FunctionType() if not library_of(thing):
            return f"{thing.__name__.strip('<>')}@{_digest(inner(compiled(thing)))}"
    if inspect.ismodule(thing):
        return thing.__name__
    if inspect.isclass(thing) or (inspect.isroutine(thing) and hasattr(thing, "__name__")):
        # The module of the user's own file depends on how it was loaded, so only libraries are named.
        return ".".join(filter(None, (library_of(thing), thing.__name__)))
    if hasattr(thing, "tolist"):
        return call(type(thing).__name__, [thing.tolist()], {})
    if hasattr(thing, "__array__"):
        return call(type(thing).__name__, [np.asarray(thing).tolist()], {})
    if dataclasses.is_dataclass(thing):
        return call(type(thing).__name__, (), {f.name: getattr(thing, f.name) for f in dataclasses.fields(thing)})
    if inspect.getattr_static(thing, "__repr__") is vars(object)["__repr__"]:
        return call(type(thing).__name__, (), getattr(thing, "__dict__", {}))
    return repr(thing) if isinstance(thing, str | bytes) else steady_repr(thing)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]
