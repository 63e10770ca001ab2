"""Recognizes a view whose rows each come from one row of one table, and from no other."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sqlglot
from sqlglot import exp

_ROW_BY_ROW = {"with_", "expressions", "from_", "where"}  # the clauses that it may have


class Origin(NamedTuple):
    """Where some of a view's columns come from, with their values unchanged."""

    schema: str  # empty if the view names none
    table: str
    columns: Sequence[str]
    is_filtered: bool = False  # the view may leave out some of the table's rows


def origin_of(sql: str, dialect: str, columns: Sequence[str]) -> Origin | None:
    """`sql` is a query or a CREATE VIEW. None if it does more than select, compute and filter."""
    try:
        tree = sqlglot.parse_one(sql, dialect=dialect)
    except sqlglot.errors.SqlglotError:
        return None
    if isinstance(tree, exp.Create):
        return _origin(tree.expression, columns, {}) if isinstance(tree.this, exp.Table) else None
    return _origin(tree, columns, {})


def _origin(query: exp.Expr | None, columns: Sequence[str], named: Mapping[str, exp.CTE]) -> Origin | None:
    """`named` has the WITH clauses that the query can see, in order."""
    if isinstance(query, exp.Subquery) and _has_only(query, {"this", "alias"}):
        return _origin(query.this, columns, named)
    if not (isinstance(query, exp.Select) and _has_only(query, _ROW_BY_ROW) and query.args.get("from_")):
        return None
    own = [*query.expressions, *filter(None, [query.args.get("where")])]
    if any(each.find(exp.Query, exp.Window, exp.AggFunc, exp.Columns) for each in own):
        return None
    if query.ctes and (
        query.args["with_"].recursive or any(cte.alias.lower() in named for cte in query.ctes)
    ):
        return None
    named = {**named, **{cte.alias.lower(): cte for cte in query.ctes}}
    source = query.args["from_"].this
    names = [_source_column(query, source.alias_or_name, column) for column in columns]
    found = _read(source, names, named) if all(names) and not source.alias_column_names else None
    return found._replace(is_filtered=True) if found and query.args.get("where") else found


def _read(source: exp.Expr, columns: Sequence[str], named: Mapping[str, exp.CTE]) -> Origin | None:
    if not isinstance(source, exp.Table):
        return _origin(source, columns, named)
    if not (
        isinstance(source.this, exp.Identifier) and _has_only(source, {"this", "db", "catalog", "alias"})
    ):
        return None
    if source.db or (name := source.name.lower()) not in named:
        return Origin(source.db, source.name, columns)
    earlier = dict(list(named.items())[: list(named).index(name)])
    return None if named[name].alias_column_names else _origin(named[name].this, columns, earlier)


def _source_column(query: exp.Select, source: str, column: str) -> str:
    """The column of its source that a query shows under this name, or else nothing."""
    stars = [each for each in query.expressions if each.is_star]
    matches = [each.unalias() for each in query.expressions if each.alias_or_name.lower() == column.lower()]
    if len(stars) + len(matches) != 1:
        return ""
    [found] = stars or matches
    if isinstance(found, exp.Column) and found.table.lower() not in ("", source.lower()):
        return ""  # a struct's member
    if stars:
        return (
            column if _has_only(found.this if isinstance(found, exp.Column) else found, {"except_"}) else ""
        )
    return found.name if isinstance(found, exp.Column) else ""


def _has_only(node: exp.Expr, parts: set[str]) -> bool:
    return all(name in parts for name, value in node.args.items() if value)
