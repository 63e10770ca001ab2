"""The FROM clause: tables, subqueries, UNNEST and joins."""

import re
from dataclasses import replace

from sqlglot import exp

from pipelines.googlesql.casts import unify
from pipelines.googlesql.catalog import Path, Table
from pipelines.googlesql.comparisons import compare
from pipelines.googlesql.errors import InvalidError, UnsupportedError
from pipelines.googlesql.expressions import condition, resolve, translate
from pipelines.googlesql.pivots import pivoted
from pipelines.googlesql.positions import within
from pipelines.googlesql.scopes import Context, Elements, FromItem, Rows, named
from pipelines.googlesql.stored import conformed, read_column
from pipelines.googlesql.structs import fields_of
from pipelines.googlesql.syntax import describe, only
from pipelines.googlesql.types import INT64, STRING, Value
from pipelines.googlesql.writer import FRESH_NAME, MESSAGE_START, quote, text


def translate_from(cx: Context, first: exp.Expr | None) -> Rows:
    if not first:
        return Rows(cx.w, f"(SELECT 1 AS {cx.w.fresh()}) AS {cx.w.fresh()}")
    rows = _item(cx, cx, first)
    for join in first.args.get("joins") or []:
        rows = _join(cx, rows, join)
    return rows


def table_path(node: exp.Table) -> Path:
    path = tuple(part.name for part in node.parts)
    if any("INFORMATION_SCHEMA" in part.upper() or part.startswith("__TABLES") for part in path):
        raise UnsupportedError(f"The metadata view {'.'.join(path)}")
    if re.search(r"(\$(\d{4,}|__\w+__)|@-?\d+)$", path[-1]):
        raise UnsupportedError(f"The table decorator in {'.'.join(path)}")
    return path


def derived_table(cx: Context, sql: str, columns: list[Value], *extra: str) -> tuple[str, list[Value]]:
    """A FROM item that gives each column a fresh name."""
    renamed = [column.at(cx.w.fresh(column.name)) for column in columns]
    return f"{sql} AS {cx.w.fresh()}({', '.join([*(column.sql for column in renamed), *extra])})", renamed


def join_branches(branches: list[str], operator: str) -> str:
    """A long union is halved, to stay within the engines' limits on depth."""
    if len(branches) <= 64 or not operator.startswith("UNION"):
        return f" {operator} ".join(branches)
    half = len(branches) // 2
    return f" {operator} ".join(f"({join_branches(b, operator)})" for b in (branches[:half], branches[half:]))


def _item(cx: Context, lateral: Context, node: exp.Expr) -> Rows:
    """`lateral` also sees the items to the left."""
    if isinstance(node, exp.Unnest):
        if len(node.expressions) != 1 or node.expressions[0].alias:
            raise UnsupportedError("UNNEST of several arrays")
        offset = node.args.get("offset")
        rows = _unnest(cx, translate(lateral, node.expressions[0]), node.alias, offset and offset.name)
    elif isinstance(node, exp.Subquery) and _holds_a_join(node):
        only(node, "this", "joins", "pivots")
        inner = translate_from(cx, node.this)
        rows = replace(inner, sql=f"({inner.sql})") if node.this.args.get("joins") else inner
    elif isinstance(node, exp.Subquery):
        query = cx.translate_query(cx, node)
        position, marker = cx.positions.column(query.position)
        sql, columns = derived_table(cx, f"({query.sql(marker=marker)})", query.columns)
        rows = replace(_rows(cx, sql, node.alias, columns, value_table=query.value_table), position=position)
    elif isinstance(node, exp.Table):
        rows = _table(cx, lateral, node)
    else:
        raise UnsupportedError(f"{describe(node)} in FROM")
    for pivot in node.args.get("pivots") or []:
        rows = pivoted(cx, rows, pivot)
    return rows


def _holds_a_join(node: exp.Subquery) -> bool:
    inner = node.this
    if isinstance(inner, exp.Subquery):
        return bool(inner.args.get("joins")) or _holds_a_join(inner)
    return isinstance(inner, exp.Table | exp.Unnest)


def _rows(cx: Context, sql: str, alias: str, columns: list[Value], *, value_table: bool = False) -> Rows:
    item = FromItem(columns)
    if value_table:
        row = columns[0].named(alias)
        item = FromItem(fields_of(cx.w, row) if row.kind == "STRUCT" else [], row)
        columns = item.columns or [row]
    return Rows(cx.w, sql, list(columns), {alias.lower(): item} if alias else {})


def table_rows(cx: Context, sql: str, node: exp.Table, columns: list[Value]) -> Rows:
    """The rows of a stored table, under its alias or else its name."""
    name = (node.alias or node.meta["written"]).lower()
    return Rows(cx.w, sql, list(columns), {name: FromItem(columns, short_name=name.rpartition(".")[2])})


def _table(cx: Context, lateral: Context, node: exp.Table) -> Rows:
    only(node, "this", "db", "catalog", "alias", "joins", "pivots")
    path = table_path(node)
    alias = node.alias or path[-1]
    if len(path) == 1 and (cte := cx.ctes.get(path[0].lower())):
        depth = [cx.w.fresh()] if cte.counts_depth else []
        sql, columns = derived_table(cx, cte.sql, cte.columns, *depth)
        if depth and not cte.recursing:  # read here too, or the engine would not compute it
            sql = f"(SELECT * FROM {sql} WHERE {depth[0]} >= 0) AS {cx.w.fresh()}"
        position, marker = cx.positions.column(cte.position)
        if position:  # renamed, as one FROM clause may read the CTE twice
            sql = f"(SELECT {', '.join(c.sql for c in columns)}{marker} FROM {sql}) AS {cx.w.fresh()}"
        rows = _rows(cx, sql, alias, columns, value_table=cte.value_table)
        return replace(rows, position=position, depth=depth[0] if cte.recursing else None)
    if len(path) > 1 and not node.meta.get("quoted_table") and _names_an_array(lateral, path):
        return _unnest(cx, resolve(lateral, path), alias, None)
    if path[-1].endswith("*"):
        return _wildcard(cx, path, node)
    table = cx.catalog.table(path)
    columns, marker = _stored_columns(cx, table)
    return table_rows(cx, f"(SELECT {marker} FROM {table.sql}) AS {cx.w.fresh(alias)}", node, columns)


def _names_an_array(cx: Context, path: Path) -> bool:
    try:
        return resolve(cx, path).kind == "ARRAY"
    except InvalidError:
        return False


def _read(cx: Context, table: Table) -> list[Value]:
    return [read_column(cx.w, quote(name), name, native) for name, native in table.columns]


def _select_list(cx: Context, columns: list[Value], read: list[Value]) -> str:
    """A marker, which is later filled with only the columns that were used."""
    cx.table_columns.append({column.sql: value.sql for column, value in zip(columns, read, strict=True)})
    return f"\0columns:{len(cx.table_columns) - 1}\0"


def _stored_columns(cx: Context, table: Table) -> tuple[list[Value], str]:
    read = _read(cx, table)
    columns = [value.at(cx.w.fresh(value.name)) for value in read]
    return columns, _select_list(cx, columns, read)


def _wildcard(cx: Context, path: Path, node: exp.Table) -> Rows:
    """It has the columns of the shard whose name sorts last. What another shard lacks is NULL."""
    w, shards = cx.w, cx.catalog.shards(path)
    if not shards:
        raise InvalidError(f"{'.'.join(path)} does not match any table.")
    columns, marker = _stored_columns(cx, shards[-1][1])
    markers, suffix, branches = (
        {shards[-1][1].columns: marker},
        Value(w.fresh("suffix"), STRING, "_TABLE_SUFFIX"),
        [],
    )
    for ending, table in shards:
        if table.columns not in markers:
            own, shard = _read(cx, table), path[-1].removesuffix("*") + ending
            read = [conformed(w, named(own, column.name), column, shard) for column in columns]
            markers[table.columns] = _select_list(cx, columns, read)
        literal = w.cast(text(ending), STRING)
        branches.append(f"SELECT {literal} AS {suffix.sql}, {markers[table.columns]} FROM {table.sql}")
    rows = table_rows(cx, f"({join_branches(branches, 'UNION ALL')}) AS {w.fresh()}", node, columns)
    ranges = {name: replace(item, hidden=[suffix]) for name, item in rows.ranges.items()}
    return replace(rows, ranges=ranges, hidden=[suffix])


def _unnest(cx: Context, array: Value, alias: str, offset: str | None) -> Rows:
    if array.kind != "ARRAY" and not array.untyped:
        raise InvalidError(f"Values referenced in UNNEST must be arrays, not {array.type}.")
    w = cx.w
    element = Value(w.fresh(alias), INT64 if array.untyped else array.type.element)
    position, items = w.fresh(), "CAST(NULL AS BIGINT[])" if array.untyped else array.sql
    if not w.duckdb and MESSAGE_START in items:  # or the planner raises our error while it estimates the rows
        items = f"(SELECT {items})"
    sql = f"unnest({items}) WITH ORDINALITY AS {w.fresh()}({element.sql}, {position})"
    rows = _rows(cx, sql, alias, [element], value_table=True)
    if offset:
        rows.columns.append(Value(f"({position} - 1)", INT64, offset))
    return replace(
        rows, position=f"ARRAY[{position}]", elements=None if offset else Elements(items, element.sql)
    )


def _join(cx: Context, left: Rows, node: exp.Join) -> Rows:
    only(node, "this", "kind", "side", "on", "using")
    right = _item(cx, cx.over(left), node.this)
    repeated = left.ranges.keys() & right.ranges.keys()
    if clashing := repeated - {column.name.lower() for column in node.args.get("using") or []}:
        raise InvalidError(f"Duplicate table alias {min(clashing)} in the same FROM clause.")
    rows = Rows(
        cx.w,
        "",
        left.columns + right.columns,
        {name: item for name, item in (left.ranges | right.ranges).items() if name not in repeated},
        left.hidden + right.hidden,
        depth=left.depth or right.depth,
    )
    if node.args.get("using"):
        on = _using(cx, rows, left, right, node)
    elif node.args.get("on"):
        on = condition(cx.over(rows), node.args["on"], "ON")
    elif node.kind == "CROSS" or right.sql.startswith("unnest("):
        on = "TRUE"
    else:
        raise InvalidError("JOIN needs an ON or USING clause, unless it is a CROSS JOIN.")
    correlated = _reads(right, left)
    left = _numbered(cx, left) if right.position and (on == "TRUE" or correlated) else left
    if correlated and "SELECT" in on:  # DuckDB takes no subquery in the ON clause of such a join
        right.sql, on = f"LATERAL (SELECT * FROM {right.sql} WHERE {on}) AS {cx.w.fresh()}", "TRUE"
    both = left.position and right.position and within(left.position, right.position)
    rows.position = both or left.position or right.position
    if on == "TRUE" and not node.side:
        return replace(rows, sql=f"{left.sql} CROSS JOIN {right.sql}")
    return replace(rows, sql=f"{left.sql} {node.side or 'INNER'} JOIN {right.sql} ON {on}")


def _reads(array: Rows, left: Rows) -> bool:
    """Whether an UNNEST reads the rows to its left."""
    if not array.sql.startswith("unnest("):
        return False
    items = (value for item in left.ranges.values() for value in (*item.columns, item.row) if value)
    names = FRESH_NAME.findall(" ".join(value.sql for value in (*left.columns, *left.hidden, *items)))
    return not set(names).isdisjoint(FRESH_NAME.findall(array.sql))


def _numbered(cx: Context, rows: Rows) -> Rows:
    """Gives rows a position if they have none, so that the elements of each one's array stay together."""
    if rows.position or rows.depth:
        return rows
    number, marker = cx.positions.column("row_number() OVER ()")
    return replace(
        rows, sql=f"(SELECT *{marker} FROM {rows.sql}) AS {cx.w.fresh()}", position=f"ARRAY[{number}]"
    )


def _using(cx: Context, rows: Rows, left: Rows, right: Rows, node: exp.Join) -> str:
    tests, merged, used = [], [], []
    for name in (column.name for column in node.args["using"]):
        a, b = (named(side.columns, name) or named(side.hidden, name) for side in (left, right))
        if not a or not b:
            raise InvalidError(f"Column {name} in USING is not on both sides of the join.")
        tests.append(compare(cx.w, "=", a, b))
        used += [a.sql, b.sql]
        if node.side == "FULL":
            a, b = unify(cx.w, [a, b], "USING")
            a = a.at(f"coalesce({a.sql}, {b.sql})")
        merged.append((b if node.side == "RIGHT" else a).named(name))
    rows.columns = merged + [column for column in rows.columns if column.sql not in used]
    return " AND ".join(tests)
