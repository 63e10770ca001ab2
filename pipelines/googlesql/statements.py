"""Translates one statement of a script."""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from sqlglot import exp

from pipelines.core.errors import suggest
from pipelines.googlesql import alterations, ddl, dml
from pipelines.googlesql.casts import coerce, fix_type
from pipelines.googlesql.catalog import Catalog
from pipelines.googlesql.errors import InvalidError, UnsupportedError
from pipelines.googlesql.expressions import condition, translate
from pipelines.googlesql.parser import parse
from pipelines.googlesql.positions import Positions
from pipelines.googlesql.queries import as_subquery, translate_query
from pipelines.googlesql.reader import Reader, split, string_value
from pipelines.googlesql.results import result
from pipelines.googlesql.scopes import Context
from pipelines.googlesql.steps import Assign, Execute, FailIfRows, Step, Transaction
from pipelines.googlesql.structs import fields_of
from pipelines.googlesql.syntax import describe, read_type
from pipelines.googlesql.types import NULL, STRING, Value
from pipelines.googlesql.writer import FRESH_NAME, Writer, within_limit

LONGEST_SCRIPT = 4 * 1024 * 1024  # BigQuery's own limit is 1 MB
_DML: dict[type, Callable[[Context, Any], list[Step]]] = {
    exp.Insert: dml.insert,
    exp.Update: dml.update,
    exp.Delete: dml.delete,
    exp.Merge: dml.merge,
}
QUERIES = ("SELECT", "WITH", "(", "FROM")
_PARSED = (*QUERIES, "INSERT", "UPDATE", "DELETE", "MERGE")
_OTHER_STATEMENTS = (
    "BREAK CALL CASE CONTINUE ELSE ELSEIF END EXCEPTION EXECUTE EXPORT FOR GRAPH IF ITERATE LEAVE LOAD LOOP "
    "RAISE REPEAT RETURN ROLLBACK UNDROP UNTIL WHEN WHILE @ "
    "ABORT ANALYZE CLONE DEFINE DESC DESCRIBE EXPLAIN IMPORT MODULE RENAME RUN SHOW START TABLE"
)


@lru_cache(maxsize=4096)
def statements_of(script: str) -> tuple[str, ...]:
    """A script's statements, without BEGIN ... END. Other control flow is refused before anything runs."""
    if len(script) > LONGEST_SCRIPT:
        raise InvalidError(f"The script has {len(script):,} characters, and the limit is {LONGEST_SCRIPT:,}.")
    found, depth = [], 0
    for statement in split(script):
        reader = Reader(statement)
        while reader.peek(1) not in ("", "TRANSACTION") and reader.take("BEGIN"):
            depth += 1
        if reader.sees("CREATE PROCEDURE") or reader.sees("CREATE OR REPLACE PROCEDURE"):
            raise UnsupportedError("CREATE PROCEDURE")
        if reader.peek() == "END" and not reader.peek(1) and depth:
            depth -= 1
        elif reader.peek() in _PARSED or reader.peek() in _READERS:
            found.append(reader.until())
        else:
            first, labelled = reader.peek(), reader.peek(1) == ":"
            opening = " ".join(reader.until().split())[:60]
            if not labelled and first not in _OTHER_STATEMENTS.split():
                nearby = suggest(first, (*_PARSED, *_READERS))
                raise InvalidError(f"Syntax error: no statement starts like `{opening}`.{nearby}")
            raise UnsupportedError(f"The statement `{opening}`")
    if depth:
        raise InvalidError("Syntax error: BEGIN has no END.")
    return tuple(found)


def translate_statement(sql: str, use: str, catalog: Catalog) -> tuple[Step, ...]:
    """`use` is "script", or what a query is wanted for: "table", "view" or "rows"."""
    w = Writer(catalog.duckdb)
    cx = Context(w, catalog, translate_query, Positions(w))
    try:
        steps = _steps(cx, sql) if use == "script" else [Execute(result(cx, parse(sql), use)[0])]
    except RecursionError:
        raise UnsupportedError("An expression that is nested this deeply") from None
    return tuple(
        step._replace(sql=_with_columns(cx, cx.positions.written(step.sql)))
        if isinstance(step, Execute | FailIfRows | Assign)
        else step
        for step in steps
    )


def _with_columns(cx: Context, sql: str) -> str:
    """Reads only the columns in use, so that a view outlives a change to the others."""
    used = set(FRESH_NAME.findall(within_limit(sql)))

    def listed(marker: re.Match[str]) -> str:
        columns = cx.table_columns[int(marker[1])]
        return (
            ", ".join(f"{read} AS {name}" for name, read in columns.items() if name in used)
            or f"1 AS {cx.w.fresh()}"
        )

    return re.sub("\0columns:(\\d+)\0", listed, sql)


def _steps(cx: Context, sql: str) -> list[Step]:
    reader = Reader(sql)
    if first := reader.take(*_READERS):
        return _READERS[first](cx, reader)
    node = parse(sql)
    if type(node) in _DML:
        return _DML[type(node)](cx, node)
    if not isinstance(node, exp.Query):
        raise UnsupportedError(describe(node))
    # Nobody reads the rows, but computing them may fail, as with ERROR().
    query = as_subquery(cx, translate_query(cx, node))
    return [
        Execute(query.sql([column.at(f"max(CAST({column.sql} AS VARCHAR))") for column in query.columns]))
    ]


def _assign(cx: Context, values: list[Value], rest: str = "") -> Assign:
    texts = ", ".join(f"{cx.w.cast(value.sql, STRING)} AS {cx.w.fresh()}" for value in values)
    return Assign(f"SELECT {texts} {rest}", tuple((value.name.lower(), value.type) for value in values))


def _declare(cx: Context, reader: Reader) -> list[Step]:
    names = _names(reader)
    type_ = None if reader.sees("DEFAULT") else read_type(reader)
    if reader.sees("("):
        raise UnsupportedError("A variable of a parameterized type")
    value = translate(cx, parse(reader.until(), expression=True)) if reader.take("DEFAULT") else NULL
    reader.finish()
    if declared := [name for name in names if cx.catalog.variable_type(name)]:
        raise InvalidError(f"Variable {declared[0]} is already declared.")
    value = coerce(cx.w, value, type_, f"Variable {names[0]}") if type_ else fix_type(value)
    once = cx.w.fresh()
    return [
        _assign(cx, [value.at(once).named(n) for n in names], f"FROM (SELECT {value.sql} AS {once}) AS once")
    ]


def _names(reader: Reader) -> list[str]:
    names = [reader.name()]
    while reader.take(","):
        names.append(reader.name())
    return names


def _set(cx: Context, reader: Reader) -> list[Step]:
    if reader.take("@ @ QUERY_LABEL"):
        return []
    if reader.sees("@"):
        raise UnsupportedError(f"The system variable @@{reader.peek(2).lower()}")
    several = reader.take("(")
    names = _names(reader) if several else [reader.name()]
    reader.expect(") =" if several else "=")
    value, rest = translate(cx, parse(reader.until(), expression=True)), ""
    values = [value]
    if several and (len(names) > 1 or value.kind == "STRUCT"):
        once = value.at(cx.w.fresh())
        rest = "" if value.parts else f"FROM (SELECT {value.sql} AS {once.sql} OFFSET 0) AS once"
        values = list(value.parts or fields_of(cx.w, once))
    if len(values) != len(names):
        raise InvalidError(f"SET needs a STRUCT of {len(names)} fields, not {value.type}.")
    assigned = []
    for name, value in zip(names, values, strict=True):
        if not (type_ := cx.catalog.variable_type(name)):
            raise InvalidError(f"Undeclared variable: {name}.")
        assigned.append(coerce(cx.w, value, type_, f"Variable {name}").named(name))
    return [_assign(cx, assigned, rest)]


def _assert(cx: Context, reader: Reader) -> list[Step]:
    expression = reader.until("AS")
    description = string_value(reader.until()) if reader.take("AS") else " ".join(expression.split())[:200]
    test = condition(cx, parse(expression, expression=True), "ASSERT")
    return [FailIfRows(f"SELECT 1 AS failed WHERE {test} IS NOT TRUE", f"Assertion failed: {description!s}")]


def _transaction(cx: Context, reader: Reader, *, begins: bool) -> list[Step]:
    reader.take("TRANSACTION")
    reader.finish()
    return [Transaction(begins)]


def _access(cx: Context, reader: Reader) -> list[Step]:
    """A DuckDB file has no users, so there is nothing to grant."""
    cx.w.needs_duckdb("GRANT or REVOKE of a BigQuery role")
    return []


_READERS: dict[str, Callable[[Context, Reader], list[Step]]] = {
    "DECLARE": _declare,
    "SET": _set,
    "ASSERT": _assert,
    "CREATE": ddl.create,
    "ALTER": alterations.alter,
    "DROP": ddl.drop,
    "TRUNCATE": ddl.truncate,
    "BEGIN": partial(_transaction, begins=True),
    "COMMIT": partial(_transaction, begins=False),
    "GRANT": _access,
    "REVOKE": _access,
}
