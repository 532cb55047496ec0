"""Subsets: their identity, their names, and how typed text becomes the values that the source uses."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.base.values import Kind, Scalar, Value, as_value, key_of, kind_of, parse, spell, to_json

MAX_SUBSETS = 100_000
MAX_KEY_LENGTH = 4_096
# The label of a pooled fleet's one subset, which has no keys.
POOLED = "all"

Kinds = Mapping[str, Kind | None]

EXAMPLES: dict[Kind, str] = {
    "integer": "a whole number",
    "float": "a number",
    "decimal": "a number",
    "boolean": "true or false",
    "date": "a date like 2026-01-31",
    "timestamp": "a timestamp like 2026-01-31T08:00:00, in whole microseconds",
}


@dataclass(frozen=True)
class Subset:
    values: Mapping[str, Value]

    @cached_property
    def id(self) -> str:
        """The same for 7 and "7", and different for "007" and "7", for "" and NULL."""
        return key_of({name: spell(value) for name, value in self.values.items()})

    @property
    def json(self) -> dict[str, Scalar]:
        return {name: to_json(value) for name, value in self.values.items()}

    @property
    def kinds(self) -> dict[str, Kind | None]:
        return {name: kind_of(value) for name, value in self.values.items()}

    @cached_property
    def label(self) -> str:
        return label_of(self.json)


def label_of(subset: Mapping[str, Scalar]) -> str:
    """Name a subset for people, as `--subset` takes it: region=emea,store=7, or JSON where that would mislead."""
    texts = {name: spell(value) for name, value in subset.items()}
    if all(text and text == text.strip() and text.isprintable() and "," not in text for text in texts.values()):
        return ",".join(f"{name}={text}" for name, text in texts.items()) or POOLED
    unescaped = json.dumps(subset, ensure_ascii=False)
    return unescaped if unescaped.isprintable() else json.dumps(subset)


def parse_subset(text: str) -> dict[str, Any]:
    """Read what `label_of` writes."""
    if text.strip() == POOLED:
        return {}
    if text.lstrip().startswith("{"):
        try:
            return dict(json.loads(text, parse_float=Decimal))
        except ValueError as error:
            raise SweepfleetError(f"The subset {text} is not valid JSON: {error}.") from None
    pairs = [pair.partition("=") for pair in text.split(",")]
    values = {name.strip(): value.strip() for name, _, value in pairs}
    if len(values) < len(pairs) or not all(name.strip() and sign for name, sign, _ in pairs):
        raise SweepfleetError(
            f"""The subset "{text}" cannot be read. Write region=emea,store=7 with each key once, """
            """or JSON such as '{"region": "a, b"}'."""
        )
    return values


def kinds_of(rows: Sequence[Mapping[str, Any]]) -> dict[str, Kind | None]:
    """Give the key columns of a list of subsets, each with its type if all its values agree on one."""
    check_shape(rows)
    found = {
        name: {kind_of(conform(row.get(name), None, name)) for row in rows} - {None}
        for name in (rows[0] if rows else ())
    }
    return {name: kinds.pop() if len(kinds) == 1 else None for name, kinds in found.items()}


def check_shape(rows: object) -> None:
    if not isinstance(rows, list | tuple) or not all(isinstance(row, Mapping) for row in rows):
        raise SweepfleetError(f'Subsets are a list of dicts, such as [{{"region": "emea"}}], not {rows!r:.80}.')
    if len(rows) > MAX_SUBSETS:
        raise SweepfleetError(f"There are {len(rows):,} subsets, and a batch takes {MAX_SUBSETS:,}. Split the fleet.")


def make_subsets(rows: Iterable[Mapping[str, Any]], kinds: Kinds) -> list[Subset]:
    """Give each row the fleet's key columns and types, and drop repeats."""
    subsets: dict[str, Subset] = {}
    for row in rows:
        subset = make_subset(row, kinds)
        subsets.setdefault(subset.id, subset)
    return list(subsets.values())


def make_subset(row: Mapping[str, Any], kinds: Kinds) -> Subset:
    columns = {name.lower(): name for name in kinds}
    named = {name if name in kinds else columns.get(str(name).lower(), name): value for name, value in row.items()}
    if named.keys() != kinds.keys():
        hint = "".join(did_you_mean(str(name), kinds) for name in named.keys() - kinds.keys())
        raise SweepfleetError(
            f"A subset has {_named_keys(row)}, but this fleet's keys are {', '.join(kinds) or 'none'}.{hint}"
        )
    subset = Subset({name: conform(named[name], kind, name) for name, kind in kinds.items()})
    if (length := sum(len(spell(value) or "") for value in subset.values.values())) > MAX_KEY_LENGTH:
        raise SweepfleetError(
            f"The subset {subset.label:.60}... has a key of {length:,} characters, and the limit is "
            f"{MAX_KEY_LENGTH:,}. Choose a shorter key column."
        )
    return subset


def _named_keys(row: Mapping[str, Any]) -> str:
    return f"the keys {', '.join(map(str, row))}" if row else "no keys"


def conform(given: object, kind: Kind | None, name: str) -> Value:
    """Give a value the type that `name` has in the fleet, so that typed text means what the source means."""
    try:
        value = as_value(given)
    except SweepfleetError as error:
        raise SweepfleetError(f"{name}={error}") from None
    text = spell(value)
    if text is None or kind is None or kind == kind_of(value):
        return value
    try:
        return parse(text, kind)
    except ValueError:
        raise SweepfleetError(f'{name} is "{text}", but this fleet needs {EXAMPLES[kind]} there.') from None
