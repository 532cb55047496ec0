"""A search space, and the way between its configurations and the points that the store keeps."""

import copy
import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from ray.tune.search.variant_generator import generate_variants

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.search.labels import is_json, label, native
from sweepfleet.orchestrator.search.parameters import Choice, Drawn, Parameter, Range, read_parameter
from sweepfleet.orchestrator.search.points import Array, Point


class Space:
    """Tune's search space, with each parameter under a flat name such as "optimizer/lr".

    A point holds a number as itself and a choice by its label. It holds a drawn value as itself where JSON can, and
    else as {"seed": n}, from which the value is drawn again.
    """

    def __init__(self, space: Mapping[str, Any]) -> None:
        if not isinstance(space, Mapping):
            raise SweepfleetError(
                f'space must be a dict such as {{"lr": tune.loguniform(1e-4, 1e-1)}}, not {type(space).__name__}.'
            )
        if list(space) == ["grid_search"]:
            raise SweepfleetError('A grid needs a name: write space={"name": tune.grid_search([...])}.')
        self.source = dict(space)
        self.parameters: dict[str, Parameter] = {}
        self._constants: dict[str, Any] = {}
        # In order of name, so that reordering the user's dict changes neither the identity nor the trials.
        for name, leaf in sorted(_leaves(self.source), key=lambda item: item[0]):
            if name in self.parameters or name in self._constants:
                raise SweepfleetError(f'Two entries of the space have the flat name "{name}". Rename one.')
            if (parameter := read_parameter(name, leaf)) is None:
                self._constants[name] = label(leaf)
            else:
                self.parameters[name] = parameter
        self.axes = {name: each for name, each in self.parameters.items() if not isinstance(each, Drawn)}
        self.grid = {name: each for name, each in self.axes.items() if isinstance(each, Choice) and each.grid}
        self.drawn = [name for name in self.parameters if name not in self.axes]

    @property
    def size(self) -> float:
        """The number of distinct configurations, which may be infinite."""
        return math.prod(float(each.size) for each in self.parameters.values())

    def __contains__(self, point: Point) -> bool:
        return point.keys() == self.parameters.keys() and all(point[n] in each for n, each in self.parameters.items())

    def describe(self) -> dict[str, Any]:
        """Give the space's identity as JSON."""
        constants = {name: {"kind": "constant", "value": value} for name, value in self._constants.items()}
        return {name: each.describe() for name, each in self.parameters.items()} | constants

    def sample(self, seed: int) -> dict[str, Any]:
        """Draw one configuration."""
        return self.config(self.draw(generator(seed)))

    def draw(self, rng: np.random.Generator, fixed: Point | None = None) -> Point:
        """Draw one point, at random but for the `fixed` values."""
        point = self.from_unit(rng.random(len(self.axes))) | (fixed or {})
        if self.drawn:
            seed = int(rng.integers(2**32))
            for name, value in self._resolve(point, seed).items():
                point[name] = native(value) if is_json(native(value)) else {"seed": seed}
        return point

    def from_unit(self, positions: Sequence[float] | Array) -> Point:
        """Give the point at a position in the unit cube, which has a dimension per axis."""
        return {name: axis.from_unit(float(at)) for (name, axis), at in zip(self.axes.items(), positions, strict=True)}

    def positions(self, points: Sequence[Point]) -> Array:
        """Place points in the unit cube, a row each."""
        rows = [[axis.to_unit(point[name]) for name, axis in self.axes.items()] for point in points]
        return np.array(rows, dtype=float).reshape(len(points), len(self.axes))

    def features(self, points: Sequence[Point]) -> Array:
        """Place points in 0..1 for a model: a column per ordered axis, and one per value of any other."""
        return self.features_at(self.positions(points))

    def features_at(self, positions: Array) -> Array:
        """Give the features of the points at these positions, without the cost of making the points."""
        columns: list[Any] = []
        for axis, column in zip(self.axes.values(), positions.T, strict=True):
            rounded = axis.round_unit(column)
            if isinstance(axis, Range) or axis.ordered or axis.size <= 2:
                columns.append(rounded)
            else:
                columns.extend(rounded == axis.to_unit(each) for each in axis)
        return np.array(columns, dtype=float).reshape(len(columns), len(positions)).T

    def values(self, point: Point) -> dict[str, Any]:
        """Give the real objects of a point, by flat name."""
        values = dict(point)
        for name, axis in self.axes.items():
            if isinstance(axis, Choice) and point[name] in axis:
                values[name] = axis.value_of(point[name])
        for name in self.drawn:
            if isinstance(point.get(name), dict):
                values[name] = self._resolve({n: point[n] for n in self.axes}, point[name]["seed"])[name]
        return values

    def config(self, point: Point) -> dict[str, Any]:
        """Give the nested configuration that a trial gets, constants included."""
        values = self.values(point)
        config: dict[str, Any] = _fill(self.source, values)
        # A user's searcher may bring a space of its own.
        for name in sorted(values.keys() - self.parameters.keys() - self._constants.keys()):
            *parents, key = name.split("/")
            branch = config
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[key] = values[name]
        return config

    def point(self, config: Mapping[str, Any]) -> Point:
        """Give the point of a configuration that a user's searcher suggested."""
        point: Point = {}
        for name, value in self._entries(config, ""):
            parameter = self.parameters.get(name)
            if isinstance(parameter, Choice) and parameter.label_of(value) in parameter:
                point[name] = parameter.label_of(value)
            elif name in self._constants and label(value) == self._constants[name]:
                continue
            elif is_json(native(value)):
                point[name] = native(value)
            else:
                raise SweepfleetError(
                    f'The searcher suggested {label(value)} for "{name}", which cannot be stored. '
                    "List such objects with tune.choice in the fleet's space."
                )
        if missing := self.parameters.keys() - point.keys():
            raise SweepfleetError(
                f'The searcher suggested no value for "{min(missing)}". Let it take the fleet\'s space, '
                "or take that parameter out."
            )
        return point

    def _entries(self, branch: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in _children(branch):
            name = f"{prefix}{key}"
            has_parts = any(known.startswith(f"{name}/") for known in (*self.parameters, *self._constants))
            if name not in self.parameters and _is_branch(value) and (has_parts or isinstance(value, Mapping)):
                yield from self._entries(value, f"{name}/")
            else:
                yield name, value

    def _resolve(self, point: Point, seed: int) -> dict[str, Any]:
        """Have Tune sample the drawn parameters, which may depend on the others."""
        try:
            with _seeded_globals(seed):
                variants = generate_variants(self.config(point), random_state=np.random.default_rng(seed))
                first, *others = (dict(self._entries(config, "")) for _, config in itertools.islice(variants, 2))
        except Exception as error:
            cause = error.__context__ or error
            names = ", ".join(f'"{name}"' for name in self.drawn)
            raise SweepfleetError(f"Drawing {names} from the space raised {cause!r}. Mend its function.") from error
        if others:
            name = next((name for name in self.drawn if label(first[name]) != label(others[0][name])), self.drawn[0])
            raise SweepfleetError(
                f'The function of "{name}" returns a grid_search, but a trial takes one value from it. '
                "Return tune.choice([...]) there, or put the grid_search in the space itself."
            )
        return {name: value for name, value in first.items() if name in self.drawn}


def generator(*entropy: int) -> np.random.Generator:
    """Make a random generator from any integers, negative ones too."""
    return np.random.default_rng([part % 2**128 for part in entropy])


def _is_branch(thing: object) -> bool:
    if isinstance(thing, Mapping):
        return bool(thing) and list(thing) != ["grid_search"]
    return isinstance(thing, list | tuple) and bool(thing)


def _children(branch: Any) -> Iterator[tuple[Any, Any]]:
    return iter(branch.items()) if isinstance(branch, Mapping) else enumerate(branch)


def _leaves(branch: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in _children(branch):
        name = f"{prefix}{key}"
        if _is_branch(value):
            leaves = list(_leaves(value, f"{name}/"))
            if isinstance(value, Mapping) or any(read_parameter(*leaf) is not None for leaf in leaves):
                yield from leaves
                continue
        yield name, value


def _fill(thing: Any, values: Mapping[str, Any], name: str | None = None) -> Any:
    if name is not None and name in values:
        return values[name]
    if not _is_branch(thing):
        return copy.copy(thing) if isinstance(thing, dict | list) else thing
    filled = {key: _fill(each, values, str(key) if name is None else f"{name}/{key}") for key, each in _children(thing)}
    if isinstance(thing, Mapping):
        return filled
    return getattr(type(thing), "_make", type(thing))(filled.values())


@contextmanager
def _seeded_globals(seed: int) -> Iterator[None]:
    """Seed the global generators for a while, since the functions of sample_from draw from them."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
