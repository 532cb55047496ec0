"""A parsed SELECT that knows where its clauses stand in the text.

sqlglot prints some SQL differently from how it was written, and now and then with another meaning. So its tree only
serves to decide, and every change is an edit of the user's own text.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import TypeAlias

import sqlglot
from sqlglot import exp

from sweepfleet.cache.sql import Dialect, Span, edited, tokens, uses

Node: TypeAlias = exp.Expr

# The token that begins each clause, and the clause's name in sqlglot's tree.
_CLAUSES = {
    "FROM": "from_",
    "WHERE": "where",
    "GROUP_BY": "group",
    "HAVING": "having",
    "WINDOW": "windows",
    "QUALIFY": "qualify",
    "ORDER_BY": "order",
    "LIMIT": "limit",
    "OFFSET": "offset",
    "FETCH": "limit",
}
_SET_OPERATORS = ("UNION", "EXCEPT", "INTERSECT")
_OPENING, _CLOSING = ("L_PAREN", "L_BRACKET", "L_BRACE"), ("R_PAREN", "R_BRACKET", "R_BRACE")
_MARKER = "sweepfleet_select_"


@lru_cache(maxsize=256)
def parse(sql: str, dialect: Dialect) -> "Statement | None":
    """Gives None for SQL that only the source understands. The tree is shared, so leave it as it is."""
    with suppress(sqlglot.errors.SqlglotError):
        return Statement(sql, dialect)
    return None


class Statement:
    """Places are ranges of tokens. Each Placeholder of `tree` has its parameter's name, and its Use in `meta`."""

    def __init__(self, sql: str, dialect: Dialect) -> None:
        self.sql, self.dialect, self.tokens = sql, dialect, tokens(sql, dialect)
        self.kinds = [self._kind(at) for at in range(len(self.tokens))]
        self._depths = list(accumulate((kind in _OPENING) - (kind in _CLOSING) for kind in self.kinds))
        self._selects = {at: self._clauses_at(at) for at, kind in enumerate(self.kinds) if kind == "SELECT"}
        # A marker at the end of each list of columns ties the tree to the tokens, and proves that the list ends there.
        found = uses(sql, dialect)
        edits = [(use.span, f"{'$' if dialect == 'duckdb' else ':'}{n}") for n, use in enumerate(found, 1)]
        for at, clauses in self._selects.items():
            if "from_" in clauses:
                edits.append((self.after(clauses["expressions"]), f", {_MARKER}{at} "))
        self._growth = sorted((start, len(text) - (end - start)) for (start, end), text in edits)
        tree = sqlglot.parse_one(edited(sql, edits), read=dialect)
        if not isinstance(tree := tree.unnest(), exp.Query):
            raise sqlglot.ParseError("It is no query.")
        self.tree = tree
        for placeholder in tree.find_all(exp.Placeholder):
            if not placeholder.name.isdecimal() or int(placeholder.name) > len(found):
                raise sqlglot.ParseError("It has a placeholder that is no parameter.")
            use = placeholder.meta["use"] = found[int(placeholder.name) - 1]
            placeholder.set("this", use.name)
        for select in list(tree.find_all(exp.Select)):
            if select.expressions and (last := select.expressions[-1]).name.startswith(_MARKER):
                select.meta["token"] = int(last.pop().name.removeprefix(_MARKER))

    def clauses(self, select: Node) -> dict[str, range]:
        """Give what follows each keyword of a `SELECT ... FROM`, by the tree's names. It is empty for other queries."""
        return self._selects[select.meta["token"]] if "token" in select.meta else {}

    def is_understood(self, select: Node) -> bool:
        """Say whether the tokens and the tree agree on the clauses. A column may be named `limit`, for one."""
        found, parsed = set(self.clauses(select)), {name for name in _CLAUSES.values() if select.args.get(name)}
        closes_a_union = isinstance(select.parent, exp.SetOperation)
        return "from_" in found and found - {"expressions", *["order"] * closes_a_union} == parsed

    def own_tokens(self, select: Node, kind: str) -> list[int]:
        """Find the tokens of a kind in a SELECT, other than those in its subqueries."""
        whole = self._extent(select.meta["token"])
        inner = [self._extent(at) for at in self._selects if at in whole[1:]]
        return [at for at in whole if self.kinds[at] == kind and not any(at in each for each in inner)]

    def outermost(self, place: range) -> Iterator[int]:
        """Give the tokens of a clause that stand in no brackets of its own."""
        return (at for at in place if self._depths[at] == self._depths[place.start - 1])

    def terms(self, place: range) -> list[range]:
        commas = [at for at in self.outermost(place) if self.kinds[at] == "COMMA"]
        return [range(before + 1, end) for before, end in pairwise([place.start - 1, *commas, place.stop])]

    def final_order(self) -> range:
        """Give the terms of the ORDER BY that the whole query has."""
        found = [at for at, kind in enumerate(self.kinds) if kind == "ORDER_BY"]
        return self._clauses_at(min(found, key=self._depths.__getitem__) - 1)["order"]

    def span(self, place: range) -> Span:
        return self.tokens[place.start].start, self.tokens[place.stop - 1].end + 1

    def span_of(self, name: exp.Column | exp.Table) -> Span | None:
        """Give the place of a name, with what qualifies it."""
        first, last = name.parts[0].meta.get("start"), name.parts[-1].meta.get("end")
        if first is None or last is None:
            return None
        # The tree's places are those of the text with markers.
        shift = 0
        for start, growth in self._growth:
            shift += growth * (start + shift < first)
        return first - shift, last + 1 - shift

    def text(self, place: range) -> str:
        return self.sql[slice(*self.span(place))]

    def before(self, place: range) -> Span:
        return (self.tokens[place.start].start,) * 2

    def after(self, place: range) -> Span:
        return (self.tokens[place.stop - 1].end + 1,) * 2

    def cte_of(self, table: Node) -> exp.CTE | None:
        """Give the step of a WITH that a table's name stands for, if it stands for one."""
        if not isinstance(table, exp.Table) or not isinstance(table.this, exp.Identifier) or len(table.parts) > 1:
            return None
        node: Node = table
        while parent := node.parent:
            if isinstance(parent, exp.With):
                visible = parent.expressions if parent.recursive else parent.expressions[: node.index]
            else:
                visible = parent.ctes if isinstance(parent, exp.Query) and not isinstance(node, exp.With) else []
            for cte in visible:
                if self._folded(cte.args["alias"].this) == self._folded(table.this):
                    return cte  # type: ignore[no-any-return]
            node = parent
        return None

    def sorts_only_inside(self) -> bool:
        """Say whether a subquery or a step of WITH has an ORDER BY, and the whole has none.

        SQL then promises no order, but sources often keep it, and the query's author counts on that.
        """
        orders = (order for order in self.tree.find_all(exp.Order) if isinstance(order.parent, exp.Query))
        return not self.tree.args.get("order") and any(not order.find_ancestor(exp.Where) for order in orders)

    def _folded(self, name: Node) -> str:
        return name.name if self.dialect == "snowflake" and name.args.get("quoted") else name.name.upper()

    def _kind(self, at: int) -> str:
        """Give a token's type. A keyword that is a name, or that belongs to an expression, counts as a name."""
        kind, before = self.tokens[at].token_type.name, self.tokens[at - 1].token_type.name if at else ""
        if kind not in (*_CLAUSES, *_SET_OPERATORS, "SELECT"):
            return kind
        ahead = " ".join(token.text.lower() for token in self.tokens[at : at + 3]).split()
        is_from_first = ahead[1:2] in (["first"], ["last"]) and ahead[2:] in (["over"], ["ignore"], ["respect"])
        is_name = before in ("COLON", "DOT") or (before == "ALIAS" and kind != "SELECT")
        in_expression = (before, kind) in (("DISTINCT", "FROM"), ("STAR", "EXCEPT")) or is_from_first
        return "VAR" if is_name or in_expression else kind

    def _extent(self, start: int) -> range:
        depth = self._depths[start]
        ends = (
            at
            for at in range(start + 1, len(self.kinds))
            if self._depths[at] < depth or (self._depths[at] == depth and self.kinds[at] in _SET_OPERATORS)
        )
        return range(start, next(ends, len(self.kinds)))

    def _clauses_at(self, start: int) -> dict[str, range]:
        body = self._extent(start)[1:]
        keywords = [start, *(at for at in self.outermost(body) if self.kinds[at] in _CLAUSES)]
        clauses = {}
        for at, end in pairwise([*keywords, body.stop]):
            # A list may end in a comma.
            clauses[_CLAUSES[self.kinds[at]] if at > start else "expressions"] = range(
                at + 1, end - (self.kinds[end - 1] == "COMMA")
            )
        return clauses
