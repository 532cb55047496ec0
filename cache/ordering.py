"""Works out what fixes the order of a query's rows, so that its digest can depend on that.

Rows that tie in an ORDER BY come in any order, so digesting their positions would make an unchanged table look
changed. The clause, and the rows with the columns that it sorts by, fix all of the order that the query promises.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, takewhile
from typing import TYPE_CHECKING

from sweepfleet.base.values import spell
from sweepfleet.cache.sql import Dialect, Query, bind, parameters, tokens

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


@dataclass(frozen=True)
class SortedScan:
    """A scan whose rows come in a query's order. `needs` names the columns of the scan that this takes."""

    query: Query
    needs: tuple[str, ...] = ()


def ordering_of(query: Query, dialect: Dialect) -> Ordering:
    found = tokens(query.sql, dialect)
    kinds = [token.token_type.name for token in found]
    depths = list(accumulate((kind == "L_PAREN") - (kind == "R_PAREN") for kind in kinds))
    # A whole query may stand in brackets.
    top = min(depth for depth, kind in zip(depths, kinds, strict=True) if kind != "R_PAREN")
    outer = [kind if depth == top else None for kind, depth in zip(kinds, depths, strict=True)]
    if "ORDER_BY" not in outer:
        return Ordering(query)

    places = takewhile(lambda at: outer[at] not in ("LIMIT", "FETCH"), range(outer.index("ORDER_BY"), len(found)))
    words = [found[at] for at in places]
    values = [spell(query.values[name]) for name in parameters(query.sql[words[0].start : words[-1].end + 1])]
    clause = (*(word.text if word.token_type.name == "STRING" else word.text.lower() for word in words), *values)
    missing = _missing_sort_columns(bind(query, dialect)[0], dialect)
    if missing == []:
        return Ordering(query, clause)
    # The list of columns ends at the first FROM after SELECT, other than that of IS DISTINCT FROM.
    ends = [at for at, pair in enumerate(pairwise(outer), 1) if pair[1] == "FROM" and pair[0] != "DISTINCT"]
    if missing is None or not ends or "SELECT" not in outer[: ends[0]]:
        return Ordering(query, clause, by_position=True)
    cut = found[ends[0] - 1].start if outer[ends[0] - 1] == "COMMA" else found[ends[0] - 1].end + 1
    added = "".join(f", {column} as {ADDED_COLUMN.format(place)}" for place, column in enumerate(missing))
    return Ordering(replace(query, sql=f"{query.sql[:cut]}{added} {query.sql[cut:]}"), clause, len(missing))


def sorted_like(scan: Query, query: Query, dialect: Dialect, names: Callable[[], Sequence[str]]) -> SortedScan | None:
    """Give a scan the ORDER BY and the added sort columns of `query`, or None if its ORDER BY cannot be carried over.

    The source does the sorting, since only it knows its collations. `names` gives the names of the query's columns.
    """
    import sqlglot
    from sqlglot import exp

    ordering, sql = ordering_of(query, dialect), bind(query, dialect)[0]
    if not ordering.clause:
        return SortedScan(scan)
    try:
        tree = sqlglot.parse_one(sql, read=dialect).unnest()
    except sqlglot.ParseError:
        return None
    order = tree.args.get("order")
    if not isinstance(tree, exp.Query) or not order or order.find(exp.Placeholder, exp.Query, exp.Columns):
        return None
    aliases = {each.this: each.args["alias"] for each in tree.selects if isinstance(each, exp.Alias)}
    selected = {name.lower() for name in tree.named_selects}

    def in_scan(node: exp.Expression) -> exp.Expression:
        if isinstance(node, exp.Column) and not node.table and node.name.lower() in selected:
            return node
        if node in aliases and not isinstance(node, exp.Literal):
            return exp.column(aliases[node])
        return exp.column(node.this) if isinstance(node, exp.Column) else node

    def named(name: str) -> exp.Expression:
        # Snowflake's capitals were made small on the way here.
        return exp.column(name.upper() if dialect == "snowflake" and name.islower() else name, quoted=True)

    keys = []
    for key in order.expressions:
        if key.this.is_int:
            terms = [named(name) for name in names()[int(key.this.name) - 1 :][:1]]
        elif key.this.sql(dialect).upper() == "ALL":
            terms = [named(name) for name in names()]
        else:
            terms = [key.this.transform(in_scan)]
        keys += [exp.Ordered(**{**key.args, "this": term}) for term in terms]
    missing = (_missing_sort_columns(sql, dialect) or []) if ordering.added else []
    added = [in_scan(sqlglot.parse_one(column, read=dialect, into=exp.Column)) for column in missing]
    columns = "".join(f", {each.sql(dialect)} as {ADDED_COLUMN.format(place)}" for place, each in enumerate(added))
    clause = ", ".join(key.sql(dialect) for key in keys)
    return SortedScan(
        replace(scan, sql=f"select *{columns} from {scan.bracketed(dialect)} as q order by {clause}"),
        tuple(column.name for key in keys for column in key.find_all(exp.Column)),
    )


def _missing_sort_columns(sql: str, dialect: Dialect) -> list[str] | None:
    """Give the columns that a query sorts by and does not select, or None if it is not safe to select them."""
    import sqlglot
    from sqlglot import exp

    try:
        tree = sqlglot.parse_one(sql, read=dialect).unnest()
    except sqlglot.ParseError:
        return None
    order = tree.args.get("order")
    if not isinstance(tree, exp.Query) or not order or order.find(exp.AggFunc, exp.Query, exp.Columns):
        return None
    names, columns = {name.lower() for name in tree.named_selects}, {each.unalias() for each in tree.selects}
    has_all = exp.Star() in columns
    missing = [
        column.sql(dialect)
        for key in order.expressions
        if key.this not in columns
        for column in key.find_all(exp.Column)
        if not has_all
        and column not in columns
        and not (column is key.this and not column.table and column.name.lower() in names)
    ]
    is_plain = isinstance(tree, exp.Select) and not tree.args.get("distinct") and not tree.args.get("group")
    return missing if is_plain or not missing else None
