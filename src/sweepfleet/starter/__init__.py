"""The project that `sweepfleet init` writes."""

import random
from collections.abc import Mapping
from datetime import date, timedelta
from importlib.resources import files
from pathlib import Path

from sweepfleet import cluster_configs
from sweepfleet.base.errors import SweepfleetError


def templates(package: str, *names: str) -> dict[str, bytes]:
    return {name: files(package).joinpath("project", name).read_bytes() for name in names}


def common_files() -> dict[str, bytes]:
    return {**templates(__name__, "sweepfleet.toml"), ".gitignore": b".sweepfleet/\n.env\nreport.html\n"}


def starter_files(name: str, cluster: str | None) -> dict[str, bytes]:
    configs = cluster_configs.render(cluster, name) if cluster else {}
    sample = {"data/sales.csv": _made_up_sales()}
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
    for region, demand in (("amer", 60), ("apac", 40), ("emea", 50)):
        for day in range(100):
            price = noise.uniform(5, 15)
            units = round(demand * (10 / price) ** 1.2 + noise.gauss(0, 3))
            lines.append(f"{region},{date(2026, 1, 1) + timedelta(day)},{price:.2f},{units}")
    return "\n".join([*lines, ""]).encode()
