"""Values as text, in BigQuery's forms."""

import re

from pipelines.googlesql import clock
from pipelines.googlesql.errors import InvalidError, UnsupportedError
from pipelines.googlesql.types import STRING, Value
from pipelines.googlesql.writer import Writer, text

FORMAT_ELEMENT = re.compile(r"%(?:E(?:\d+|\*)[A-Za-z]|[EO_^#0-][A-Za-z]|.)?|[^%]+", re.DOTALL)
SHORTHANDS = {"%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%X": "%H:%M:%S", "%R": "%H:%M", "%D": "%m/%d/%y"}
SHORTHANDS |= {"%x": "%m/%d/%y", "%h": "%b", "%c": "%a %b %e %H:%M:%S %Y", "%r": "%I:%M:%S %p"}

# The elements that DuckDB's strftime shares with BigQuery, and their patterns in PostgreSQL's to_char.
_DATE_ELEMENTS = {"%m": "MM", "%d": "DD", "%y": "YY", "%j": "DDD", "%V": "IW", "%u": "ID", "%b": "Mon"}
_DATE_ELEMENTS |= {"%B": "FMMonth", "%a": "Dy", "%A": "FMDay", "%-d": "FMDD", "%-m": "FMMM"}
_TIME_ELEMENTS = {"%H": "HH24", "%I": "HH12", "%M": "MI", "%S": "SS", "%p": "AM"}
_CHARACTERS = {"%%": "%", "%n": "\n", "%t": "\t"}
# Those of CAST ... FORMAT, longest first. A name takes the case that its element is written in.
_MODEL_NAMES = {"MONTH": "B", "MON": "b", "DAY": "A", "DY": "a"}
_MODEL_NUMBERS = {"YYYY": "%E4Y", "YY": "%y", "MM": "%m", "DDD": "%j", "DD": "%d", "HH24": "%H"}
_MODEL_NUMBERS |= {"HH12": "%I", "HH": "%I", "MI": "%M", "SS": "%S"}


def from_format_model(model: str) -> str:
    """Converts the format of CAST ... FORMAT to that of FORMAT_TIMESTAMP."""

    def element(found: re.Match[str]) -> str:
        written = found[0]
        if (letter := _MODEL_NAMES.get(written.upper())) and written[0].isupper():
            return f"%^{letter}" if written[1].isupper() else f"%{letter}"
        if written.upper() not in _MODEL_NUMBERS:
            raise UnsupportedError(f"The element {written} of FORMAT '{model}'")
        return _MODEL_NUMBERS[written.upper()]

    return re.sub("|".join([*_MODEL_NAMES, *_MODEL_NUMBERS, "[^-./,';: ]"]), element, model, flags=re.I)


def elements(pattern: str) -> list[str]:
    found = FORMAT_ELEMENT.findall(pattern)
    return [part for element in found for part in FORMAT_ELEMENT.findall(SHORTHANDS.get(element, element))]


def to_text(w: Writer, value: Value) -> str:
    """CAST(value AS STRING)."""
    sql = value.sql
    match value.kind:
        case "STRING":
            return sql
        case "BOOL" | "INT64":
            return w.cast(sql, STRING)
        case "NUMERIC" | "BIGNUMERIC":
            return w.pick(
                f"rtrim(rtrim(CAST({sql} AS VARCHAR), '0'), '.')", f"CAST(trim_scale({sql}) AS TEXT)"
            )
        case "FLOAT64":
            return _float(w, sql)
        case "BYTES":
            return w.pick(f"{'try' if w.safe else ''}(decode({sql}))", f"convert_from({sql}, 'UTF8')")
        case "DATE":
            return _strftime(w, clock.to_civil(w, value), "%Y-%m-%d", "YYYY-MM-DD")
        case "TIME" | "DATETIME" | "TIMESTAMP":
            return f"({moment(w, value, ' ')} || '{'+00' if value.kind == 'TIMESTAMP' else ''}')"
    raise InvalidError(f"Invalid cast from {value.type} to STRING.")


def moment(w: Writer, value: Value, separator: str) -> str:
    """A date or time as text, with no, three or six decimals in its seconds."""
    date = ("", "") if value.kind == "TIME" else (f"%Y-%m-%d{separator}", f'YYYY-MM-DD"{separator}"')
    full = _strftime(w, clock.to_civil(w, value), f"{date[0]}%H:%M:%S.%f", f"{date[1]}HH24:MI:SS.US")
    return f"regexp_replace({full}, '([.]000)?000$', '')"


def _strftime(w: Writer, civil: str, duckdb: str, postgres: str) -> str:
    return w.pick(f"strftime({civil}, '{duckdb}')", f"to_char({civil}, '{postgres}')")


def _float(w: Writer, sql: str) -> str:
    """15 significant digits if they give the number back, otherwise 17."""

    def digits(count: int) -> str:
        if w.duckdb:
            return f"printf('%.{count}g', $0)"
        scientific = f"ltrim(to_char($0, '9.{'9' * (count - 1)}EEEE'))"
        return (
            f"CASE WHEN abs($0) < 0.0001 OR abs($0) >= 1e{count} "
            f"THEN regexp_replace({scientific}, '[.]?0*e', 'e') "
            f"ELSE CAST(trim_scale(CAST({scientific} AS NUMERIC)) AS TEXT) END"
        )

    special = " ".join(f"WHEN $0 = '{word}' THEN '{word}'" for word in ("0", "nan", "inf", "-inf"))
    long = f"WHEN abs($0) > 1.79769313486231e308 THEN {digits(17)}"
    short = f"WHEN CAST({digits(15)} AS FLOAT8) = $0 THEN {digits(15)}"
    return w.fill(f"CASE {special} {long} {short} ELSE {digits(17)} END", sql)


def format_moment(w: Writer, pattern: str, value: Value, zone: clock.Zone, function: str) -> str:
    def body(civil: str, original: str) -> str:
        parts = []
        for element in elements(pattern):
            sql = (
                text(_CHARACTERS.get(element, element))
                if element in _CHARACTERS or element[0] != "%"
                else None
            )
            if value.kind != "TIME":
                sql = sql or _date_element(w, element, civil)
            if value.kind != "DATE":
                sql = sql or _time_element(w, element, civil)
            if value.kind == "TIMESTAMP":
                sql = sql or _zone_element(w, element, civil, original, zone)
            if not sql:
                raise UnsupportedError(f"The format element {element} in {function} of a {value.type}")
            parts.append(sql)
        return f"CASE WHEN {civil} IS NOT NULL THEN {' || '.join(parts) or text('')} END"

    return w.let([value.sql], lambda at: w.let([clock.to_civil(w, value.at(at), zone), at], body))


def _padded(number: str, width: int, filler: str = "0") -> str:
    return f"lpad(CAST({number} AS VARCHAR), {width}, '{filler}')"


def _date_element(w: Writer, element: str, civil: str) -> str | None:
    if element in _DATE_ELEMENTS:
        return _strftime(w, civil, element, _DATE_ELEMENTS[element])
    if element in ("%^a", "%^A", "%^b", "%^B"):
        return f"upper({_date_element(w, element.replace('^', ''), civil)})"
    if number := {"%Y": "YEAR", "%G": "ISOYEAR", "%Q": "QUARTER", "%w": "DOW"}.get(element):
        return w.cast(clock.part(number, civil), STRING)
    if first_day := {"%U": "SUNDAY", "%W": "MONDAY"}.get(element):
        return _padded(clock.week_number(w, civil, first_day), 2)
    return {
        "%e": _padded(clock.part("DAY", civil), 2, " "),
        "%E4Y": _padded(clock.part("YEAR", civil), 4),
        "%g": _padded(f"{clock.part('ISOYEAR', civil)} % 100", 2),
    }.get(element)


def _time_element(w: Writer, element: str, civil: str) -> str | None:
    if element in _TIME_ELEMENTS:
        return _strftime(w, civil, element, _TIME_ELEMENTS[element])
    seconds = _strftime(w, civil, "%S.%f", "SS.US")
    if decimals := re.fullmatch(r"%E([1-6])S", element):
        return f"substr({seconds}, 1, {3 + int(decimals[1])})"
    return {
        "%E*S": f"rtrim(rtrim({seconds}, '0'), '.')",
        "%k": _padded(clock.part("HOUR", civil), 2, " "),
        "%l": _padded(f"({clock.part('HOUR', civil)} + 11) % 12 + 1", 2, " "),
        "%P": f"lower({_strftime(w, civil, '%p', 'AM')})",
    }.get(element)


def _zone_element(w: Writer, element: str, civil: str, instant: str, zone: clock.Zone) -> str | None:
    if element == "%Z" and zone == clock.UTC:
        return "'UTC'"
    if element == "%s":
        return w.cast(floor_quotient(w, clock.micros(w, instant), 10**6), STRING)
    if element not in ("%z", "%Ez"):
        return None
    minutes = w.quotient(f"({clock.micros(w, civil)} - {clock.micros(w, instant)})", clock.MICROS["MINUTE"])
    hours, colon = _padded(w.quotient("abs($0)", 60), 2), ":" if element == "%Ez" else ""
    sign = "CASE WHEN $0 < 0 THEN '-' ELSE '+' END"
    return w.fill(f"({sign} || {hours} || '{colon}' || {_padded('abs($0) % 60', 2)})", minutes)


def floor_quotient(w: Writer, dividend: str, divisor: int) -> str:
    return w.fill(w.quotient(f"($0 - ($0 % {divisor} + {divisor}) % {divisor})", divisor), dividend)
