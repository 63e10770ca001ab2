"""FORMAT."""

import re
from dataclasses import dataclass, replace

from pipelines.googlesql.bytes_as_text import codes, hex_pair, joined
from pipelines.googlesql.casts import coerce
from pipelines.googlesql.errors import InvalidError, UnsupportedError
from pipelines.googlesql.functions.registry import MANY, Call, scalar
from pipelines.googlesql.structs import fields_of
from pipelines.googlesql.types import INT64, MOMENTS, STRING, Value
from pipelines.googlesql.value_to_text import to_text
from pipelines.googlesql.writer import Writer, text

_SPECIFIER = re.compile(
    r"%(?P<flags>[-+ #0']*)(?P<width>\*|\d*)(?:\.(?P<precision>\*|\d*))?(?P<kind>.?)|[^%]+", re.DOTALL
)
_KINDS = {"STRING": "s", "INT64": "dioxX", "FLOAT64": "fFeEgG", "NUMERIC": "fF"}  # besides t and T


@dataclass(frozen=True)
class _Specifier:
    """One `%...` of a pattern. Its width and precision are SQL, or empty."""

    written: str
    kind: str
    flags: str
    width: str
    precision: str


@scalar("FORMAT", takes=(1, MANY))
def _format(call: Call) -> Value:
    w, pattern = call.w, call.cx.required_text(call.value(0, STRING), "A FORMAT pattern")
    found, values = list(_SPECIFIER.finditer(pattern)), call.arguments[1:]
    if len(values) != sum(1 + s[0].count("*") for s in found if s["kind"] not in (None, "%")):
        raise InvalidError(f"FORMAT has the wrong number of arguments for '{pattern}'.")

    def size(written: str) -> str:
        if written != "*":
            return written and str(int(written))
        value = coerce(w, values.pop(0), INT64, "A * in FORMAT")
        return (
            f"CAST({value.sql} AS INTEGER)"
            if value.literal is None or value.literal < 0
            else str(value.literal)
        )

    pieces = []
    for s in found:
        if s["kind"] == "%" and s[0] != "%%":
            raise InvalidError(f"Invalid FORMAT string: '{pattern}'.")
        if s["kind"] in (None, "%"):
            pieces.append(text(s["kind"] or s[0]))
            continue
        width, precision = size(s["width"]), "" if s["precision"] is None else size(s["precision"] or "0")
        pieces.append(_formatted(w, _Specifier(s[0], s["kind"], s["flags"], width, precision), values.pop(0)))
    return Value(w.cast(" || ".join(pieces) or "''", STRING), STRING)


def _formatted(w: Writer, specifier: _Specifier, value: Value) -> str:
    if specifier.kind in ("t", "T"):
        value = Value(_shown(w, value, specifier.kind), STRING)
    elif value.untyped:
        return w.cast("NULL", STRING)
    elif not specifier.kind or specifier.kind not in _KINDS.get(value.kind, ""):
        raise UnsupportedError(f"FORMAT with {specifier.written} for a {value.type}")
    if value.kind == "STRING" and not specifier.width and not specifier.precision:
        return value.sql

    def body(sql: str, width: str, precision: str) -> str:
        own = replace(specifier, width=width, precision=precision)
        if value.kind == "STRING":
            result = w.let([f"left({sql}, {precision})" if precision else sql], lambda s: _padded(own, s))
        else:
            result = _number(w, own, value.at(sql))
        for size in (width, precision):
            if size and not size.isdigit():
                result = w.refuse(f"{size} < 0", "FORMAT with a negative width or precision", result)
                result = f"CASE WHEN {size} IS NOT NULL THEN {result} END"
        return result

    sizes = [specifier.width, specifier.precision]
    computed = [size for size in sizes if size and not size.isdigit()]

    def named(sql: str, *names: str) -> str:
        known = dict(zip(computed, names, strict=True))
        return body(sql, *(known.get(size, size) for size in sizes))

    return w.let([value.sql, *computed], named)


def _padded(specifier: _Specifier, sql: str) -> str:
    if not specifier.width:
        return sql
    spaces = f"repeat(' ', {specifier.width} - length({sql}))"
    return f"({sql} || {spaces})" if "-" in specifier.flags else f"({spaces} || {sql})"


def _number(w: Writer, specifier: _Specifier, value: Value) -> str:
    sql, flags, whole = value.sql, specifier.flags, value.kind == "INT64"
    zeros = "0" in flags and "-" not in flags and specifier.width and not (whole and specifier.precision)
    grouped = "'" in flags
    if ("#" in flags and specifier.kind not in "di") or (
        grouped and (zeros or specifier.kind in "oxX" or (whole and specifier.precision))
    ):
        raise UnsupportedError(f"FORMAT with {specifier.written}")
    digits = _integer(w, specifier, sql) if whole else _fraction(w, specifier, value)
    if grouped:
        backwards = "regexp_replace(reverse(regexp_replace($0, '[^0-9].*', '')), '(...)', '\\1,', 'g')"
        digits = w.fill(f"(ltrim(reverse({backwards}), ',') || regexp_replace($0, '^[0-9]*', ''))", digits)
    plus = "+" if "+" in flags else " " if " " in flags else ""

    def assembled(sign: str, body: str) -> str:
        if zeros:  # but not before inf or nan
            filling = f"repeat('0', {specifier.width} - length({sign} || {body}))"
            body = f"CASE WHEN lower({body}) IN ('inf', 'nan') THEN {body} ELSE {filling} || {body} END"
        return w.let([f"({sign} || {body})"], lambda signed: _padded(specifier, signed))

    digits = f"upper({digits})" if specifier.kind.isupper() else digits
    return w.let([f"CASE WHEN {sql} < 0 THEN '-' ELSE '{plus}' END", digits], assembled)


def _integer(w: Writer, specifier: _Specifier, sql: str) -> str:
    """Its digits, without a sign."""
    digits = f"ltrim(CAST({sql} AS VARCHAR), '-')"
    if specifier.kind in "oxX":
        if specifier.kind == "o":
            w.needs_duckdb("FORMAT with %o")
        digits = w.pick(f"printf('%{specifier.kind}', {sql})", f"to_hex({sql})")
        digits = w.refuse(f"{sql} < 0", f"FORMAT with {specifier.written} for a negative number", digits)
    if not specifier.precision:
        return digits
    return w.let(
        [f"ltrim({digits}, '0')"], lambda d: f"(repeat('0', {specifier.precision} - length({d})) || {d})"
    )


def _fraction(w: Writer, specifier: _Specifier, value: Value) -> str:
    """Its digits, in lower case and without a sign."""
    size, kind, places = f"abs({value.sql})", specifier.kind.lower(), specifier.precision or "6"
    if value.kind == "NUMERIC":
        if not places.isdigit():
            raise UnsupportedError("FORMAT of a NUMERIC with a computed precision")
        digits = f"CAST(CAST({size} AS DECIMAL(38, {min(int(places), 9)})) AS VARCHAR)"
        return f"({digits} || '{'0' * (int(places) - 9)}')"
    if w.duckdb:
        places = f"greatest({places}, 1)" if kind == "g" else places
        digits = f"printf('%.' || {places} || '{kind}', {size})"
        if kind == "f":  # beyond this, DuckDB's digits are not always exact
            digits = w.refuse(f"{size} >= 1e19", "FORMAT with %f for a number of 1e19 or more", digits)
    elif kind == "e":
        digits = f"ltrim(to_char({size}, rtrim('9.' || repeat('9', {places}), '.') || 'EEEE'))"
    elif kind == "f":  # from the float's exact digits, with a half going to the even neighbour
        digits = w.let(
            [f"CAST(to_char({size}, '9.' || repeat('9', 340) || 'EEEE') AS NUMERIC)"],
            lambda exact: (
                f"CAST(CASE WHEN mod({exact} * power(10.0, {places}), 2) = 0.5 THEN trunc({exact}, {places}) "
                f"ELSE round({exact}, {places}) END AS TEXT)"
            ),
        )
    else:
        raise UnsupportedError(f"FORMAT with {specifier.written}")
    return f"CASE WHEN {size} = 'NaN' THEN 'nan' WHEN {size} = 'inf' THEN 'inf' ELSE {digits} END"


def _shown(w: Writer, value: Value, kind: str) -> str:
    """FORMAT's %t, which is readable text, or its %T, which is a SQL literal."""

    def body(sql: str) -> str:
        own = value.at(sql)
        if value.kind == "ARRAY":
            items = w.each(sql, lambda item: _shown(w, Value(item, value.type.element), kind))
            listed = f"coalesce(array_to_string({items}, ', '), '')"
            return f"CASE WHEN {sql} IS NOT NULL THEN '[' || {listed} || ']' END"
        if value.kind == "STRUCT":
            fields = " || ', ' || ".join(_shown(w, field, kind) for field in fields_of(w, own))
            opening = "STRUCT(" if kind == "T" and not value.type.members[1:] else "("
            return f"CASE WHEN {sql} IS NOT NULL THEN '{opening}' || {fields} || ')' END"
        if value.kind in ("FLOAT64", "NUMERIC"):
            digits = f"regexp_replace({to_text(w, own)}, '^(-?[0-9]+)$', '\\1.0')"
            if value.kind == "NUMERIC":
                return to_text(w, own) if kind == "t" else f"""'NUMERIC "' || {to_text(w, own)} || '"'"""
            digits = f"CASE WHEN CAST({sql} AS VARCHAR) IN ('-0', '-0.0') THEN '-0.0' ELSE {digits} END"
            cast = f"""'CAST("' || {to_text(w, own)} || '" AS FLOAT64)'"""
            return digits if kind == "t" else f"CASE WHEN abs({sql}) < 'inf' THEN {digits} ELSE {cast} END"
        if value.kind == "BYTES":
            return _bytes(w, sql, kind)
        if value.kind not in ("STRING", "INT64", "BOOL", *MOMENTS):
            raise UnsupportedError(f"FORMAT with %{kind} for a {value.type}")
        if kind == "T" and value.kind in MOMENTS:
            return f"""'{value.kind} "' || {to_text(w, own)} || '"'"""
        return _string_literal(w, sql) if (kind, value.kind) == ("T", "STRING") else to_text(w, own)

    return f"coalesce({w.let([value.sql], body)}, 'NULL')"


def _bytes(w: Writer, sql: str, kind: str) -> str:
    def character(code: str) -> str:
        plain = f"WHEN {code} = 92 THEN '\\\\' WHEN {code} BETWEEN 32 AND 126 THEN chr({code})"
        return f"CASE {plain} ELSE '\\x' || lower({hex_pair(code)}) END"

    escaped = joined(w, w.each(codes(w, sql), character))
    if kind == "T":
        return f"'b' || {w.let([escaped], _quoted)}"
    for quote in "'\"":
        escaped = f"replace({escaped}, {text(quote)}, '\\' || {text(quote)})"
    return escaped


def _quoted(sql: str) -> str:
    """In double quotes, unless single ones save escaping."""
    single, double = text("'"), text('"')
    return (
        f"CASE WHEN strpos({sql}, {double}) > 0 AND strpos({sql}, {single}) = 0 "
        f"THEN {single} || {sql} || {single} "
        f"ELSE {double} || replace({sql}, {double}, '\\' || {double}) || {double} END"
    )


def _string_literal(w: Writer, sql: str) -> str:
    escaped = sql
    for character, escape in (("\\", r"\\"), ("\n", r"\n"), ("\r", r"\r"), ("\t", r"\t")):
        escaped = f"replace({escaped}, {text(character)}, {text(escape)})"
    control = w.matches(sql, r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
    return w.refuse(control, "FORMAT with %T for a control character", w.let([escaped], _quoted))
