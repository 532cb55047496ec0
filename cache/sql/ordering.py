"""Works out what fixes the order of a query's rows, so that its digest can depend on that.

Rows that tie in an ORDER BY come in any order, so digesting their positions would make an unchanged table look
changed. The clause, and the rows with the columns that it sorts by, fix all of the order that the query promises.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, takewhile
from typing import TYPE_CHECKING

from sweepfleet.base.values import spell
from sweepfleet.cache.sql import Dialect, Query, edited, parameters, tokens

if TYPE_CHECKING:
    import pyarrow as pa

ADDED_COLUMN = "sweepfleet_order_{}"


@dataclass(frozen=True)
class Ordering:
    """`query` is the user's, with `added` sort columns at its end. Where they cannot be added, positions count."""

    query: Query
    clause: tuple[str | None, ...] = ()
    added: int = 0
    by_position: bool = False

    def stored(self, schema: "pa.Schema") -> "pa.Schema":
        """Give the columns of a result without those that were added."""
        import pyarrow as pa

        return pa.schema(list(schema)[: len(schema) - self.added])


def ordering_of(query: Query, dialect: Dialect) -> Ordering:
    words, names, sql, added = _analysed(query.sql, dialect)
    clause = (*words, *(spell(query.values[name]) for name in names))
    return Ordering(replace(query, sql=sql), clause, added or 0, by_position=added is None)


@lru_cache(maxsize=256)
def _analysed(sql: str, dialect: Dialect) -> tuple[list[str], list[str], str, int | None]:
    """Give the words and parameters of the final ORDER BY, and the SQL with so many sort columns added."""
    found = tokens(sql, dialect)
    kinds = [token.token_type.name for token in found]
    depths = list(accumulate((kind == "L_PAREN") - (kind == "R_PAREN") for kind in kinds))
    # A whole query may stand in brackets.
    top = min(depth for depth, kind in zip(depths, kinds, strict=True) if kind != "R_PAREN")
    outer = [kind if depth == top else None for kind, depth in zip(kinds, depths, strict=True)]
    if "ORDER_BY" not in outer:
        return [], [], sql, 0

    places = takewhile(lambda at: outer[at] not in ("LIMIT", "FETCH"), range(outer.index("ORDER_BY"), len(found)))
    clause = [found[at] for at in places]
    words = [word.text if word.token_type.name == "STRING" else word.text.lower() for word in clause]
    return words, parameters(sql[clause[0].start : clause[-1].end + 1]), *_with_sort_columns(sql, dialect)


def _with_sort_columns(sql: str, dialect: Dialect) -> tuple[str, int | None]:
    """Select the columns that a query sorts by and does not select. Their number is None if that is not safe."""
    from sqlglot import exp

    from sweepfleet.cache.sql.statement import parse

    if (statement := parse(sql, dialect)) is None:
        return sql, None
    tree = statement.tree
    order = tree.args.get("order")
    if not order or order.find(exp.AggFunc, exp.Query, exp.Columns):
        return sql, None
    names, columns = {name.lower() for name in tree.named_selects}, {each.unalias() for each in tree.selects}
    # In Snowflake, $2 is the second column of the table, and only the source knows whether that is selected.
    if exp.Star() not in columns and any(each not in columns for each in order.find_all(exp.Parameter)):
        return sql, None
    missing = [
        column.sql(dialect)
        for key in order.expressions
        if key.this not in columns and exp.Star() not in columns
        for column in key.find_all(exp.Column)
        if column not in columns
        and not (column is key.this and not column.args.get("table") and column.name.lower() in names)
    ]
    if not missing:
        return sql, 0
    clauses = statement.clauses(tree)
    if not clauses or tree.args.get("distinct") or tree.args.get("group"):
        return sql, None
    added = "".join(f", {column} as {ADDED_COLUMN.format(place)}" for place, column in enumerate(missing))
    return edited(sql, [(statement.after(clauses["expressions"]), added)]), len(missing)
