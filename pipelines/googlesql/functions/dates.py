"""Functions of dates and times. As in BigQuery, most go by their arguments' types, not their own names."""

from sqlglot import exp

from pipelines.googlesql import clock
from pipelines.googlesql.casts import cast, coerce, supertype
from pipelines.googlesql.errors import InvalidError, UnsupportedError
from pipelines.googlesql.expressions import number, translate
from pipelines.googlesql.functions.registry import Call, scalar
from pipelines.googlesql.scopes import Context
from pipelines.googlesql.syntax import describe, unwrap
from pipelines.googlesql.text_to_value import bad_date, bad_time, from_text, parse_moment
from pipelines.googlesql.types import DATE, DATETIME, INT64, MOMENTS, STRING, TIME, TIMESTAMP, Type, Value
from pipelines.googlesql.value_to_text import floor_quotient, format_moment
from pipelines.googlesql.writer import Writer

_CALENDAR_UNITS = ("DAY", *clock.WEEKDAYS, "ISOWEEK", *clock.MONTHS, "ISOYEAR")
_UNITS = {"DATE": _CALENDAR_UNITS, "TIME": tuple(clock.MICROS)}
_EPOCH = "TIMESTAMP '1970-01-01'"
_UNIX_UNITS = {"SECONDS": 10**6, "MILLIS": 10**3, "MICROS": 1}


def _names(pattern: str) -> str:
    return " ".join(pattern.format(kind) for kind in MOMENTS)


def _unit(node: exp.Expr, type_: Type, what: str, *others: str) -> str:
    """A week is named by its first day."""
    unit = (node.this.name if isinstance(node, exp.WeekStart) else node.name).upper()
    unit = "SUNDAY" if unit == "WEEK" else unit
    if unit not in (*_UNITS.get(type_.kind, (*_CALENDAR_UNITS, *clock.MICROS)), *others):
        raise InvalidError(f"{what} of a {type_} does not support the date part {describe(node)}.")
    return unit


def _zone(call: Call, index: int) -> clock.Zone:
    value = call.optional(index, STRING)
    return clock.zone_of(call.w, value, call.cx.known_text(value) if value else None)


def _moment(call: Call, index: int, own: Type, *, zoned: bool = False) -> Value:
    """`own` is the type in the function's name, which literals take."""
    value = call.value(index)
    if zoned:
        return coerce(call.cx.w, value, TIMESTAMP, f"{call.name} with a time zone")
    if value.kind == "DATE" and own in (DATETIME, TIMESTAMP):
        return cast(call.cx.w, value, DATETIME)
    if value.kind not in MOMENTS or TIME in (own, value.type):
        return coerce(call.cx.w, value, own, call.name)
    return value


@scalar(_names("CURRENT_{}"))
def _current(call: Call) -> Value:
    w, type_ = call.w, Type(call.name.removeprefix("CURRENT_"))
    call.takes(0, 0 if type_ == TIMESTAMP else 1)
    now = Value(w.pick("now()", "statement_timestamp()"), TIMESTAMP)
    return (
        now
        if type_ == TIMESTAMP
        else Value(clock.from_civil(w, clock.to_civil(w, now, _zone(call, 0)), type_), type_)
    )


@scalar("DATE TIME DATETIME")
def _construct(call: Call) -> Value:
    w, type_ = call.w, Type(call.name)
    if len(call.nodes) == (6 if type_ == DATETIME else 3):
        return _from_parts(call, type_)
    call.takes(1, 2)
    first, *others = call.arguments
    if type_ == DATETIME and others and others[0].kind == "TIME":
        return Value(f"({call.value(0, DATE).sql} + {others[0].sql})", DATETIME)
    if first.kind == "STRING" and type_ == DATE and not others:
        first = cast(w, first, TIMESTAMP)
    if others:
        civil = clock.to_civil(w, call.value(0, TIMESTAMP), _zone(call, 1))
        return Value(clock.from_civil(w, civil, type_), type_)
    if first.kind not in (*MOMENTS, "STRING") and not first.untyped:
        raise call.mismatch(first)
    return Value(cast(w, first, type_).sql, type_)


def _from_parts(call: Call, type_: Type) -> Value:
    w = call.w

    def body(*parts: str) -> str:
        date, time = parts[:3] if type_ != TIME else (), parts[-3:] if type_ != DATE else ()
        civil = f"CAST({clock.make_date(*date)} AS TIMESTAMP)" if date else _EPOCH
        wrong = [bad_date(*date)] if date else []
        if time:
            hour, minute, second = time
            civil = clock.add_micros(w, civil, f"((({hour} * 60 + {minute}) * 60 + {second}) * 1000000)")
            wrong.append(bad_time(hour, minute, second))
        checked = w.guard(
            " OR ".join(wrong), f"Input calculates to invalid {type_}", clock.from_civil(w, civil, type_)
        )
        return f"CASE WHEN {' AND '.join(f'{part} IS NOT NULL' for part in parts)} THEN {checked} END"

    return Value(w.let([call.value(index, INT64).sql for index in range(len(call.nodes))], body), type_)


@scalar("TIMESTAMP", takes=(1, 2))
def _timestamp(call: Call) -> Value:
    w, value, zoned = call.w, call.value(0), len(call.nodes) == 2
    if value.kind == "STRING":
        return Value(from_text(w, value, TIMESTAMP, _zone(call, 1) if zoned else None), TIMESTAMP)
    if value.untyped or (value.kind == "TIMESTAMP" and not zoned):
        return cast(w, value, TIMESTAMP)
    if value.kind not in ("DATE", "DATETIME"):
        raise call.mismatch(*call.arguments)
    return Value(clock.from_civil(w, clock.to_civil(w, value), TIMESTAMP, _zone(call, 1)), TIMESTAMP)


def interval(cx: Context, node: exp.Expr, what: str) -> tuple[str, str]:
    """The amount and the unit."""
    if not isinstance(node, exp.Interval) or not isinstance(node.unit, exp.Var):
        raise UnsupportedError(f"{describe(node)} as the interval of {what}")
    amount = node.this
    whole = amount.is_string and amount.name.removeprefix("-").isdigit()
    value = number(cx.w, int(amount.name)) if whole else translate(cx, amount)
    return coerce(cx.w, value, INT64, "An INTERVAL").sql, node.unit.name.upper()


def add_interval(cx: Context, w: Writer, moment: Value, node: exp.Expr, sign: str, what: str) -> Value:
    amount, unit = interval(cx, node, what)
    amount = f"({sign} {amount})"
    if moment.kind not in MOMENTS:
        raise InvalidError(f"{what} cannot add an INTERVAL to a {moment.type}.")
    civil = clock.to_civil(w, moment)
    if unit in clock.MICROS and moment.kind != "DATE":
        civil = clock.add_micros(w, civil, f"({amount} * {clock.MICROS[unit]})")
    elif moment.kind != "TIME" and (unit == "DAY" or (unit == "WEEK" and moment.kind != "TIMESTAMP")):
        civil = clock.add_days(civil, f"{amount} * 7" if unit == "WEEK" else amount)
    elif unit in clock.MONTHS and moment.kind in ("DATE", "DATETIME"):
        civil = clock.add_months(civil, f"{amount} * {clock.MONTHS[unit]}")
    else:
        raise InvalidError(f"{what} of a {moment.type} does not support the {unit} date part.")
    civil = civil if moment.kind == "TIME" else clock.in_range(w, civil, what)
    return Value(clock.from_civil(w, civil, moment.type), moment.type)


@scalar(_names("{0}_ADD {0}_SUB"), takes=2)
def _add(call: Call) -> Value:
    own, operation = call.name.split("_")
    sign = "+" if operation == "ADD" else "-"
    return add_interval(call.cx, call.w, _moment(call, 0, Type(own)), call.nodes[1], sign, call.name)


@scalar(_names("{}_DIFF"), takes=3)
def _diff(call: Call) -> Value:
    """Counts the boundaries between two moments, but whole units between two TIMESTAMPs."""
    w, own, values = call.w, Type(call.name.removesuffix("_DIFF")), [call.value(0), call.value(1)]
    type_ = supertype(values, call.name)
    if type_ == DATE and own in (DATETIME, TIMESTAMP):
        type_ = DATETIME
    elif type_.kind not in MOMENTS or (type_.naive and own == TIMESTAMP):
        type_ = own
    a, b = (clock.to_civil(w, coerce(call.cx.w, value, type_, call.name)) for value in values)
    unit = _unit(call.nodes[2], type_, call.name)
    sizes = clock.MICROS | {"DAY": clock.DAY_MICROS}
    if type_ == TIMESTAMP and unit not in sizes:
        raise InvalidError(f"{call.name} of a TIMESTAMP does not support the {unit} date part.")

    def count(civil: str) -> str:
        if unit in ("YEAR", "ISOYEAR"):
            return clock.part(unit, civil)
        if unit in clock.MONTHS:
            return w.fill(
                f"({clock.part('YEAR', '$0')} * {12 // clock.MONTHS[unit]} + {clock.part(unit, '$0')})", civil
            )
        return clock.micros(w, civil if type_ == TIMESTAMP else clock.truncate(w, civil, unit))

    size = 1 if unit in (*clock.MONTHS, "ISOYEAR") else sizes.get(unit, 7 * clock.DAY_MICROS)
    return Value(w.quotient(f"({count(a)} - {count(b)})", size), INT64)


@scalar(_names("{}_TRUNC"), takes=(2, 3))
def _trunc(call: Call) -> Value:
    w, zone = call.w, _zone(call, 2)
    value = _moment(call, 0, Type(call.name.removesuffix("_TRUNC")), zoned=len(call.nodes) == 3)
    unit = _unit(call.nodes[1], value.type, call.name)
    if unit not in clock.MICROS or zone == clock.UTC:
        start = clock.truncate(w, clock.to_civil(w, value, zone), unit)
        return Value(clock.from_civil(w, start, value.type, zone), value.type)

    def back(instant: str, civil: str) -> str:
        """Subtracts from the instant itself, so the result keeps its offset when clocks change."""
        return clock.add_micros(
            w, instant, f"({clock.micros(w, clock.truncate(w, civil, unit))} - {clock.micros(w, civil)})"
        )

    return Value(w.let([value.sql, clock.to_civil(w, value, zone)], back), TIMESTAMP)


@scalar("LAST_DAY", takes=(1, 2))
def _last_day(call: Call) -> Value:
    w, value = call.w, _moment(call, 0, DATE)
    unit = _unit(call.nodes[1], DATE, call.name) if call.nodes[1:] else "MONTH"
    if unit == "DAY" or value.kind == "TIMESTAMP":
        raise call.mismatch(value)
    start = clock.truncate(w, clock.to_civil(w, value), unit)
    if unit in clock.MONTHS:
        following = clock.add_months(start, str(clock.MONTHS[unit]))
    else:
        following = clock.truncate(w, clock.add_days(start, "380" if unit == "ISOYEAR" else "7"), unit)
    return Value(w.cast(clock.in_range(w, clock.add_days(following, "-1"), call.name), DATE), DATE)


def _elapsed(w: Writer, ends: list[Value], unit: str) -> Value:
    """A part of the INTERVAL between two DATEs, which is in days, or two TIMESTAMPs, which is in hours."""
    type_ = supertype(ends, "Operator -")
    if (type_.kind, unit) not in (("DATE", "DAY"), *(("TIMESTAMP", u) for u in ("HOUR", "MINUTE", "SECOND"))):
        raise UnsupportedError(f"EXTRACT of the {unit} from an INTERVAL between two values of {type_}")
    a, b = (clock.micros(w, clock.to_civil(w, cast(w, end, type_))) for end in ends)
    whole = w.quotient(f"({a} - {b})", clock.MICROS.get(unit, clock.DAY_MICROS))
    return Value(whole if unit in ("DAY", "HOUR") else f"({whole} % 60)", INT64)


def extract(cx: Context, node: exp.Extract) -> Value:
    w, source = cx.w, node.expression
    if isinstance(difference := unwrap(source), exp.Sub) and not isinstance(
        difference.expression, exp.Interval
    ):
        ends = [translate(cx, end) for end in (difference.this, difference.expression)]
        if all(end.kind in MOMENTS for end in ends):
            return _elapsed(w, ends, node.this.name.upper())
    zoned = isinstance(source, exp.AtTimeZone)
    call = Call(cx, w, "EXTRACT", [source.this, source.args["zone"]] if zoned else [source])
    value = call.value(0)
    if zoned or value.kind not in MOMENTS:
        value = call.value(0, TIMESTAMP)
    others = {"DATE": ("DAYOFWEEK", "DAYOFYEAR"), "TIME": ()}.get(
        value.kind, ("DAYOFWEEK", "DAYOFYEAR", *MOMENTS[:3])
    )
    unit, civil = _unit(node.this, value.type, "EXTRACT", *others), clock.to_civil(w, value, _zone(call, 1))
    if unit in MOMENTS:
        return Value(clock.from_civil(w, civil, Type(unit)), Type(unit))
    if unit in clock.WEEKDAYS:
        return Value(clock.week_number(w, civil, unit), INT64)
    within_minute = clock.part("MICROSECONDS", civil)
    special = {
        "DAYOFWEEK": f"({clock.part('DOW', civil)} + 1)",
        "SECOND": w.quotient(within_minute, 10**6),
        "MILLISECOND": w.quotient(f"({within_minute} % 1000000)", 1000),
        "MICROSECOND": f"({within_minute} % 1000000)",
    }
    return Value(
        special.get(unit) or clock.part({"DAYOFYEAR": "DOY", "ISOWEEK": "WEEK"}.get(unit, unit), civil), INT64
    )


@scalar(_names("FORMAT_{}"), takes=(2, 3))
def _format(call: Call) -> Value:
    own = Type(call.name.removeprefix("FORMAT_"))
    pattern = call.cx.required_text(call.value(0, STRING), f"A format in {call.name}")
    value = _moment(call, 1, own, zoned=len(call.nodes) == 3)
    value = cast(call.w, value, own) if own == TIMESTAMP and value.type.naive else value
    return Value(format_moment(call.w, pattern, value, _zone(call, 2), call.name), STRING)


@scalar(_names("PARSE_{}"))
def _parse(call: Call) -> Value:
    type_ = Type(call.name.removeprefix("PARSE_"))
    call.takes(2, 3 if type_ == TIMESTAMP else 2)
    pattern = call.cx.required_text(call.value(0, STRING), f"A format in {call.name}")
    return Value(
        parse_moment(call.w, pattern, call.value(1, STRING), type_, _zone(call, 2), call.name), type_
    )


@scalar("UNIX_DATE UNIX_SECONDS UNIX_MILLIS UNIX_MICROS", takes=1)
def _to_unix(call: Call) -> Value:
    w, size = call.w, _UNIX_UNITS.get(call.name.removeprefix("UNIX_"), clock.DAY_MICROS)
    micros = clock.micros(
        w, clock.to_civil(w, call.value(0, DATE if call.name == "UNIX_DATE" else TIMESTAMP))
    )
    return Value(micros if size == 1 else floor_quotient(w, micros, size), INT64)


@scalar("DATE_FROM_UNIX_DATE TIMESTAMP_SECONDS TIMESTAMP_MILLIS TIMESTAMP_MICROS", takes=1)
def _from_unix(call: Call) -> Value:
    w, size = call.w, _UNIX_UNITS.get(call.name.removeprefix("TIMESTAMP_"), clock.DAY_MICROS)
    type_ = DATE if size == clock.DAY_MICROS else TIMESTAMP
    outside = f"$0 < {-62135596800 * 10**6 // size} OR $0 >= {253402300800 * 10**6 // size}"
    moment = clock.from_civil(w, clock.add_micros(w, _EPOCH, f"($0 * {size})"), type_)
    return Value(
        w.fill(w.guard(outside, f"{call.name} is out of range", moment, "$0"), call.value(0, INT64).sql),
        type_,
    )
