"""Rows fall into buckets by their key. A bucket whose count or checksum has changed is read again."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from pipelines.core.graph import Relation
from pipelines.tools.transfer.bulk import HASH_LIMIT, Bulk

BUCKETS = 2**16
BUCKET = pa.field("pipelines_bucket", pa.int64())
HASH = pa.field("pipelines_hash", pa.int64())

SUMS = pa.schema([BUCKET, ("row_count", pa.int64()), ("checksum", pa.int64())])


@dataclass(frozen=True)
class BucketSums:
    """The count and checksum of each bucket that has rows."""

    table: pa.Table

    @classmethod
    def read(cls, bulk: Bulk, rows: str) -> "BucketSums":
        return cls.selected(bulk, cls.query(bulk, rows))

    @classmethod
    def selected(cls, bulk: Bulk, sql: str) -> "BucketSums":
        return cls(pa.Table.from_batches(bulk.read(sql, SUMS), SUMS))

    @classmethod
    def of_inventory(cls, bulk: Bulk, inventory: Relation) -> "BucketSums":
        sql = cls.query(bulk, bulk.engine.render(inventory))
        return cls(pa.Table.from_batches(bulk.read_sums(inventory, sql, SUMS), SUMS))

    @staticmethod
    def query(bulk: Bulk, rows: str) -> str:
        """`rows` is a table or subquery with each row's BUCKET and HASH."""
        bucket, row_hash, count, checksum = map(bulk.engine.quote, (BUCKET.name, HASH.name, *SUMS.names[1:]))
        return (
            f"SELECT r.{bucket} AS {bucket}, COUNT(*) AS {count}, SUM(r.{row_hash}) AS {checksum} "
            f"FROM {rows} AS r GROUP BY r.{bucket}"
        )

    @property
    def rows(self) -> int:
        return pc.sum(self.table["row_count"], min_count=0).as_py()

    @property
    def checksum(self) -> int:
        return add_up(self.table["checksum"])

    def within(self, buckets: pa.Array) -> "BucketSums":
        return BucketSums(self.table.filter(pc.is_in(self.table[BUCKET.name], buckets)))

    def differing(self, other: "BucketSums") -> pa.Array:
        """The buckets that only one side has, or whose figures are not the same on both."""
        mine, theirs = self.table, other.table
        paired = theirs.take(pc.index_in(mine[BUCKET.name], theirs[BUCKET.name]))
        equal = pc.and_(*(pc.equal(mine[name], paired[name]) for name in SUMS.names[1:]))
        same = mine[BUCKET.name].filter(equal)
        every = pa.chunked_array(mine[BUCKET.name].chunks + theirs[BUCKET.name].chunks, BUCKET.type)
        return every.filter(pc.invert(pc.is_in(every, same))).unique()


def add_up(hashes: pa.Array) -> int:
    """The sum modulo HASH_LIMIT, which is right even if Arrow's 64-bit sum wraps around."""
    return pc.sum(hashes, min_count=0).as_py() % HASH_LIMIT


def one_of(sql: str, buckets: pa.Array) -> str:
    if len(buckets) == BUCKETS:
        return "1 = 1"
    return f"{sql} IN ({', '.join(map(str, buckets.to_pylist()))})" if len(buckets) else "1 = 0"
