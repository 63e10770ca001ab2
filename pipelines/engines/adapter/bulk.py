"""Reads an adapter's rows as Arrow batches, as the source of a transfer or for `diff`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from copy import copy
from decimal import Decimal
from typing import Any, NoReturn

import pyarrow as pa

from pipelines.core.engine import distinct_names
from pipelines.core.errors import EngineError
from pipelines.core.graph import Relation
from pipelines.engines.adapter.columns import Column, as_text, columns_of, row_hash
from pipelines.engines.adapter.engine import AdapterEngine
from pipelines.tools.transfer import types
from pipelines.tools.transfer.bulk import BATCH_BYTES, Bulk

_TYPES = {
    "boolean": pa.bool_(),
    "integer": pa.int64(),
    "float": pa.float64(),
    "float32": pa.float32(),
    "binary": pa.binary(),
    "date": pa.date32(),
    "instant": types.TIMESTAMP_TZ,
    "timestamp": types.TIMESTAMP,
    "time": types.TIME,
}
_SENT_AS_TEXT = ("json", "nested", "other")
_FIRST_ROWS = 100


class AdapterBulk(Bulk[AdapterEngine]):
    """Arrays, maps and structs travel as JSON, and a type that is not known as its text."""

    def __init__(self, engine: AdapterEngine) -> None:
        # Callers quote a field's name through `self.engine`, and must get its column's own spelling.
        super().__init__(copy(engine))
        self._stored: dict[str, str] = {}
        self.engine.quote = lambda identifier: (  # type: ignore[method-assign]
            engine.quote_exactly(self._stored[identifier])
            if identifier in self._stored
            else engine.quote(identifier)
        )
        self.engine._client = engine.client

    def schema(self, relation: Relation, *, native: bool = False) -> pa.Schema:
        columns = columns_of(self.engine, relation)
        if not columns:
            raise EngineError(f"{relation} does not exist, or this login may not read it.")
        names = distinct_names([self.engine.shown(column.name) for column in columns])
        self._stored |= {name: column.name for name, column in zip(names, columns, strict=True)}
        return pa.schema(map(_field, names, columns))

    def hash(self, fields: Sequence[pa.Field]) -> str:
        return row_hash(self.engine, list(map(_column, fields)))

    def text_of(self, field: pa.Field) -> str:
        return as_text(self.engine, _column(field))

    def literal(self, field: pa.Field, text: str) -> str:
        column = _column(field)
        if column.family == "text":
            return self.engine.literal(text)
        return f"CAST({self.engine.literal(text.replace('Z', '+00:00'))} AS {column.type})"

    def read(self, sql: str, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        selected = (f"{self._readable(field)} AS c{place}" for place, field in enumerate(schema))
        sql, size = f"SELECT {', '.join(selected)} FROM ({sql}) AS pipelines_read", _FIRST_ROWS
        with closing(self.engine.client.stream(sql, lambda: size)) as chunks:  # type: ignore[type-var]
            for rows in chunks:
                batch = pa.record_batch(list(map(self._array, schema, zip(*rows, strict=True))), schema)
                # As Python objects, rows take several times the room that they do in Arrow.
                fitting = BATCH_BYTES // 4 * len(rows) // (batch.nbytes or 1)
                size = max(1, min(self.engine.traits.most_rows, 4 * size, fitting))
                yield batch

    def _readable(self, field: pa.Field) -> str:
        """SQL for a column in a form that the driver returns whole."""
        if not field.metadata:  # a computed number
            return self.engine.quote(field.name)
        column = _column(field)
        if column.family in _SENT_AS_TEXT:
            return as_text(self.engine, column)
        template = self.engine.traits.as_nanoseconds.get(column.family)
        if not template and pa.types.is_temporal(field.type) and column.size > [6]:
            raise self.refuse(field.name, "the driver would round its times to microseconds")
        return (template or "{}").format(self.engine.quote_exactly(column.name))

    def _array(self, field: pa.Field, values: Sequence[Any]) -> pa.Array:
        kind = field.type
        try:
            if pa.types.is_integer(kind):
                return pa.array([None if each is None else int(each) for each in values], kind)
            if pa.types.is_decimal(kind):
                return pa.array([None if each is None else Decimal(str(each)) for each in values], kind)
            if _column(field).family in self.engine.traits.as_nanoseconds:
                if any(each and int(each) % 1000 for each in values):
                    raise self.refuse(field.name, "it holds a time that is finer than a microsecond")
                return pa.array([None if each is None else int(each) // 1000 for each in values], kind)
            is_text = any(isinstance(each, str) for each in values)  # as some drivers give dates
            return pa.array(values, pa.string()).cast(kind) if is_text else pa.array(values, kind)
        except (pa.ArrowException, ArithmeticError, TypeError, ValueError):
            raise self.refuse(field.name, f"it holds a value that does not fit the type {kind}") from None

    # It is no destination: see `Capabilities.takes_transfers`.

    def _refuse_writing(self) -> NoReturn:
        raise EngineError(f"Engine '{self.engine.name}' cannot be the destination of a transfer.")

    def column_type(self, field: pa.Field) -> str:
        self._refuse_writing()

    def load(self, staging: Relation, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        self._refuse_writing()

    def replace(self, target: Relation, staging: Relation, schema: pa.Schema, key: Sequence[str]) -> None:
        self._refuse_writing()

    def merge(
        self, target: Relation, staging: Relation, schema: pa.Schema, key: Sequence[str], gone: str | None
    ) -> None:
        self._refuse_writing()


def _field(name: str, column: Column) -> pa.Field:
    kind = _TYPES.get(column.family, pa.string())
    if column.family == "decimal":
        precision, scale = [*column.size, 0][:2] if column.size else (38, 18)
        # Some warehouses have no other type for whole numbers.
        is_integer = (precision, scale) == (38, 0) and column.type.lower().startswith("number")
        kind = pa.int64() if is_integer else types.decimal(precision, scale)
    logical = {"logical": types.JSON} if column.family in ("json", "nested") else {}
    return pa.field(
        name, kind, metadata={**logical, **{f"source_{k}": v for k, v in column._asdict().items()}}
    )


def _column(field: pa.Field) -> Column:
    return Column(*(field.metadata[f"source_{key}".encode()].decode() for key in Column._fields))
