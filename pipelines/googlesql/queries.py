"""Whole queries: WITH, set operations, ORDER BY and LIMIT."""

from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from sqlglot import exp

from pipelines.googlesql import selects
from pipelines.googlesql.casts import cast, coerce, fix_type, supertype
from pipelines.googlesql.comparisons import check_groupable
from pipelines.googlesql.errors import InvalidError, UnsupportedError
from pipelines.googlesql.positions import within
from pipelines.googlesql.scopes import Context, Cte, Layer, Query, Rows, named
from pipelines.googlesql.sources import derived_table, join_branches
from pipelines.googlesql.structs import fields_of
from pipelines.googlesql.syntax import describe, only
from pipelines.googlesql.types import NULL, Value

_MODIFIERS = ("with_", "order", "limit", "offset")
_MOST_ITERATIONS = 500  # BigQuery's limit on a recursive CTE


def translate_query(cx: Context, node: exp.Expr) -> Query:
    cx, prefix = _with(cx, node.args.get("with_"))
    if isinstance(node, exp.Select):
        query = selects.translate_select(cx, node)
    elif isinstance(node, exp.SetOperation):
        query = _sorted(cx, node, _set_operation(cx, node))
    elif isinstance(node, exp.Subquery):
        only(node, "this", "alias", "joins", "pivots", *_MODIFIERS)
        query = _sorted(cx, node, translate_query(cx, node.this))
    else:
        raise UnsupportedError(f"{describe(node)} as a query")
    if prefix and query.prefix:
        query = as_subquery(cx, query)
    return replace(query, prefix=prefix or query.prefix)


def as_columns(cx: Context, query: Query) -> list[Value]:
    """A query's columns as a table would have them: SELECT AS STRUCT gives its fields."""
    if query.value_table and query.columns[0].kind == "STRUCT":
        return fields_of(cx.w, query.columns[0])
    return query.columns


def as_subquery(cx: Context, query: Query) -> Query:
    """Wraps a query in a plain SELECT, to which further clauses can be added."""
    position, marker = cx.positions.column(query.position)
    item, columns = derived_table(cx, f"({query.sql(marker=marker)})", query.columns)
    return Query(columns, f"FROM {item}", value_table=query.value_table, position=position)


def _sorted(cx: Context, node: exp.Expr, query: Query) -> Query:
    if not any(node.args.get(key) for key in ("order", "limit")):
        return query
    query = as_subquery(cx, query)
    inner = cx.over(Rows(cx.w, "", as_columns(cx, query)))
    keys = selects.order_keys(inner, node, query.columns)
    return selects.order_and_limit(cx, node, query, keys)


def _set_operation(cx: Context, node: exp.SetOperation) -> Query:
    only(node, "this", "expression", "distinct", "by_name", "side", "kind", "on", *_MODIFIERS)
    operator = f"{node.key.upper()} {'DISTINCT' if node.args.get('distinct') else 'ALL'}"
    operands, left = [node.expression], node.this
    while isinstance(left, exp.SetOperation):  # a loop, as generated unions are long
        if type(left) is not type(node) or any(
            left.args.get(k) != node.args.get(k) for k in ("distinct", "by_name", "side", "kind", "on")
        ):
            raise InvalidError("Different set operations cannot be used in the same query without brackets.")
        operands.append(left.expression)
        left = left.this
    queries = [translate_query(cx, operand) for operand in reversed([*operands, left])]
    rows = _by_name(node, queries) if node.args.get("by_name") else [query.columns for query in queries]
    if len({len(row) for row in rows}) > 1:
        raise InvalidError(f"Queries in {operator} have mismatched column counts.")
    columns = [
        Value("", supertype(values, f"Column {index} of {operator}"), values[0].name)
        for index, values in enumerate(zip(*rows, strict=True), 1)
    ]
    for column in columns if operator != "UNION ALL" else ():
        check_groupable(column, operator)
    # In a subquery of an expression, the engine would not even keep the branches in order.
    ordered = isinstance(node, exp.Union) and (cx.lookups or any(query.position for query in queries))
    position, branches = cx.w.fresh("position") if ordered else None, []
    for index, (query, row) in enumerate(zip(queries, rows, strict=True)):
        place = f"ARRAY[CAST({index} AS BIGINT)]"
        place = within(place, query.position) if query.position else place
        marker = cx.positions.column(place, position)[1] if position else ""
        values = [cast(cx.w, value, column.type) for value, column in zip(row, columns, strict=True)]
        branches.append(f"({query.sql(values, marker=marker)})")
    item, columns = derived_table(
        cx, f"({join_branches(branches, 'UNION ALL' if ordered else operator)})", columns
    )
    rest = f"FROM {item}"
    if ordered and node.args.get("distinct"):
        layer = Layer(cx.w)
        columns = [column.at(layer.add(column.sql)) for column in columns]
        rest, position = selects.distinct_rows(cx, layer, rest, position)
    return Query(columns, rest, value_table=queries[0].value_table, position=position)


def _by_name(node: exp.SetOperation, queries: list[Query]) -> list[list[Value]]:
    spellings = {c.name.lower(): c.name for query in reversed(queries) for c in query.columns}
    each = [[column.name.lower() for column in query.columns] for query in queries]
    every = list(dict.fromkeys(name for names in each for name in names))
    shared = [name for name in every if all(name in names for names in each)]
    mode = node.side or node.kind
    kept = {"FULL": every, "OUTER": every, "LEFT": each[0]}.get(mode, shared)
    if listed := [name.name.lower() for name in node.args.get("on") or []]:
        if not set(listed) <= set(kept) or (not mode and set(listed) != set(every)):
            raise InvalidError(f"BY NAME ON needs these columns in its inputs: {', '.join(listed)}.")
        kept = listed
    if ("" in every and not listed) or not kept or (not mode and shared != every):
        raise InvalidError(f"BY NAME needs the same named columns on each side: {', '.join(every)}.")
    return [
        [(named(query.columns, name) or NULL).named(spellings[name]) for name in kept] for query in queries
    ]


def _with(cx: Context, clause: exp.With | None) -> tuple[Context, str]:
    if not clause:
        return cx, ""
    only(clause, "expressions", "recursive")
    names = [cte.alias.lower() for cte in clause.expressions]
    if len(set(names)) < len(names):
        raise InvalidError("Duplicate alias for a WITH subquery.")
    definitions = []
    for cte in _dependencies_first(clause.expressions) if clause.recursive else clause.expressions:
        only(cte, "this", "alias")
        only(cte.args["alias"], "this")
        name, own = cx.w.fresh(cte.alias), cte.alias.lower()
        if clause.recursive and own in _names_read(cte):
            sql, entry = _recursive(cx, cte, name)
        else:
            query = translate_query(cx, cte.this)
            position, marker = cx.positions.column(query.position)
            sql, entry = query.sql(marker=marker), Cte(name, query.columns, query.value_table, position)
        definitions.append(f"{name} AS ({sql})")
        cx = replace(cx, ctes={**cx.ctes, own: entry})
    return cx, f"WITH {'RECURSIVE ' if clause.recursive else ''}{', '.join(definitions)} "


def _names_read(cte: exp.CTE) -> set[str]:
    return {table.name.lower() for table in cte.this.find_all(exp.Table) if not table.db}


def _dependencies_first(ctes: list[exp.CTE]) -> list[exp.CTE]:
    """After WITH RECURSIVE, a subquery may read those that follow it."""
    by_name = {cte.alias.lower(): cte for cte in ctes}
    reads = {name: sorted(_names_read(cte) & by_name.keys() - {name}) for name, cte in by_name.items()}
    try:
        return [by_name[name] for name in TopologicalSorter(reads).static_order()]
    except CycleError:  # an inner WITH may reuse a name, and then there is no real cycle
        return ctes


def _recursive(cx: Context, cte: exp.CTE, name: str) -> tuple[str, Cte]:
    """Counts its iterations, to fail as BigQuery does where the engines would never stop."""
    union = cte.this.unnest() if isinstance(cte.this, exp.Subquery) else cte.this
    if not isinstance(union, exp.Union) or union.args.get("distinct"):
        raise InvalidError(f"The recursive CTE {cte.alias} must be a UNION ALL.")
    only(union, "this", "expression")
    base = translate_query(cx, union.this)
    entry = Cte(name, [fix_type(column) for column in base.columns], base.value_table, counts_depth=True)
    inner = replace(cx, ctes={**cx.ctes, cte.alias.lower(): entry._replace(recursing=True)})
    step = translate_query(inner, union.expression)
    if not step.depth:
        raise UnsupportedError(f"A recursive term that is not a plain SELECT directly from {cte.alias}")
    if len(step.columns) != len(base.columns):
        raise InvalidError(f"The terms of {cte.alias} have mismatched column counts.")
    pairs = zip(step.columns, base.columns, strict=True)
    columns = [
        coerce(cx.w, value, column.type, f"The recursive term of {cte.alias}") for value, column in pairs
    ]
    message = f"A recursive CTE has reached the maximum number of iterations: {_MOST_ITERATIONS}"
    depth = cx.w.guard(f"{step.depth} >= {_MOST_ITERATIONS}", message, f"{step.depth} + 1")
    first = base.sql([*base.columns, NULL.at("0")])
    return f"({first}) UNION ALL ({step.sql([*columns, NULL.at(depth)])})", entry
