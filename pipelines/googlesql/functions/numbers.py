"""Mathematical functions."""

from decimal import Decimal
from functools import partial

from pipelines.googlesql.arithmetic import arithmetic, numeric, units
from pipelines.googlesql.casts import cast, round_float
from pipelines.googlesql.errors import UnsupportedError
from pipelines.googlesql.expressions import number
from pipelines.googlesql.functions.registry import Call, define, overloaded, scalar
from pipelines.googlesql.types import FLOAT64, INT64, INT64_MIN, NUMERIC, STRING, Value
from pipelines.googlesql.writer import Writer

_ZERO_DIVISOR = {"$1 = 0": "division by zero"}
_FINITE = "abs($0) < 'inf'"
_NAN = "CAST('NaN' AS FLOAT8)"
_MOST_DIGITS = 11  # up to here a power of ten has at most 26 significant bits

# FLOAT64 comes before NUMERIC wherever an INT64 argument gives a FLOAT64.
define("ABS", "INT64 -> INT64", "abs($0)", fails={f"$0 = {INT64_MIN}": "INT64 overflow"})
define("SIGN", "INT64 -> INT64", "sign($0)")
define("SIGN", "FLOAT64 -> FLOAT64", "CASE WHEN $0 = 'NaN' THEN $0 ELSE sign($0) END")
define("SIGN", "NUMERIC -> NUMERIC", "sign($0)")
define("ROUND", "FLOAT64 -> FLOAT64", partial(round_float, operand="$0"))
define("ROUND", "NUMERIC -> NUMERIC", "round($0)")
for _type in ("FLOAT64", "NUMERIC"):
    define("ABS", f"{_type} -> {_type}", "abs($0)")
    define("CEIL CEILING", f"{_type} -> {_type}", "ceil($0)")
    define("FLOOR", f"{_type} -> {_type}", "floor($0)")
    define("TRUNC", f"{_type} -> {_type}", "trunc($0)")

define("MOD", "INT64 INT64 -> INT64", "CASE WHEN $1 = -1 THEN 0 ELSE $0 % $1 END", fails=_ZERO_DIVISOR)
define("MOD", "NUMERIC NUMERIC -> NUMERIC", "$0 % $1", fails=_ZERO_DIVISOR)
_OVERFLOW = {f"$0 = {INT64_MIN} AND $1 = -1": "INT64 overflow"}
define("DIV", "INT64 INT64 -> INT64", "$0 // $1", "$0 / $1", fails=_ZERO_DIVISOR | _OVERFLOW)
define(
    "DIV", "NUMERIC NUMERIC -> NUMERIC", f"{units('$0')} // {units('$1')}", "div($0, $1)", fails=_ZERO_DIVISOR
)
define(
    "IEEE_DIVIDE",
    "FLOAT64 FLOAT64 -> FLOAT64",
    f"CASE WHEN $1 <> 0 THEN $0 / $1 WHEN $0 = 0 OR $0 = 'NaN' THEN {_NAN} "
    "ELSE $0 * CAST(replace(CAST($1 AS VARCHAR), '0.0', '0') || '1' AS FLOAT8) * CAST('inf' AS FLOAT8) END",
)
define("IS_NAN", "FLOAT64 -> BOOL", "$0 = 'NaN'")
define("IS_INF", "FLOAT64 -> BOOL", "abs($0) = 'inf'")
define(
    "BIT_COUNT",
    "INT64 -> INT64",
    "bit_count($0)",
    "length(replace(CAST(CAST($0 AS BIT(64)) AS TEXT), '0', ''))",
)

define("SQRT", "FLOAT64 -> FLOAT64", "sqrt($0)", fails={"$0 < 0": "the argument is negative"})
_ROOT = "round(cbrt($0))"  # the engines' root of a whole cube can be off by a bit
define(
    "CBRT", "FLOAT64 -> FLOAT64", f"CASE WHEN {_ROOT} * {_ROOT} * {_ROOT} = $0 THEN {_ROOT} ELSE cbrt($0) END"
)
define("EXP", "FLOAT64 -> FLOAT64", "exp($0)", fails={f"$0 > 709.782712893384 AND {_FINITE}": "overflow"})
_NOT_POSITIVE = {f"$0 <= 0 AND {_FINITE}": "the argument is not positive"}
for _names, _function in (("LN LOG", "ln"), ("LOG10", "log10")):
    _logarithm = f"CASE WHEN $0 < 0 THEN {_NAN} ELSE {_function}($0) END"
    define(_names, "FLOAT64 -> FLOAT64", _logarithm, fails=_NOT_POSITIVE)
    define(
        _names,
        "NUMERIC -> NUMERIC",
        f"printf('%.20f', {_function}($0))",
        f"{_function}($0)",
        {"$0 <= 0": "the argument is not positive"},
    )
define(
    "LOG",
    "FLOAT64 FLOAT64 -> FLOAT64",
    lambda w: w.refuse(
        "abs($0) = 'inf' OR abs($1) = 'inf'", "LOG with a base, of infinity,", "ln($0) / ln($1)"
    ),
    fails={"$0 <= 0 OR $1 <= 0 OR $1 = 1": "the arguments are out of range"},
)
_UNDEFINED_POWER = f"{_FINITE} AND abs($1) < 'inf' AND (($0 < 0 AND $1 <> trunc($1)) OR ($0 = 0 AND $1 < 0))"
define(
    "POW POWER",
    "FLOAT64 FLOAT64 -> FLOAT64",
    lambda w: w.guard(f"isinf(pow($0, $1)) AND {_FINITE} AND isfinite($1)", "POW: overflow", "pow($0, $1)"),
    "power($0, $1)",
    fails={_UNDEFINED_POWER: "the result is undefined"},
)


def _exact_root(w: Writer) -> str:
    """In integers: Newton's method mends a FLOAT64's estimate, and the remainder says which way to round."""
    root = "CAST(sqrt(CAST(n AS DOUBLE)) AS HUGEINT)"
    for step in ("(r + n // r) // 2", "(r + n // r) // 2", "r + CAST(n - r * r > r AS INTEGER)"):
        root = f"invoke(lambda r: {step}, {root})"
    root = f"invoke(lambda n: {root}, {units('abs($0)')} * 1000000000)"
    scaled = f"CAST({root} AS DECIMAL(38,0)) * CAST(0.000000001 AS DECIMAL(10,9))"
    return w.refuse(
        "$0 >= 1e20", "SQRT of a NUMERIC of 1e20 or more", f"CASE WHEN $0 = 0 THEN 0 ELSE {scaled} END"
    )


# A FLOAT64 has too few digits to stand in for these.
define(
    "SQRT",
    "NUMERIC -> NUMERIC",
    _exact_root,
    "sqrt(CAST($0 AS NUMERIC(60,30)))",
    {"$0 < 0": "the argument is negative"},
)
define("EXP CBRT", "NUMERIC -> NUMERIC", None)
define("POW POWER LOG", "NUMERIC NUMERIC -> NUMERIC", None)

for _name in ("SIN", "COS", "TAN"):
    define(_name, "FLOAT64 -> FLOAT64", f"CASE WHEN {_FINITE} THEN {_name}($0) ELSE {_NAN} END")
for _name in ("ASIN", "ACOS"):
    define(_name, "FLOAT64 -> FLOAT64", f"{_name}($0)", fails={"abs($0) > 1 AND $0 <> 'NaN'": "out of range"})
define("ATAN", "FLOAT64 -> FLOAT64", "atan($0)")
define("TANH", "FLOAT64 -> FLOAT64", "tanh($0)")
define("ATAN2", "FLOAT64 FLOAT64 -> FLOAT64", "atan2($0, $1)")


@scalar("SAFE_ADD SAFE_SUBTRACT SAFE_MULTIPLY SAFE_DIVIDE", takes=2)
def _safe_arithmetic(call: Call) -> Value:
    operator = {"SAFE_ADD": "+", "SAFE_SUBTRACT": "-", "SAFE_MULTIPLY": "*", "SAFE_DIVIDE": "/"}[call.name]
    return arithmetic(call.w.safely(), operator, *call.arguments)


@scalar("SAFE_NEGATE", takes=1)
def _safe_negate(call: Call) -> Value:
    return arithmetic(call.w.safely(), "*", call.value(0), number(call.w, -1))


@scalar("POW POWER")
def _power(call: Call) -> Value:
    if [value.kind for value in call.arguments] == ["NUMERIC", "INT64"] and call.arguments[1].literal == 2:
        base = call.arguments[0].sql
        return Value(call.w.let([base], lambda sql: numeric(call.w, "*", sql, sql)), NUMERIC)
    return overloaded(call)


@scalar("ROUND TRUNC")
def _round(call: Call) -> Value:
    call.takes(1, 3 if call.name == "ROUND" else 2)
    if len(call.nodes) == 1:
        return overloaded(call)
    w, value = call.w, call.value(0)
    digits = int(call.cx.required_text(call.value(1, INT64), f"A number of digits in {call.name}"))
    if call.nodes[2:]:
        mode = call.cx.required_text(call.value(2, STRING), "A rounding mode")
        if value.kind != "NUMERIC" or mode not in ("ROUND_HALF_EVEN", "ROUND_HALF_AWAY_FROM_ZERO"):
            raise UnsupportedError(f"ROUND of a {value.type} with the mode {mode}")
        if mode == "ROUND_HALF_EVEN" and -28 < digits < 9:
            half, pair = (w.cast(f"'{Decimal(size).scaleb(-digits):f}'", NUMERIC) for size in ("0.5", "2"))
            even = (
                f"CASE WHEN abs($0) % {pair} = {half} THEN trunc($0, {digits}) ELSE round($0, {digits}) END"
            )
            return Value(w.fill(w.cast(even, NUMERIC), value.sql), NUMERIC)
    if value.kind == "NUMERIC":
        return Value(w.cast(f"{call.name}({value.sql}, {max(min(digits, 9), -38)})", NUMERIC), NUMERIC)
    if value.kind not in ("INT64", "FLOAT64"):
        raise call.mismatch(value)
    if abs(digits) > _MOST_DIGITS:
        raise UnsupportedError(f"{call.name} of a FLOAT64 to more than {_MOST_DIGITS} digits")
    return Value(w.fill(_round_float(w, call.name, digits), cast(w, value, FLOAT64).sql), FLOAT64)


def _round_float(w: Writer, function: str, digits: int) -> str:
    """BigQuery scales in extended precision, so 1.115, which is stored as 1.11499..., rounds down."""
    scale = w.cast(str(10 ** abs(digits)), FLOAT64)
    whole = round_float(w, "$1") if function == "ROUND" else "trunc($1)"
    if digits <= 0:
        return f"({whole.replace('$1', f'($0 / {scale})')} * {scale})"
    # Where scaling lands exactly on a boundary, Dekker's product tells whether the true value fell short.
    high = "($0 * 134217729 - ($0 * 134217729 - $0))"
    short = f"(({high} * {scale} - $1) + ($0 - {high}) * {scale}) * sign($0) < 0"
    if function == "ROUND":
        whole = f"CASE WHEN abs($1 - trunc($1)) = 0.5 AND {short} THEN trunc($1) ELSE {whole} END"
    else:
        whole = f"CASE WHEN $1 = trunc($1) AND {short} THEN $1 - sign($1) ELSE {whole} END"
    rounded = whole.replace("$1", f"($0 * {scale})")
    return f"CASE WHEN abs($0) < {2**53} / {scale} THEN {rounded} / {scale} ELSE $0 END"
