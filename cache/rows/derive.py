"""Derives the query for many subsets from the query for one, where that can be shown to mean the same.

    select day, sum(units) as units         select day, sum(units) as units, number
    from sales                              from sales, (values (0, 'emea'), (1, 'amer')) as keys(number, key)
    where region = :region                  where region = key
    group by day                            group by number, day

Each SELECT that depends on a key is joined to the list of keys, which makes one copy of its input for each subset. The
source still does all the comparing. Whatever looks at several rows at once, such as a group, a window, DISTINCT or
LIMIT, is then kept within one subset's number. All that is not known to be safe is refused.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeAlias

from sqlglot import exp

from sweepfleet.base.values import Kind, Value
from sweepfleet.cache.sql import Dialect, Query, Span, as_float, edited, uses
from sweepfleet.cache.sql.statement import Node, Statement, parse

JoinedKeys: TypeAlias = tuple[tuple[str, Kind], ...]

PREFIX = "sweepfleet_join_"
"""The names of all the columns that are added begin so."""

_LIST_OF_KEYS = "\0"
_SELECT_PARTS = {"with_", "distinct", "expressions", "from_", "joins", "where", "group", "having", "qualify", "order"}
# These see the added columns or the other subsets' rows, or they give something else each time.
_NEVER = (exp.Columns, exp.PositionalColumn, exp.Parameter, exp.Pivot, exp.TableSample, exp.Rand, exp.Uuid)
_COUNTERS = {"SEQ1", "SEQ2", "SEQ4", "SEQ8", "NEXTVAL"}
_IGNORE_ORDER = (
    *(exp.Count, exp.CountIf, exp.Sum, exp.Avg, exp.Min, exp.Max, exp.ArgMin, exp.ArgMax, exp.Median, exp.LogicalOr),
    *(exp.LogicalAnd, exp.Stddev, exp.StddevPop, exp.StddevSamp, exp.Variance, exp.VariancePop, exp.Corr),
    *(exp.CovarPop, exp.CovarSamp, exp.PercentileCont, exp.PercentileDisc),
)
_AROUND_A_KEY = (exp.Paren, exp.Cast, exp.Lower, exp.Upper, exp.Trim)
_AFTER_A_TABLE = {"COMMA", "JOIN", "INNER", "LEFT", "CROSS"}


@dataclass(frozen=True)
class JoinedQuery:
    """The query for many subsets. In its result, the column `number` has each row's place in the list of keys."""

    sql: str
    dialect: Dialect
    keys: tuple[str, ...]
    number: str
    position: str | None
    """The column with each row's place in its file, if the subset's own query would keep that order."""
    misses_empty: bool
    """An aggregate with no GROUP BY makes a row even of no rows. This query leaves such subsets out."""

    def rows(self, query: Query, subsets: Sequence[Mapping[str, Value]]) -> Query:
        """`query` gives the params and the tag."""
        return self._filled(self.sql, query, subsets)

    def counts(self, query: Query, subsets: Sequence[Mapping[str, Value]]) -> Query:
        sql = f"select {self.number}, count(*) as n from (\n{self.sql}\n) as q group by {self.number}"
        return self._filled(sql, query, subsets)

    def _filled(self, sql: str, query: Query, subsets: Sequence[Mapping[str, Value]]) -> Query:
        columns = [[subset[key] for subset in subsets] for key in self.keys]
        values: dict[str, Any]
        if self.dialect == "duckdb":
            values = {f"{PREFIX}{n}": column for n, column in enumerate([list(range(len(subsets))), *columns])}
            listed = f"(select {', '.join(f'unnest(:{name})' for name in values)})"
        else:
            names = [[f"{PREFIX}{row}_{n}" for n in range(len(columns))] for row in range(len(subsets))]
            values = {name: columns[n][row] for row, its in enumerate(names) for n, name in enumerate(its)}
            rows = (f"({row}, :{', :'.join(its)})" for row, its in enumerate(names))
            listed = f"(values {', '.join(rows)})"
        return replace(query, sql=sql.replace(_LIST_OF_KEYS, listed), values={**query.values, **values})


@lru_cache(maxsize=256)
def derive(sql: str, dialect: Dialect, keys: JoinedKeys) -> JoinedQuery | None:
    """`keys` are the parameters to take from the list, with their types. The others are bound as usual."""
    statement = parse(sql, dialect)
    try:
        return _Derivation(statement, dict(keys)).result() if statement and keys else None
    except _UnsafeError:
        return None


class _UnsafeError(Exception):
    """The query for many subsets might not mean the same."""


def _require(condition: object) -> None:
    if not condition:
        raise _UnsafeError


class _Derivation:
    """To "carry" a query is to make it give every subset's rows, with their subset's number in one more column."""

    def __init__(self, statement: Statement, keys: Mapping[str, Kind]) -> None:
        self._statement, self._tree, self._keys = statement, statement.tree, keys
        self._edits: list[tuple[Span, str]] = []
        self._replaced: dict[Span, str] = {}
        self._carried: dict[int, str] = {}
        self._misses_empty = False

    def result(self) -> JoinedQuery:
        statement, tree = self._statement, self._tree
        self._check_whole()
        is_ordered = statement.dialect != "duckdb" or tree.args.get("order")
        position = None if is_ordered else self._keep_file_order(tree)
        number = self._carry(tree)
        wanted = {use.span for use in uses(statement.sql, statement.dialect) if use.name in self._keys}
        _require(wanted == self._replaced.keys())
        sql = edited(statement.sql[: statement.tokens[-1].end + 1], [*self._edits, *self._replaced.items()])
        return JoinedQuery(sql, statement.dialect, tuple(self._keys), number, position, self._misses_empty)

    def _check_whole(self) -> None:
        statement, tree = self._statement, self._tree
        _require(PREFIX not in statement.sql.lower() and _LIST_OF_KEYS not in statement.sql)
        _require(not tree.find(*_NEVER) and not any(token.text.upper() in _COUNTERS for token in statement.tokens))
        _require(not statement.sorts_only_inside())
        # Brackets around the whole query may have clauses of their own.
        _require(not any(each.args.get(name) for each in _ancestors(tree) for name in each.args if name != "this"))
        for star in tree.find_all(exp.Star):
            item = star.parent if isinstance(star.parent, exp.Column) else star
            _require(isinstance(item.parent, exp.Select) or isinstance(star.parent, exp.Count))
        steps = {cte.alias.lower(): cte for cte in tree.find_all(exp.CTE)}
        _require(not any(each.recursive for each in tree.find_all(exp.With)))
        for table in tree.find_all(exp.Table):
            # A step may be named after the table that it reads. Any other such name may be a hidden recursion.
            if (step := steps.get(table.name.lower())) and len(table.parts) == 1 and not statement.cte_of(table):
                _require(table.find_ancestor(exp.CTE) is step and not step.find(exp.SetOperation))

    def _depends(self, node: Node) -> bool:
        steps = filter(None, map(self._statement.cte_of, node.find_all(exp.Table)))
        return bool(self._key_uses(node)) or any(self._depends(step.this) for step in steps)

    def _key_uses(self, node: Node) -> list[exp.Placeholder]:
        return [each for each in node.find_all(exp.Placeholder) if each.name in self._keys]

    def _carry(self, query: Node) -> str:
        """Gives the name of the column of numbers."""
        if id(query) not in self._carried:
            if isinstance(query, exp.Subquery):
                _require(_parts(query) <= {"this", "alias"} and not query.alias_column_names)
                self._carried[id(query)] = self._carry(query.this)
            else:
                carry = self._carry_both if isinstance(query, exp.SetOperation) else self._carry_select
                self._carried[id(query)] = carry(query)
        return self._carried[id(query)]

    def _carry_both(self, query: Node) -> str:
        _require(_parts(query) <= {"this", "expression", "distinct", "order", "with_"})
        _require(not (order := query.args.get("order")) or not order.find(exp.Query, exp.Window))
        # Columns are matched by position, so the added ones must be in the same places on both sides.
        stars = {_has_star(branch) for branch in _branches(query)}
        _require(stars == {False} or (stars == {True} and all(map(self._adds_only_at_the_end, _branches(query)))))
        number = self._carry(query.this)
        self._carry(query.expression)
        return number

    def _carry_select(self, select: Node) -> str:
        statement = self._statement
        _require(statement.is_understood(select) and _parts(select) <= _SELECT_PARTS | {"limit"})
        clauses, name = statement.clauses(select), f"{PREFIX}{select.meta['token']}"
        number, result = f"{name}_number", f"{name}_subset"
        self._check_columns(select)
        self._edits.append((statement.after(clauses["expressions"]), f", {number} as {result} "))

        columns = {key: f"{name}_key_{n}" for n, key in enumerate(self._keys)}
        keys = f"{_LIST_OF_KEYS} as {name}_keys({', '.join([number, *columns.values()])})"
        if self._needs_keys_first(select):
            _require(_has_plain_joins(select))
            self._edits.insert(0, (statement.before(clauses["from_"]), f" {keys} cross join "))
        else:
            self._edits.append((statement.after(clauses["from_"]), f", {keys} "))
        self._match_sources(select, number)
        for condition in _conditions(select):
            self._replace_keys(condition, columns, number)
        self._split_groups(select, number)
        self._split_windows(select, number)
        self._split_limit(select, number)
        return result

    def _check_columns(self, select: Node) -> None:
        _require(not ((distinct := select.args.get("distinct")) and distinct.args.get("on")))
        others = [select.args.get(name) for name in ("group", "having", "qualify", "order")]
        _require(not any(self._depends(each) for each in (*select.expressions, *others) if each))
        # A column with no alias is named after its text, which must then stay as it is.
        unnamed = [each for each in select.expressions if not isinstance(each, exp.Alias)]
        _require(not any(each.find(exp.Window, exp.Placeholder) for each in unnamed))
        terms = [term for clause in others if clause for term in clause.expressions]
        if _has_star(select) and any((term.this if isinstance(term, exp.Ordered) else term).is_int for term in terms):
            _require(self._adds_only_at_the_end(select))

    def _adds_only_at_the_end(self, select: Node) -> bool:
        """Say whether a SELECT with a star has the columns of the list of keys right after its own."""
        *others, last = select.expressions
        is_plain = isinstance(last, exp.Star) and not any(each.is_star for each in others)
        return is_plain and not self._needs_keys_first(select) and not any(map(self._depends, _sources(select)))

    def _needs_keys_first(self, select: Node) -> bool:
        """An ON sees only the tables before it."""
        joins = select.args.get("joins") or []
        return any(
            self._depends(join) if join.side else (on := join.args.get("on")) and self._depends(on) for join in joins
        )

    def _match_sources(self, select: Node, number: str) -> None:
        """Of a subquery or a step of WITH that depends on a key, take only the rows of the same subset."""
        statement, matches = self._statement, []
        for source in filter(self._depends, _sources(select)):
            _require(statement.is_understood(select) and _has_plain_joins(select) and not _is_a_value(source, select))
            step = statement.cte_of(source)
            if step:
                _require(
                    _parts(source) <= {"this", "alias"} and not (source.alias_column_names or step.alias_column_names)
                )
            else:
                _require(isinstance(source, exp.Subquery))
            column = exp.column(self._carry(step.this if step else source), _name_of(source))
            match, join = f"{column.sql(statement.dialect)} = {number}", source.parent
            if isinstance(join, exp.Join) and join.side:
                joins = [each for each in select.args["joins"] if each.args.get("on")]
                ons = [
                    at for at in statement.outermost(statement.clauses(select)["from_"]) if statement.kinds[at] == "ON"
                ]
                _require(len(ons) == len(joins) and join.args.get("on") and not isinstance(join.args["on"], exp.Or))
                on = next(at for at, each in zip(ons, joins, strict=True) if each is join)
                self._edits.append((statement.after(range(on, on + 1)), f" {match} and "))
            else:
                matches.append(match)
        if matches and (where := statement.clauses(select).get("where")):
            self._edits += [(statement.before(where), f" {' and '.join(matches)} and ("), (statement.after(where), ")")]
        elif matches:
            self._add_clause(select, "where", f"where {' and '.join(matches)}")

    def _replace_keys(self, condition: Node, columns: Mapping[str, str], number: str) -> None:
        """A subquery in a condition then refers to its outer row's subset, as any correlated subquery may."""
        statement = self._statement
        _require(not (condition.find(exp.With) and self._depends(condition)))
        for key in self._key_uses(condition):
            # In arithmetic, a bound value and a column may take different types.
            _require(
                isinstance(next(each for each in _ancestors(key) if not isinstance(each, _AROUND_A_KEY)), exp.Predicate)
            )
            use, column = key.meta["use"], f" {columns[key.name]} "
            is_float = self._keys[key.name] == "float"
            self._replaced[use.span] = as_float(column, statement.sql, use, statement.dialect) if is_float else column
        for subquery in condition.find_all(exp.Select):
            if carried := list(filter(self._depends, _sources(subquery))):
                _require(all(map(statement.cte_of, carried)) and not _has_star(subquery))
                self._match_sources(subquery, number)

    def _split_groups(self, select: Node, number: str) -> None:
        statement, group = self._statement, select.args.get("group")
        aggregates = [each for each in _own(select, exp.AggFunc) if not _is_windowed(each)]
        for each in aggregates:
            _require(
                isinstance(each, _IGNORE_ORDER) or each.find(exp.Order) or isinstance(each.parent, exp.WithinGroup)
            )
        if group:
            _require(_parts(group) <= {"expressions", "all"} and not _own(select, exp.Anonymous))
            _require(not group.find(exp.Rollup, exp.Cube, exp.GroupingSets, exp.Tuple))
        if group and group.expressions:
            self._edits.append((statement.before(statement.clauses(select)["group"]), f" {number}, "))
        elif group or aggregates or select.args.get("having"):
            if not (group and any(each.find(exp.Column) and not each.find(exp.AggFunc) for each in select.expressions)):
                _require(select is self._tree)
                self._misses_empty = True
            if not group:
                self._add_clause(select, "group", f"group by {number}")

    def _split_windows(self, select: Node, number: str) -> None:
        statement = self._statement
        for window in _own(select, exp.Window):
            function = next((each for each in window.this.walk() if isinstance(each, exp.Func)), None)
            _require(window.args.get("order") or (isinstance(function, _IGNORE_ORDER) and not window.args.get("spec")))
        for at in statement.own_tokens(select, "OVER"):
            _require(statement.kinds[at + 1 : at + 2] == ["L_PAREN"])
            if statement.kinds[at + 2] == "PARTITION_BY":
                self._edits.append((statement.after(range(at, at + 3)), f" {number}, "))
            else:
                self._edits.append((statement.after(range(at, at + 2)), f"partition by {number} "))

    def _split_limit(self, select: Node, number: str) -> None:
        if not (limit := select.args.get("limit")):
            return
        _require(select.args.get("order"))
        statement, order, group = self._statement, select.args["order"], select.args.get("group")
        clauses = statement.clauses(select)
        _require(isinstance(limit, exp.Limit) and _parts(limit) == {"expression"} and limit.expression.is_int)
        _require(not (select.args.get("distinct") or select.args.get("qualify") or (group and not group.expressions)))
        # In a window's ORDER BY, a number is no position, and a table's column goes before an alias of the same name.
        aliases = {
            each.alias.lower()
            for each in select.expressions
            if each.unalias().name.lower() != each.alias.lower() or not isinstance(each.unalias(), exp.Column)
        }
        _require(not order.find(exp.Window, exp.Query) and all(term.find(exp.Column) for term in order.expressions))
        _require(not any(column.name.lower() in {*aliases, "all"} for column in order.find_all(exp.Column)))
        place = f"row_number() over (partition by {number} order by {statement.text(clauses['order'])})"
        self._add_clause(select, "qualify", f"qualify {place} <= {limit.expression.name}")
        self._edits.append((statement.span(range(clauses["limit"].start - 1, clauses["limit"].stop)), ""))

    def _add_clause(self, select: Node, name: str, text: str) -> None:
        order, clauses = ["from_", "where", "group", "having", "qualify"], self._statement.clauses(select)
        last = [clauses[each] for each in order[: order.index(name)] if each in clauses][-1]
        self._edits.append((self._statement.after(last), f" {text} "))

    def _keep_file_order(self, select: Node) -> str | None:
        """DuckDB gives a filtered file's rows in their order, but a join in several threads shuffles them.

        Numbering the rows first keeps them in one thread. An ORDER BY would hold the whole result in memory.
        Gives the column of positions, if the query passes its first table's rows on one by one.
        """
        statement = self._statement
        is_plain = _parts(select) <= {"with_", "expressions", "from_", "joins", "where"} and _has_plain_joins(select)
        if (
            not (is_plain and statement.is_understood(select))
            or _own(select, exp.AggFunc)
            or statement.kinds[0] == "L_PAREN"
        ):
            return None
        source, clauses = _sources(select)[0], statement.clauses(select)
        position, step = f"{PREFIX}{select.meta['token']}_position", statement.cte_of(source)
        if self._depends(source):
            readers = [table for table in self._tree.find_all(exp.Table) if step and statement.cte_of(table) is step]
            inner = self._keep_file_order((step or source).this) if len(readers) <= 1 else None
        elif (name := _name_of(source)) and not _is_a_value(source, select):
            inner, tables = f"{position}_in_table", clauses["from_"]
            end = next((at for at in statement.outermost(tables) if statement.kinds[at] in _AFTER_A_TABLE), tables.stop)
            self._edits += [
                (statement.before(tables), f" (select *, row_number() over () as {inner} from "),
                (statement.after(range(tables.start, end)), f") as {name.sql('duckdb')} "),
            ]
        else:
            return None
        if inner:
            self._edits.append((statement.after(clauses["expressions"]), f", {inner} as {position} "))
        return inner and position


def _parts(node: Node) -> set[str]:
    return {name for name, value in node.args.items() if value}


def _ancestors(node: Node) -> list[Node]:
    return [node.parent, *_ancestors(node.parent)] if node.parent else []


def _own(select: Node, kind: type[Node]) -> list[Node]:
    return [each for each in select.find_all(kind) if each.find_ancestor(exp.Select) is select]


def _is_windowed(function: Node) -> bool:
    wrappers = (exp.Filter, exp.IgnoreNulls, exp.RespectNulls, exp.WithinGroup)
    if isinstance(function.parent, wrappers):
        return _is_windowed(function.parent)
    return isinstance(function.parent, exp.Window) and function.arg_key == "this"


def _branches(query: Node) -> list[Node]:
    query = query.unnest()
    return [*_branches(query.this), *_branches(query.expression)] if isinstance(query, exp.SetOperation) else [query]


def _has_star(select: Node) -> bool:
    return any(each.is_star for each in select.expressions)


def _sources(select: Node) -> list[Node]:
    return [each.this for each in (select.args.get("from_"), *(select.args.get("joins") or [])) if each]


def _conditions(select: Node) -> list[Node]:
    ons = (join.args.get("on") for join in select.args.get("joins") or [])
    return [each for each in (select.args.get("where"), *ons) if each]


def _has_plain_joins(select: Node) -> bool:
    """Inner, cross and left joins treat each row of their left side by itself."""
    return all(
        join.side in ("", "LEFT")
        and join.kind in ("", "INNER", "CROSS", "OUTER")
        and _parts(join) <= {"this", "side", "kind", "on", "using"}
        for join in select.args.get("joins") or []
    )


def _name_of(source: Node) -> exp.Identifier | None:
    name = alias.this if (alias := source.args.get("alias")) else source.this
    return name.copy() if isinstance(name, exp.Identifier) else None


def _is_a_value(source: Node, select: Node) -> bool:
    """In DuckDB a table's name may stand for its whole row, which would then hold the added columns too."""
    name = source.alias_or_name.lower()
    return any(not column.table and column.name.lower() == name for column in select.find_all(exp.Column))
