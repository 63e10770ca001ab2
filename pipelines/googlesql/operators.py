"""Rules for operators and CASE."""

from sqlglot import exp

from pipelines.googlesql.arithmetic import arithmetic
from pipelines.googlesql.bytes_as_text import as_text
from pipelines.googlesql.casts import cast, coerce, supertype, unify
from pipelines.googlesql.comparisons import check_groupable, compare
from pipelines.googlesql.errors import InvalidError, UnsupportedError
from pipelines.googlesql.expressions import choose, condition, literal_number, number, rule, translate
from pipelines.googlesql.functions.arrays import concatenate
from pipelines.googlesql.functions.dates import add_interval
from pipelines.googlesql.scopes import Context
from pipelines.googlesql.syntax import describe, only, unwrap
from pipelines.googlesql.types import BOOL, DATETIME, INT64, NULL, NUMBERS, ORDERED, STRING, Value, array_of
from pipelines.googlesql.writer import can_fail, is_volatile

_ARITHMETIC: dict[type, str] = {exp.Add: "+", exp.Sub: "-", exp.Mul: "*", exp.Div: "/"}
_COMPARISONS: dict[type, str] = {
    exp.EQ: "=",
    exp.NEQ: "<>",
    exp.LT: "<",
    exp.LTE: "<=",
    exp.GT: ">",
    exp.GTE: ">=",
}
# Up to this length the value is written twice, so that the engine can see a range to join or filter on.
_LONGEST_REPEATED_IN_BETWEEN = 2000
_BITWISE = (exp.BitwiseOr, exp.BitwiseXor, exp.BitwiseAnd, exp.BitwiseLeftShift, exp.BitwiseRightShift)


def _operands(cx: Context, node: exp.Expr) -> tuple[Value, Value]:
    return translate(cx, node.this), translate(cx, node.expression)


@rule(*_ARITHMETIC)
def _arithmetic(cx: Context, node: exp.Binary) -> Value:
    operator = _ARITHMETIC[type(node)]
    first, second = node.this, node.expression
    if isinstance(first, exp.Interval) and operator == "+":
        first, second = second, first
    if isinstance(second, exp.Interval) and operator in "+-":
        moment = translate(cx, first)
        moment = cast(cx.w, moment, DATETIME) if moment.kind == "DATE" else moment
        return add_interval(cx, cx.w, moment, second, operator, f"Operator {operator}")
    return arithmetic(cx.w, operator, *_operands(cx, node))


@rule(exp.Neg)
def _negative(cx: Context, node: exp.Neg) -> Value:
    if (literal := literal_number(node)) is not None:
        return number(cx.w, literal)
    value = translate(cx, node.this)
    if value.kind not in (*NUMBERS, "BIGNUMERIC"):
        raise InvalidError(f"No matching signature for operator - for {value.type}.")
    return Value(f"(- {value.sql})", value.type)


@rule(*_BITWISE)
def _bitwise(cx: Context, node: exp.Binary) -> Value:
    w = cx.w
    operands = _operands(cx, node)
    if any(value.kind == "BYTES" for value in operands):
        raise UnsupportedError("A bitwise operator on BYTES")
    a, b = (coerce(w, value, INT64, "A bitwise operator").sql for value in operands)
    plain = ["($0 | $1)", w.pick("xor($0, $1)", "($0 # $1)"), "($0 & $1)"]
    if (index := _BITWISE.index(type(node))) < len(plain):
        return Value(w.fill(plain[index], a, b), INT64)
    shift = "<<" if isinstance(node, exp.BitwiseLeftShift) else ">>"
    shifted = f"CAST(CAST($0 AS {w.pick('BIT', 'BIT(64)')}) {shift} CAST(least($1, 64) AS INTEGER) AS BIGINT)"
    template = w.guard("$1 < 0", "Bitwise shift by negative offset", f"CASE WHEN $1 >= 0 THEN {shifted} END")
    return Value(w.fill(template, a, b), INT64)


@rule(exp.BitwiseNot)
def _complement(cx: Context, node: exp.BitwiseNot) -> Value:
    value = translate(cx, node.this)
    if value.kind == "BYTES":
        raise UnsupportedError("A bitwise operator on BYTES")
    return Value(f"(~ {coerce(cx.w, value, INT64, 'Operator ~').sql})", INT64)


@rule(exp.DPipe)
def _concatenation(cx: Context, node: exp.DPipe) -> Value:
    return concatenate(cx.w, list(_operands(cx, node)), "Operator ||")


@rule(exp.And, exp.Or)
def _connective(cx: Context, node: exp.Connector) -> Value:
    word = node.key.upper()
    # Generated conditions have thousands of terms. Only a grouping key could be a part of them.
    keyed = cx.grouping and type(node) in cx.grouping.key_nodes
    nodes = [node.this, node.expression] if keyed else list(node.flatten(unnest=False))
    terms = [condition(cx, term, word) for term in nodes]
    risky = [i for i, sql in enumerate(terms) if i and can_fail(sql) and not _may_be_join_key(nodes[i])]
    if risky:  # people rely on BigQuery stopping early, as in x <> 0 AND 1 / x > 1
        decided = "FALSE" if word == "AND" else "TRUE"
        earlier = [sql for sql in terms[: risky[-1]] if not is_volatile(sql)] or ["CAST(NULL AS BOOLEAN)"]
        whens = " ".join(f"WHEN {sql} IS {decided} THEN {decided}" for sql in earlier)
        guarded = f"CASE {whens} ELSE {f' {word} '.join(terms[i] for i in risky)} END"
        terms = [*(sql for i, sql in enumerate(terms) if i not in risky), guarded]
    return Value(f"({f' {word} '.join(terms)})", BOOL)


def _may_be_join_key(node: exp.Expr) -> bool:
    node = unwrap(node)
    return isinstance(node, exp.EQ) and all(side.find(exp.Column) for side in (node.this, node.expression))


@rule(exp.Not)
def _not(cx: Context, node: exp.Not) -> Value:
    return Value(f"(NOT {condition(cx, node.this, 'NOT')})", BOOL)


def _maybe_not(node: exp.Expr, sql: str) -> Value:
    return Value(f"(NOT {sql})" if node.args.get("negate") else sql, BOOL)


@rule(*_COMPARISONS)
def _comparison(cx: Context, node: exp.Binary) -> Value:
    return Value(compare(cx.w, _COMPARISONS[type(node)], *_operands(cx, node)), BOOL)


@rule(exp.NullSafeEQ, exp.NullSafeNEQ)
def _distinctness(cx: Context, node: exp.Binary) -> Value:
    a, b = unify(cx.w, _operands(cx, node), "IS DISTINCT FROM")
    check_groupable(a, "IS DISTINCT FROM")
    return Value(
        f"({a.sql} IS {'NOT ' if isinstance(node, exp.NullSafeEQ) else ''}DISTINCT FROM {b.sql})", BOOL
    )


@rule(exp.Is)
def _is(cx: Context, node: exp.Is) -> Value:
    if isinstance(node.expression, exp.Null):
        return _maybe_not(node, f"({translate(cx, node.this).sql} IS NULL)")
    if not isinstance(node.expression, exp.Boolean):
        raise UnsupportedError(describe(node))
    return _maybe_not(node, f"({condition(cx, node.this, 'IS')} IS {node.expression.sql()})")


@rule(exp.Between)
def _between(cx: Context, node: exp.Between) -> Value:
    only(node, "this", "low", "high")
    w = cx.w
    value, low, high = (translate(cx, node.args[key]) for key in ("this", "low", "high"))
    value = cast(w, value, supertype([value, low, high], "BETWEEN"))

    def within(sql: str, first: Value, last: Value) -> str:
        return f"({compare(w, '>=', value.at(sql), first)} AND {compare(w, '<=', value.at(sql), last)})"

    if is_volatile(value.sql) or len(value.sql) > _LONGEST_REPEATED_IN_BETWEEN:
        low, high = cast(w, low, value.type), cast(w, high, value.type)
        return Value(
            w.let([value.sql, low.sql, high.sql], lambda v, a, b: within(v, low.at(a), high.at(b))), BOOL
        )
    return Value(within(value.sql, low, high), BOOL)


@rule(exp.Like)
def _like(cx: Context, node: exp.Like) -> Value:
    only(node, "this", "expression", "negate")
    patterns, joint = [node.expression], " OR "
    if isinstance(node.expression, exp.Any | exp.All):
        listed = node.expression.this
        if isinstance(listed, exp.Unnest):
            return _like_array(cx, node)
        patterns = listed.expressions
        joint = " AND " if isinstance(node.expression, exp.All) else " OR "
    values = [translate(cx, item) for item in (node.this, *patterns)]
    if all(value.kind == "BYTES" or value.untyped for value in values):
        values = [value if value.untyped else as_text(cx.w, value) for value in values]
    value, *operands = (coerce(cx.w, item, STRING, "LIKE").sql for item in values)
    operator = "NOT LIKE" if node.args.get("negate") else "LIKE"

    def tests(subject: str, *texts: str) -> str:
        return joint.join(
            f"{subject} {operator} {sql}"
            + ("" if isinstance(item.literal, str) and "\\" not in item.literal else " ESCAPE '\\'")
            for sql, item in zip(texts, values[1:], strict=True)
        )

    return Value(
        f"({cx.w.let([value, *operands], tests) if operands[1:] else tests(value, *operands)})", BOOL
    )


def _like_array(cx: Context, node: exp.Like) -> Value:
    w, every = cx.w, isinstance(node.expression, exp.All)
    value, patterns = translate(cx, node.this), translate(cx, node.expression.this.expressions[0])
    if value.kind == "BYTES":
        raise UnsupportedError("LIKE ANY or LIKE ALL over an array of BYTES")
    operator, decided = "NOT LIKE" if node.args.get("negate") else "LIKE", "FALSE" if every else "TRUE"

    def search(subject: str, array: str) -> str:
        tests = w.each(array, lambda pattern: f"{subject} {operator} {pattern} ESCAPE '\\'")
        if not w.duckdb:
            return f"(TRUE = {'ALL' if every else 'ANY'}(coalesce({tests}, '{{}}')))"
        return w.fill(
            f"CASE WHEN list_contains($0, {decided}) THEN {decided} "
            f"WHEN list_count($0) < len($0) THEN NULL ELSE NOT {decided} END",
            tests,
        )

    operands = coerce(w, value, STRING, "LIKE"), coerce(w, patterns, array_of(STRING), "LIKE")
    return Value(w.let([operand.sql for operand in operands], search), BOOL)


@rule(exp.Case)
def _case(cx: Context, node: exp.Case) -> Value:
    w, branches = cx.w, node.args["ifs"]
    results = [translate(cx, branch.args["true"]) for branch in branches]
    results.append(translate(cx, node.args["default"]) if node.args.get("default") else NULL)
    if not node.this:
        return choose(w, [condition(cx, branch.this, "WHEN") for branch in branches], results, "CASE")
    subject, *options = unify(w, [translate(cx, n) for n in (node.this, *(b.this for b in branches))], "CASE")
    if is_volatile(subject.sql):
        raise UnsupportedError("CASE on a random value (compute it in a subquery)")
    if subject.kind == "FLOAT64":  # NaN equals nothing
        subject = subject.at(w.fill("CASE WHEN $0 <> 'NaN' THEN $0 END", subject.sql))
    if subject.kind in ORDERED:  # the engines' own equality is BigQuery's
        return choose(w, [option.sql for option in options], results, "CASE", f"{subject.sql} ")
    return choose(w, [compare(w, "=", subject, option) for option in options], results, "CASE")
