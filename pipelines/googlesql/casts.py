"""Type conversions: BigQuery's implicit ones, and CAST."""

import re
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal

from pipelines.googlesql import clock
from pipelines.googlesql.errors import InvalidError, UnsupportedError
from pipelines.googlesql.structs import fields_of, make_array, make_struct
from pipelines.googlesql.text_to_value import from_text
from pipelines.googlesql.types import (
    BIG_PRECISION,
    INT64,
    INT64_MAX,
    INT64_MIN,
    MOMENTS,
    NULL,
    NUMBERS,
    TIMESTAMP,
    Type,
    Value,
    array_of,
    scale_of,
    struct_of,
)
from pipelines.googlesql.value_to_text import to_text
from pipelines.googlesql.writer import Writer

_WIDENINGS = {("INT64", "NUMERIC"), ("INT64", "FLOAT64"), ("NUMERIC", "FLOAT64"), ("DATE", "DATETIME")}
_WIDENINGS |= {("INT64", "BIGNUMERIC"), ("NUMERIC", "BIGNUMERIC")}
_HAS_ZONE = re.compile(r".*:\d\d?(\.\d+)?( ?[A-Za-z+-].*)")


def coerces(value: Value, type_: Type) -> bool:
    pair = (value.kind, type_.kind)
    if value.untyped or value.type.equivalent(type_) or pair in _WIDENINGS:
        return True
    if type_.kind == "BIGNUMERIC" and isinstance(value.literal, Decimal):
        return len(f"{value.literal:f}".partition(".")[2].rstrip("0")) <= scale_of(type_)
    if value.literal is not None:
        return pair == ("FLOAT64", "NUMERIC") or (value.kind == "STRING" and type_.kind in MOMENTS)
    if pair == ("STRUCT", "STRUCT") and len(value.type.members) == len(type_.members):
        return all(map(coerces, value.parts or [Value("", t) for t in value.type.members], type_.members))
    if pair == ("ARRAY", "ARRAY") and value.parts is not None:
        return all(part.constant and coerces(part, type_.element) for part in value.parts)
    return (value.type.naive and type_ == TIMESTAMP) or (value.type == TIMESTAMP and type_.naive)


def coerce(w: Writer, value: Value, type_: Type, what: str) -> Value:
    if not coerces(value, type_):
        check_known([value])
        raise InvalidError(f"{what} needs {type_}, not {value.type}.")
    return cast(w, value, type_)


def check_known(values: Sequence[Value]) -> None:
    for value in values:
        if value.kind in ("BIGNUMERIC", "OTHER"):
            raise UnsupportedError(
                f"Computing with {value.name or 'a value'}, of type {value.type}, without a CAST"
            )


def supertype(values: Sequence[Value], what: str) -> Type:
    typed = [value for value in values if not value.untyped]
    if not typed:
        return INT64
    first = typed[0].type
    if first.kind == "STRUCT" and all(
        v.kind == "STRUCT" and len(v.type.members) == len(first.members) for v in typed
    ):
        rows = [v.parts or [Value("", member) for member in v.type.members] for v in typed]
        candidates = [
            struct_of(zip(first.names, [supertype(c, what) for c in zip(*rows, strict=True)], strict=True))
        ]
    elif all(value.kind == "ARRAY" and value.parts is not None for value in typed):
        candidates = [array_of(supertype([part for value in typed for part in value.parts or ()], what))]
    else:
        # Literals yield to the other values, then the narrowest type wins.
        ranked = sorted(
            typed, key=lambda v: (v.constant, NUMBERS.index(v.kind) if v.kind in NUMBERS else 0, v.type.naive)
        )
        candidates = list(dict.fromkeys(value.type for value in ranked))
        zoned = any(isinstance(v.literal, str) and _HAS_ZONE.fullmatch(v.literal) for v in typed)
        if candidates[0].naive and (zoned or TIMESTAMP in candidates):
            candidates.insert(0, TIMESTAMP)
    for candidate in candidates:
        if all(coerces(value, candidate) for value in typed):
            return candidate
    check_known(typed)
    found = " and ".join(dict.fromkeys(str(value.type) for value in typed))
    raise InvalidError(f"{what} cannot mix {found}. Add a CAST.")


def unify(w: Writer, values: Sequence[Value], what: str) -> list[Value]:
    type_ = supertype(values, what)
    return [cast(w, value, type_) for value in values]


def cast(w: Writer, value: Value, type_: Type) -> Value:
    if value.type == type_ and not value.untyped:
        return value
    return Value(_convert(w, value, type_), type_, value.name)


def _convert(w: Writer, value: Value, type_: Type) -> str:
    sql, source, target = value.sql, value.kind, type_.kind
    if value.untyped:
        return w.cast("NULL" if sql == NULL.sql else f"CAST({sql} AS VARCHAR)", type_)
    if source == target == "STRUCT" and len(value.type.members) == len(type_.members):
        return _struct(w, value, type_)
    if source == target == "ARRAY":
        if w.safe and not value.type.equivalent(type_) and value.parts != ():
            raise UnsupportedError("SAFE_CAST of an ARRAY")
        if value.parts is not None:
            return make_array(w, type_.element, [cast(w, part, type_.element) for part in value.parts]).sql
        if value.type.equivalent(type_):
            return w.each(sql, lambda item: cast(w, Value(item, value.type.element), type_.element).sql)
    if source == target and not type_.members:
        return sql
    if source == "OTHER" and target in ("STRING", "NUMERIC", "FLOAT64"):
        return w.cast(sql, type_)
    if source == "STRING":
        return from_text(w, value, type_)
    if target == "STRING":
        return to_text(w, value)
    if source in MOMENTS and target in MOMENTS and source != "TIME" and (source, target) != ("DATE", "TIME"):
        return clock.from_civil(w, clock.to_civil(w, value), type_)
    if converted := _number(w, value, type_):
        return converted
    check_known([value])
    raise InvalidError(f"Invalid cast from {value.type} to {type_}.")


def _struct(w: Writer, value: Value, type_: Type) -> str:
    """Casts a struct field by field, as DuckDB's own cast goes by name and BigQuery's by position."""

    def rebuilt(fields: Sequence[Value]) -> str:
        triples = zip(fields, type_.members, type_.names, strict=True)
        return make_struct(w, [cast(w, field, member).named(name) for field, member, name in triples]).sql

    if w.safe and not value.type.equivalent(type_):
        raise UnsupportedError("SAFE_CAST of a STRUCT")
    if value.parts is not None:
        return rebuilt(value.parts)
    return w.let(
        [value.sql], lambda s: f"CASE WHEN {s} IS NOT NULL THEN {rebuilt(fields_of(w, value.at(s)))} END"
    )


def _number(w: Writer, value: Value, type_: Type) -> str | None:
    sql = value.sql
    match value.kind, type_.kind:
        case "INT64", "NUMERIC" | "FLOAT64":
            return w.cast(sql, type_)
        case "INT64" | "NUMERIC", "BIGNUMERIC":
            return fitted(w, sql, type_)
        case "FLOAT64", "BIGNUMERIC" if value.literal is not None:
            return w.cast(f"'{value.literal:f}'", type_)
        case "BIGNUMERIC", "NUMERIC":
            return w.cast(sql, type_)
        case "NUMERIC" | "BIGNUMERIC", "FLOAT64":
            # Through text, as DuckDB's own cast is sometimes off by a bit.
            return w.cast(w.pick(f"CAST({sql} AS VARCHAR)", sql), type_)
        case "INT64", "BOOL":
            return f"({sql} <> 0)"
        case "BOOL", "INT64":
            return w.cast(f"CAST({sql} AS INTEGER)", type_)
        case "NUMERIC" | "BIGNUMERIC", "INT64":
            outside = f"round($0) NOT BETWEEN {INT64_MIN} AND {INT64_MAX}"
            return w.fill(w.guard(outside, "INT64 overflow", "CAST(round($0) AS BIGINT)", "$0"), sql)
        case "FLOAT64", "INT64":
            outside = f"NOT ($0 >= CAST({INT64_MIN} AS FLOAT8) AND $0 < CAST({2**63} AS FLOAT8))"
            return w.fill(
                w.guard(outside, "INT64 overflow", f"CAST({round_float(w, '$0')} AS BIGINT)", "$0"), sql
            )
        case "FLOAT64", "NUMERIC":
            if isinstance(value.literal, Decimal) and value.literal.copy_abs() < Decimal(
                f"{'9' * 29}.9999999995"
            ):
                return w.cast(f"'{value.literal:.40f}'", type_)
            exact = w.pick("printf('%.40f', $0)", f"to_char($0, '9.{'9' * 60}EEEE')")
            return w.fill(w.guard("NOT abs($0) < 1e29", "NUMERIC overflow", w.cast(exact, type_), "$0"), sql)
    return None


def fitted(w: Writer, sql: str, bignumeric: Type) -> str:
    """An exact number as a BIGNUMERIC, which has fewer digits here than on BigQuery."""
    limit = f"1e{BIG_PRECISION - scale_of(bignumeric)}"
    too_large = f"abs(CAST($0 AS DOUBLE)) >= {limit}"
    return w.fill(w.refuse(too_large, f"A BIGNUMERIC of {limit} or more", w.cast("$0", bignumeric)), sql)


def round_float(w: Writer, operand: str) -> str:
    """Halves go away from zero. The operand is repeated."""
    is_half = f"abs({operand} - trunc({operand})) = 0.5"
    away = f"CASE WHEN {is_half} THEN trunc({operand}) + sign({operand}) ELSE round({operand}) END"
    return w.pick(f"round({operand})", away)


def fix_type(value: Value) -> Value:
    """The value as a non-literal of its type, as after a CAST or in a subquery's column."""
    return replace(value, literal=None, untyped=False, parts=None, variable=None)
