"""Comparing and sorting. NaN equals nothing and sorts first, where the engines make it the greatest."""

from collections.abc import Sequence

from pipelines.googlesql.casts import unify
from pipelines.googlesql.errors import InvalidError
from pipelines.googlesql.structs import fields_of
from pipelines.googlesql.types import ORDERED, Value
from pipelines.googlesql.writer import Writer


def compare(w: Writer, operator: str, left: Value, right: Value) -> str:
    a, b = unify(w, [left, right], f"Operator {operator}")
    if operator not in ("=", "<>"):
        check_ordered(a, f"Operator {operator}")
    else:
        check_equatable(a, f"Operator {operator}")
    if a.kind == "STRUCT":
        equal = _equal_structs(w, left, right, a, b)
        return equal if operator == "=" else f"(NOT {equal})"
    if a.kind == "FLOAT64":
        suspects = {"=": [left, right], "<>": [left, right], ">": [left], ">=": [left]}.get(operator, [right])
        if all(value.kind == "FLOAT64" and value.literal is None for value in suspects):
            number, other = ("$1", "$0") if operator in ("<", "<=") else ("$0", "$1")
            test = f"($0 {operator.replace('<>', '=')} $1 AND ({number} <> 'NaN' OR {other} IS NULL))"
            return w.fill(f"(NOT {test})" if operator == "<>" else test, a.sql, b.sql)
    if operator in ("=", "<>"):
        return f"({a.sql} {operator} {b.sql})"
    return f"({w.ordered(a.sql, a.type)} {operator} {b.sql})"


def _equal_structs(w: Writer, left: Value, right: Value, a: Value, b: Value) -> str:
    def fieldwise(xs: Sequence[Value], ys: Sequence[Value]) -> str:
        return f"({' AND '.join(compare(w, '=', x, y) for x, y in zip(xs, ys, strict=True))})"

    if left.parts and right.parts:
        return fieldwise(left.parts, right.parts)
    return w.let([a.sql, b.sql], lambda x, y: fieldwise(fields_of(w, a.at(x)), fields_of(w, b.at(y))))


def check_ordered(value: Value, what: str) -> None:
    if value.kind not in (*ORDERED, "BIGNUMERIC", "OTHER"):
        raise InvalidError(f"{what} cannot order values of type {value.type}.")


def check_equatable(value: Value, what: str) -> None:
    if value.type.contains("ARRAY", "JSON"):
        raise InvalidError(f"{what} cannot compare values of type {value.type}.")


def check_groupable(value: Value, what: str) -> None:
    if value.type.contains("JSON"):
        raise InvalidError(f"{what} cannot group values of type {value.type}.")


def sort_keys(w: Writer, value: Value, descending: bool, nulls_first: bool, *, single: bool = False) -> str:
    check_ordered(value, "ORDER BY")
    direction = f"{'DESC' if descending else 'ASC'} NULLS {'FIRST' if nulls_first else 'LAST'}"
    key = f"{w.ordered(value.sql, value.type)} {direction}"
    return f"({value.sql} <> 'NaN') {direction}, {key}" if value.kind == "FLOAT64" and not single else key
