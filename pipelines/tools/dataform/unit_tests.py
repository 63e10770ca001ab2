"""Compares a query's rows on fixed inputs with those that a test expects."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from decimal import Decimal
from itertools import pairwise, takewhile

from pipelines.core.builder import SAMPLE_ROWS, Verdict
from pipelines.core.engine import Row
from pipelines.core.errors import PipelinesError
from pipelines.sql.effects import target_of, without_writes
from pipelines.sql.scripts import Statement, script_of, split_query, statements
from pipelines.sql.tokens import tokenize
from pipelines.tools.dataform.actions import NO_TEST_INPUT, Action
from pipelines.tools.dataform.backend import Backend

_ORDER_WORDS = ("ASC", "DESC", "NULLS", "FIRST", "LAST", ",")


def run_unit_test(backend: Backend, test: Action) -> Verdict:
    query = split_query(test.spec["testQuery"])[0]
    actual = backend.rows(query, _setup(test, query))
    expected = backend.rows(split_query(test.spec["expectedOutputQuery"])[0])
    if actual and expected and _lowered(actual[0]).keys() != _lowered(expected[0]).keys():
        message = (
            f"Expected the columns {', '.join(expected[0])}, but the query gives {', '.join(actual[0])}."
        )
        return Verdict(passed=False, message=message)
    missing, unexpected = _surplus(expected, actual), _surplus(actual, expected)
    if missing or unexpected:
        shown = max(SAMPLE_ROWS // 2, SAMPLE_ROWS - len(unexpected))
        sample = _labelled("missing", missing[:shown]) + _labelled("unexpected", unexpected[:SAMPLE_ROWS])
        message = f"Expected rows that are missing: {len(missing)}. Unexpected rows: {len(unexpected)}."
        return Verdict(False, len(missing) + len(unexpected), sample[:SAMPLE_ROWS], message)
    columns = _ordering(query, list(_lowered(actual[0]))) if actual else []
    misplaced = [
        [*_labelled(f"expected as row {index}", [wanted]), *_labelled(f"found as row {index}", [found])]
        for index, (wanted, found) in enumerate(zip(expected, actual, strict=True), 1)
        if any(_comparable(_lowered(wanted)[name]) != _comparable(_lowered(found)[name]) for name in columns)
    ]
    sample = [row for pair in misplaced[: SAMPLE_ROWS // 2] for row in pair]
    message = "The rows are right, but the query's ORDER BY gives another order." if misplaced else ""
    return Verdict(not misplaced, len(misplaced), sample, message)


def _setup(test: Action, query: str) -> str:
    """The variables, temporary functions and temporary tables that the query needs of its pre-operations."""
    script = script_of(*test.spec["preOps"])
    needed = {token.word for token in tokenize(query)}
    kept: list[str] = []
    for statement in reversed(list(statements(script))):
        if needed & _defined_by(statement):
            needed |= {token.word for token in statement}
            kept.insert(0, script[statement[0].start : statement[-1].end])
    setup = without_writes(script_of(*kept))
    if NO_TEST_INPUT in setup:
        raise PipelinesError(
            "The table's pre_operations read a table that this test has no input for. Add it."
        )
    return setup


def _defined_by(statement: Statement) -> set[str]:
    """The names that a statement gives a value or rows to."""
    words = [token.word for token in statement]
    if words[0] == "DECLARE":
        names = takewhile(lambda word: word != "DEFAULT", words)
        return {word for before, word in pairwise(names) if before in ("DECLARE", ",")}
    if words[0] == "SET":
        return set(takewhile(lambda word: word != "=", words[1:])) - {"(", ",", ")"}
    name = target_of(statement)
    return {name.word} if name and len(name.parts) == 1 else set()


def _ordering(query: str, columns: list[str]) -> list[str]:
    """The output columns whose order the query promises. Rows that tie on them may come either way."""
    tokens = tokenize(query)
    while len(tokens) > 2 and tokens[0].text == "(" and all(t.depth > tokens[0].depth for t in tokens[1:-1]):
        tokens = tokens[1:-1]
    outer = [index for index, token in enumerate(tokens) if token.depth == tokens[0].depth]
    start = next((index for index in reversed(outer) if tokens[index].word == "ORDER"), None)
    if start is None:
        return []
    end = next((index for index in outer if index > start and tokens[index].word == "LIMIT"), len(tokens))
    by_name = {str(index): name for index, name in enumerate(columns, 1)} | {name: name for name in columns}
    keys = [token.parts[-1].lower() for token in tokens[start + 2 : end] if token.word not in _ORDER_WORDS]
    return [by_name[key] for key in keys] if by_name.keys() >= set(keys) else columns


def _lowered(row: Mapping[str, object]) -> dict[str, object]:
    return {str(name).lower(): value for name, value in row.items()}


def _comparable(value: object) -> Hashable:
    """Equal for equal values: 1 is 1.0 and NaN is NaN, but TRUE is not 1."""
    if isinstance(value, Mapping):
        return frozenset((name, _comparable(item)) for name, item in _lowered(value).items())
    if isinstance(value, list | tuple):
        return tuple(map(_comparable, value))
    if isinstance(value, bool):
        return bool, value
    if isinstance(value, int | float | Decimal):
        number = Decimal(str(value))
        return (Decimal, "NaN") if number.is_nan() else number
    return bytes(value) if isinstance(value, memoryview) else value


def _surplus(rows: Sequence[Row], others: Sequence[Row]) -> list[Row]:
    left = Counter(map(_comparable, others))
    surplus = []
    for row in rows:
        left[key := _comparable(row)] -= 1
        if left[key] < 0:
            surplus.append(row)
    return surplus


def _labelled(difference: str, rows: Sequence[Row]) -> list[Row]:
    return [{"(difference)": difference, **_lowered(row)} for row in rows]
