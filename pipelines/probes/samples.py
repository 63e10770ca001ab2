"""Awkward values of each type that a transfer carries, and how to tell that they arrived."""

import json
from collections.abc import Mapping
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any

import pyarrow as pa

from pipelines.probes.probe import expect
from pipelines.tools.transfer import types

# Every engine must hold these.
EVERYWHERE = {
    "flag": pa.array([True, False]),
    "extremes": pa.array([-(2**63), 2**63 - 1]),
    "doubles": pa.array([0.1 + 0.2, -1.7976931348623157e308]),
    "empty": pa.array(["", "NULL"]),
    "unicode": pa.array(["\ufeffé𝄞 e\u0301", 'a,"b"\'\\.\r\n\\N\t ']),
    "raw": pa.array([b"", b"\x00\xff\\"]),
    "day": pa.array([date(1, 1, 1), date(9999, 12, 31)]),
    "naive": pa.array([datetime(1969, 12, 31, 23, 59, 59, 999999), datetime(2024, 3, 10, 2, 30)]),
    "zoned": pa.array([datetime(2024, 11, 3, hour, 30, 0, 1, UTC) for hour in (5, 6)], types.TIMESTAMP_TZ),
}
# An engine may refuse these, by the name of their column.
SOMEWHERE = {
    "money": pa.array([Decimal("0.01"), Decimal("-9999999999.99")], pa.decimal128(12, 2)),
    "long_decimal": pa.array([Decimal("9" * 20 + "." + "9" * 18), Decimal("1e-18")], pa.decimal128(38, 18)),
    "not_a_number": pa.array([float("nan"), float("-inf")]),
    "nul_character": pa.array(["a\0b", "a"]),
    "clock": pa.array([time(0), time(23, 59, 59, 999999)]),
    "nanoseconds": pa.array([1, 1_700_000_000_123_456_789], pa.timestamp("ns")),
    "infinite_day": pa.array([2**31 - 1, 1 - 2**31], pa.int32()).cast(pa.date32()),
    "span": pa.array([(14, -3, 1_000), (0, 30, -(10**14))], types.INTERVAL),
    "document": pa.array(['{"a": [1, null, 12345678901234567890.5]}', "null"]),
    "words": pa.array([['a,"b\\', "NULL", ""], []]),
    "holes": pa.array([[1, None], [None]]),
    "record": pa.array([{"n": 1, "tags": ["x"]}, {"n": None, "tags": []}]),
}
# For an engine that is only a source. Some file formats refuse dates before the Gregorian calendar.
IN_PLAIN_SQL = {
    **EVERYWHERE,
    "day": pa.array([date(1900, 1, 1), date(9999, 12, 31)]),
    **{name: SOMEWHERE[name] for name in ("money", "long_decimal")},
}


def table_of(columns: Mapping[str, pa.Array]) -> pa.Table:
    """These columns after an `id`, with a last row of NULLs."""
    fields = [types.field(n, v.type, logical=types.JSON * (n == "document")) for n, v in columns.items()]
    arrays = [pa.concat_arrays([values, pa.nulls(1, values.type)]) for values in columns.values()]
    return pa.table([pa.array([1, 2, 3]), *arrays], schema=pa.schema([("id", pa.int64()), *fields]))


def expect_same(found: pa.Table, sent: pa.Table) -> None:
    expect("The columns", sorted(found.schema.names), sorted(sent.schema.names))
    for field in sent.schema:
        expect(f"Column '{field.name}'", _plain(found[field.name], field), _plain(sent[field.name], field))


def _plain(column: pa.ChunkedArray, like: pa.Field) -> list[Any]:
    """Values that compare equal across engines: an engine may widen a type, or keep an array as JSON."""
    if like.name == "document" or (pa.types.is_nested(like.type) and pa.types.is_string(column.type)):
        return [text and [json.loads(text, parse_float=Decimal)] for text in column.to_pylist()]
    if pa.types.is_nested(like.type):
        return [None if value is None else [value] for value in column.to_pylist()]
    if pa.types.is_binary(like.type) or like.type == types.INTERVAL:
        return column.to_pylist()
    return column.cast(like.type).cast(pa.string()).to_pylist()
