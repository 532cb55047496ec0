"""Where a fleet runs: `sweepfleet.toml`, and the environment variables that override it."""

import math
import os
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveInt
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.base.units import parse_duration, parse_size
from sweepfleet.cache.sources import FilesSource, SnowflakeSource, Source
from sweepfleet.cache.store import Store, is_url
from sweepfleet.cache.text import read_text

SETTINGS_FILE = "sweepfleet.toml"
ENVIRONMENT_PREFIX = "SWEEPFLEET_"

_PATHS = (("store",), ("source", "files"), ("cluster", "config"), ("cluster", "node_dir"))
_PRICES_EXAMPLE = (
    "Give each node type's price for an hour as a plain number, like this:\n"
    '[cluster.prices]\ngpu = 1.25\n"this machine" = 0.10'
)


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class SourceSettings(_Section):
    snowflake: str | None = None
    files: Path | None = None


def _prices(table: object, parents: tuple[str, ...] = ()) -> dict[str, float]:
    """TOML reads a name with dots, such as Ray's own ray.worker.default, as tables within tables."""
    if not isinstance(table, dict):
        raise SweepfleetError(f"cluster.prices is {table!r}, which is not a table. {_PRICES_EXAMPLE}")
    prices: dict[str, float] = {}
    for key, given in table.items():
        if isinstance(given, dict) and given:
            prices |= _prices(given, (*parents, key))
            continue
        name, price = ".".join((*parents, key)), math.nan
        with suppress(ValueError):
            price = float(str(given))
        if not 0 <= price < math.inf:
            raise SweepfleetError(f'The price of "{name}" is {given!r}, not a number from 0 up. {_PRICES_EXAMPLE}')
        prices[name] = price
    return prices


class ClusterSettings(_Section):
    address: str | None = None
    config: Path | None = None
    runtime_env: dict[str, Any] = {}
    node_dir: Path | None = None
    prices: Annotated[dict[str, float], BeforeValidator(lambda table: _prices(table))] = {}


class Limits(_Section):
    sweeps: PositiveInt | None = None
    nodes: PositiveInt | None = None
    pulls: PositiveInt = 4
    node_cache: Annotated[int | None, BeforeValidator(lambda size: size and parse_size(size, "limits.node_cache"))] = (
        None
    )
    node_wait: Annotated[float, BeforeValidator(lambda wait: parse_duration(wait, "limits.node_wait"))] = 1800


class Settings(_Section):
    """Every path in here is absolute."""

    store: str
    source: SourceSettings
    cluster: ClusterSettings = ClusterSettings()
    limits: Limits = Limits()

    def open_store(self) -> Store:
        return Store(self.store)

    def open_source(self) -> Source:
        if self.source.files is not None:
            return FilesSource(self.source.files)
        return SnowflakeSource(self.source.snowflake or None)


class _Environment(BaseSettings):
    store: str | None = None
    source: SourceSettings | None = None
    cluster: ClusterSettings | None = None
    limits: Limits | None = None


def find_settings(folder: Path) -> Path | None:
    return next((file for parent in (folder, *folder.parents) if (file := parent / SETTINGS_FILE).is_file()), None)


def load_settings(folder: Path) -> Settings:
    """Read the settings that hold for a fleet in `folder`."""
    file = find_settings(folder)
    home = file.parent if file else folder
    written = _absolute(_read(file), home) if file else {}
    return overridden(written, file, {"store": str(home / ".sweepfleet"), "source": {"files": str(home / "data")}})


def overridden(written: dict[str, Any], file: Path | str | None, defaults: Mapping[str, Any] | None = None) -> Settings:
    """Lay the environment's settings over those that were read from `file`."""
    overrides = _absolute(_read_environment(), Path.cwd())
    values = dict(defaults or {})
    for layer in (written, overrides):
        for key, value in layer.items():
            # A source is one or the other, so a later one replaces the earlier one whole.
            merge = key != "source" and isinstance(value, dict) and isinstance(values.get(key), dict)
            values[key] = {**values[key], **value} if merge else value if value != {} else values.get(key, {})
    try:
        settings = Settings.model_validate(values)
    except pydantic.ValidationError as error:
        raise SweepfleetError(_explain(error.errors()[0], file, overrides)) from None
    if settings.source.snowflake is not None and settings.source.files is not None:
        raise SweepfleetError("[source] names both snowflake and files. Keep one of them.")
    return settings


def _read(file: Path) -> dict[str, Any]:
    text = read_text(file)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        if any(quote in text for quote in "\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}"):
            fix = 'Replace its curly quotes with straight ones (").'
        elif "\\" in text:
            fix = "Write a path that has backslashes in 'single quotes'."
        else:
            fix = 'Each line is a [section] or key = value, with text in "quotes".'
        if re.search(r"^[^#\n]*\bprices\b", text, re.MULTILINE):
            fix += f" {_PRICES_EXAMPLE}"
        raise SweepfleetError(f"{file} is not valid TOML: {error}. {fix}") from None


def _read_environment() -> dict[str, Any]:
    source = EnvSettingsSource(
        _Environment, env_prefix=ENVIRONMENT_PREFIX, env_nested_delimiter="__", env_ignore_empty=True
    )
    try:
        return source()
    except SettingsError as error:
        raise SweepfleetError(
            f"A {ENVIRONMENT_PREFIX} variable cannot be read: {error}. Give a table as JSON."
        ) from None


def _absolute(values: dict[str, Any], base: Path) -> dict[str, Any]:
    for *sections, key in _PATHS:
        table = values.get(sections[0]) if sections else values
        if isinstance(table, dict) and isinstance(path := table.get(key), str) and not is_url(path):
            table[key] = os.path.normpath(base / Path(path).expanduser())
    return values


def _explain(fault: Mapping[str, Any], file: Path | str | None, overrides: Mapping[str, Any]) -> str:
    location = [str(part) for part in fault["loc"]]
    name = ".".join(location)
    overridden = location[0] in overrides and (len(location) == 1 or location[1] in overrides[location[0]])
    origin = ENVIRONMENT_PREFIX + "__".join(location).upper() if overridden else file
    if fault["type"] != "extra_forbidden":
        return f"In {origin}, {name} is wrong: {fault['msg'].lower()}."
    sections: dict[str, type[_Section]] = {"source": SourceSettings, "cluster": ClusterSettings, "limits": Limits}
    keys = {key: f"{section}.{key}" for section, model in sections.items() for key in model.model_fields}
    known = ["store", *keys.values()]
    if location[-1] in keys or location[-1] == "store":
        hint = f' Did you mean "{keys.get(location[-1], "store")}"? Mind which [section] it stands under.'
    else:
        hint = did_you_mean(name, [*known, *sections]) or f" The settings are {', '.join(known)}."
    return f'In {origin}, there is no setting "{name}".{hint}'
