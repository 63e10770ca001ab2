"""The writing half of a transfer."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import pyarrow as pa

from pipelines.core.engine import Row
from pipelines.core.errors import EngineError, PipelinesError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Relation
from pipelines.core.hints import Sums
from pipelines.tools.draft import Draft
from pipelines.tools.transfer import types
from pipelines.tools.transfer.buckets import BUCKET, HASH, BucketSums, one_of
from pipelines.tools.transfer.bulk import Bulk, Conflict, Published, Touched
from pipelines.tools.transfer.kept_sums import KeptSums
from pipelines.tools.transfer.seen_keys import SeenKeys
from pipelines.tools.transfer.source import Shape, Source
from pipelines.tools.transfer.state import TransferState


class Overlap(NamedTuple):
    """How many staged rows have a key that the table has already."""

    known: int = 0
    identical: int = 0  # those whose hash is unchanged
    outside: int = 0  # those that are outside the buckets, or the ranges, that were read again
    checksum: int = 0  # the sum of the known rows' earlier hashes, if it was asked for


class TableSignals(NamedTuple):
    """The signals of a destination and of its inventory."""

    table: str
    inventory: str


class Destination:
    """The table, its staging, and its inventory: each key, with the bucket and hash that the source gave it.

    The inventory comes from the same rows as the table, so it says what arrived even if the source was
    changing at the time. It also tells which keys to delete when a bucket comes back without them.
    """

    def __init__(self, bulk: Bulk, table: Relation, state_schema: str) -> None:
        self._bulk = bulk
        self.engine = bulk.engine
        self.table = table
        name = fingerprint(table)
        self._staging = self._usual_staging = Relation(state_schema, f"staging_{name}")
        self._preview = Relation(state_schema, f"preview_{name}")
        self._inventory = Relation(state_schema, f"inventory_{name}")
        self._kept = KeptSums(bulk, Relation(state_schema, f"sums_{name}"), self._inventory)
        self._kinds: dict[Relation, str] = {}
        # For `verified_signal`: a query of the written table, its result if known, and what it should give.
        self._probe: str | None = None
        self._probed: list[tuple[str, Row]] = []
        self._expected: Row = {}
        self._touched_part = Touched()  # the rows that the probe covers
        self.within = ""  # if set, a condition on the table's rows, and a merge deletes no others

    def prepare(self) -> None:
        """Drops what a killed transfer left."""
        kept = [self._kept.table] * self._bulk.keeps_sums
        self._kinds = self.engine.kinds([self.table, self._preview, self._staging, self._inventory, *kept])
        for leftover in (self._preview, self._staging):
            if leftover in self._kinds:
                self.engine.drop(leftover)

    def signal(self) -> str:
        return self.engine.signals.read(self.table)

    def inventory_signal(self) -> str:
        return self.engine.signals.read(self._inventory)

    def _checksum(self, source: Shape, select: str | None = None) -> str:
        """SQL for this engine's own count and checksum of the table, or of the rows that it should have."""
        rows, prefix = (f"({select})", "expected_") if select else (self.engine.render(self.table), "")
        where = self._touched_part.where and f" WHERE {self._touched_part.where}"
        row_hash = f"MOD({self._bulk.hash(list(source.columns))}, {2**31 - 1})"  # so the sum fits 64 bits
        totals = f"COUNT(*) AS {prefix}n, SUM({row_hash}) AS {prefix}total"
        return f"SELECT {totals} FROM {rows} AS pipelines_rows{where}"

    def verified_signal(self) -> str | None:
        """Without transactions: the signal after our write, if the rows show that nothing else wrote too."""
        assert self._probe
        signal, row = (
            self._probed.pop() if self._probed else (self.signal(), self.engine.query(self._probe)[0])
        )
        row = {**self._expected, **row}
        is_as_expected = (row["n"], row["total"]) == (row["expected_n"], row["expected_total"])
        return signal if is_as_expected and self._touched_part.is_rest_unchanged() else None

    @property
    def is_table(self) -> bool:
        return self._kinds.get(self.table) == "table"

    @property
    def has_inventory(self) -> bool:
        return self.is_table and self._inventory in self._kinds

    def has_side_effects(self) -> bool:
        return self._bulk.has_side_effects(self.table)

    def index(self, key: list[str]) -> None:
        for table in (self.table, self._inventory):
            self.engine.index(table, key)

    def sums(self, state: TransferState, *, is_large: bool) -> BucketSums | None:
        """The inventory's, if they add up to what was recorded. With kept ones, check its signal too."""

        def verified(sums: BucketSums | None) -> BucketSums | None:
            return sums if sums and (sums.rows, sums.checksum) == (state.rows, state.checksum) else None

        with suppress(EngineError):  # someone may have changed its columns
            if not (is_large and state.inventory and self._bulk.keeps_sums):
                return verified(BucketSums.of_inventory(self._bulk, self._inventory))
            if self._kept.table in self._kinds and (kept := verified(self._kept.read())):
                return kept
            self._kept.make()
            self._kinds[self._kept.table] = "table"
            return verified(self._kept.read())
        return None

    def sums_within(self, where: str, key: list[str]) -> BucketSums:
        """Those of the table's rows that meet a condition."""
        figures = ", ".join(
            f"i.{name} AS {name}" for name in map(self.engine.quote, (BUCKET.name, HASH.name))
        )
        rows = f"{self.engine.render(self._inventory)} AS i JOIN {self._keys_where(where, key)}"
        return BucketSums.read(self._bulk, f"(SELECT {figures} FROM {rows})")

    def _keys_where(self, where: str, key: list[str]) -> str:
        """What follows JOIN, to match the inventory `i` with the keys `k` of some of the table's rows."""
        keys = f"SELECT {self._bulk.listed(key)} FROM {self.engine.render(self.table)} AS t WHERE {where}"
        return (
            f"({keys}) AS k ON {' AND '.join(f'i.{name} = k.{name}' for name in map(self.engine.quote, key))}"
        )

    def create_schemas(self) -> None:
        for relation in (self.table, self._inventory):
            if relation not in self._kinds:
                self.engine.create_schema(relation.schema, relation.database)

    @contextmanager
    def staged(self, source: Shape, batches: Iterable[pa.RecordBatch], size: int) -> Iterator[None]:
        self._staging = self._bulk.staging_for(self._usual_staging, size)
        with self._dropping(self._staging):
            keys = SeenKeys(source.key if self.engine.capabilities.billed else [])
            self._bulk.load(self._staging, source.staged, map(keys.add, batches))
            if source.key and not keys.are_surely_unique():
                self._check_key(source.key)
            yield

    @contextmanager
    def previewed(self, select: str) -> Iterator[Relation]:
        with self._dropping(self._preview):
            self._bulk.preview(self._preview, select)
            yield self._preview

    @contextmanager
    def _dropping(self, relation: Relation) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if not self.engine.capabilities.transactions:
                with suppress(EngineError):  # the next transfer drops it
                    self.engine.drop(relation)
            raise
        self.engine.drop(relation)

    def _check_key(self, key: list[str]) -> None:
        names = self._bulk.listed(key)
        nulls = "".join(f" OR {self.engine.quote(name)} IS NULL" for name in key)
        for row in self.engine.query(
            f"SELECT {names} FROM {self.engine.render(self._staging)} "
            f"GROUP BY {names} HAVING COUNT(*) > 1{nulls} LIMIT 1"
        ):
            shown = ", ".join(f"{name} = {'NULL' if row[name] is None else row[name]}" for name in key)
            fault = "a NULL key" if None in row.values() else "a duplicate key"
            raise PipelinesError(
                f"The source has {fault} ({shown}), so nothing was written. "
                "Correct the source, or choose a key that is unique and never NULL."
            )

    # Replacing the whole table

    def after_replace(self, source: Shape) -> str:
        """A query for what the table will hold after `replace`."""
        return f"SELECT {self._bulk.listed(source.columns.names)} FROM {self.engine.render(self._staging)}"

    def check_types(self, source: Shape) -> None:
        if not self.is_table:
            return
        was, now = self.engine.columns(self.table), self.engine.columns(self._staging)
        changed = [
            name for name in source.columns.names if name in was and name in now and was[name] != now[name]
        ]
        if not changed:
            return
        old, new = self._bulk.schema(self.table), self._bulk.schema(self._staging)
        for name in changed:
            fitted = types.FITTED in map(types.logical, (source.columns.field(name), new.field(name)))
            if not (fitted or types.holds(new.field(name).type, old.field(name).type)):
                raise PipelinesError(
                    f"Column '{name}' would change from {was[name]} to {now[name]}, which can lose data, so "
                    "nothing was written. Restore its type in the source, or accept the change by building "
                    "this transfer with --full-refresh."
                )

    def views_in_the_way(self) -> list[Relation]:
        return self._bulk.views_in_the_way(self.table, self._staging) if self.is_table else []

    def replace(self, source: Shape) -> None:
        self._drop_unless_table()
        self._bulk.replace(self.table, self._staging, source.columns, source.key)
        self._touched_part = Touched()
        self._probe = _side_by_side(
            self._checksum(source), self._checksum(source, self.after_replace(source))
        )

    def publish(self, source: Shape, draft: Draft) -> Published:
        """Like `replace`, in a transaction and with the checks."""
        self._drop_unless_table()
        return self._bulk.publish(draft, self._staging, source.columns, source.key)

    def _drop_unless_table(self) -> None:
        if self.table in self._kinds and not self.is_table:
            self.engine.drop(self.table)

    def replace_inventory(self, source: Shape) -> str:
        """Returns its signal."""
        if self._kept.table in self._kinds:
            self.engine.drop(self._kept.table)
        if self._inventory in self._kinds and (self.engine.capabilities.transactions or not source.key):
            self.engine.drop(self._inventory)
        if not source.key:
            return ""
        with self._publishing():
            self._bulk.replace(self._inventory, self._staging, _inventory_of(source), source.key)
        return self.inventory_signal()

    # Replacing some buckets

    def overlap(self, source: Source, buckets: pa.Array, *, with_checksum: bool) -> Overlap:
        row_hash = self.engine.quote(HASH.name)
        sql = (
            f"SELECT COUNT(*) AS known, {f'SUM(i.{row_hash}) AS checksum, ' * with_checksum}"
            f"SUM(CASE WHEN i.{row_hash} = s.{row_hash} THEN 1 ELSE 0 END) AS identical, "
            f"SUM(CASE WHEN {self._was_read(source, buckets)} THEN 0 ELSE 1 END) AS outside "
            f"FROM {self._joined('JOIN', source.key)}"
        )
        if not self.engine.capabilities.transactions:
            tables = self.table, self._staging, self._inventory
            self._touched_part = self._bulk.touched(
                *tables, source.key, self._gone(source, buckets if len(buckets) else None)
            )
            sql = _side_by_side(sql, self._checksum(source, self.after_merge(source, buckets)))
            self._probe = self._checksum(source)
        row = self._expected = self.engine.query(sql)[0]
        return Overlap(*(int(row.get(name) or 0) for name in Overlap._fields))

    def signals_after(
        self, write: Callable[[], None], source: Source, emptied: pa.Array | None, before: TableSignals
    ) -> TableSignals:
        """Calls `write`, and works out the new signals from the rows that it touched, with no scan."""
        old = self._touched(source, emptied)
        if len(old) != len(before) or not all(map(Sums.fits, old, before)):
            raise Conflict(f"Something else changed the columns of {self.table} or its inventory.")
        write()
        return TableSignals(*map(Sums.replaced_in, old, before, self._touched(source, None)))

    def _touched(self, source: Source, emptied: pa.Array | None) -> list[Sums]:
        """For the table and the inventory, the sums of the rows whose keys are staged or gone."""
        where, tables = self._is_leaving(source, emptied), (self.table, self._inventory)
        return [sums for table in tables if (sums := self.engine.signals.sums(table, where))]

    def _is_leaving(self, source: Source, emptied: pa.Array | None) -> str:
        same_key = " AND ".join(f"t.{name} = l.{name}" for name in map(self.engine.quote, source.key))
        return f"EXISTS (SELECT 1 FROM ({self._leaving(source, emptied)}) AS l WHERE {same_key})"

    def _keep_sums(self, source: Source, emptied: pa.Array | None) -> None:
        if self._kept.table in self._kinds:
            self._kept.before_merge(self._staging, self._is_leaving(source, emptied))

    def _leaving(self, source: Source, emptied: pa.Array | None) -> str:
        """A query for the keys whose present rows a merge replaces or deletes."""
        staged = f"SELECT {self._bulk.listed(source.key)} FROM {self.engine.render(self._staging)}"
        return f"{staged} UNION ALL {gone}" if (gone := self._gone(source, emptied)) else staged

    def append(self, source: Source) -> None:
        self._keep_sums(source, None)
        with self._publishing():
            self._bulk.append(self.table, self._staging, source.columns, source.key)
            self._bulk.append(self._inventory, self._staging, _inventory_of(source), source.key)
        self._bulk.verify_count(self.table, self._inventory)

    def merge(self, source: Source, emptied: pa.Array | None) -> None:
        """Upserts the staged rows. In the `emptied` buckets, it also deletes the keys that staging lacks."""
        gone = self._gone(source, emptied)
        self._keep_sums(source, emptied)
        with self._publishing():
            self._bulk.merge(self.table, self._staging, source.columns, source.key, gone)
            self._bulk.merge(self._inventory, self._staging, _inventory_of(source), source.key, gone)
        self._bulk.verify_count(self.table, self._inventory)

    @contextmanager
    def _publishing(self) -> Iterator[None]:
        sums = BucketSums.query(self._bulk, self.engine.render(self._inventory))
        with self._bulk.publishing(self.table, self._inventory, sums, self._probe) as self._probed:
            yield

    def after_merge(self, source: Source, emptied: pa.Array | None) -> str:
        """A query for what the table will hold after `merge`."""
        quote, render = self.engine.quote, self.engine.render
        key, leaving = list(map(quote, source.key)), self._leaving(source, emptied)
        columns = ", ".join(f"t.{name} AS {name}" for name in map(quote, source.columns.names))
        return (
            f"{self.after_replace(source)} UNION ALL SELECT {columns} FROM {render(self.table)} AS t "
            f"LEFT JOIN ({leaving}) AS l ON {' AND '.join(f't.{name} = l.{name}' for name in key)} "
            f"WHERE l.{key[0]} IS NULL"
        )

    def _gone(self, source: Source, emptied: pa.Array | None) -> str | None:
        if emptied is None:
            return None
        bucket = self.engine.quote(BUCKET.name)
        key = ", ".join(f"i.{name} AS {name}" for name in map(self.engine.quote, source.key))
        return (
            f"SELECT {key} FROM {self._joined('LEFT JOIN', source.key)} "
            f"WHERE s.{bucket} IS NULL AND {self._was_read(source, emptied)}"
        )

    def _was_read(self, source: Source, buckets: pa.Array) -> str:
        """A condition on `_joined`, for the keys that staging would have if the source still had them."""
        in_buckets = one_of(f"i.{self.engine.quote(BUCKET.name)}", buckets)
        return in_buckets + f" AND k.{self.engine.quote(source.key[0])} IS NULL" * bool(self.within)

    def _joined(self, join: str, key: list[str]) -> str:
        same_key = " AND ".join(f"i.{name} = s.{name}" for name in map(self.engine.quote, key))
        render = self.engine.render
        rows = f"{render(self._inventory)} AS i {join} {render(self._staging)} AS s ON {same_key}"
        # It joins the rows outside the condition, as the inventory is merged after those inside have gone.
        others = self.within and self._keys_where(f"NOT COALESCE({self.within}, FALSE)", key)
        return f"{rows} LEFT JOIN {others}" if others else rows


def _side_by_side(left: str, right: str) -> str:
    """Two queries for one row each as one query, since an engine may bill for each job."""
    return f"SELECT * FROM ({left}) AS pipelines_left CROSS JOIN ({right}) AS pipelines_right"


def _inventory_of(source: Shape) -> pa.Schema:
    return pa.schema([*map(source.columns.field, source.key), BUCKET, HASH])
