"""Finds out whether a query's rows may have changed. A snapshot is used again only if nothing here has."""

import time
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache

import pyarrow as pa

from sweepfleet.base.values import key_of, kind_of, spell
from sweepfleet.cache.rows.access import SourceAccess
from sweepfleet.cache.rows.derive import PREFIX
from sweepfleet.cache.rows.grouping import KeyGroup, bound_keys, grouped
from sweepfleet.cache.rows.request import Keyed, RowsRequest
from sweepfleet.cache.sources import SourceError, blaming
from sweepfleet.cache.sources.base import is_about_the_query
from sweepfleet.cache.sql import parameters, reads_clock

_MAX_WATERMARK_ROWS = 10_000


@dataclass(frozen=True)
class Versions:
    """What the source said of each subset's rows, just after `asked`. None means that it cannot say."""

    asked: float
    tokens: Mapping[str, str | None]


def stamps(access: SourceAccess, request: RowsRequest, subsets: Mapping[str, Keyed]) -> dict[str, str | None]:
    """Give what can be seen of each subset's rows without a query."""
    found = access.source.stamps(request.query, [subset.values for subset in subsets.values()])
    if reads_clock(request.query.sql, access.source.dialect):
        found = list(map(cache(lambda stamp: key_of(stamp, _dates(access, request))), found))
    return dict(zip(subsets, found, strict=True))


def versions(access: SourceAccess, request: RowsRequest, subsets: Mapping[str, Keyed]) -> Versions:
    tokens: Mapping[str, str | None]
    if request.watermark:
        asked = time.time()
        with blaming("The watermark"):
            tokens = _watermarks(access, request, request.watermark, subsets)
    else:
        asked, token = access.ask_once(access.source.last_changes, request.query, request.along_with)
        tokens = dict.fromkeys(subsets, token)
    # Users who share a role may each have a default time zone, and the same data then gives them other rows.
    in_zone = cache(lambda token: token and key_of(token, access.zone()))
    return Versions(asked, {key: in_zone(token) for key, token in tokens.items()})


def views(access: SourceAccess, request: RowsRequest) -> str | None:
    """Give a digest of what the views behind a query add to its tables. None means that there are no views."""
    _, found = access.ask_once(access.source.views, request.query, request.along_with)
    if found is None:
        return str(access.began)
    is_dated = any(reads_clock(sql, access.source.dialect) for sql in found)
    return key_of(found, is_dated and _dates(access, request)) if found else None


def _dates(access: SourceAccess, request: RowsRequest) -> tuple[str, str]:
    """A backfill has its own run date, but the clock shows today."""
    return str(request.run_date), str(datetime.fromtimestamp(access.began, UTC).date())


def _watermarks(access: SourceAccess, request: RowsRequest, sql: str, subsets: Mapping[str, Keyed]) -> dict[str, str]:
    keys = bound_keys(sql, next(iter(subsets.values())))
    params = {name: spell(request.query.values[name]) for name in parameters(sql) if name not in keys}
    questions = {
        key: repr([(kind_of(subset.values[name]), spell(subset.values[name])) for name in keys])
        for key, subset in subsets.items()
    }
    askers = {question: subsets[key] for key, question in questions.items()}
    answers: dict[str, list[str]] = {}
    for group in grouped(request.with_sql(sql), access.source.dialect, askers):
        for part in group.cut() if group.joined else ():
            answers |= _ask_together(access, part)

    def ask_alone(question: str) -> list[str]:
        return _spelt(access.query(request.query_of(askers[question], sql), max_rows=_MAX_WATERMARK_ROWS))

    with ThreadPoolExecutor(access.pulls, "sweepfleet-watermark") as threads:
        left = [question for question in askers if question not in answers]
        answers.update(zip(left, threads.map(ask_alone, left), strict=True))
    tokens = {question: key_of(sql, params, question, sorted(rows)) for question, rows in answers.items()}
    return {key: tokens[question] for key, question in questions.items()}


def _ask_together(access: SourceAccess, group: KeyGroup) -> dict[str, list[str]]:
    """An aggregate has no row here for a subset that has no rows. That changes when it gets some, as it should."""
    assert group.joined
    try:
        table = access.query(group.joined.rows(group.query, group.keys), max_rows=10 * _MAX_WATERMARK_ROWS)
    except SourceError as error:
        if not is_about_the_query(error):
            raise
        return {}
    own, rows = table.select([name for name in table.column_names if not name.startswith(PREFIX)]), defaultdict(list)
    for number, row in zip(table[group.joined.number].to_pylist(), _spelt(own), strict=True):
        rows[number].append(row)
    return {question: rows[number] for number, question in enumerate(group.subsets)}


def _spelt(table: pa.Table) -> list[str]:
    return [str(list(row.values())) for row in table.to_pylist()]
