"""What a fleet's checks compare a night with: the last rows and forecasts that passed them, or were accepted.

A batch reads the norm once and replaces it once. It is no part of the journal, since only its latest state is of use,
and since an update that is lost to a race or a kill only makes the next batch compare with the night before.
"""

from dataclasses import dataclass
from datetime import date

from pydantic import Field

from sweepfleet.base.record import Record
from sweepfleet.base.values import Scalar
from sweepfleet.cache.rows.profile import Profile


@dataclass(frozen=True, slots=True)
class UsualRows:
    digest: str
    rows: int
    profile: Profile
    day: date
    """The run date on which these rows were first seen."""
    revision: int
    """The norm's revision in which they were last new."""


@dataclass(frozen=True, slots=True)
class UsualForecast:
    day: date
    means: dict[str, float]


@dataclass(frozen=True, slots=True)
class Streak:
    """Most subsets had new rows on so many run dates in a row, up to `day`, whose last batch left this `revision`."""

    day: date
    nights: int
    revision: int


class Norm(Record, frozen=True):
    """Subsets are named by their ids."""

    day: date | None = None
    """The latest run date. A batch for an earlier one changes nothing."""
    revision: int = 0
    rows: dict[str, dict[str, UsualRows]] = Field(default_factory=dict)
    """By the digest of a query and its params. The one that was used last comes last."""
    had_rows: dict[str, dict[str, dict[str, Scalar]]] = Field(default_factory=dict)
    """For `query` and for `predict_query`, the keys of the subsets with rows in the last batch of the whole fleet."""
    streaks: dict[str, Streak] = Field(default_factory=dict)
    """For "run" and for "predict", which may have schedules of their own."""
    forecasts: dict[str, tuple[UsualForecast, ...]] = Field(default_factory=dict)


def norm_path(fleet: str) -> str:
    return f"fleets/{fleet}/norm.json"
