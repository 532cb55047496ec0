"""A fleet's `scan`, for a query that cannot be derived. The query alone defines the rows, so a scan is held against it.

A subset takes the scan's rows only if the two have agreed on it before, and if they agree on a new sample tonight.
"""

import logging
import random
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace

from sweepfleet.base.record import Record
from sweepfleet.base.values import key_of, spell
from sweepfleet.cache.rows.access import SourceAccess
from sweepfleet.cache.rows.grouping import bound_keys, grouped
from sweepfleet.cache.rows.index import REFUTED, SCANS, Pull
from sweepfleet.cache.rows.puller import Outcomes, Puller
from sweepfleet.cache.rows.request import Keyed, RowsRequest
from sweepfleet.cache.rows.scan_query import SCAN_TABLE, ScanQuery, mismatch
from sweepfleet.cache.sources import SourceError, blaming
from sweepfleet.cache.sql import parameters
from sweepfleet.cache.sql.ordering import ordering_of

log = logging.getLogger(__name__)

SAMPLE = 5


class _Agreement(Record, frozen=True):
    subsets: list[str]


class Scan:
    def __init__(self, access: SourceAccess, request: RowsRequest, puller: Puller) -> None:
        assert request.scan
        self._access, self._request, self._puller = access, request, puller
        self._query, self._name = request.with_sql(request.scan), request.scan_name
        self.id = key_of(access.identity, request.query.sql.strip(), request.scan.strip())

    def refutation(self) -> str | None:
        """Say how this scan has differed from the query, if it ever has."""
        found = self._access.store.read_bytes(f"{SCANS}/{self.id}{REFUTED}")
        return None if found is None else found.decode(errors="replace")

    def pull(self, subsets: Mapping[str, Keyed]) -> Generator[Outcomes, None, None]:
        """Raises ScanMismatchError before it gives any rows."""
        access, first = self._access, next(iter(subsets.values()))
        ordering = ordering_of(self._request.query_like(first), access.source.dialect)
        with blaming(f"`{self._name}`"):
            given = access.columns(self._query)
        reading = ScanQuery(self._name, given, access.columns(ordering.query), ordering, access.source.dialect)
        path = self._agreement_path(first, reading)
        known = access.store.read_all([path], _Agreement, []).get(path)
        agreed = set(known.subsets if known else ())

        scanned = self._scan(reading, subsets)
        trusted = [key for key in scanned if key in agreed]
        unasked = set(trusted) - set(random.SystemRandom().sample(trusted, min(SAMPLE, len(trusted))))
        asked = self._ask({key: subset for key, subset in subsets.items() if key not in unasked})
        pulls = {key: pull for key, pull in asked.items() if isinstance(pull, Pull) and key in scanned}
        differing = {key: subsets[key] for key, pull in pulls.items() if not _same(pull, scanned[key])}
        unsettled = self._look_again(reading, differing, pulls) if differing else []
        access.store.replace(path, _Agreement(subsets=sorted(agreed.union(pulls).difference(unsettled))))

        yield asked
        if unsettled or not all(key in pulls for key in trusted if key not in unasked):
            log.warning("`%s` could not be compared with its query, so each subset gets its own query.", self._name)
            yield from self._puller.one_by_one({key: subset for key, subset in subsets.items() if key in unasked})
        else:
            yield {key: replace(scanned[key], scan=self.id) for key in unasked}

    def _agreement_path(self, subset: Keyed, reading: ScanQuery) -> str:
        """Agreement says nothing of another value that only one of the two binds, nor of other columns."""
        request = self._request
        one_sided = set(parameters(request.query.sql)) ^ set(parameters(self._query.sql))
        params = {name: spell(request.query.values[name]) for name in one_sided if name not in subset.values}
        columns = [(field.name, str(field.type)) for field in (*reading.given, *reading.wanted)]
        return f"{SCANS}/{key_of(self.id, params, columns)}.json"

    def _scan(self, reading: ScanQuery, subsets: Mapping[str, Keyed]) -> dict[str, Pull]:
        """A subset whose keys are all NULL is left out, since it would take a scan of its own."""
        dialect, keys = reading.dialect, bound_keys(self._request.query.sql, next(iter(subsets.values())))
        scan = f"with {SCAN_TABLE}({', '.join(reading.column_names)}) as {self._query.bracketed(dialect)} "
        pulls: dict[str, Pull] = {}
        for group in grouped(replace(self._query, sql=reading.sql(keys)), dialect, subsets):
            if group.joined:
                for part in replace(group, joined=replace(group.joined, sql=scan + group.joined.sql)).cut():
                    with blaming(f"`{self._name}`"):
                        pulls |= self._puller.joined(part, reading.ordering, reading.wanted.names)
        return pulls

    def _ask(self, subsets: Mapping[str, Keyed]) -> Outcomes:
        return {key: each for outcomes in self._puller.one_by_one(subsets) for key, each in outcomes.items()}

    def _look_again(self, reading: ScanQuery, differing: Mapping[str, Keyed], before: Mapping[str, Pull]) -> list[str]:
        """The table may have changed between the two queries. Gives the subsets of which that is still not known.

        If the query gives the same rows before and after a second scan, and the scan gives others, the scan is wrong.
        """
        scanned, after = self._scan(reading, differing), self._ask(differing)
        unsettled = [key for key in differing if not _same(after.get(key), scanned[key])]
        if confirmed := [key for key in unsettled if _same(after.get(key), before[key])]:
            how = _described([(differing[key].label, scanned[key], before[key]) for key in confirmed])
            self._access.store.replace(f"{SCANS}/{self.id}{REFUTED}", how.encode())
            raise mismatch(self._name, how, "Give both the same filters, joins and expressions")
        return unsettled


def _same(one: Pull | SourceError | None, other: Pull) -> bool:
    return isinstance(one, Pull) and one.snapshot.digest == other.snapshot.digest


def _described(differences: Sequence[tuple[str, Pull, Pull]]) -> str:
    parts = []
    for label, scanned, asked in differences[:3]:
        if (rows := scanned.snapshot.rows) != asked.snapshot.rows:
            parts.append(f"for {label} it gives {rows:,} rows, and the query {asked.snapshot.rows:,}")
        else:
            parts.append(f"for {label} both give {rows:,} rows, but their values or order differ")
    return "; ".join(parts) + (f"; and {more:,} more differ" if (more := len(differences) - 3) > 0 else "")
