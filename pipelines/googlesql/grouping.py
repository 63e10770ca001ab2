"""GROUP BY."""

from sqlglot import exp

from pipelines.googlesql.catalog import Path
from pipelines.googlesql.comparisons import check_groupable
from pipelines.googlesql.errors import InvalidError, UnsupportedError
from pipelines.googlesql.expressions import literal_number, path_of, shape, translate
from pipelines.googlesql.scopes import Context, Found, Grouping, Layer, Rows
from pipelines.googlesql.select_list import Item
from pipelines.googlesql.syntax import describe, only, unwrap

_SETS: dict[type, str] = {
    exp.Rollup: "ROLLUP",
    exp.Cube: "CUBE",
    exp.GroupingSets: "GROUPING SETS",
    exp.Tuple: "",
}


def grouped(
    outer: Context,
    before: Context,
    with_aliases: Context,
    rows: Rows,
    items: list[Item],
    groupable: list[bool],
    clause: exp.Group | None,
) -> tuple[Context, str]:
    """The context after grouping, and the GROUP BY clause over its `inputs` layer."""
    grouping = Grouping(before, before, rows, Layer(outer.w), Layer(outer.w))

    def add(cx: Context, node: exp.Expr) -> str:
        known = shape(cx, node)
        if known not in grouping.keys:
            value = translate(cx, node)
            check_groupable(value, "GROUP BY")
            name = grouping.inputs.add(value.sql, value.name)
            grouping.keys[known] = value.at(grouping.aggregates.add(name, value.name))
            grouping.key_inputs[grouping.keys[known].sql] = name
            grouping.key_nodes.add(type(unwrap(node)))
        return grouping.key_inputs[grouping.keys[known].sql]

    def term(node: exp.Expr) -> str:
        node = unwrap(node)
        if type(node) in _SETS:
            return f"{_SETS[type(node)]} ({', '.join(map(term, node.expressions))})"
        index, path = literal_number(node), path_of(node) or ()
        if isinstance(index, int):
            if not 1 <= index <= len(items):
                raise InvalidError(f"GROUP BY column number {index} is out of range.")
            return add(before, items[index - 1].node)
        aliased = [item for item in items if (item.name.lower(),) == tuple(map(str.lower, path))]
        if len({shape(before, item.node) for item in aliased}) > 1:
            raise InvalidError(f"Column name {path[0]} is ambiguous.")
        return add(before, aliased[0].node) if aliased else add(with_aliases, node)

    terms = []
    if clause and clause.args.get("all"):
        chosen = [item for item, fits in zip(items, groupable, strict=True) if fits]
        terms = [add(before, item.node) for item in chosen if _reads(before, rows, item.node)]
    elif clause:
        lists = ("expressions", "rollup", "cube", "grouping_sets")
        only(clause, *lists)
        terms = [term(node) for key in lists for node in clause.args.get(key) or []]
        for sets in clause.find_all(exp.Rollup, exp.Cube, exp.GroupingSets):
            _check_independent(grouping, sets)
    anchor = next(iter(grouping.key_inputs), outer.anchor)
    after = outer.inside(
        grouping.lookup, grouping=grouping, named_windows=before.named_windows, anchor=anchor
    )
    grouping.aggregates.add("count(*)")  # keeps it a grouping even if nothing else is aggregated
    return after, f" GROUP BY {', '.join(terms)}" if terms else ""


def _check_independent(grouping: Grouping, node: exp.Expr) -> None:
    """Where a key can be computed from other keys, BigQuery does so, and the engines do not."""
    node = unwrap(node)
    if type(node) in _SETS:
        for member in node.expressions:
            _check_independent(grouping, member)
    elif not path_of(node) and any(
        shape(grouping.before, c) in grouping.keys for c in node.find_all(exp.Column)
    ):
        raise UnsupportedError(f"The grouping set key {describe(node)}, computed from another key,")


def _reads(cx: Context, rows: Rows, node: exp.Expr) -> bool:
    """Whether an expression reads these rows. Names in its subqueries may mean their own columns."""
    if not node.find(exp.Query):
        paths = (path_of(column) for column in node.find_all(exp.Column))
        return "found" in node.meta or any(path and rows.lookup(path[:1]) for path in paths)
    found: list[Found | None] = []

    def watched(path: Path) -> Found | None:
        found.append(rows.lookup(path))
        return found[-1]

    translate(cx.inside(watched), node)
    return any(found)
