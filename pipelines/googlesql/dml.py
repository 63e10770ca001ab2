"""INSERT, UPDATE, DELETE and MERGE."""

from dataclasses import dataclass

from sqlglot import exp

from pipelines.googlesql.casts import cast, coerce
from pipelines.googlesql.errors import InvalidError, UnsupportedError
from pipelines.googlesql.expressions import condition, path_of, resolved, translate
from pipelines.googlesql.queries import as_columns, translate_query
from pipelines.googlesql.scopes import Context, Rows, named
from pipelines.googlesql.sources import table_path, table_rows, translate_from
from pipelines.googlesql.steps import Execute, FailIfRows, Step
from pipelines.googlesql.stored import for_storing, read_column
from pipelines.googlesql.structs import fields_of, make_struct
from pipelines.googlesql.syntax import describe, only
from pipelines.googlesql.types import NULL, Value
from pipelines.googlesql.writer import quote

SEVERAL_MATCHES = "UPDATE/MERGE must match at most one source row for each target row."


@dataclass
class _Target:
    table: str
    alias: str
    rows: Rows

    def column(self, name: str) -> Value:
        if not (found := named(self.rows.columns, name)):
            raise InvalidError(f"Column {name} is not present in table {self.table}.")
        return found


def _target(cx: Context, node: exp.Table) -> _Target:
    only(node, "this", "db", "catalog", "alias")
    path = table_path(node)
    table, alias = cx.catalog.table(path), cx.w.fresh(path[-1])
    columns = [read_column(cx.w, f"{alias}.{quote(name)}", name, native) for name, native in table.columns]
    rows = table_rows(cx, f"{table.sql} AS {alias}", node, columns)
    return _Target(table.sql, alias, rows)


def _beside(cx: Context, target: _Target, source: Rows) -> Context:
    rows = target.rows
    return cx.over(Rows(cx.w, "", rows.columns + source.columns, rows.ranges | source.ranges, source.hidden))


def _row_id(cx: Context, target: _Target) -> str:
    if cx.w.duckdb and named(target.rows.columns, "rowid"):
        raise UnsupportedError("MERGE or UPDATE ... FROM on a table with a column named rowid")
    return cx.w.pick(f"{target.alias}.rowid", f"({target.alias}.tableoid, {target.alias}.ctid)")


def _stored(cx: Context, value: Value, column: Value) -> Value:
    return for_storing(cx.w, coerce(cx.w, value, column.type, f"Column {column.name}").named(column.name))


def _written(cx: Context, node: exp.Expr, column: Value) -> str:
    is_default = isinstance(node, exp.Var) and "found" not in node.meta
    if is_default and column.kind != "ARRAY":
        return "DEFAULT"
    return _stored(cx, NULL if is_default else translate(cx, node), column).sql


def _insert_columns(
    cx: Context, target: _Target, names: list[str], given: int
) -> tuple[list[Value], str, list[Value]]:
    """The columns given values, the whole column list, and the empty arrays that complete it."""
    columns = [target.column(name) for name in names] or target.rows.columns
    if given != len(columns):
        raise InvalidError(f"Inserted row has wrong column count: has {given}, expected {len(columns)}.")
    omitted = [c for c in target.rows.columns if c.kind == "ARRAY" and c not in columns]
    listed = ", ".join(quote(column.name) for column in columns + omitted)
    return columns, f"({listed})", [_stored(cx, NULL, column) for column in omitted]


def _values(cx: Context, target: _Target, names: list[str], nodes: list[exp.Expr]) -> tuple[str, str]:
    columns, listed, empties = _insert_columns(cx, target, names, len(nodes))
    items = [_written(cx, node, column) for node, column in zip(nodes, columns, strict=True)]
    return listed, f"({', '.join([*items, *(empty.sql for empty in empties)])})"


def insert(cx: Context, node: exp.Insert) -> list[Step]:
    only(node, "this", "expression")
    target, names = _target(cx, node.this.this), [column.name for column in node.this.expressions]
    if isinstance(node.expression, exp.Values):
        rows = [_values(cx, target, names, row.expressions) for row in node.expression.expressions]
        return [
            Execute(f"INSERT INTO {target.table} {rows[0][0]} VALUES {', '.join(row for _, row in rows)}")
        ]
    query = translate_query(cx, node.expression)
    values = as_columns(cx, query)
    columns, listed, empties = _insert_columns(cx, target, names, len(values))
    values = [_stored(cx, value, column) for value, column in zip(values, columns, strict=True)]
    return [Execute(f"INSERT INTO {target.table} {listed} {query.sql(values + empties)}")]


def _where(cx: Context, node: exp.Expr) -> str:
    if not node.args.get("where"):
        raise InvalidError(f"{node.key.upper()} must have a WHERE clause. For every row, write WHERE TRUE.")
    return condition(cx, node.args["where"].this, "WHERE")


def delete(cx: Context, node: exp.Delete) -> list[Step]:
    target = _target(cx, node.this)
    return [Execute(f"DELETE FROM {target.rows.sql} WHERE {_where(cx.over(target.rows), node)}")]


def _assignments(cx: Context, target: _Target, nodes: list[exp.Expr]) -> str:
    settings: dict[str, str] = {}
    structs: dict[str, Value] = {}
    for node in nodes:
        if node.this.find(exp.Bracket):
            raise UnsupportedError(f"Setting an array's element, as in {describe(node)},")
        path = path_of(node.this) if isinstance(node, exp.EQ) else None
        found = path and target.rows.lookup(path)
        if not found or found[0] not in target.rows.columns:
            raise InvalidError(f"{describe(node)} does not set a column of {target.table}.")
        column, fields = found
        if column.name in settings and not (fields and column.name in structs):
            raise InvalidError(f"Column {column.name} is assigned more than once.")
        if fields:
            changed = _with_field(
                cx, structs.get(column.name, column), fields, translate(cx, node.expression)
            )
            structs[column.name] = changed
            stored = for_storing(cx.w, changed).sql
            settings[column.name] = cx.w.guard(
                f"{column.sql} IS NULL", "Cannot set a field of a NULL STRUCT", stored
            )
        else:
            settings[column.name] = _written(cx, node.expression, column)
    return ", ".join(f"{quote(name)} = {sql}" for name, sql in settings.items())


def _with_field(cx: Context, struct: Value, path: tuple[str, ...], value: Value) -> Value:
    if not path:
        return coerce(cx.w, value, struct.type, f"Field {struct.name}").named(struct.name)
    fields = list(struct.parts or fields_of(cx.w, struct))
    if not (old := named(fields, path[0])):
        raise InvalidError(f"Field name {path[0]} does not exist in {struct.type}.")
    fields[fields.index(old)] = _with_field(cx, old, path[1:], value)
    return cast(cx.w, make_struct(cx.w, fields), struct.type).named(struct.name)


def _at_most_one_match(cx: Context, target: _Target, source: Rows, test: str) -> FailIfRows:
    pairs = f"{target.rows.sql}, {source.sql} WHERE {test}"
    return FailIfRows(
        f"SELECT 1 FROM {pairs} GROUP BY {_row_id(cx, target)} HAVING count(*) > 1 LIMIT 1", SEVERAL_MATCHES
    )


def update(cx: Context, node: exp.Update) -> list[Step]:
    only(node, "this", "expressions", "from_", "where")
    target = _target(cx, node.this)
    source = node.args.get("from_") and translate_from(cx, node.args["from_"].this)
    cx = _beside(cx, target, source) if source else cx.over(target.rows)
    head = f"UPDATE {target.rows.sql} SET {_assignments(cx, target, node.expressions)}"
    where = _where(cx, node)
    if not source:
        return [Execute(f"{head} WHERE {where}")]
    return [_at_most_one_match(cx, target, source, where), Execute(f"{head} FROM {source.sql} WHERE {where}")]


def merge(cx: Context, node: exp.Merge) -> list[Step]:
    only(node, "this", "using", "on", "whens")
    w, target, source = cx.w, _target(cx, node.this), translate_from(cx, node.args["using"])
    both = _beside(cx, target, source)
    on, whens = condition(both, node.args["on"], "ON"), node.args["whens"].expressions
    # PostgreSQL before 17 lacks BY SOURCE, so there the rows are paired in advance.
    paired = not w.duckdb and any(when.args.get("source") for when in whens)
    has_source, steps, clauses, matched = w.fresh(), list[Step](), [], []
    for when in whens:
        by_source, is_match = when.args.get("source"), when.args.get("matched")
        visible = both if is_match else cx.over(target.rows if by_source else source)
        test = condition(visible, when.args["condition"], "WHEN") if when.args.get("condition") else "TRUE"
        case = "MATCHED" if is_match else "NOT MATCHED BY SOURCE" if by_source else "NOT MATCHED"
        matched += [test] if is_match else []
        if paired and case != "NOT MATCHED":
            case, test = "MATCHED", f"{'NOT ' if by_source else ''}{has_source} AND {test}"
        clauses.append(f"WHEN {case} AND {test} THEN {_action(visible, target, source, when.args['then'])}")
    if w.duckdb and any(
        when.args.get("matched") and isinstance(when.args["then"], exp.Update) for when in whens
    ):
        steps.append(_at_most_one_match(cx, target, source, f"{on} AND ({' OR '.join(matched)})"))
    using = source.sql
    if paired:
        name, rows, row, ctid = w.fresh(), w.fresh(), w.fresh(), w.fresh()
        ids = f"{target.alias}.tableoid AS {row}, {target.alias}.ctid AS {ctid}"
        using = (
            f"(WITH {rows} AS MATERIALIZED (SELECT * FROM {source.sql}) "
            f"SELECT {rows}.*, TRUE AS {has_source}, {ids} FROM {rows} LEFT JOIN {target.rows.sql} ON {on} "
            f"UNION ALL SELECT {name}.*, FALSE, {ids} FROM {target.rows.sql} "
            f"LEFT JOIN {rows} AS {name} ON FALSE "
            f"WHERE NOT EXISTS (SELECT FROM {rows} WHERE {on})) AS {w.fresh()}"
        )
        on = f"{target.alias}.tableoid = {row} AND {target.alias}.ctid = {ctid}"
    return [*steps, Execute(f"MERGE INTO {target.rows.sql} USING {using} ON {on} {' '.join(clauses)}")]


def _action(cx: Context, target: _Target, source: Rows, node: exp.Expr) -> str:
    if isinstance(node, exp.Update):
        only(node, "expressions")
        return f"UPDATE SET {_assignments(cx, target, node.expressions)}"
    if not isinstance(node, exp.Insert):
        return "DELETE"
    names = [column.name for column in node.this.expressions]
    # Without values, it is INSERT ROW.
    nodes = node.expression.expressions if node.expression else [resolved((c, ())) for c in source.columns]
    return "INSERT {} VALUES {}".format(*_values(cx, target, names, nodes))
