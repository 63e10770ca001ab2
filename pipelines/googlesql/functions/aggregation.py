"""What aggregate and window functions share: their modifiers, their OVER clause, and their layer."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from sqlglot import exp

from pipelines.googlesql.casts import coerce, fix_type
from pipelines.googlesql.comparisons import check_groupable, sort_keys
from pipelines.googlesql.errors import InvalidError, UnsupportedError
from pipelines.googlesql.expressions import literal_number, translate
from pipelines.googlesql.functions.registry import Call
from pipelines.googlesql.scopes import Context, Grouping, Layer
from pipelines.googlesql.syntax import describe, direction, only
from pipelines.googlesql.types import INT64, Type, Value

_MODIFIERS: dict[type, str] = {
    exp.Limit: "LIMIT",
    exp.Order: "ORDER BY",
    exp.IgnoreNulls: "IGNORE NULLS",
    exp.RespectNulls: "RESPECT NULLS",
    exp.HavingMax: "HAVING",
    exp.Distinct: "DISTINCT",
}
_FRAMELESS = ("LAG", "LEAD", "ROW_NUMBER", "RANK", "DENSE_RANK", "PERCENT_RANK", "CUME_DIST", "NTILE")
_ORDER_MATTERS = ("ROW_NUMBER", "ARRAY_AGG", "STRING_AGG", "FIRST_VALUE", "LAST_VALUE", "NTH_VALUE")


@dataclass
class Aggregate(Call):
    """One call of an aggregate or window function, with its modifiers and the layers that compute it."""

    inputs: Layer
    layer: Layer
    grouping: Grouping | None  # None over a window
    over: str = ""
    modifiers: dict[str, exp.Expr] = field(default_factory=dict)

    def allows(self, *modifiers: str) -> None:
        if others := self.modifiers.keys() - set(modifiers):
            raise UnsupportedError(f"{min(others)} in {self.name}")

    def input(self, value: Value) -> Value:
        """Computes a value in the layer below, and returns that column, which is cheap to repeat."""
        return value.at(self.inputs.add(value.sql, value.name))

    def operand(self, index: int = 0, type_: Type | None = None) -> Value:
        value = self.input(self.value(index, type_))
        if "DISTINCT" in self.modifiers:
            check_groupable(value, f"{self.name}(DISTINCT)")
        return value

    def compute(self, function: str, *arguments: str, order: str = "", where: str = "") -> str:
        """The column that holds one of the engine's own aggregates."""
        distinct = "DISTINCT " if "DISTINCT" in self.modifiers else ""
        if self.over and distinct:
            self.w.needs_duckdb(f"{self.name}(DISTINCT) over a window")
        where = " AND ".join(filter(None, [where, self.grouping.filter if self.grouping else None]))
        sql = f"{function}({distinct}{', '.join(arguments)}{f' ORDER BY {order}' if order else ''})"
        return self.layer.add(f"{sql}{f' FILTER (WHERE {where})' if where else ''}{self.over}", function)

    @property
    def position(self) -> str | None:
        """Of the rows that it aggregates, if they come from an array and it gives no order itself."""
        return self.grouping.rows.position if self.grouping and "ORDER BY" not in self.modifiers else None

    def order(self, operand: Value) -> str:
        clause, distinct = self.modifiers.get("ORDER BY"), "DISTINCT" in self.modifiers
        if not clause:
            return self.inputs.add(self.position) if self.position else ""
        keys = []
        for term in clause.expressions:
            key = self.input(translate(self.cx, term.this))
            if distinct and key.sql != operand.sql:
                raise InvalidError(f"{self.name} with DISTINCT can only be ordered by its argument.")
            keys.append(sort_keys(self.w, key, *direction(term), single=distinct))
        return ", ".join(keys)

    def limited(self, array: str) -> str:
        if "LIMIT" not in self.modifiers:
            return array
        only(self.modifiers["LIMIT"], "this", "expression")
        count = coerce(self.w, translate(self.cx, self.modifiers["LIMIT"].expression), INT64, "LIMIT")
        size = int(self.cx.required_text(count, f"A LIMIT in {self.name}"))
        if size < 1:
            raise UnsupportedError(f"LIMIT {size} in {self.name}")
        return f"({array})[1:{min(size, 2**31 - 1)}]"


Definition = Callable[[Aggregate], Value]
AGGREGATES: dict[str, Definition] = {}
WINDOW_FUNCTIONS: dict[str, Definition] = {}


def aggregate(cx: Context, node: exp.Anonymous, window: exp.Window | None) -> Value:
    name = node.name.upper()
    modifiers: dict[str, exp.Expr] = {}
    nodes = [inner for argument in node.expressions for inner in _without_modifiers(argument, modifiers)]
    if window and cx.windows:
        inner, (inputs, results, position) = replace(cx, windows=None), cx.windows
        over = _over(inner, window, inputs, position, name)
        call = Aggregate(inner, cx.w, name, nodes, inputs, results, None, over, modifiers)
        if name in _FRAMELESS and call.over.endswith((" PRECEDING)", " FOLLOWING)", " ROW)")):
            raise InvalidError(f"A window frame is not allowed for {name}.")
        if modifiers.keys() & {"ORDER BY", "LIMIT", "HAVING"}:
            raise InvalidError(f"{name} over a window takes no ORDER BY, LIMIT or HAVING of its own.")
    elif not window and (group := cx.grouping):
        call = Aggregate(
            group.arguments, cx.w, name, nodes, group.inputs, group.aggregates, group, "", modifiers
        )
    else:
        kind = "Window" if window else "Aggregate"
        raise InvalidError(f"{kind} function {name} is not allowed here, or is nested in another.")
    return fix_type((AGGREGATES.get(name) or WINDOW_FUNCTIONS[name])(call))


def _without_modifiers(node: exp.Expr, modifiers: dict[str, exp.Expr]) -> list[exp.Expr]:
    if type(node) not in _MODIFIERS:
        return [node]
    modifiers[_MODIFIERS[type(node)]] = node
    inside = node.expressions if isinstance(node, exp.Distinct) else [node.this]
    return [inner for item in inside for inner in _without_modifiers(item, modifiers)]


def _over(cx: Context, window: exp.Window, inputs: Layer, position: str | None, name: str) -> str:
    """A window with no ORDER BY takes its rows in the order of `position`."""

    def column(node: exp.Expr) -> Value:
        value = translate(cx, node)
        return value.at(inputs.add(value.sql, value.name))

    only(window, "this", "partition_by", "order", "spec", "alias", "over")
    clauses, seen = dict(window.args), set()
    while base := window.alias.lower():
        if base not in cx.named_windows or base in seen:
            raise InvalidError(f"Unrecognized window alias {window.alias}.")
        seen.add(base)
        window = cx.named_windows[base]
        clauses = window.args | {key: value for key, value in clauses.items() if value}
    parts, frame = [], clauses.get("spec")
    if keys := [column(key) for key in clauses.get("partition_by") or []]:
        for key in keys:
            check_groupable(key, "PARTITION BY")
        parts.append(f"PARTITION BY {', '.join(key.sql for key in keys)}")
    if order := clauses.get("order"):
        by_distance = (
            frame is not None and frame.text("kind").upper() == "RANGE" and bool(frame.find(exp.Literal))
        )
        terms = (
            sort_keys(cx.w, column(t.this), *direction(t), single=by_distance) for t in order.expressions
        )
        parts.append(f"ORDER BY {', '.join(terms)}")
    elif position and (frame.text("kind") == "ROWS" if frame else name in _ORDER_MATTERS):
        parts.append(f"ORDER BY {position}")
        if not frame and name not in _FRAMELESS:
            parts.append("ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING")
    if frame:
        only(frame, "kind", "start", "start_side", "end", "end_side")
        parts.append(f"{frame.text('kind')} BETWEEN {_bound(frame, 'start')} AND {_bound(frame, 'end')}")
    return f" OVER ({' '.join(parts)})"


def _bound(frame: exp.WindowSpec, which: str) -> str:
    bound = frame.args.get(which) or "CURRENT ROW"
    if isinstance(bound, exp.Expr):
        if (distance := literal_number(bound)) is None or distance < 0:
            raise UnsupportedError(f"The window frame boundary {describe(bound)}")
        bound = str(distance)
    return f"{bound} {frame.text(f'{which}_side')}".strip()
