"""Arithmetic that rounds and fails where BigQuery's does."""

from decimal import Decimal

from pipelines.googlesql import clock
from pipelines.googlesql.casts import cast, check_known, fitted, unify
from pipelines.googlesql.errors import InvalidError, UnsupportedError
from pipelines.googlesql.types import (
    DATE,
    FLOAT64,
    INT64,
    INT64_MAX,
    INT64_MIN,
    MOMENTS,
    NUMBERS,
    NUMERIC,
    Value,
)
from pipelines.googlesql.writer import Writer

_NANO = 10**9


def arithmetic(w: Writer, operator: str, left: Value, right: Value) -> Value:
    if left.kind in MOMENTS or right.kind in MOMENTS:
        return _shift_date(w, operator, left, right)
    if operator in "+-" and "BIGNUMERIC" in (left.kind, right.kind):  # a product needs more decimals
        a, b = unify(w, [left, right], f"Operator {operator}")
        return Value(fitted(w, f"({a.sql} {operator} {b.sql})", a.type), a.type)
    if left.kind not in NUMBERS or right.kind not in NUMBERS:
        check_known([left, right])
        raise InvalidError(f"No matching signature for operator {operator} for {left.type} and {right.type}.")
    a, b = unify(w, [left, right], f"Operator {operator}")
    if operator == "/" and a.kind == "INT64":
        a, b = cast(w, a, FLOAT64), cast(w, b, FLOAT64)
    if a.kind == "INT64":
        return Value(_integer(w, operator, a.sql, b.sql), INT64)
    if a.kind == "NUMERIC":
        return Value(numeric(w, operator, a.sql, b.sql), NUMERIC)
    result = f"($0 {operator} $1)"
    if _may_overflow(operator, left, right) and (w.duckdb or w.safe):  # PostgreSQL fails by itself
        overflows = f"abs({result}) = 'inf' AND abs($0) < 'inf' AND abs($1) < 'inf'"
        result = w.guard(overflows, "Floating point overflow", result)
    if operator == "/" and not right.literal:
        result = w.guard("$1 = 0 AND $0 IS NOT NULL", "division by zero", result)
    return Value(w.fill(result, a.sql, b.sql), FLOAT64)


def _may_overflow(operator: str, left: Value, right: Value) -> bool:
    def modest(value: Value) -> bool:
        if isinstance(value.literal, Decimal):
            return 1e-100 < abs(value.literal) < 1e100
        return value.kind != "FLOAT64"

    if operator in "+-":
        return not (modest(left) or modest(right))
    return not (modest(left) and modest(right))


def _integer(w: Writer, operator: str, a: str, b: str) -> str:
    if not w.safe:
        return f"({a} {operator} {b})"
    return narrowed(w, f"(CAST({a} AS {w.pick('HUGEINT', 'NUMERIC')}) {operator} {b})")


def narrowed(w: Writer, wide: str) -> str:
    return w.fill(
        w.guard(f"$0 NOT BETWEEN {INT64_MIN} AND {INT64_MAX}", "INT64 overflow", "CAST($0 AS BIGINT)"), wide
    )


def numeric(w: Writer, operator: str, a: str, b: str) -> str:
    """Exact, then rounded to nine decimals, halves away from zero."""
    if not w.duckdb:
        exact = f"(div($0 * {_NANO * 10}, $1) * 0.0000000001)" if operator == "/" else f"($0 {operator} $1)"
        result = w.cast(exact, NUMERIC)
        if w.safe:
            result = w.guard(f"abs(round({exact}, 9)) >= 1e29", "NUMERIC overflow", result)
    elif operator in "+-":
        result = f"{'try' if w.safe else ''}($0 {operator} $1)"
        return w.let([a, b], lambda *names: w.fill(result, *names), always=w.safe)
    else:
        result = _scaled_quotient() if operator == "/" else "$0 * $1"
        # DuckDB holds 38 digits, and the exact result has 18 decimals.
        size = f"abs(CAST($0 AS DOUBLE){' * CAST($1 AS DOUBLE)' if operator == '*' else ''})"
        what = "A NUMERIC product or dividend of 1e20 or more"
        result = w.refuse(f"{size} >= 1e20", what, w.cast(result, NUMERIC))
    if operator == "/":
        result = w.guard("$1 = 0 AND $0 IS NOT NULL", "division by zero", result)
    return w.fill(result, a, b)


def units(operand: str) -> str:
    """On DuckDB, a NUMERIC as a whole number of billionths."""
    return f"CAST(replace(CAST(CAST({operand} AS DECIMAL(38,9)) AS VARCHAR), '.', '') AS HUGEINT)"


def _scaled_quotient() -> str:
    rounded = f"(abs(n) * {_NANO} + abs(d) // 2) // abs(d) * sign(n) * sign(d)"
    quotient = f"invoke(lambda n, d: {rounded}, {units('$0')}, {units('$1')})"
    return f"CAST({quotient} AS DECIMAL(38,0)) * CAST(0.000000001 AS DECIMAL(10,9))"


def _shift_date(w: Writer, operator: str, left: Value, right: Value) -> Value:
    date, days = (right, left) if operator == "+" and right.kind == "DATE" else (left, right)
    if operator == "-" and right.kind in MOMENTS:
        raise UnsupportedError(f"Subtracting one {right.type} from another, which gives an INTERVAL,")
    if operator not in "+-" or (date.kind, days.kind) != ("DATE", "INT64"):
        raise InvalidError(f"No matching signature for operator {operator} for {left.type} and {right.type}.")
    moved = clock.add_days(clock.to_civil(w, date), f"{operator}{days.sql}")
    return Value(w.cast(clock.in_range(w, moved, "Adding days"), DATE), DATE)
