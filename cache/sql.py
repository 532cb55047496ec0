"""Finds the `:name` parameters in a user's SQL, and binds values to them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Literal, TypeAlias

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.base.values import Value

if TYPE_CHECKING:
    from sqlglot.tokenizer_core import Token

Dialect: TypeAlias = Literal["snowflake", "duckdb"]

# Straight after a name, a literal or a closing bracket, a colon is a path (v:field), a slice or a struct's key.
_PARAMETER = re.compile(r"""(?<![\w$"')\]]):([^\W\d]\w*)""")


@dataclass(frozen=True)
class Query:
    """SQL with values for its `:name` parameters. The tag labels it in the warehouse's history."""

    sql: str
    values: Mapping[str, Value]
    tag: Mapping[str, str] = field(default_factory=dict)

    def without_rows(self, dialect: Dialect) -> "Query":
        """Give a query of the same columns and no rows."""
        # A semicolon may stand after the last token, and a comment after that.
        sql = self.sql[: tokens(self.sql, dialect)[-1].end + 1]
        return replace(self, sql=f"select * from (\n{sql}\n) as q limit 0")


@dataclass(frozen=True)
class _Use:
    """One place where a parameter stands, and the `=` that compares it, if one does."""

    name: str
    span: tuple[int, int]
    equals: tuple[int, int] | None


def parameters(sql: str) -> list[str]:
    """Give the `:name` parameters in order, once each."""
    # The dialects differ over \' and //. A name that either one sees counts, since one left out of a
    # pull's key would make different subsets share a snapshot.
    try:
        uses = _uses(sql, "snowflake")
    except SweepfleetError:
        uses = _uses(sql, "duckdb")
    else:
        with suppress(SweepfleetError):
            uses += _uses(sql, "duckdb")
    return list(dict.fromkeys(use.name for use in sorted(uses, key=lambda use: use.span)))


def bind(query: Query, dialect: Dialect) -> tuple[str, list[Value]]:
    """Give the SQL with the driver's placeholders, and the values that go with them."""
    uses = _uses(query.sql, dialect)
    names = [use.name for use in uses]
    for name in names:
        if name not in query.values:
            raise SweepfleetError(
                f"The query uses :{name}, which has no value.{did_you_mean(name, query.values)} "
                "Make it a subset key, or give it in params."
            )
    if dialect == "duckdb":
        names = list(dict.fromkeys(names))
    edits = {use.span: f"${names.index(use.name) + 1}" if dialect == "duckdb" else "?" for use in uses}
    # Only where the value is NULL: a plain = is what lets the warehouse skip partitions.
    edits |= {use.equals: " IS NOT DISTINCT FROM " for use in uses if use.equals and query.values[use.name] is None}
    sql = query.sql
    for (start, end), text in sorted(edits.items(), reverse=True):
        sql = sql[:start] + text + sql[end:]
    return sql, [query.values[name] for name in names]


@lru_cache(maxsize=256)
def tokens(sql: str, dialect: Dialect) -> tuple["Token", ...]:
    """Split one statement into tokens, leaving out comments."""
    import sqlglot

    try:
        found = sqlglot.tokenize(sql, read=dialect)
    except sqlglot.TokenError as error:
        raise SweepfleetError(
            f"The SQL cannot be read. Look for a quote or a comment that is never closed in: {sql.strip():.300}"
        ) from error
    while found and found[-1].token_type is sqlglot.TokenType.SEMICOLON:
        found.pop()
    if not found:
        raise SweepfleetError("The SQL is empty. Write a SELECT statement.")
    if any(token.token_type is sqlglot.TokenType.SEMICOLON for token in found):
        raise SweepfleetError("The SQL holds several statements. Write one SELECT, using WITH for its steps.")
    return tuple(found)


@lru_cache(maxsize=256)
def _uses(sql: str, dialect: Dialect) -> tuple[_Use, ...]:
    from sqlglot import TokenType

    found = tokens(sql, dialect)
    uses = []
    for index, token in enumerate(found):
        if token.token_type is TokenType.PLACEHOLDER and token.text == "?":
            raise SweepfleetError(f"The SQL has a ? on line {token.line}. Name the parameter, as in :region.")
        if token.token_type is TokenType.COLON and (match := _PARAMETER.match(sql, token.start)):
            neighbours = found[max(index - 1, 0) : index] + found[index + 2 : index + 3]
            equals = next(((t.start, t.end + 1) for t in neighbours if t.token_type is TokenType.EQ), None)
            uses.append(_Use(match[1], match.span(), equals))
    return tuple(uses)
