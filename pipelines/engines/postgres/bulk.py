"""Transfers from and to PostgreSQL, through COPY."""

import io
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from queue import Queue
from typing import Any

import pyarrow as pa
from pyarrow import csv

from pipelines.core.cancellation import in_thread
from pipelines.core.graph import Relation
from pipelines.engines.pgwire.text import ARROW_TYPES, SESSION_SETTINGS, PostgresText
from pipelines.engines.postgres.transfer_writes import PostgresWrites
from pipelines.tools.transfer import types
from pipelines.tools.transfer.bulk import BATCH_BYTES, HASH_LIMIT, Decimals, Written, in_tables

_SAME = {**ARROW_TYPES, "text": pa.string()}
_SQL_TYPES = {pa.int8(): "smallint", **{arrow: name for name, arrow in _SAME.items()}}
_LOGICAL = {"json": types.JSON, "jsonb": types.JSON, "uuid": types.UUID}
_LOGICAL_TYPES = {types.JSON: "jsonb", types.UUID: "uuid"}

# Each column's type, with domains followed down to what they are made of.
_COLUMNS = """
WITH RECURSIVE columns AS (
  SELECT attnum, attname, atttypid AS type, atttypmod AS modifier FROM pg_attribute
  WHERE attrelid = %(table)s::regclass AND attnum > 0 AND NOT attisdropped
  UNION ALL
  SELECT attnum, attname, typbasetype, typtypmod FROM columns JOIN pg_type ON oid = type WHERE typtype = 'd')
SELECT attname, format_type(type, modifier) AS type, typnamespace = 'pg_catalog'::regnamespace AS built_in
FROM columns JOIN pg_type ON oid = type WHERE typtype <> 'd' ORDER BY attnum
"""


class PostgresBulk(PostgresWrites):
    """Moves rows as CSV, which `PostgresText` converts to and from Arrow."""

    def schema(self, relation: Relation, *, native: bool = False) -> pa.Schema:
        return self.schema_again(relation, {}, native=native)

    def schema_again(self, relation: Relation, decimals: Decimals, *, native: bool) -> pa.Schema:
        fields = []
        for column in self.engine.query(_COLUMNS, {"table": self.engine.render(relation)}):
            name, spelt = column["attname"], column["type"]
            if native and column["built_in"]:
                plain = _SAME.get(re.sub(r"\(\d+\)", "", spelt), pa.string())
                kind = pa.string() if plain == types.INTERVAL else plain
                fields.append(types.field(name, kind, native=spelt))
            elif spelt.endswith("[]"):
                item = self._field(relation, name, spelt[:-2], f"unnest({self.engine.quote(name)})", decimals)
                fitted = types.FITTED if types.logical(item) == types.FITTED else None
                fields.append(types.field(name, pa.list_(item.with_name("item")), logical=fitted))
            else:
                fields.append(self._field(relation, name, spelt, self.engine.quote(name), decimals))
        return pa.schema(fields)

    def _field(self, relation: Relation, name: str, spelt: str, values: str, decimals: Decimals) -> pa.Field:
        declared = re.fullmatch(r"numeric\((\d+),(\d+)\)", spelt)
        if declared and int(declared[2]) <= int(declared[1]) <= 38:
            return pa.field(name, pa.decimal128(int(declared[1]), int(declared[2])))
        if spelt.partition("(")[0] == "numeric":
            kind = types.decimal(*decimals[name]) if name in decimals else self._fit(relation, name, values)
            return types.field(name, kind, logical=types.FITTED)
        return types.field(
            name, _SAME.get(re.sub(r"\(\d+\)", "", spelt), pa.string()), logical=_LOGICAL.get(spelt)
        )

    def _fit(self, relation: Relation, name: str, values: str) -> pa.DataType:
        """A decimal for a `numeric` with no useful bounds. It has room to spare, so it seldom changes."""
        [found] = self.engine.query(
            "SELECT coalesce(max(min_scale(x)), 0) AS scale, "
            "coalesce(length(trunc(max(abs(x)))::text), 0) AS whole "
            f"FROM (SELECT {values} AS x FROM {self.engine.render(relation)}) AS numbers"
        )
        for precision in (38, 76):
            for scale in (9, 20, found["scale"]):
                if found["scale"] <= scale <= precision - found["whole"]:
                    return types.decimal(precision, scale)
        raise self.refuse(name, "its values need more than 76 digits")

    def bookmark(self, relation: Relation) -> str:
        return " ".join(map(str, self.engine.signals.bookmark(relation) or ()))

    def written_since(self, relation: Relation, bookmark: str) -> Written | None:
        table_hash, _, then = bookmark.partition(" ")
        now = self.engine.signals.bookmark(relation)
        # A row's version has 32 bits, which wrap around.
        if now and now.table_hash == table_hash and now.transaction - int(then) < 2**30:
            return Written(f"age(xmin) <= age('{int(then) % 2**32}'::xid)", " ".join(map(str, now)))
        return None

    def hash(self, fields: Sequence[pa.Field]) -> str:
        row = f"ROW({self.listed(field.name for field in fields)})"
        return f"(hashtextextended({row}::text, 0) & {HASH_LIMIT - 1})"

    def read(self, sql: str, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        columns = ", ".join(
            f"array_to_json({name}::text[])" if pa.types.is_list(field.type) else name
            for field, name in zip(schema, map(self.engine.quote, schema.names), strict=True)
        )
        text = PostgresText(self.refuse)
        copy = f"COPY (SELECT {columns} FROM ({sql}) AS q) TO STDOUT (FORMAT csv)"
        with self.engine.transaction(), self.engine.session() as link, link.cursor() as cursor:
            cursor.execute("; ".join(f"SET LOCAL {name} = '{to}'" for name, to in SESSION_SETTINGS.items()))
            with closing(_copied_rows(cursor, copy)) as chunks:
                for chunk in chunks:
                    yield from text.parse(_text_table(chunk, len(schema)), schema).to_batches()

    def column_type(self, field: pa.Field) -> str:
        if len(field.name.encode()) > self.engine.capabilities.max_name_length:
            raise self.refuse(field.name, "PostgreSQL would cut its name to 63 bytes, so rename it")
        if types.native(field):
            return types.native(field)
        item, brackets = (field.type.value_field, "[]") if pa.types.is_list(field.type) else (field, "")
        if pa.types.is_decimal(item.type):
            return f"numeric({item.type.precision},{item.type.scale}){brackets}"
        if item.type not in _SQL_TYPES:
            raise self.refuse(field.name, f"PostgreSQL has no type that holds {field.type}")
        return _LOGICAL_TYPES.get(types.logical(item), _SQL_TYPES[item.type]) + brackets

    def load(self, staging: Relation, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        table, text = self.engine.render(staging), PostgresText(self.refuse)
        with self.engine.transaction(), self.engine.session() as link, link.cursor() as cursor:
            cursor.execute("SET LOCAL IntervalStyle = 'postgres'")
            cursor.execute(f"CREATE UNLOGGED TABLE {table} ({self.definitions(schema)})")
            for rows in in_tables(batches):
                lines = io.BytesIO()
                csv.write_csv(text.format(rows), lines, csv.WriteOptions(include_header=False))
                lines.seek(0)
                cursor.copy_expert(f"COPY {table} FROM STDIN (FORMAT csv)", lines, size=2**20)
            cursor.execute(f"ANALYZE {table}")


class _Chunks:
    """Takes COPY's rows one at a time, and queues them in chunks that end at a row's end."""

    def __init__(self) -> None:
        self.queue: Queue[bytearray | None] = Queue(2)
        self._rows = bytearray()

    def write(self, row: bytes) -> None:
        self._rows += row
        if len(self._rows) > BATCH_BYTES // 4:
            self.flush()

    def flush(self) -> None:
        if self._rows:
            self.queue.put(self._rows)
            self._rows = bytearray()


def _copied_rows(cursor: Any, copy: str) -> Generator[bytearray, None, None]:
    """The driver runs in a thread of its own, so that the server works while earlier rows are decoded."""
    chunks = _Chunks()

    def run() -> None:
        try:
            cursor.copy_expert(copy, chunks)
            chunks.flush()
        finally:
            chunks.queue.put(None)

    copying, arriving = in_thread(run), iter(chunks.queue.get, None)
    try:
        yield from arriving
    finally:
        for _ in arriving:  # cancelling the COPY would abort the caller's transaction
            pass
    copying.result()


def _text_table(rows: bytearray, width: int) -> pa.Table:
    names = [f"c{place}" for place in range(width)]
    # The header keeps a U+FEFF at the start of the first value from being read as a byte-order mark.
    lines = ",".join(names).encode() + b"\n" + rows
    return csv.read_csv(
        pa.py_buffer(lines),
        csv.ReadOptions(block_size=len(lines) + 1, use_threads=False),
        csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
        csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
