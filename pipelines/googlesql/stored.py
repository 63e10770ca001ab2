"""The types of stored columns, which any tool may have written, and the form in which results are stored."""

import re
from functools import lru_cache

from sqlglot import exp
from sqlglot.errors import SqlglotError

from pipelines.googlesql import types
from pipelines.googlesql.errors import UnsupportedError
from pipelines.googlesql.scopes import named
from pipelines.googlesql.structs import fields_of, make_struct
from pipelines.googlesql.types import Type, Value
from pipelines.googlesql.writer import Writer

_SCALARS = {
    r"u?(tiny|small|big|huge)int|u?integer": types.INT64,
    r"double( precision)?|float|real": types.FLOAT64,
    r"numeric|(numeric|decimal)\(\d+, ?\d+\)": types.NUMERIC,
    r"boolean": types.BOOL,
    r"text|varchar|uuid|name|character( varying)?(\(\d+\))?|enum\(.*\)": types.STRING,
    r"blob|bytea": types.BYTES,
    r"date": types.DATE,
    r"time(\(\d\))?( without time zone)?": types.TIME,
    r"timestamp(_[mn]?s|\(\d\))?( without time zone)?": types.NAIVE_TIMESTAMP,
    r"timestamp(\(\d\))? with time zone|timestamptz": types.TIMESTAMP,
    r"jsonb?": types.JSON,
}
_EXACT_SPELLINGS = {"double precision", "timestamp with time zone", "timestamp without time zone"}
_EXACT_SPELLINGS |= {"time without time zone"}
# These keep their digits.
_MORE_DECIMALS = re.compile(r"numeric|(numeric|decimal)\(\d+,\d\d+\)", re.IGNORECASE)


@lru_cache(maxsize=4096)
def stored_type(native: str) -> Type:
    other = Type("OTHER", native=native)
    if array := re.fullmatch(r"(.*)\[\d*\]", native, re.DOTALL):
        element = stored_type(array[1])
        return other if element.kind == "ARRAY" else types.array_of(element)
    if native.startswith("STRUCT("):
        try:
            fields = exp.DataType.build(native, dialect="duckdb").expressions
            return types.struct_of((f.name, stored_type(f.args["kind"].sql("duckdb"))) for f in fields)
        except (SqlglotError, KeyError):
            return other
    big = re.fullmatch(rf"DECIMAL\({types.BIG_PRECISION}, ?(\d+)\)", native)
    if big and int(big[1]) in types.BIG_SCALES:
        return Type("BIGNUMERIC", native=native.replace(" ", ""))
    spelling = {"int": "integer"}.get(native.lower(), native.lower())
    return next((type_ for pattern, type_ in _SCALARS.items() if re.fullmatch(pattern, spelling)), other)


def read_column(w: Writer, sql: str, name: str, native: str) -> Value:
    type_ = stored_type(native)
    exact = native.lower() in _EXACT_SPELLINGS or native.lower() == w.type(type_).lower()
    return Value(sql if exact or _MORE_DECIMALS.fullmatch(native) else w.cast(sql, type_), type_, name)


def conformed(w: Writer, value: Value | None, wanted: Value, shard: str) -> Value:
    """A shard's column as the wildcard has it. Fields go by name, and a missing array is empty."""
    type_ = wanted.type
    if value is None:
        return wanted.at(w.cast("ARRAY[]" if type_.kind == "ARRAY" else "NULL", type_))
    if value.type == type_:
        return wanted.at(value.sql)
    if value.kind == type_.kind == "ARRAY":
        element, inner = value.type.element, Value("", type_.element, wanted.name)
        return wanted.at(w.each(value.sql, lambda item: conformed(w, Value(item, element), inner, shard).sql))
    if value.kind == type_.kind == "STRUCT":
        own = fields_of(w, value)
        fields = [conformed(w, named(own, field.name), field, shard) for field in fields_of(w, wanted)]
        return wanted.at(f"CASE WHEN {value.sql} IS NOT NULL THEN {make_struct(w, fields).sql} END")
    # Only a row that is read fails, so a filter on _TABLE_SUFFIX can leave the shard out.
    construct = f"Reading {wanted.name}, which is {value.type} in {shard} and {type_} in the last shard,"
    return wanted.at(w.refuse(f"{value.sql} IS NOT NULL", construct, w.cast("NULL", type_)))


def for_storing(w: Writer, value: Value, *, view: bool = False) -> Value:
    """BigQuery stores a NULL array as an empty one, and cannot store an array that holds a NULL."""
    if not w.duckdb and value.type.contains("STRUCT"):
        raise UnsupportedError(f"A STRUCT in a result or a table (column {value.name})")
    if view or not value.type.contains("ARRAY"):
        return value
    if value.kind == "STRUCT":

        def rebuilt(sql: str) -> str:
            fields = [for_storing(w, field) for field in fields_of(w, value.at(sql))]
            return f"CASE WHEN {sql} IS NOT NULL THEN {make_struct(w, fields).sql} END"

        return value.at(w.let([value.sql], rebuilt))
    element, sql = value.type.element, value.sql
    if element.contains("ARRAY"):
        sql = w.each(sql, lambda item: for_storing(w, Value(item, element, value.name)).sql)

    def checked(array: str) -> str:
        holds_null = w.pick(
            f"list_count({array}) < len({array})", f"array_position({array}, NULL) IS NOT NULL"
        )
        message = f"Array cannot have a null element; error in writing field {value.name}"
        return w.guard(holds_null, message, f"coalesce({array}, {w.cast('ARRAY[]', value.type)})")

    return value.at(w.let([sql], checked))
