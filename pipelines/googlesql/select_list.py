"""The select list, with its stars expanded."""

from dataclasses import replace
from typing import NamedTuple

from sqlglot import exp

from pipelines.googlesql.errors import InvalidError, UnsupportedError
from pipelines.googlesql.expressions import (
    SharedStruct,
    implicit_name,
    is_bare_call,
    path_of,
    resolve,
    resolved,
    translate,
)
from pipelines.googlesql.scopes import Context, Grouping, Layer, Rows, Windows
from pipelines.googlesql.structs import fields_of
from pipelines.googlesql.syntax import describe, only


class Item(NamedTuple):
    """One output column, not yet translated."""

    node: exp.Expr
    name: str
    expanded: bool = False  # a field of `value.*`


def select_items(cx: Context, rows: Rows, nodes: list[exp.Expr], structs: Layer | None) -> list[Item]:
    """`structs`, if given, is the layer in which to compute the value of each `value.*` once."""
    items = []
    for node in nodes:
        if isinstance(node, exp.Star):
            items += _modified([Item(resolved((c, ())), c.name) for c in rows.columns], node)
        elif isinstance(node, exp.Dot) and isinstance(node.expression, exp.Star):
            items += _modified(_fields(cx, rows, node.this, structs), node.expression)
        elif isinstance(node, exp.Alias):
            items.append(Item(node.this, node.alias))
        else:
            items.append(Item(node, "" if is_bare_call(cx, node) else implicit_name(node)))
    if not items:
        raise InvalidError("The SELECT list has no columns.")
    return items


def _fields(cx: Context, rows: Rows, base: exp.Expr, structs: Layer | None) -> list[Item]:
    path = path_of(base)
    if path and len(path) == 1 and (table := rows.item((*path, "*"))) and table.columns:
        return [Item(resolved((column, ())), column.name) for column in table.columns]
    # Aggregates are translated again for each field, so here they go to layers that are thrown away.
    trial = replace(
        cx,
        grouping=Grouping(cx, cx, rows, Layer(cx.w), Layer(cx.w)),
        windows=Windows(Layer(cx.w), Layer(cx.w)),
    )
    value = resolve(cx, path) if path else translate(trial, base)
    type_ = value.type
    if type_.kind != "STRUCT":
        raise InvalidError(f"Dot-star is not supported for {describe(base)}, of type {type_}.")
    if structs and not path and not base.find(exp.Window):
        fields = fields_of(cx.w, value.at(structs.add(value.sql)))
        return [Item(resolved((field, ())), field.name) for field in fields]
    if any(call.name.upper() in ("RAND", "GENERATE_UUID") for call in base.find_all(exp.Anonymous)):
        raise UnsupportedError("Dot-star on a random value (compute it in a subquery)")
    items, shared = [], SharedStruct()
    for index, name in enumerate(type_.names):
        node = exp.Dot(this=base.copy(), expression=exp.to_identifier(name or "_"))
        node.meta["struct"] = shared
        if type_.stored_name(index) != name or type_.names.count(name) > 1:
            node.meta["field_index"] = index
        items.append(Item(node, name, expanded=True))
    return items


def _modified(items: list[Item], star: exp.Star) -> list[Item]:
    only(star, "except_", "replace")
    dropped = {column.name.lower() for column in star.args.get("except_") or []}
    swapped = {alias.alias.lower(): alias for alias in star.args.get("replace") or []}
    if missing := (dropped | set(swapped)) - {item.name.lower() for item in items}:
        raise InvalidError(f"Column {min(missing)} in SELECT * EXCEPT or REPLACE does not exist.")
    return [
        Item(alias.this, alias.alias) if (alias := swapped.get(item.name.lower())) else item
        for item in items
        if item.name.lower() not in dropped
    ]
