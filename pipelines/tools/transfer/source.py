"""The reading half of a transfer."""

import re
import struct
from collections.abc import Generator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from pipelines.core.config import TransferConfig
from pipelines.core.errors import PipelinesError, suggest
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Relation
from pipelines.core.hints import Ranges
from pipelines.tools.transfer import types
from pipelines.tools.transfer.buckets import BUCKET, BUCKETS, HASH, BucketSums, add_up, one_of
from pipelines.tools.transfer.bulk import Bulk, Decimals


class NoColumnsError(PipelinesError):
    """The source is empty, on an engine that infers a table's columns from its rows."""


@dataclass
class Shape:
    """The columns and the key of the rows that are copied."""

    columns: pa.Schema
    key: list[str]

    @property
    def staged(self) -> pa.Schema:
        """The columns of the rows on their way."""
        return pa.schema([*self.columns, *((BUCKET, HASH) if self.key else ())])


class Source(Shape):
    """The source table, for the length of one read.

    The watermark is the highest cursor value that has been copied. Rows above it are read without the rest of
    their buckets. That only saves work: the checksums cover every other row, whatever the watermark is.
    """

    def __init__(
        self, bulk: Bulk, relation: Relation, config: TransferConfig, decimals: Decimals, *, native: bool
    ) -> None:
        """`decimals` are the sizes that an earlier read gave to columns, to use again."""
        self._bulk = bulk
        self._config = config
        # Without an alias, an engine may take a column that has its table's name for the whole row.
        self._table = f"{bulk.engine.render(relation)} AS pipelines_source"
        self.columns = bulk.schema_again(relation, decimals, native=native)
        if not self.columns:
            raise NoColumnsError(
                f"{config.source} is empty, so its columns are unknown. Give it a first row."
            )
        key = [self._column("key", name) for name in dict.fromkeys(config.key)]
        self.key = [field.name for field in key]
        for field in key:
            if pa.types.is_nested(field.type):
                raise PipelinesError(f"The key '{field.name}' is an array or struct. Choose plain columns.")
        for own in (BUCKET, HASH) if key else ():
            if own.name in map(str.lower, self.columns.names):
                raise bulk.refuse(own.name, "transfers use that name themselves, so rename it")
        self._cursor = self._choose_cursor(key)
        self._bucket = f"MOD({bulk.hash(key)}, {BUCKETS})" if key else ""
        self._within = ""  # the start of a condition, by which `limit_to` leaves rows out
        self.checksum = 0  # of the rows that have been read
        self._highest: pa.Scalar | None = None
        # A fingerprint of the columns, key and cursor. While it stays the same, earlier checksums apply.
        self.layout = fingerprint(
            bulk.engine.settings.type,
            [(field.name, str(field.type), str(field.metadata)) for field in self.columns],
            self.key,
            self._cursor and self._cursor.name,
        )

    @property
    def decimals(self) -> Decimals:
        """The sizes of the columns whose types were fitted to their values."""
        fitted = [field for field in self.columns if types.logical(field) == types.FITTED]
        kinds = {field.name: getattr(field.type, "value_type", field.type) for field in fitted}
        return {
            name: [kind.precision, kind.scale] for name, kind in kinds.items() if pa.types.is_decimal(kind)
        }

    def _column(self, setting: str, name: str) -> pa.Field:
        matches = [field for field in self.columns if field.name == name] or [
            field for field in self.columns if field.name.lower() == name.lower()
        ]
        if len(matches) != 1:
            hint = suggest(name, self.columns.names) or f" Its columns: {', '.join(self.columns.names)}."
            raise PipelinesError(f"The {setting} '{name}' is not a column of {self._config.source}.{hint}")
        return matches[0]

    def _choose_cursor(self, key: list[pa.Field]) -> pa.Field | None:
        kinds = [pa.types.is_integer, pa.types.is_date, pa.types.is_timestamp]
        if self._config.cursor:
            kinds += [pa.types.is_floating, pa.types.is_decimal, pa.types.is_string]
        # Without a cursor, a key column of integers, dates or timestamps serves as one.
        candidates = [self._column("cursor", self._config.cursor)] if self._config.cursor else key
        return next((field for field in candidates if any(kind(field.type) for kind in kinds)), None)

    def within(self, ranges: Ranges, bulk: Bulk) -> str:
        """A condition for the rows in `ranges`, on the engine of `bulk`."""
        return bulk.within(self._column("column", ranges.column), ranges)

    def limit_to(self, ranges: Ranges) -> None:
        """Leaves the other rows out of `count`, `sums` and `in_buckets`."""
        self._within = f"{self.within(ranges, self._bulk)} AND "

    def above(self, watermark: str | None) -> str:
        if watermark is None or self._cursor is None:
            return "1 = 0"
        return f"{self._bulk.engine.quote(self._cursor.name)} > {self._bulk.literal(self._cursor, watermark)}"

    def _up_to(self, watermark: str | None) -> str:
        return f"{self._table} WHERE {self._within}NOT COALESCE({self.above(watermark)}, FALSE)"

    def _bucket_and_hash(self) -> str:
        quote, row_hash = self._bulk.engine.quote, self._bulk.hash(list(self.columns))
        return f"{self._bucket} AS {quote(BUCKET.name)}, {row_hash} AS {quote(HASH.name)}"

    def count(self, watermark: str | None) -> int:
        return self._bulk.engine.query(f"SELECT COUNT(*) AS n FROM {self._up_to(watermark)}")[0]["n"]

    def sums(self, watermark: str | None) -> BucketSums:
        return BucketSums.read(
            self._bulk, f"(SELECT {self._bucket_and_hash()} FROM {self._up_to(watermark)})"
        )

    def in_buckets(self, buckets: pa.Array, watermark: str | None) -> str:
        """A condition for the rows that are in `buckets` or above `watermark`."""
        return f"{self._within}({self.above(watermark)} OR {one_of(self._bucket, buckets)})"

    def with_keys_of(self, where: str, limit: int) -> str:
        """A query for the rows that share a key with one that meets `where`, so that a bad key shows."""
        key, rows = self._bulk.listed(self.key), f"SELECT * FROM {self._table} WHERE"
        is_null = " OR ".join(f"{name} IS NULL" for name in map(self._bulk.engine.quote, self.key))
        # IN matches no NULL. The EXISTS spares the table another scan unless there is one.
        return (
            f"WITH pipelines_keys AS (SELECT {key} FROM {self._table} WHERE {where} LIMIT {limit}) "
            f"{rows} ({key}) IN (SELECT * FROM pipelines_keys) UNION ALL "
            f"{rows} ({is_null}) AND EXISTS (SELECT 1 FROM pipelines_keys WHERE {is_null})"
        )

    def read(
        self, where: str = "", limit: int | None = None, among: str = ""
    ) -> Generator[pa.RecordBatch, None, None]:
        """The rows that meet a condition, or every row. `among` is a query to read in place of the table."""
        selected = [self._bulk.listed(self.columns.names), *([self._bucket_and_hash()] if self.key else [])]
        rows = f"({among}) AS pipelines_source" if among else self._table
        sql = f"SELECT {', '.join(selected)} FROM {rows}"
        sql += f" WHERE {where}" * bool(where) + f" LIMIT {limit}" * bool(limit)
        for batch in self._bulk.read(sql, self.staged):
            if self.key:
                self.checksum += add_up(batch[HASH.name])
            if self._cursor and batch.num_rows:
                self._raise_highest(pc.max(batch[self._cursor.name]))
            yield batch

    def _raise_highest(self, value: pa.Scalar) -> None:
        if value.is_valid and (self._highest is None or pc.greater(value, self._highest).as_py()):
            self._highest = value

    def next_watermark(self, watermark: str | None) -> str | None:
        """The higher of `watermark` and the highest cursor value that was read."""
        if self._cursor is None or self._highest is None:
            return watermark
        if watermark is not None:
            self._raise_highest(_from_text(watermark, self._cursor.type))
        text = pa.repeat(self._highest, 1).cast(pa.string())[0].as_py()
        # An infinite time, or one outside the years 1 to 9999, has no literal that every engine reads.
        unusable = pa.types.is_temporal(self._cursor.type) and not re.match(r"(?!0000)\d{4}-", text)
        return watermark if unusable or "\0" in text else text


def _from_text(text: str, kind: pa.DataType) -> pa.Scalar:
    # pa.scalar would import pandas where that is installed, which takes longer than a small transfer.
    data = text.encode()
    offsets = pa.py_buffer(struct.pack("=ii", 0, len(data)))
    return pa.StringArray.from_buffers(1, offsets, pa.py_buffer(data)).cast(kind)[0]
