"""A target's columns, and where a forecast's labels put it among the target's rows."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pyarrow as pa

from sweepfleet.base.values import key_of, spell
from sweepfleet.orchestrator.forecasts.base import MODEL_ID, RUN_DATE, Labels, TargetError
from sweepfleet.orchestrator.forecasts.casts import CANNOT, cast_label, describe, label_type


class Slot(NamedTuple):
    """Forecasts for the same slot replace each other."""

    day: str
    """The run date, as text."""
    series: str
    """A digest of the other labels."""


class Columns:
    """The columns that a target has. Names match whatever their case, as they do in Snowflake and DuckDB."""

    def __init__(self, target: str, schema: pa.Schema, labels: Iterable[str], *, is_fixed: bool = False) -> None:
        self.target, self.schema, self.labels, self.is_fixed = target, schema, list(labels), is_fixed
        self.fields = {field.name.lower(): field for field in schema}

    @classmethod
    def first(cls, target: str, labels: Sequence[Labels]) -> "Columns":
        """Give what a new target has before any forecast has added to it."""
        names = list(dict.fromkeys(name for each in labels for name in each))
        if same := twins([*names, MODEL_ID]):
            raise TargetError(
                f"The keys, the params and {MODEL_ID} each get a column in the target, where {listed(same)} "
                "would be the same one. Rename the key or the param."
            )
        fields = [(name, label_type([each.get(name) for each in labels])) for name in names]
        return cls(target, pa.schema([*fields, (MODEL_ID, pa.string())]), names)

    def check(self, names: Sequence[str]) -> None:
        """Refuse a batch whose keys and params have these names, if they do not fit."""
        if {name.lower() for name in names} != {name.lower() for name in self.labels}:
            raise TargetError(
                f"The forecasts in {self.target} have the keys and params {listed(self.labels)}, "
                f"but this batch has {listed(names)}. Give it the same ones, or choose another target."
            )
        if same := twins(self.schema.names):
            raise TargetError(f"The columns {listed(same)} of {self.target} differ only by case. Rename one.")
        if missing := [name for name in (*names, MODEL_ID) if name.lower() not in self.fields]:
            raise TargetError(
                f"Each forecast has its keys, its params and {MODEL_ID}, but {self.target} lacks "
                f"{listed(missing)}. Add what it lacks, or choose another target."
            )
        if self.fields[MODEL_ID].type != pa.string():
            raise TargetError(f'The column "{MODEL_ID}" of {self.target} must hold text. Change its type.')

    def fit_labels(self, labels: Labels) -> Labels:
        """Give labels as the target holds them, with their names in lower case."""
        fitted = {}
        for name, value in labels.items():
            kind = self.fields[name.lower()].type
            try:
                fitted[name.lower()] = cast_label(value, kind)
            except CANNOT:
                raise TargetError(
                    f'{name} is "{spell(value)}", but that column of {self.target} holds {describe(kind)}. '
                    "Give it a value of that type, or choose another target."
                ) from None
        return fitted


def slot_of(fitted: Labels) -> Slot:
    """Targets store the digest, so changing it would double their rows."""
    spelled = {name.lower(): spell(value) for name, value in fitted.items()}
    return Slot(spelled.pop(RUN_DATE, None) or "", key_of(spelled)[:24])


def twins(names: Sequence[str]) -> list[str]:
    counts = Counter(name.lower() for name in names)
    return [name for name in names if counts[name.lower()] > 1]


def listed(names: Iterable[str]) -> str:
    return f"({', '.join(names)})"
