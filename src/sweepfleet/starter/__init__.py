"""The project that `sweepfleet init` writes."""

import random
from collections.abc import Mapping
from datetime import date, timedelta
from importlib.resources import files
from pathlib import Path

from sweepfleet import cluster_configs
from sweepfleet.base.errors import SweepfleetError

_DEMAND = {"amer": 60, "apac": 40, "emea": 50}
_FIRST_DAY, _DAYS_SOLD = date(2026, 1, 1), 100


def templates(package: str, *names: str) -> dict[str, bytes]:
    return {name: files(package).joinpath("project", name).read_bytes() for name in names}


def common_files() -> dict[str, bytes]:
    ignored = b".sweepfleet/\n.env\nreport.html\n/forecasts/\n/.forecasts.unfinished/\n"
    return {**templates(__name__, "sweepfleet.toml"), ".gitignore": ignored}


def starter_files(name: str, cluster: str | None) -> dict[str, bytes]:
    configs = cluster_configs.render(cluster, name) if cluster else {}
    sample = {"data/sales.csv": _made_up_sales(), "data/upcoming.csv": _planned_prices()}
    return common_files() | templates(__name__, "fleet.py") | sample | {k: v.encode() for k, v in configs.items()}


def write_new(folder: Path, contents: Mapping[str, bytes]) -> list[str]:
    """Write the files that are not there yet, and name those that were."""
    kept = [name for name in contents if (folder / name).exists()]
    try:
        for name in (name for name in contents if name not in kept):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(contents[name])
    except OSError as error:
        raise SweepfleetError(f"{error.filename} cannot be written: {error.strerror}. Choose another folder.") from None
    return kept


def _made_up_sales() -> bytes:
    noise, lines = random.Random(0), ["region,day,price,units"]
    for region, demand in _DEMAND.items():
        for day in range(_DAYS_SOLD):
            price = noise.uniform(5, 15)
            units = round(demand * (10 / price) ** 1.2 + noise.gauss(0, 3))
            lines.append(f"{region},{_FIRST_DAY + timedelta(day)},{price:.2f},{units}")
    return "\n".join([*lines, ""]).encode()


def _planned_prices() -> bytes:
    week = [f"{_FIRST_DAY + timedelta(_DAYS_SOLD + day)},{7.5 + day:.2f}" for day in range(7)]
    return "\n".join(["region,day,price", *(f"{region},{day}" for region in _DEMAND for day in week), ""]).encode()
