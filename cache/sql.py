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

    def bracketed(self, dialect: Dialect) -> str:
        """Give the SQL as a subquery, without the semicolon and comments that may end it."""
        return f"(\n{self.sql[: tokens(self.sql, dialect)[-1].end + 1]}\n)"

    def without_rows(self, dialect: Dialect) -> "Query":
        return replace(self, sql=f"select * from {self.bracketed(dialect)} as q limit 0")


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
    if dialect == "duckdb" and any(isinstance(query.values[name], float) for name in names):
        # DuckDB would compare a 32-bit column with a bound 2.1 in 64 bits, where no value of the column equals it.
        for use, column in _compared_columns(query.sql).items():
            if isinstance(query.values[use.name], float):
                edits[use.span] = (
                    f"if(typeof({column}) = 'FLOAT', try_cast({edits[use.span]} as float), {edits[use.span]})"
                )
    # Only where the value is NULL: a plain = is what lets the warehouse skip partitions.
    edits |= {use.equals: " IS NOT DISTINCT FROM " for use in uses if use.equals and query.values[use.name] is None}
    return _edited(query.sql, edits), [query.values[name] for name in names]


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


@lru_cache(maxsize=256)
def _compared_columns(sql: str) -> dict[_Use, str]:
    """Give the column that each parameter is tested for equality with, in DuckDB's SQL."""
    import sqlglot
    from sqlglot import exp

    uses = _uses(sql, "duckdb")
    try:
        tree = sqlglot.parse_one(_edited(sql, {use.span: f"${n}" for n, use in enumerate(uses, 1)}), read="duckdb")
    except sqlglot.ParseError:
        return {}
    return {
        uses[int(value.name) - 1]: column.sql("duckdb")
        for test in tree.find_all(exp.EQ, exp.NEQ, exp.NullSafeEQ, exp.NullSafeNEQ, exp.In)
        for column in (test.this, test.expression)
        if isinstance(column, exp.Column | exp.Cast) and not column.find(exp.Placeholder)
        for value in test.iter_expressions()
        if isinstance(value, exp.Placeholder)
    }


def _edited(sql: str, edits: Mapping[tuple[int, int], str]) -> str:
    for (start, end), text in sorted(edits.items(), reverse=True):
        sql = sql[:start] + text + sql[end:]
    return sql
