"""Aggregate and window functions."""

from sqlglot import exp

from pipelines.googlesql.arithmetic import numeric
from pipelines.googlesql.bytes_as_text import as_text, from_hex, to_hex
from pipelines.googlesql.casts import coerce, fitted, unify
from pipelines.googlesql.comparisons import check_ordered, sort_keys
from pipelines.googlesql.errors import InvalidError, UnsupportedError
from pipelines.googlesql.expressions import shape, translate
from pipelines.googlesql.functions.aggregation import AGGREGATES, WINDOW_FUNCTIONS, Aggregate
from pipelines.googlesql.functions.registry import declare
from pipelines.googlesql.structs import make_struct
from pipelines.googlesql.types import BOOL, BYTES, FLOAT64, INT64, NUMBERS, NUMERIC, STRING, Value, array_of
from pipelines.googlesql.writer import text

_NULLS = ("IGNORE NULLS", "RESPECT NULLS")
_MOST_QUANTILES = 100_000


@declare(AGGREGATES, "COUNT", takes=1)
def _count(call: Aggregate) -> Value:
    call.allows("DISTINCT")
    return Value(
        call.compute("count", "*" if isinstance(call.nodes[0], exp.Star) else call.operand().sql), INT64
    )


@declare(AGGREGATES, "APPROX_COUNT_DISTINCT", takes=1)
def _count_distinct(call: Aggregate) -> Value:
    """The exact count, which BigQuery estimates."""
    call.allows()
    call.modifiers["DISTINCT"] = exp.Distinct()
    return _count(call)


@declare(AGGREGATES, "APPROX_QUANTILES", takes=2)
def _quantiles(call: Aggregate) -> Value:
    """The exact boundaries, which BigQuery estimates."""
    call.allows("DISTINCT", *_NULLS)
    w, value, parts = call.w, call.operand(), _whole(call, 1, 1)
    check_ordered(value, call.name)
    if call.over or int(parts) > _MOST_QUANTILES:
        raise UnsupportedError(f"{call.name} over a window, or in over {_MOST_QUANTILES:,} parts,")
    key = w.ordered(value.sql, value.type)
    where = "" if "RESPECT NULLS" in call.modifiers else f"{value.sql} IS NOT NULL"
    ranked = call.compute("array_agg", key, order=f"{key} NULLS FIRST", where=where)

    def boundary(part: str) -> str:
        return f"{ranked}[greatest({w.quotient(f'({w.length(ranked)} * {part} + {parts} - 1)', parts)}, 1)]"

    series = w.pick(f"generate_series(0, {parts})", f"ARRAY(SELECT generate_series(0, {parts}))")
    result = f"CASE WHEN {ranked} IS NOT NULL THEN {w.each(series, boundary)} END"
    if value.kind == "FLOAT64":
        result = w.refuse(f"{call.compute('max', value.sql)} = 'NaN'", f"{call.name} of NaN", result)
    return Value(result, array_of(value.type))


@declare(AGGREGATES, "APPROX_TOP_COUNT", takes=2)
def _top_count(call: Aggregate) -> Value:
    """The exact counts, which BigQuery estimates."""
    call.allows()
    w, value = call.w, call.operand()
    check_ordered(value, call.name)
    elements = f"unnest({call.compute('array_agg', value.sql)}) WITH ORDINALITY AS elements(element, place)"
    counts = (
        f"(SELECT element, count(*) AS n, min(place) AS place FROM {elements} GROUP BY element) AS counts"
    )
    pair = make_struct(w, [Value("element", value.type, "value"), Value("n", INT64, "count")])
    ranked = f"(SELECT array_agg({pair.sql} ORDER BY n DESC, place) FROM {counts})"
    return Value(f"({ranked})[1:{_whole(call, 1, 1)}]", array_of(pair.type))


@declare(AGGREGATES, "COUNTIF", takes=1)
def _countif(call: Aggregate) -> Value:
    call.allows("DISTINCT")
    return Value(call.compute("count", f"CASE WHEN {call.operand(0, BOOL).sql} THEN 1 END"), INT64)


@declare(AGGREGATES, "SUM AVG", takes=1)
def _sum(call: Aggregate) -> Value:
    call.allows("DISTINCT")
    w, value = call.w, call.operand()
    if call.name == "SUM" and value.kind == "BIGNUMERIC":
        return value.at(fitted(w, call.compute("sum", value.sql), value.type))
    if value.kind not in NUMBERS:
        raise call.mismatch(value)
    if call.name == "AVG" and value.kind == "NUMERIC":
        total, count = call.compute("sum", value.sql), w.cast(call.compute("count", value.sql), NUMERIC)
        return Value(numeric(w, "/", total, count), NUMERIC)
    if call.name == "AVG" and value.kind == "INT64":
        total, count = call.compute("sum", value.sql), call.compute("count", value.sql)
        return Value(f"({w.cast(total, FLOAT64)} / nullif({count}, 0))", FLOAT64)
    result = w.cast(call.compute(call.name, value.sql), value.type)
    if value.kind == "FLOAT64" and w.duckdb:
        largest = call.compute("max", f"abs({value.sql})")
        result = w.guard(f"isinf({result}) AND isfinite({largest})", "Floating point overflow", result)
    return Value(result, value.type)


@declare(AGGREGATES, "MIN MAX", takes=1)
def _extreme(call: Aggregate) -> Value:
    call.allows("DISTINCT")
    value = call.operand()
    check_ordered(value, call.name)
    return value.at(_extreme_of(call, call.name, value))


def _extreme_of(call: Aggregate, function: str, value: Value) -> str:
    w = call.w
    if value.kind == "BOOL":
        return call.compute("bool_and" if function == "MIN" else "bool_or", value.sql)
    if value.kind == "BYTES" and not w.duckdb:
        digits = w.ordered(f"encode({value.sql}, 'hex')", STRING)
        return f"decode({call.compute(function, digits)}, 'hex')"
    result = call.compute(function, w.ordered(value.sql, value.type))
    if value.kind == "FLOAT64" and function == "MIN":
        largest = call.compute("max", value.sql)
        return f"CASE WHEN {largest} = 'NaN' THEN {largest} ELSE {result} END"
    return result


@declare(AGGREGATES, "LOGICAL_AND LOGICAL_OR BIT_AND BIT_OR BIT_XOR", takes=1)
def _fold(call: Aggregate) -> Value:
    call.allows("DISTINCT")
    value = call.operand(0, INT64 if call.name.startswith("BIT") else BOOL)
    return value.at(call.compute(call.name.replace("LOGICAL", "BOOL"), value.sql))


@declare(AGGREGATES, "STDDEV STDDEV_SAMP STDDEV_POP VARIANCE VAR_SAMP VAR_POP COVAR_POP COVAR_SAMP CORR")
def _statistic(call: Aggregate) -> Value:
    call.takes(2 if call.name.startswith("CO") else 1)
    call.allows("DISTINCT")
    operands = [call.operand(index, FLOAT64).sql for index in range(len(call.nodes))]
    result = call.compute(call.name, *operands)
    if call.name == "CORR":  # NULL for one pair, NaN where a side does not vary
        pairs = call.compute("count", f"{operands[0]} * 0 + {operands[1]} * 0")
        both = f"{operands[0]} IS NOT NULL AND {operands[1]} IS NOT NULL"
        ranges = (
            " = ".join(call.compute(end, sql, where=both) for end in ("min", "max")) for sql in operands
        )
        result = f"CASE WHEN {pairs} < 2 THEN NULL WHEN {' OR '.join(ranges)} THEN 'NaN' ELSE {result} END"
    for index, operand in enumerate(operands):
        largest = call.compute("max", f"abs({operand})")
        # Beyond these, a FLOAT64 loses a NUMERIC's decimals, or its square overflows.
        limit = "1e13" if call.value(index).kind == "NUMERIC" else "1e150"
        result = call.w.refuse(
            f"{largest} >= {limit}", f"{call.name} of NaN, or a number over {limit},", result
        )
    return Value(result, FLOAT64)


@declare(AGGREGATES, "ANY_VALUE MAX_BY MIN_BY")
def _any_value(call: Aggregate) -> Value:
    having = call.modifiers.get("HAVING")
    call.takes(1 if call.name == "ANY_VALUE" else 2)
    call.allows("HAVING")
    w, value = call.w, call.operand()
    if having or call.nodes[1:]:
        key = call.input(translate(call.cx, having.expression)) if having else call.operand(1)
        greatest = bool(having.args.get("max")) if having else call.name == "MAX_BY"
        if call.over:
            raise UnsupportedError(f"{call.name} over a window")
        order, where = f"{sort_keys(w, key, greatest, False)}, {value.sql} IS NULL", f"{key.sql} IS NOT NULL"
    else:
        order, where = call.order(value), f"{value.sql} IS NOT NULL"
    if w.duckdb:
        return value.at(call.compute("first" if order else "any_value", value.sql, order=order, where=where))
    if value.kind == "ARRAY":
        return value.at(
            w.cast(
                f"{call.compute('array_agg', w.cast(value.sql, STRING), order=order, where=where)}[1]",
                value.type,
            )
        )
    return value.at(f"{call.compute('array_agg', value.sql, order=order, where=where)}[1]")


def _collected(call: Aggregate, value: Value, *, skip_nulls: bool) -> str:
    # The engines' DISTINCT cannot keep the rows' order, so repeats are then dropped afterwards.
    afterwards = call.position and call.modifiers.pop("DISTINCT", None)
    sql = call.w.ordered(value.sql, value.type) if "DISTINCT" in call.modifiers else value.sql
    where = f"{value.sql} IS NOT NULL" if skip_nulls else ""
    array = call.compute("array_agg", sql, order=call.order(value), where=where)
    if afterwards:
        elements = f"unnest({array}) WITH ORDINALITY AS elements(element, place)"
        firsts = f"(SELECT element, min(place) AS place FROM {elements} GROUP BY element) AS firsts"
        array = f"(SELECT array_agg(element ORDER BY place) FROM {firsts})"
    return call.limited(array)


@declare(AGGREGATES, "ARRAY_AGG", takes=1)
def _array_agg(call: Aggregate) -> Value:
    call.allows("DISTINCT", "ORDER BY", "LIMIT", *_NULLS)
    value = call.operand()
    if value.kind == "ARRAY":
        raise InvalidError("ARRAY_AGG cannot collect arrays. Wrap them in a STRUCT, or use ARRAY_CONCAT_AGG.")
    return Value(_collected(call, value, skip_nulls="IGNORE NULLS" in call.modifiers), array_of(value.type))


@declare(AGGREGATES, "ARRAY_CONCAT_AGG", takes=1)
def _array_concat_agg(call: Aggregate) -> Value:
    call.allows("ORDER BY", "LIMIT")
    call.w.needs_duckdb(call.name)
    value = call.operand()
    if value.kind != "ARRAY":
        raise call.mismatch(value)
    return value.at(f"flatten({_collected(call, value, skip_nulls=True)})")


@declare(AGGREGATES, "STRING_AGG", takes=(1, 2))
def _string_agg(call: Aggregate) -> Value:
    call.allows("DISTINCT", "ORDER BY", "LIMIT")
    w, type_ = call.w, BYTES if call.value(0).kind == "BYTES" else STRING
    value, delimiter = call.operand(0, type_), call.optional(1, type_)
    delimiter = as_text(w, delimiter) if delimiter and type_ == BYTES else delimiter
    between = call.cx.required_text(delimiter, "A delimiter in STRING_AGG") if delimiter else ","
    items = _collected(call, value, skip_nulls=True)
    if type_ == STRING:
        return Value(f"array_to_string({items}, {text(between)})", STRING)
    digits = w.each(items, lambda item: to_hex(w, item))
    return Value(
        from_hex(w, f"array_to_string({digits}, '{bytes(ord(c) % 256 for c in between).hex()}')"), BYTES
    )


@declare(AGGREGATES, "GROUPING", takes=1)
def _grouping(call: Aggregate) -> Value:
    call.allows()
    grouping = call.grouping
    key = grouping and grouping.keys.get(shape(call.cx, call.nodes[0]))
    column = grouping and (grouping.key_inputs[key.sql] if key else call.operand().sql)
    if not grouping or not column or column not in grouping.key_inputs.values():
        raise InvalidError("GROUPING needs an expression of the GROUP BY clause.")
    return Value(call.w.cast(call.compute("grouping", column), INT64), INT64)


@declare(WINDOW_FUNCTIONS, "ROW_NUMBER RANK DENSE_RANK PERCENT_RANK CUME_DIST NTILE")
def _numbering(call: Aggregate) -> Value:
    call.takes(1 if call.name == "NTILE" else 0)
    call.allows()
    type_ = FLOAT64 if call.name in ("PERCENT_RANK", "CUME_DIST") else INT64
    return Value(
        call.w.cast(call.compute(call.name, *([_whole(call, 0, 1)] if call.nodes else [])), type_), type_
    )


def _whole(call: Aggregate, index: int, least: int) -> str:
    number = int(call.cx.required_text(call.value(index, INT64), f"Argument {index + 1} of {call.name}"))
    if number < least:
        raise InvalidError(f"Argument {index + 1} of {call.name} must be at least {least}.")
    return str(min(number, 2**31 - 1))


@declare(WINDOW_FUNCTIONS, "LAG LEAD", takes=(1, 3))
def _neighbour(call: Aggregate) -> Value:
    call.allows()
    values = unify(call.w, [call.value(0), *([call.value(2)] if call.nodes[2:] else [])], call.name)
    offset = _whole(call, 1, 0) if call.nodes[1:] else "1"
    return values[0].at(call.compute(call.name, values[0].sql, offset, *(value.sql for value in values[1:])))


@declare(WINDOW_FUNCTIONS, "FIRST_VALUE LAST_VALUE NTH_VALUE")
def _frame_value(call: Aggregate) -> Value:
    call.takes(2 if call.name == "NTH_VALUE" else 1)
    call.allows(*_NULLS)
    value, offset = call.operand(), [_whole(call, 1, 1)] if call.nodes[1:] else []
    if "IGNORE NULLS" not in call.modifiers:
        return value.at(call.compute(call.name, value.sql, *offset))
    if call.w.duckdb:
        return value.at(call.compute(call.name, f"{', '.join([value.sql, *offset])} IGNORE NULLS"))
    if value.kind == "ARRAY":
        raise UnsupportedError(f"{call.name} of an ARRAY with IGNORE NULLS")
    present = call.compute("array_agg", value.sql, where=f"{value.sql} IS NOT NULL")
    index = {"FIRST_VALUE": "1", "LAST_VALUE": f"cardinality({present})"}.get(call.name) or offset[0]
    return value.at(f"{present}[{index}]")


@declare(WINDOW_FUNCTIONS, "PERCENTILE_CONT PERCENTILE_DISC", takes=2)
def _percentile(call: Aggregate) -> Value:
    call.allows("IGNORE NULLS")
    call.w.needs_duckdb(call.name)
    w, value = call.w, call.operand()
    fraction = float(call.cx.required_text(call.value(1), f"A percentile in {call.name}"))
    if not 0 <= fraction <= 1 or "ORDER BY" in call.over:
        raise InvalidError(f"{call.name} needs a percentile from 0 to 1, over a window with no ORDER BY.")
    check_ordered(value, call.name)
    if call.name == "PERCENTILE_CONT":
        if value.kind == "NUMERIC":
            if fraction != 0.5:
                raise UnsupportedError("PERCENTILE_CONT of a NUMERIC, other than the median,")
            low, high = (call.compute("quantile_disc", sign + value.sql, "0.5") for sign in ("", "-"))
            return value.at(numeric(w, "/", f"({low} - {high})", w.cast("2", NUMERIC)))
        value = coerce(w, value, FLOAT64, call.name)
    result = call.compute(call.name.replace("PERCENTILE", "quantile"), value.sql, repr(fraction))
    if value.kind == "FLOAT64":
        largest = call.compute("max", f"abs({value.sql})")
        result = w.refuse(f"NOT isfinite({largest})", f"{call.name} of NaN or infinity", result)
    return value.at(result)
