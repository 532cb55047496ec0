"""Sorts subsets into the lists of keys that one query can take."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from sweepfleet.base.values import Value, kind_of
from sweepfleet.cache.rows.derive import JoinedQuery, derive
from sweepfleet.cache.rows.request import Keyed
from sweepfleet.cache.sql import Dialect, Query, parameters

# Snowflake takes 16,384 rows in a VALUES clause.
MAX_KEYS = 10_000


@dataclass(frozen=True)
class KeyGroup:
    """Subsets whose keys have the same types. `query` binds the keys that are NULL, as well as the params."""

    query: Query
    joined: JoinedQuery | None
    subsets: Mapping[str, Keyed]

    def of(self, ids: Sequence[str]) -> "KeyGroup":
        return replace(self, subsets={each: self.subsets[each] for each in ids})

    def cut(self, size: int = MAX_KEYS) -> Iterator["KeyGroup"]:
        ids = list(self.subsets)
        return (self.of(ids[start : start + size]) for start in range(0, len(ids), size))

    @property
    def keys(self) -> list[Mapping[str, Value]]:
        return [subset.values for subset in self.subsets.values()]


def grouped(query: Query, dialect: Dialect, subsets: Mapping[str, Keyed]) -> list[KeyGroup]:
    """A list of mixed types would cast its values to one type, and could then match other rows."""
    names = bound_keys(query.sql, next(iter(subsets.values()))) if subsets else []
    by_types = defaultdict[tuple[object, ...], dict[str, Keyed]](dict)
    for key, subset in subsets.items():
        values = (subset.values[name] for name in names)
        by_types[tuple((type(value), getattr(value, "tzinfo", None) is None) for value in values)][key] = subset
    groups = []
    for members in by_types.values():
        first = next(iter(members.values())).values
        keys = tuple((name, kind) for name in names if (kind := kind_of(first[name])))
        groups.append(
            KeyGroup(replace(query, values={**query.values, **first}), derive(query.sql, dialect, keys), members)
        )
    return groups


def bound_keys(sql: str, subset: Keyed) -> list[str]:
    return [name for name in parameters(sql) if name in subset.values]
