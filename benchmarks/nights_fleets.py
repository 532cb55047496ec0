"""The rows and the model that the replay of nights uses.

Each night a subset has its last four weeks of rows, and holds out the last week. The model is a ridge regression on
bumps along one input, beside any other inputs. Its config is the bumps' width, the penalty, and how fast old rows fade.
"""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from ray import tune

from sweepfleet.demo import write_project
from sweepfleet.orchestrator.search.points import Array

SUBSETS = 20
WINDOW, HELD_OUT = 28, 7
SPACE = {
    "width": tune.loguniform(0.02, 1),
    "penalty": tune.loguniform(1e-3, 1e2),
    "half_life": tune.loguniform(1, 60),
}

_BUMPS = np.linspace(0, 1, 20)
_MADE_UP_ROWS_A_DAY = 24
_CARRIERS = 3


@dataclass(frozen=True)
class DailyRows:
    """One subset's rows, in the order of their days. The first night is that of day WINDOW."""

    day: Array
    along: Array
    others: Array
    target: Array
    moves_on: int | None = None

    def error(self, config: Mapping[str, float], first: int, split: int, end: int) -> float:
        """Fit on the days from `first` up to `split`, and give the mean absolute error on those up to `end`."""
        start, cut, stop = np.searchsorted(self.day, (first, split, end))
        bumps = np.exp(-0.5 * np.minimum(((self.along[start:stop, None] - _BUMPS) / config["width"]) ** 2, 50))
        seen, unseen = np.split(np.hstack([bumps, self.others[start:stop]]), [cut - start])
        weighted = seen.T * 0.5 ** ((split - 1 - self.day[start:cut]) / config["half_life"])
        gram = weighted @ seen + config["penalty"] * np.eye(seen.shape[1])
        weights = np.linalg.solve(gram, weighted @ self.target[start:cut])
        return float(np.abs(unseen @ weights - self.target[cut:stop]).mean())


def made_up(seed: int, nights: int) -> list[DailyRows]:
    """Each subset is a noisy curve, smooth or wavy. Midway, a fifth of them get a new curve of the other kind."""
    rng = np.random.default_rng([seed, 1])
    day = np.repeat(np.arange(WINDOW + nights), _MADE_UP_ROWS_A_DAY)

    def curve(along: Array, *, wavy: bool) -> Array:
        cycles = rng.uniform(3, 6) if wavy else rng.uniform(0.5, 1.5)
        return np.sqrt(2) * np.sin(2 * np.pi * (cycles * along + rng.random()))

    def subset(number: int) -> DailyRows:
        along, wavy = rng.random(len(day)), bool(rng.integers(2))
        moves_on = WINDOW + nights // 2 if number < SUBSETS // 5 else None
        target = curve(along, wavy=wavy)
        if moves_on:
            target = np.where(day < moves_on, target, curve(along, wavy=not wavy))
        return DailyRows(day, along, np.ones((len(day), 1)), target + rng.normal(0, 0.5, len(day)), moves_on)

    return [subset(number) for number in range(SUBSETS)]


def flights(seed: int, nights: int) -> list[DailyRows]:
    """The minutes that flights lose or make up on their way to the busiest destinations. The seed picks the season."""
    first = int(np.random.default_rng([seed, 2]).integers(365 - WINDOW - nights + 1))
    return [DailyRows(rows.day - first, rows.along, rows.others, rows.target) for rows in _destinations()]


@cache
def _destinations() -> list[DailyRows]:
    with tempfile.TemporaryDirectory() as folder:
        write_project(Path(folder))
        table = pq.read_table(Path(folder, "data/flights.parquet")).filter(pc.field("arr_delay").is_valid())
    table = table.sort_by([("month", "ascending"), ("day", "ascending")])
    return [_destination(table.filter(pc.field("dest") == name)) for name in _commonest(table["dest"], SUBSETS)]


def _destination(table: pa.Table) -> DailyRows:
    month, day, leaves, left_late, came_late = (
        table[name].to_numpy() for name in ("month", "day", "sched_dep_time", "dep_delay", "arr_delay")
    )
    dates = (np.datetime64("2013-01") + (month - 1)).astype("datetime64[D]") + (day - 1)
    flags = [table["carrier"].to_numpy() == name for name in _commonest(table["carrier"], _CARRIERS)]
    flags += [table["origin"].to_numpy() == name for name in ("EWR", "JFK", "LGA")]
    others = np.stack([np.clip(left_late, -20, 120) / 30, *flags], axis=1)
    along = (leaves // 100 + leaves % 100 / 60 - 5) / 19
    return DailyRows((dates - np.datetime64("2013-01-01")).astype(int), along, others, came_late - left_late)


def _commonest(column: pa.ChunkedArray, count: int) -> list[str]:
    names, counts = np.unique(column.to_numpy().astype(str), return_counts=True)
    return [str(name) for name in names[np.argsort(-counts, kind="stable")[:count]]]
