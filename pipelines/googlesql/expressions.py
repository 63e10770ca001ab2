"""Translates an expression and finds its type. A kind of node with no rule here is refused."""

import re
from collections.abc import Callable, Hashable
from decimal import Decimal
from typing import Any

from sqlglot import ErrorLevel, exp

from pipelines.core.errors import suggest
from pipelines.googlesql.bytes_as_text import from_hex
from pipelines.googlesql.casts import cast, coerce, fix_type, supertype, unify
from pipelines.googlesql.catalog import Path
from pipelines.googlesql.clock import UTC, zone_of
from pipelines.googlesql.errors import InvalidError, UnsupportedError
from pipelines.googlesql.scopes import Context, Found, path_shape
from pipelines.googlesql.structs import field_at, make_array, make_struct
from pipelines.googlesql.syntax import describe, only, type_of, unwrap
from pipelines.googlesql.text_to_value import parse_moment
from pipelines.googlesql.types import (
    BOOL,
    BYTES,
    DATE,
    DATETIME,
    FLOAT64,
    INT64,
    INT64_MAX,
    INT64_MIN,
    JSON,
    MOMENTS,
    NULL,
    STRING,
    TIMESTAMP,
    Value,
)
from pipelines.googlesql.value_to_text import format_moment, from_format_model
from pipelines.googlesql.writer import Writer, text, within_limit

Rule = Callable[[Context, Any], Value]
_RULES: dict[type, Rule] = {}
_BARE_CALLS = {f"CURRENT_{kind}" for kind in MOMENTS}
# Formats that name every part. CAST takes a part that is left out from the current date.
_WHOLE_FORMAT = re.compile(r"(%Y[-/.]?%m[-/.]?%d|(%m[-/.]%d|%d[-/.]%m)[-/.]%Y)( %H:%M(:%S)?)?")


def rule(*nodes: type) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(nodes, function))
        return function

    return register


def translate(cx: Context, node: exp.Expr) -> Value:
    node = unwrap(node)
    grouping = cx.grouping if cx.grouping and type(node) in cx.grouping.key_nodes else None
    if grouping and (key := grouping.keys.get(shape(grouping.before, node))):
        return key
    if type(node) not in _RULES:
        raise UnsupportedError(describe(node))
    value = _RULES[type(node)](cx, node)
    within_limit(value.sql)
    return value


def condition(cx: Context, node: exp.Expr, what: str) -> str:
    return coerce(cx.w, translate(cx, node), BOOL, what).sql


def path_of(node: exp.Expr) -> Path | None:
    node = unwrap(node)
    if isinstance(node, exp.Column) and not node.is_star:
        return tuple(part.name for part in node.parts)
    if isinstance(node, exp.Dot) and isinstance(node.expression, exp.Identifier):
        base = path_of(node.this)
        return base and (*base, node.expression.name)
    return None


def shape(cx: Context, node: Any) -> Hashable:
    """A key that is equal for two spellings of one expression, used to match GROUP BY keys."""
    if isinstance(node, list):
        return tuple(shape(cx, item) for item in node)
    if not isinstance(node, exp.Expr):
        return node
    node = unwrap(node)
    if "found" in node.meta:
        return path_shape(node.meta["found"])
    if path := path_of(node):
        found = cx.find(path)
        return path_shape(found) if found else tuple(name.lower() for name in path)
    if isinstance(node, exp.Query):
        return node.sql(unsupported_level=ErrorLevel.IGNORE)
    if isinstance(node, exp.Anonymous):
        return node.name.lower(), shape(cx, node.expressions)
    return (
        type(node),
        node.meta.get("field_index"),
        *((k, shape(cx, v)) for k, v in sorted(node.args.items()) if v not in (None, False, [])),
    )


def implicit_name(node: exp.Expr) -> str:
    node = unwrap(node)
    if isinstance(node, exp.Dot) and isinstance(node.expression, exp.Identifier):
        return node.expression.name
    return node.name if isinstance(node, exp.Column) else ""


# Names and fields


def resolved(found: Found) -> exp.Expr:
    """A node that stands for a column which `*` selected."""
    node = exp.Var(this=found[0].name)
    node.meta["found"] = found
    return node


@rule(exp.Var)
def _resolved(cx: Context, node: exp.Var) -> Value:
    found = node.meta.get("found")
    if not found:
        raise UnsupportedError(describe(node))
    if cx.grouping and not (found := cx.grouping.regroup(found)):
        raise InvalidError(f"Star expansion references {node.name}, which is neither grouped nor aggregated.")
    return _follow(cx.w, found)


@rule(exp.Column, exp.Dot)
def _path(cx: Context, node: exp.Column | exp.Dot) -> Value:
    if "field_index" in node.meta:
        return field_at(cx.w, _struct_of(cx, node), node.meta["field_index"])
    if is_bare_call(cx, node):
        return translate(cx, exp.Anonymous(this=node.name))
    if path := path_of(node):
        return resolve(cx, path)
    if isinstance(node, exp.Dot) and isinstance(node.expression, exp.Identifier):
        return field(cx.w, _struct_of(cx, node), node.expression.name)
    raise UnsupportedError(describe(node))


class SharedStruct:
    """The last translation of the value in `value.*`, which each of its fields reads."""

    cx: Context | None = None
    value: Value


def _struct_of(cx: Context, node: exp.Expr) -> Value:
    shared: SharedStruct = node.meta.get("struct") or SharedStruct()
    if shared.cx is not cx:
        shared.value, shared.cx = translate(cx, node.this), cx
    return shared.value


def is_bare_call(cx: Context, node: exp.Expr) -> bool:
    """Whether it is a call without brackets, such as CURRENT_DATE. A column of that name comes first."""
    path = path_of(node) or ()
    return len(path) == 1 and path[0].upper() in _BARE_CALLS and not cx.find(path)


def resolve(cx: Context, path: Path) -> Value:
    if found := cx.find(path):
        return _follow(cx.w, found)
    if path[-1].upper() in ("_PARTITIONTIME", "_PARTITIONDATE", "_FILE_NAME"):
        raise UnsupportedError(f"The pseudocolumn {path[-1]}")
    known = [name for table in cx.table_columns for name in table]
    nearby = suggest(path[0], (name.strip('"').split("#")[0] for name in known if name != path[0]))
    raise InvalidError(f"Unrecognized name: {path[0]}.{nearby}")


def _follow(w: Writer, found: Found) -> Value:
    value, fields = found
    for name in fields:
        value = field(w, value, name)
    return value


def field(w: Writer, value: Value, name: str) -> Value:
    if value.kind == "JSON":
        return _json_member(w, value, text(name))
    matches = [i for i, own in enumerate(value.type.names) if own.lower() == name.lower()]
    if len(matches) != 1:
        raise InvalidError(
            f"Field name {name} {'is ambiguous' if matches else 'does not exist'} in {value.type}."
        )
    return field_at(w, value, matches[0])


def _json_member(w: Writer, value: Value, key: str) -> Value:
    pointer = f"'/' || replace(replace({key}, '~', '~0'), '/', '~1')"

    def member(json: str, path: str) -> str:
        return f"CASE WHEN json_type({json}) = 'OBJECT' THEN json_extract({json}, {path}) END"

    return Value(w.let([value.sql, pointer], member) if w.duckdb else f"({value.sql} -> {key})", JSON)


@rule(exp.Bracket)
def _subscript(cx: Context, node: exp.Bracket) -> Value:
    only(node, "this", "expressions", "offset", "safe")
    w, container = cx.w, translate(cx, node.this)
    if len(node.expressions) != 1:
        raise InvalidError(f"{describe(node)} needs one subscript.")
    index, base = translate(cx, node.expressions[0]), node.args.get("offset") or 0
    if container.kind == "JSON" and index.kind == "STRING":
        return _json_member(w, container, index.sql)
    offset = coerce(w, index, INT64, "A subscript").sql
    if container.kind == "JSON":
        is_array = w.pick("json_type($0) = 'ARRAY'", "jsonb_typeof($0) = 'array'")
        template = f"CASE WHEN $1 >= 0 AND {is_array} THEN ($0 -> CAST($1 AS INTEGER)) END"
        return Value(w.fill(template, container.sql, offset), JSON)
    if container.kind == "STRUCT" and index.literal in range(base, base + len(container.type.members)):
        return field_at(w, container, index.literal - base)
    if container.kind != "ARRAY":
        raise InvalidError(f"{describe(node)} is no element of its {container.type}.")
    outside = f"$1 - {base} >= {w.length('$0')} OR ($1 < {base} AND $0 IS NOT NULL)"
    guard = (w.safely() if node.args.get("safe") else w).guard
    template = guard(outside, "Array index is out of bounds", f"($0)[$1 + {1 - base}]", "$1")
    return Value(w.fill(template, container.sql, offset), container.type.element)


# Literals and constructors


def number(w: Writer, value: int | Decimal) -> Value:
    if isinstance(value, int):
        if not INT64_MIN <= value <= INT64_MAX:
            raise InvalidError(f"Invalid integer literal: {value}.")
        return Value(w.cast(f"'{value}'" if value < 0 else str(value), INT64), INT64, literal=value)
    if float(value) in (float("inf"), float("-inf")):
        raise InvalidError(f"Invalid floating point literal: {value}.")
    return Value(w.cast(f"'{float(value)!r}'", FLOAT64), FLOAT64, literal=value)


def string(w: Writer, value: str) -> Value:
    if "\0" in value:
        w.needs_duckdb("A STRING that holds the character U+0000")
    return Value(w.pick(text(value), w.cast(text(value), STRING)), STRING, literal=value)


def literal_number(node: exp.Expr) -> int | Decimal | None:
    if isinstance(node, exp.HexString):
        return int(node.name, 16)
    if isinstance(node, exp.Literal) and not node.is_string:
        return int(node.name) if node.name.isdigit() else Decimal(node.name)
    inner = literal_number(node.this) if isinstance(node, exp.Neg) else None
    return inner.copy_negate() if isinstance(inner, Decimal) else inner and -inner


@rule(exp.Literal, exp.HexString)
def _literal(cx: Context, node: exp.Expr) -> Value:
    value = literal_number(node)
    return string(cx.w, node.name) if value is None else number(cx.w, value)


@rule(exp.ByteString)
def _bytes(cx: Context, node: exp.ByteString) -> Value:
    return Value(from_hex(cx.w, text(node.name)), BYTES, text=bytes.fromhex(node.name).decode("latin-1"))


@rule(exp.Null)
def _null(cx: Context, node: exp.Null) -> Value:
    return NULL


@rule(exp.Boolean)
def _boolean(cx: Context, node: exp.Boolean) -> Value:
    return Value("TRUE" if node.this else "FALSE", BOOL, literal=bool(node.this))


@rule(exp.Struct, exp.Tuple)
def _struct(cx: Context, node: exp.Struct | exp.Tuple) -> Value:
    fields = []
    for item in node.expressions:
        if isinstance(item, exp.PropertyEQ):
            fields.append(translate(cx, item.expression).named(item.name))
        else:
            name = implicit_name(item) if isinstance(node, exp.Struct) else ""
            fields.append(translate(cx, item).named(name))
    return make_struct(cx.w, fields)


def array(cx: Context, nodes: list[exp.Expr]) -> Value:
    items = [translate(cx, item) for item in nodes]
    element = supertype(items, "An array")
    made = make_array(cx.w, element, [cast(cx.w, item, element) for item in items])
    return Value(made.sql, made.type, parts=tuple(items))


@rule(exp.Cast, exp.TryCast)
def _cast(cx: Context, node: exp.Cast) -> Value:
    only(node, "this", "to", "safe", "format")
    if node.args.get("format"):
        return _cast_to_format(cx, node)
    w = cx.w.safely() if isinstance(node, exp.TryCast) else cx.w
    type_, inner = type_of(node.to), unwrap(node.this)
    if isinstance(inner, exp.Array) and type_.kind == "ARRAY" and not (w.safe or inner.find(exp.Query)):
        items = [cast(w, translate(cx, item), type_.element) for item in inner.expressions]
        return fix_type(make_array(w, type_.element, items))
    value = cast(w, translate(cx, inner), type_)
    # A stored column may hold more decimals than a NUMERIC does.
    return fix_type(value.at(w.cast(value.sql, type_)) if type_.kind == "NUMERIC" else value)


def _cast_to_format(cx: Context, node: exp.Cast) -> Value:
    value, model, zone, type_ = translate(cx, node.this), node.args["format"], UTC, type_of(node.to)
    if isinstance(model, exp.AtTimeZone):
        name = coerce(cx.w, translate(cx, model.args["zone"]), STRING, "AT TIME ZONE")
        value = coerce(cx.w, value, TIMESTAMP, "AT TIME ZONE") if type_ == STRING else value
        model, zone = model.this, zone_of(cx.w, name, cx.known_text(name))
    written = cx.required_text(translate(cx, model), "A FORMAT")
    if type_ == STRING and value.kind in MOMENTS:
        return Value(format_moment(cx.w, from_format_model(written), value, zone, "CAST with FORMAT"), STRING)
    if type_ not in (DATE, DATETIME, TIMESTAMP) or (value.kind != "STRING" and not value.untyped):
        raise UnsupportedError(f"CAST with FORMAT from {value.type} to {type_}")
    pattern = from_format_model(written).replace("%E4Y", "%Y")
    if not _WHOLE_FORMAT.fullmatch(pattern):
        raise UnsupportedError(f"CAST of text with FORMAT '{written}'")
    w = cx.w.safely() if isinstance(node, exp.TryCast) else cx.w
    return Value(parse_moment(w, pattern, cast(w, value, STRING), type_, zone, "CAST"), type_)


def choose(w: Writer, conditions: list[str], results: list[Value], what: str, subject: str = "") -> Value:
    """The result of the first condition that holds, or that equals `subject`, or else the last result."""
    *branches, otherwise = unify(w, results, what)
    whens = " ".join(
        f"WHEN {test} THEN {branch.sql}" for test, branch in zip(conditions, branches, strict=True)
    )
    return Value(f"CASE {subject}{whens} ELSE {otherwise.sql} END", otherwise.type)
