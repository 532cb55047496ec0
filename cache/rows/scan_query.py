"""Reads a subset's rows from a scan: with the columns of its query, in its order, and by the source's comparison."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
from sqlglot import exp

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.cache.sql import Dialect, edited
from sweepfleet.cache.sql.ordering import Ordering
from sweepfleet.cache.sql.statement import Node, Statement, parse

SCAN_TABLE = "sweepfleet_scan"


class ScanMismatchError(SweepfleetError):
    """A scan cannot stand in for its query."""


@dataclass(frozen=True)
class ScanQuery:
    """`given` are the scan's columns and `wanted` the query's, with the sort columns that `ordering` added.

    Columns go by position, since the source's own spelling of their names is not known here.
    """

    name: str
    given: pa.Schema
    wanted: pa.Schema
    ordering: Ordering
    dialect: Dialect

    def sql(self, keys: Sequence[str]) -> str:
        """Give the query for one subset. It reads the table SCAN_TABLE, whose columns are `column_names`."""
        stored = self.ordering.stored(self.wanted)
        sources = [self._column(name, "which the query selects") for name in stored.names]
        terms: list[str] = []
        if self.ordering.clause:
            statement = parse(self.ordering.query.sql, self.dialect)
            assert statement
            items = statement.tree.selects[len(statement.tree.selects) - self.ordering.added :]
            sources += [self._sort_column(item.unalias(), statement) for item in items]
            places = statement.terms(statement.final_order())
            terms = [
                self._term(*each, statement)
                for each in zip(statement.tree.args["order"].expressions, places, strict=True)
            ]
        for field, source in zip(self.wanted, sources, strict=True):
            if (theirs := self.given[self.column_names.index(source)]).type != field.type:
                how = f'its column "{theirs.name}" is of type {theirs.type}, and that of the query is {field.type}'
                raise mismatch(self.name, how, "Select the same columns in both")
        columns = ", ".join(f"{source} as sweepfleet_column_{n}" for n, source in enumerate(sources))
        tests = " and ".join(f"{self._column(key, 'which is a key')} = :{key}" for key in keys)
        return f"select {columns} from {SCAN_TABLE} where {tests}" + (f" order by {', '.join(terms)}" if terms else "")

    @property
    def column_names(self) -> list[str]:
        return [f"c{n}" for n in range(len(self.given))]

    def _column(self, name: str, role: str) -> str:
        """SQL ignores the case of a name, unless two differ in nothing else."""
        names = self.given.names
        found = name if name in names else next((each for each in names if each.lower() == name.lower()), None)
        if found is None:
            fix = f"{did_you_mean(name, names).lstrip()} Select it there too".lstrip()
            raise mismatch(self.name, f'it has no column "{name}", {role}', fix)
        return f"c{names.index(found)}"

    def _sort_column(self, column: Node, statement: Statement) -> str:
        return self._column(_alias_of(column, statement) or column.name, "which the query sorts by")

    def _term(self, term: Node, place: range, statement: Statement) -> str:
        """Keep the user's text, and change only the names in it."""
        start, end = statement.span(place)
        if alias := _alias_of(term.this, statement):
            stop = next((at for at in statement.outermost(place) if _is_direction(statement, at)), place.stop)
            edits = [(statement.span(range(place.start, stop)), self._column(alias, "which the query sorts by"))]
        else:
            columns = [] if term.this.sql().upper() == "ALL" else list(term.find_all(exp.Column))
            edits = [
                (span, self._sort_column(column, statement))
                for span, column in {statement.span_of(column): column for column in columns}.items()
                if span
            ]
        return edited(statement.sql[:end], edits)[start:]


def can_be_scanned(sql: str, dialect: Dialect) -> bool:
    """Say whether a scan's rows can be given the order that this query's have."""
    if (statement := parse(sql, dialect)) is None or statement.sorts_only_inside():
        return False
    order = statement.tree.args.get("order")
    terms = [term.this for term in order.expressions] if order else []
    unnamed = [term for term in terms if not _alias_of(term, statement)]
    # In an expression, the source may take such an alias for the column behind it, which the scan does not have.
    hiding = {
        item.alias.lower()
        for item in statement.tree.selects
        if not isinstance(item.unalias(), exp.Column) and item.alias.lower() in _names_in(item)
    }
    unknown = (exp.Placeholder, exp.Parameter, exp.PositionalColumn, exp.Query, exp.AggFunc, exp.Window, exp.Columns)
    return not any(
        term.find(*unknown) or (hiding & _names_in(term) and not (isinstance(term, exp.Column) and not term.table))
        for term in unnamed
    )


def mismatch(name: str, how: str, fix: str) -> ScanMismatchError:
    query = name.replace("scan", "query")
    return ScanMismatchError(f"`{name}` does not give the rows that `{query}` gives: {how}. {fix}, or remove `{name}`.")


def _alias_of(node: Node, statement: Statement) -> str | None:
    """Give the name under which the query selects this very expression."""
    items = statement.tree.selects
    names = {item.alias_or_name.lower() for item in items}
    if isinstance(node, exp.Literal) or (
        isinstance(node, exp.Column) and not node.table and node.name.lower() in names
    ):
        return None
    selected = (item for item in items if item.alias and not item.alias.startswith("sweepfleet_"))
    return next((item.alias for item in selected if item.this == node), None)


def _names_in(node: Node) -> set[str]:
    return {column.name.lower() for column in node.find_all(exp.Column)}


def _is_direction(statement: Statement, at: int) -> bool:
    return statement.kinds[at] in ("ASC", "DESC") or statement.tokens[at].text.lower() == "nulls"
