"""One SELECT, as layers: rows, groups, windows, result."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from sqlglot import exp

from pipelines.googlesql import sources
from pipelines.googlesql.casts import coerce
from pipelines.googlesql.catalog import Path
from pipelines.googlesql.comparisons import check_groupable, sort_keys
from pipelines.googlesql.errors import InvalidError, UnsupportedError
from pipelines.googlesql.expressions import condition, literal_number, path_of, shape, translate
from pipelines.googlesql.functions.aggregation import AGGREGATES
from pipelines.googlesql.grouping import grouped
from pipelines.googlesql.scopes import Context, Found, Grouping, Layer, Lookup, Query, Rows, Windows
from pipelines.googlesql.select_list import Item, select_items
from pipelines.googlesql.structs import make_struct
from pipelines.googlesql.syntax import direction, only, unwrap
from pipelines.googlesql.types import INT64, Value
from pipelines.googlesql.writer import is_volatile

_CLAUSES = ("expressions", "from_", "where", "group", "having", "qualify", "windows", "order")
_CLAUSES_AROUND = ("with_", "limit", "offset", "distinct", "kind")


class SortKey(NamedTuple):
    """One term of an ORDER BY."""

    value: Value
    descending: bool
    nulls_first: bool


def translate_select(cx: Context, node: exp.Select) -> Query:
    only(node, *_CLAUSES, *_CLAUSES_AROUND)
    w, clause = cx.w, node.args.get
    rows = sources.translate_from(cx, clause("from_") and node.args["from_"].this)
    before = replace(cx.over(rows), named_windows={n.name.lower(): n for n in clause("windows") or []})
    rest = f"FROM {rows.sql}"
    where = clause("where") and condition(before, node.args["where"].this, "WHERE")
    rest += f" WHERE {where}" if where else ""

    later = [node.args[key] for key in ("having", "qualify", "order") if clause(key)]
    scanned = [*node.expressions, *later, *before.named_windows.values()]
    groups, structs, group_by = clause("group") or any(map(_aggregates, scanned)), Layer(w), ""
    items = select_items(before, rows, node.expressions, None if groups else structs)
    if structs.columns:
        rest, rows.elements = f"FROM (SELECT *, {structs} {rest}) AS {w.fresh()}", None
    if groups:
        # Beside ARRAY_AGG(t LIMIT 1)[OFFSET(0)].*, a key means the table's column and not that field.
        named = [
            item._replace(name="") if item.expanded and _aggregates(item.node) else item for item in items
        ]
        keyed = before.inside(_aliases(named, lambda index: translate(before, items[index].node)))
        groupable = [not _aggregates(item.node) and not _has_window(item.node) for item in items]
        after, group_by = grouped(cx, before, keyed, rows, named, groupable, clause("group"))
    elif clause("having"):
        raise InvalidError("The HAVING clause requires GROUP BY or aggregation to be present.")
    else:
        after = before
    position = rows.position
    if after.grouping:  # a group takes the place of its first row
        position, of_rows = cx.positions.column(position if group_by else None)
        position, of_groups = cx.positions.column(position and f"min({position})")
    windows = Windows(Layer(w), Layer(w), position)
    after = replace(after, windows=windows)
    columns = [translate(after, item.node).named(item.name) for item in items]

    # The clauses after the select list see its aliases first, even inside an aggregate.
    final = after.inside(_aliases(items, lambda index: _repeatable(columns[index])))
    if after.grouping:
        final = replace(final, grouping=replace(after.grouping, arguments=keyed))
    having = clause("having") and condition(replace(final, windows=None), node.args["having"].this, "HAVING")
    qualify = clause("qualify") and condition(final, node.args["qualify"].this, "QUALIFY")
    keys = (
        [] if clause("distinct") else order_keys(final, node, columns, _aliases(items, columns.__getitem__))
    )

    if grouping := after.grouping:
        rest = f"FROM (SELECT {grouping.inputs}{of_rows} {rest}) AS {w.fresh()}"
        rest = f"FROM (SELECT {grouping.aggregates}{of_groups} {rest}{group_by}) AS {w.fresh()}"
        rest += f" WHERE {having}" if having else ""
    if windows.results.columns:
        for layer in (windows.inputs, windows.results):
            rest = f"FROM (SELECT *, {layer} {rest}) AS {w.fresh()}"
    elif qualify:
        raise InvalidError("QUALIFY needs a window function in it, or in the select list.")
    rest += f" WHERE {qualify}" if qualify else ""

    plain = not (grouping or clause("distinct") or keys)
    elements, limit = None, clause("limit") and literal_number(node.args["limit"].expression)
    simple_limit = not clause("offset") and (not clause("limit") or (isinstance(limit, int) and limit > 0))
    if plain and rows.elements and simple_limit and not windows.results.columns:
        selected = _shaped(cx, node, columns)[0].sql
        elements = rows.elements._replace(where=where or "TRUE", limit=int(limit or 0), selected=selected)
    if clause("distinct"):
        columns, keys, result = _distinct(cx, before, rows, node, items, columns)
        rest, position = distinct_rows(cx, result, rest, position)
    elif keys:
        result = Layer(w)
        names = {
            sql: result.add(sql) for sql in dict.fromkeys(v.sql for v in [*columns, *(k.value for k in keys)])
        }
        columns = [column if column.constant else column.at(names[column.sql]) for column in columns]
        keys = [key._replace(value=key.value.at(names[key.value.sql])) for key in keys]
        rest = f"FROM (SELECT {result} {rest}) AS {w.fresh()}"

    query = Query(
        _shaped(cx, node, columns),
        rest,
        value_table=bool(clause("kind")),
        position=position,
        depth=rows.depth if plain and not clause("limit") else None,
        elements=elements,
    )
    return order_and_limit(cx, node, query, keys)


def _shaped(cx: Context, node: exp.Select, columns: list[Value]) -> list[Value]:
    """The columns after SELECT AS STRUCT or AS VALUE has been applied."""
    kind = node.args.get("kind")
    if kind == "STRUCT":
        return [make_struct(cx.w, columns)]
    if kind and (kind != "VALUE" or len(columns) != 1):
        raise InvalidError("SELECT AS takes STRUCT, or VALUE and one column.")
    return columns


def _aggregates(node: exp.Expr) -> bool:
    """Whether the expression calls an aggregate, outside any subquery or OVER clause."""
    return any(
        isinstance(inner, exp.Anonymous)
        and inner.name.upper() in AGGREGATES
        and not (isinstance(inner.parent, exp.Window) and inner.arg_key == "this")
        for inner in node.walk(prune=lambda inner: isinstance(inner, exp.Query))
    )


def _has_window(node: exp.Expr) -> bool:
    return any(isinstance(n, exp.Window) for n in node.walk(prune=lambda inner: isinstance(inner, exp.Query)))


def _repeatable(value: Value) -> Value:
    if is_volatile(value.sql):
        raise UnsupportedError(f"Reading the random value {value.name} again by its alias (use a subquery)")
    return value


def _aliases(items: list[Item], value_at: Callable[[int], Value]) -> Lookup:
    def lookup(path: Path) -> Found | None:
        values = [value_at(i) for i, item in enumerate(items) if item.name.lower() == path[0].lower()]
        if not values or (path[1:] and values[0].kind not in ("STRUCT", "JSON")):
            return None
        if len({value.sql for value in values}) > 1:
            raise InvalidError(f"Column name {path[0]} is ambiguous.")
        return values[0], path[1:]

    return lookup


def order_keys(
    cx: Context, node: exp.Expr, columns: list[Value], by_name: Lookup | None = None
) -> list[SortKey]:
    keys = []
    for term in node.args["order"].expressions if node.args.get("order") else []:
        only(term, "this", "desc", "nulls_first")
        index, path = literal_number(unwrap(term.this)), path_of(term.this)
        if isinstance(index, int):
            if not 1 <= index <= len(columns):
                raise InvalidError(f"ORDER BY column number {index} is out of range.")
            value = columns[index - 1]
        elif by_name and path and len(path) == 1 and (found := by_name(path)):
            value = found[0]
        else:
            value = translate(cx, term.this)
        if not value.constant:
            keys.append(SortKey(value, *direction(term)))
    return keys


def _distinct(
    cx: Context,
    before: Context,
    rows: Rows,
    node: exp.Select,
    items: list[Item],
    columns: list[Value],
) -> tuple[list[Value], list[SortKey], Layer]:
    """ORDER BY may then read only what was selected, much as after GROUP BY."""
    only(node.args["distinct"])
    result = Layer(cx.w)
    for column in columns:
        check_groupable(column, "SELECT DISTINCT")
    kept = [column.at(result.add(column.sql, column.name)) for column in columns]
    grouping = Grouping(before, before, rows, Layer(cx.w), Layer(cx.w))
    for item, column in zip(items, kept, strict=True):
        grouping.keys[shape(before, item.node)] = column
        grouping.key_nodes.add(type(unwrap(item.node)))
    inner = cx.inside(grouping.lookup, grouping=grouping).inside(_aliases(items, kept.__getitem__))
    keys = order_keys(inner, node, kept)
    if grouping.aggregates.columns:
        raise InvalidError("After SELECT DISTINCT, ORDER BY can only use what is selected.")
    kept = [column if column.constant else value for column, value in zip(columns, kept, strict=True)]
    return kept, keys, result


def distinct_rows(cx: Context, columns: Layer, rest: str, position: str | None) -> tuple[str, str | None]:
    """A FROM clause with one of each row, and the position of the first."""
    if not position:
        return f"FROM (SELECT DISTINCT {columns} {rest}) AS {cx.w.fresh()}", None
    each, of_rows = cx.positions.column(position)
    first, of_groups = cx.positions.column(f"min({each})")
    rows, names = f"(SELECT {columns}{of_rows} {rest}) AS {cx.w.fresh()}", ", ".join(columns.names)
    return f"FROM (SELECT {names}{of_groups} FROM {rows} GROUP BY {names}) AS {cx.w.fresh()}", first


def order_and_limit(cx: Context, node: exp.Expr, query: Query, keys: list[SortKey]) -> Query:
    """The query with the node's ORDER BY, which replaces the order of any array, and its LIMIT."""
    if keys:
        order = ", ".join(sort_keys(cx.w, *key) for key in keys)
        position = query.position and f"ARRAY[row_number() OVER (ORDER BY {order})]"
        query = replace(query, rest=f"{query.rest} ORDER BY {order}", position=position, sorted=True)
    elif node.args.get("limit"):
        query = replace(query.in_order(), sorted=True)
    sql = query.rest
    for word in ("limit", "offset"):
        if clause := node.args.get(word):
            only(clause, "expression")
            count = translate(replace(cx, lookups=()), clause.expression)
            if count.untyped:
                raise InvalidError(f"{word.upper()} must not be NULL.")
            sql += f" {word.upper()} {coerce(cx.w, count, INT64, word.upper()).sql}"
    return replace(query, rest=sql)
