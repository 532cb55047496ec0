"""What the searchers and the store exchange."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray
from ray.tune.search import Searcher

from sweepfleet.base.errors import SweepfleetError

T = TypeVar("T")

_ENCODER = json.JSONEncoder(sort_keys=True)

Point: TypeAlias = dict[str, Any]
"""A configuration as it is stored: a JSON value by flat parameter name, without the constants."""

Search: TypeAlias = str | Callable[[], Searcher]
Array: TypeAlias = NDArray[np.float64]


@dataclass(frozen=True)
class Proposal:
    """A point to try, and where it came from."""

    point: Point
    origin: str


@dataclass(frozen=True)
class Observation:
    """A finished trial. It has no score if it failed or reported nothing finite. Only warm starts read its origin."""

    point: Point
    score: float | None
    origin: str = ""


PastSweep: TypeAlias = Sequence[Observation]
"""An earlier sweep, in trial order."""


def fingerprint(value: object) -> str:
    """Give a hashable form of a point or a label. Unlike ==, it tells 1, 1.0 and True apart."""
    return _ENCODER.encode(value)


def build(argument: str, factory: Callable[[], T], kind: type, fix: str) -> T:
    """Call the user's function that makes a searcher or a scheduler."""
    try:
        built = factory()
    except Exception as error:
        raise SweepfleetError(f"Calling {argument} raised {error!r}. It must take no arguments. {fix}") from error
    if not isinstance(built, kind):
        raise SweepfleetError(f"{argument} returned {type(built).__name__}, which is no Tune {kind.__name__}. {fix}")
    return built
