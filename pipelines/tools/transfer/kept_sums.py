"""Keeps a large inventory's bucket sums in a table, so that a comparison need not add them up again.

The table is made by the first comparison, and follows each merge in its transaction. Whoever reads it checks
its totals against the transfer's record, so one that is missing or out of date only costs the scan.
"""

from contextlib import suppress

from pipelines.core.errors import EngineError
from pipelines.core.graph import Relation
from pipelines.tools.transfer.buckets import BUCKET, HASH, SUMS, BucketSums
from pipelines.tools.transfer.bulk import Bulk


class KeptSums:
    """The sums of one inventory, on an engine with transactions."""

    def __init__(self, bulk: Bulk, table: Relation, inventory: Relation) -> None:
        self._bulk = bulk
        self._engine = bulk.engine
        self.table = table
        self._inventory = inventory

    def read(self) -> BucketSums | None:
        names, table = self._bulk.listed(SUMS.names), self._engine.render(self.table)
        with suppress(EngineError):
            return BucketSums.selected(self._bulk, f"SELECT {names} FROM {table} WHERE row_count <> 0")
        return None

    def make(self) -> None:
        engine, table = self._engine, self._engine.render(self.table)
        with engine.transaction():
            engine.drop(self.table)
            engine.execute(f"CREATE TABLE {table} ({self._bulk.definitions(SUMS)})")
            engine.execute(
                f"INSERT INTO {table} {BucketSums.query(self._bulk, engine.render(self._inventory))}"
            )
            engine.index(self.table, [BUCKET.name])

    def before_merge(self, staging: Relation, leaving: str) -> None:
        """`leaving` is a condition on the inventory `t`, for the rows that are replaced or deleted."""
        engine, bucket, row_hash = self._engine, BUCKET.name, HASH.name
        table, staged, inventory = map(engine.render, (self.table, staging, self._inventory))
        engine.execute(
            f"INSERT INTO {table} SELECT DISTINCT {bucket}, 0, 0 FROM {staged} AS s "
            f"WHERE NOT EXISTS (SELECT 1 FROM {table} AS k WHERE k.{bucket} = s.{bucket})"
        )
        rows = (
            f"SELECT {bucket}, 1 AS n, {row_hash} AS total FROM {staged} UNION ALL "
            f"SELECT {bucket}, -1, -{row_hash} FROM {inventory} AS t WHERE {leaving}"
        )
        engine.execute(
            f"UPDATE {table} AS k SET row_count = row_count + d.n, checksum = checksum + d.total "
            f"FROM (SELECT {bucket}, SUM(n) AS n, SUM(total) AS total FROM ({rows}) AS r GROUP BY 1) AS d "
            f"WHERE k.{bucket} = d.{bucket}"
        )
