"""Finds the `:name` parameters in a user's SQL, and binds values to them."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Literal, TypeAlias

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.base.values import Value

if TYPE_CHECKING:
    from sqlglot.tokenizer_core import Token

Dialect: TypeAlias = Literal["snowflake", "duckdb"]
Span: TypeAlias = tuple[int, int]

# Straight after a name, a literal or a closing bracket, a colon is a path (v:field), a slice or a struct's key.
_PARAMETER = re.compile(r"""(?<![\w$"')\]]):([^\W\d]\w*)""")
_CLOCK = re.compile(
    r"\b(((get_)?current_|local)(local)?(date|time|timestamp)\b|sys(date|timestamp)\b"
    r"|(now|today|ago|age|getdate|transaction_timestamp) \()",
    re.IGNORECASE,
)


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
class Use:
    """One place where a parameter stands, and the `=` that compares it, if one does."""

    name: str
    span: Span
    equals: Span | None


def parameters(sql: str) -> list[str]:
    """Give the `:name` parameters in order, once each."""
    # The dialects differ over \' and //. A name that either one sees counts, since one left out of a
    # pull's key would make different subsets share a snapshot.
    try:
        found = uses(sql, "snowflake")
    except SweepfleetError:
        found = uses(sql, "duckdb")
    else:
        with suppress(SweepfleetError):
            found += uses(sql, "duckdb")
    return list(dict.fromkeys(use.name for use in sorted(found, key=lambda use: use.span)))


def bind(query: Query, dialect: Dialect) -> tuple[str, list[Value]]:
    """Give the SQL with the driver's placeholders, and the values that go with them."""
    found = uses(query.sql, dialect)
    names = [use.name for use in found]
    for name in names:
        if name not in query.values:
            raise SweepfleetError(
                f"The query uses :{name}, which has no value.{did_you_mean(name, query.values)} "
                "Make it a subset key, or give it in params."
            )
    if dialect == "duckdb":
        names = list(dict.fromkeys(names))
    edits = {}
    for use in found:
        value, text = query.values[use.name], f"${names.index(use.name) + 1}" if dialect == "duckdb" else "?"
        edits[use.span] = as_float(text, query.sql, use, dialect) if isinstance(value, float) else text
        # Only where the value is NULL: a plain = is what lets the warehouse skip partitions.
        if use.equals and value is None:
            edits[use.equals] = " IS NOT DISTINCT FROM "
    return edited(query.sql, edits.items()), [query.values[name] for name in names]


def as_float(text: str, sql: str, use: Use, dialect: Dialect) -> str:
    """Give what stands for a float. DuckDB would compare a 32-bit column with 2.1 in 64 bits, and find no row."""
    column = _compared_columns(sql).get(use) if dialect == "duckdb" else None
    return f"if(typeof({column}) = 'FLOAT', try_cast({text} as float), {text})" if column else text


def reads_clock(sql: str, dialect: Dialect) -> bool:
    words = (token.text for token in tokens(sql, dialect) if token.token_type.name not in ("STRING", "IDENTIFIER"))
    return _CLOCK.search(" ".join(words)) is not None


def edited(sql: str, edits: Iterable[tuple[Span, str]]) -> str:
    """Replace spans that do not overlap. Texts that are inserted at one place keep their order."""
    parts, done = [], 0
    for (start, end), text in sorted(edits, key=lambda edit: edit[0]):
        parts += [sql[done:start], text]
        done = end
    return "".join(parts) + sql[done:]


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
def uses(sql: str, dialect: Dialect) -> tuple[Use, ...]:
    from sqlglot import TokenType

    found = tokens(sql, dialect)
    places = []
    for index, token in enumerate(found):
        if token.token_type is TokenType.PLACEHOLDER and token.text == "?":
            raise SweepfleetError(f"The SQL has a ? on line {token.line}. Name the parameter, as in :region.")
        if token.token_type is TokenType.COLON and (match := _PARAMETER.match(sql, token.start)):
            neighbours = found[max(index - 1, 0) : index] + found[index + 2 : index + 3]
            equals = next(((t.start, t.end + 1) for t in neighbours if t.token_type is TokenType.EQ), None)
            places.append(Use(match[1], match.span(), equals))
    return tuple(places)


@lru_cache(maxsize=256)
def _compared_columns(sql: str) -> dict[Use, str]:
    """Give the column that each parameter is tested for equality with, in DuckDB's SQL."""
    import sqlglot
    from sqlglot import exp

    found = uses(sql, "duckdb")
    try:
        tree = sqlglot.parse_one(edited(sql, ((use.span, f"${n}") for n, use in enumerate(found, 1))), read="duckdb")
    except sqlglot.ParseError:
        return {}
    return {
        found[int(value.name) - 1]: column.sql("duckdb")
        for test in tree.find_all(exp.EQ, exp.NEQ, exp.NullSafeEQ, exp.NullSafeNEQ, exp.In)
        for column in (test.this, test.expression)
        if isinstance(column, exp.Column | exp.Cast) and not column.find(exp.Placeholder)
        for value in test.iter_expressions()
        if isinstance(value, exp.Placeholder)
    }
