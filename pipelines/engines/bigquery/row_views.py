"""Follows a view down to its one table, if each of the view's rows comes from one row of that table."""

import re
from typing import Any, NamedTuple

import sqlglot
from google.cloud import bigquery
from sqlglot import exp

from pipelines.core.graph import Relation
from pipelines.engines.bigquery.catalog import Catalog, is_system_view

_CLAUSES = {"expressions", "from", "with", "where"}
_MANY_ROWS_OR_ANY_VALUE = (
    *(exp.AggFunc, exp.Window, exp.Anonymous, exp.Rand, exp.Uuid, exp.Query),
    *(exp.CurrentDate, exp.CurrentDatetime, exp.CurrentTime, exp.CurrentTimestamp),
)
_NAME = r"(?:`?(?P<table>\w+)`?\.)?`?(?P<name>\w+)`?"
_SAME_TIME = [
    re.compile(pattern)
    for pattern in (
        _NAME,
        rf"(?P<kind>DATE|DATETIME|TIMESTAMP)\({_NAME}\)",
        rf"(?:SAFE_)?CAST\({_NAME} AS (?P<kind>DATE|DATETIME|TIMESTAMP)\)",
        rf"PARSE_(?P<kind>DATE)\('%Y%m%d', {_NAME}\)",
    )
]


class RowView(NamedTuple):
    """A table, with the queries that lead to it from the top. A table itself has none."""

    relation: Relation
    table: bigquery.Table  # of a wildcard, its newest
    selects: list[exp.Select]

    @property
    def filters(self) -> list[Any]:
        return [
            self._meaning(s.args["where"], at) for at, s in enumerate(self.selects) if s.args.get("where")
        ]

    def definition(self, name: str, depth: int = 0) -> Any:
        """A value that differs if a column is computed in another way."""
        found = self._giving(name, depth) if depth < len(self.selects) else []
        return [
            self.definition(name, depth + 1) * each.is_star + self._meaning(each, depth) for each in found
        ]

    def _meaning(self, sql: exp.Expression, depth: int) -> list[Any]:
        return [str(sql), *(self.definition(each.name, depth + 1) for each in sql.find_all(exp.Identifier))]

    def _giving(self, name: str, depth: int) -> list[Any]:
        listed = self.selects[depth].expressions
        named = [each for each in listed if each.output_name.lower() == name.lower()]
        return named or [each for each in listed if each.is_star]

    def time_column(self, time: str) -> tuple[str, bool] | None:
        """The table's column that a time is, in lower case, and whether it is cut to a date on the way."""
        is_date, sql, table = False, _text(sqlglot.parse_one(time, dialect="bigquery")), None
        for depth in range(len(self.selects) + 1):
            found = next(filter(None, (pattern.fullmatch(sql) for pattern in _SAME_TIME)), None)
            if not found or found["table"] not in (None, table):  # it is computed, or a struct's field
                return None
            is_date |= found.groupdict().get("kind") == "DATE"
            sql = found["name"].lower()
            if depth < len(self.selects):
                giving, table = self._giving(sql, depth), _source(self.selects[depth]).alias_or_name
                if len(giving) != 1:
                    return None
                if not giving[0].is_star:
                    sql = _text(giving[0].unalias())
                elif {each.name.lower() for each in giving[0].find_all(exp.Identifier)} & {sql} or (
                    isinstance(giving[0], exp.Column | exp.Dot) and giving[0].text("table") != table
                ):  # REPLACE
                    return None
        return sql, is_date


def _text(sql: Any) -> str:
    return sql.sql(dialect="bigquery", comments=False)


def _source(select: exp.Select) -> Any:
    return next((each.this for each in select.iter_expressions() if isinstance(each, exp.From)), None)


def row_view(catalog: Catalog, relation: Relation) -> RowView | None:
    """Raises Google's errors."""
    selects: list[exp.Select] = []
    while not is_system_view(relation):
        table = catalog.get(relation)
        if table.table_type == "TABLE":
            return RowView(relation, table, selects)
        if table.table_type != "VIEW" or not (source := _follow(table.view_query, selects)):
            break
        relation = Relation(source.db, source.name, source.catalog or table.project)
    return None


def _follow(sql: str, selects: list[exp.Select]) -> exp.Table | None:
    """Adds the queries that lead to the table which a view reads."""
    try:
        query: Any = sqlglot.parse_one(sql, dialect="bigquery")
    except sqlglot.errors.SqlglotError:
        return None
    named = {cte.alias.lower(): cte.this for cte in query.find_all(exp.CTE)}
    if len(named) < len(list(query.find_all(exp.CTE))):
        return None
    while isinstance(query, exp.Select | exp.Subquery):
        clauses = {name.rstrip("_") for name, value in query.args.items() if value}
        if isinstance(query, exp.Subquery):
            query = query.this if clauses <= {"this", "alias"} else None
            continue
        parts = [*query.expressions, *filter(None, [query.args.get("where")])]
        if not clauses <= _CLAUSES or any(part.find(*_MANY_ROWS_OR_ANY_VALUE) for part in parts):
            return None
        selects.append(query)
        query = _source(query)
        if isinstance(query, exp.Table):
            if {name for name, value in query.args.items() if value} - {"this", "db", "catalog", "alias"}:
                return None
            if query.db:
                return query if query.name else None
            query = named.pop(query.name.lower(), None)
    return None
