"""One dimension of a search space, read from one of Tune's domains."""

import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from ray.tune.search import sample
from ray.tune.search.variant_generator import parse_spec_vars

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.values import Scalar
from sweepfleet.orchestrator.search.labels import is_json, label, native
from sweepfleet.orchestrator.search.points import Array, fingerprint


@dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high`, both included. With a `step`, only its multiples."""

    low: float
    high: float
    log: bool
    step: float | None
    integer: bool

    @property
    def size(self) -> float:
        if self.step is None:
            return 1 if self.low == self.high else math.inf
        return round((self.high - self.low) / self.step) + 1

    def __iter__(self) -> Iterator[float]:
        return (self._snap(self.low + index * (self.step or 0)) for index in range(int(self.size)))

    def __contains__(self, value: object) -> bool:
        if isinstance(value, bool) or not isinstance(value, int if self.integer else float):
            return False
        if not self.low <= value <= self.high:
            return False
        return self.step is None or (value % self.step == 0 if self.integer else self._snap(value) == value)

    def from_unit(self, position: float) -> float:
        start, end = self._ends
        scaled = start + position * (end - start)
        return self._snap(math.exp(scaled) if self.log else scaled)

    def to_unit(self, value: float) -> float:
        start, end = self._ends
        return ((math.log(value) if self.log else value) - start) / (end - start) if end > start else 0.5

    def round_unit(self, positions: Array) -> Array:
        """Move each position to that of the value which `from_unit` gives for it."""
        if self.size == 1:
            return np.full_like(positions, self.to_unit(self.low))
        if self.step is None:
            return positions
        start, end = self._ends
        scaled = start + positions * (end - start)
        steps = np.round((np.exp(scaled) if self.log else scaled) / self.step)
        values = np.clip(steps * self.step, self.low, self.high)
        return np.asarray(((np.log(values) if self.log else values) - start) / (end - start))

    def describe(self) -> dict[str, Any]:
        kind = "int" if self.integer else "float"
        return {"kind": kind, "low": self.low, "high": self.high, "log": self.log, "step": self.step}

    @cached_property
    def _ends(self) -> tuple[float, float]:
        # Without half a step of margin, rounding would give the two outer values half the chance of the others.
        margin = (self.step or 0) / 2
        start, end = self.low - margin, self.high + margin
        return (math.log(start), math.log(end)) if self.log else (start, end)

    def _snap(self, value: float) -> float:
        if self.step is not None:
            value = _multiple(round(value / self.step), self.step)
        value = min(max(value, self.low), self.high)
        return int(value) if self.integer else float(value)


@dataclass(frozen=True)
class Choice:
    """Listed objects, which a point holds by their labels."""

    values: tuple[Any, ...]
    labels: tuple[Scalar, ...]
    grid: bool

    @property
    def size(self) -> float:
        return len(self._positions)

    @cached_property
    def ordered(self) -> bool:
        """Whether neighbours are alike, as numbers are."""
        return all(type(each) in (int, float) for each in self.labels)

    def __iter__(self) -> Iterator[Scalar]:
        return (self.labels[position] for position in self._positions.values())

    def __contains__(self, value: object) -> bool:
        return fingerprint(value) in self._positions

    def from_unit(self, position: float) -> Scalar:
        return self._axis[min(int(position * len(self._axis)), len(self._axis) - 1)]

    def to_unit(self, value: Scalar) -> float:
        return (self._places[fingerprint(value)] + 0.5) / len(self._axis)

    def round_unit(self, positions: Array) -> Array:
        count = len(self._axis)
        return (np.minimum(np.floor(positions * count), count - 1) + 0.5) / count

    def value_of(self, held: Scalar) -> Any:
        return self.values[self._positions[fingerprint(held)]]

    def label_of(self, value: object) -> Scalar:
        """Find the label of one of the values, or of a copy of it."""
        return next((self.labels[at] for at, each in enumerate(self.values) if each is value), label(value))

    def describe(self) -> dict[str, Any]:
        return {"kind": "choice", "values": list(self.labels)} | ({"grid": True} if self.grid else {})

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {fingerprint(each): position for position, each in enumerate(self.labels)}

    @cached_property
    def _axis(self) -> list[Scalar]:
        labels: list[Any] = list(self.labels)
        return sorted(labels) if self.ordered else labels

    @cached_property
    def _places(self) -> dict[str, int]:
        return {fingerprint(each): place for place, each in enumerate(self._axis)}


@dataclass(frozen=True)
class Drawn:
    """A domain that can only be sampled: sample_from, randn, or a choice among spaces."""

    domain: sample.Domain
    rule: Scalar
    size = math.inf

    def __contains__(self, value: object) -> bool:
        return is_json(value) or (isinstance(value, dict) and isinstance(value.get("seed"), int))

    def describe(self) -> dict[str, Any]:
        return {"kind": "drawn", "rule": self.rule}


Parameter: TypeAlias = Range | Choice | Drawn


def read_parameter(name: str, thing: object) -> Parameter | None:
    """Read a Tune domain or a grid_search. Anything else is no parameter."""
    if isinstance(thing, Mapping) and list(thing) == ["grid_search"]:
        return _read_choice(name, thing["grid_search"], grid=True)
    if not isinstance(thing, sample.Domain):
        return None
    sampler, step = thing.get_sampler(), None
    if isinstance(sampler, sample.Quantized):
        step = native(sampler.q)
        sampler = sampler.sampler
    if isinstance(thing, sample.Categorical):
        domains, grids = _nested(thing.categories)
        if thing.is_grid() or grids or not domains:
            return _read_choice(name, thing.categories, grid=thing.is_grid())
    elif isinstance(thing, sample.Float | sample.Integer) and isinstance(sampler, sample.Uniform | sample.LogUniform):
        return _read_range(name, thing, isinstance(sampler, sample.LogUniform), step)
    return Drawn(thing, label(thing.func if isinstance(thing, sample.Function) else thing))


def _read_range(name: str, domain: sample.Float | sample.Integer, log: bool, step: float | None) -> Range:
    low, high = native(domain.lower), native(domain.upper)
    integer = isinstance(domain, sample.Integer)
    problem = f'The range of "{name}", {low!r} to {high!r},'
    if not all(isinstance(end, numbers.Real) and math.isfinite(end) for end in (low, high)):
        raise SweepfleetError(f"{problem} needs two finite numbers.")
    if low > high:
        raise SweepfleetError(f"{problem} is empty. Put the lower bound first.")
    if step is not None and not step > 0:
        raise SweepfleetError(f"{problem} has a step of {step}. Use a step above zero.")
    if not integer:
        if step is None:
            return Range(float(low), float(high), log, None, integer)
        step = float(step)
        return Range(_multiple(round(low / step), step), _multiple(round(high / step), step), log, step, integer)
    if any(number != int(number) for number in (low, high, step or 1)):
        raise SweepfleetError(f"{problem} is for integers. Use whole numbers, or tune.uniform.")
    low, high, step = int(low), int(high), int(step or 1)
    # Tune leaves out the upper bound of an integer range, unless its step is above 1.
    first, last = -(-low // step) * step, high - 1 if step == 1 else high // step * step
    if first > last:
        reason = "leaves out its upper bound" if step == 1 else f"holds no multiple of {step}"
        raise SweepfleetError(f"{problem} {reason}, so it is empty. Widen it, or use a constant.")
    return Range(first, last, log, step, integer)


def _read_choice(name: str, listed: object, *, grid: bool) -> Choice:
    if isinstance(listed, str) or not isinstance(listed, Iterable) or isinstance(listed, Iterator):
        raise SweepfleetError(f'The values of "{name}" must be a list, not {type(listed).__name__}.')
    values = tuple(sorted(listed, key=lambda each: str(label(each))) if isinstance(listed, set) else listed)
    if not values:
        raise SweepfleetError(f'"{name}" has no values to choose from. List at least one.')
    if any(_nested(values)):
        raise SweepfleetError(f'"{name}" nests a grid_search and another parameter. Use tune.choice for the grid.')
    labels: list[Scalar] = []
    taken = {value for value in values if type(value) is str}
    for position, value in enumerate(values):
        text = label(value)
        if isinstance(text, str) and not is_json(native(value)):
            # Unlike objects can print alike.
            text = f"{text} #{position + 1}" if text in taken else text
            taken.add(text)
        labels.append(text)
    return Choice(values, tuple(labels), grid)


def _nested(values: Iterable[object]) -> tuple[bool, bool]:
    """Say whether the values hold domains, and whether they hold grids."""
    _, domains, grids = parse_spec_vars(dict(enumerate(values)))
    return bool(domains), bool(grids)


def _multiple(count: int, step: float) -> float:
    """Multiply in decimal, so that three steps of 0.1 are 0.3."""
    return count * step if isinstance(step, int) else float(count * Decimal(repr(step)))
