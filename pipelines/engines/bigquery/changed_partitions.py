"""Finds the partitions of a transfer's source that have changed, so that no other is scanned.

A bookmark has a hash of each partition's metadata. That leaves out the streaming buffer, so the rows are also
counted, and a partition that has more or fewer than its metadata says counts as changed.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial

from pipelines.core.cancellation import pause
from pipelines.core.errors import EngineError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Relation
from pipelines.core.hints import is_large
from pipelines.engines.bigquery import table_facts
from pipelines.engines.bigquery.catalog import is_system_view, is_wildcard
from pipelines.engines.bigquery.engine import BigQueryEngine
from pipelines.engines.bigquery.partitions import MOST_PARTITIONS, Listing, Partitions
from pipelines.tools.transfer.bulk import ChangedRanges

# How long after a table's last change a listing is believed, if no partition has that time or a later one:
_SECONDS_IF_CHANGED = 5  # where it shows some change, as after a delete,
_SECONDS_IF_UNCHANGED = 60  # and where it shows none, as after the edit of a description.
_TABLE = ""  # in a bookmark, the entry for the table itself


def may_still_lag(age: float | None) -> bool:
    """Given the age that comes with a listing."""
    return age is not None and age < _SECONDS_IF_UNCHANGED


class ChangedPartitions:
    """Follows one large table that is partitioned by a column."""

    def __init__(self, engine: BigQueryEngine, relation: Relation, partitions: Partitions) -> None:
        self._engine = engine
        self._relation = relation
        self._partitions = partitions
        self._table = partitions.table

    @classmethod
    def of(cls, engine: BigQueryEngine, relation: Relation) -> "ChangedPartitions | None":
        if is_wildcard(relation) or is_system_view(relation):
            return None
        if not (partitions := Partitions.of(engine, relation)):
            return None
        table, resource = partitions.table, partitions.table.to_api_repr()
        # Change data capture updates rows by their primary key before it writes to their partitions.
        has_key = (resource.get("tableConstraints") or {}).get("primaryKey")
        if (
            table.table_type != "TABLE"
            or resource.get("maxStaleness")
            or (has_key and table.streaming_buffer)
        ):
            return None
        return cls(engine, relation, partitions) if is_large(table.num_rows or 0) else None

    def bookmark(self) -> str:
        with suppress(EngineError):  # the account may have no right to list the partitions
            return _encoded(self._hashes(self._listed()[0]))
        return ""

    def since(self, bookmark: str, signal: str) -> ChangedRanges | None:
        """`signal` is the table's, from before this object was made."""
        before = dict(entry.partition(":")[::2] for entry in bookmark.split())
        listing, age = self.settled_listing()
        now = self._hashes(listing)
        if _TABLE in (changed := _differing(before, now)):
            return None
        listed = {partition: stored.rows for partition, stored in listing.items()}
        changed |= _differing(self.counted(listing, changed), listed)
        may_lag = may_still_lag(age)
        if may_lag and not changed:
            return None
        if len((ranges := self._partitions.ranges(changed)).bounds) > MOST_PARTITIONS:
            return None
        outside = sum(stored.rows for partition, stored in listing.items() if partition not in changed)
        is_rest_unchanged = partial(self._is_rest_unchanged, signal, now, changed)
        return ChangedRanges(ranges, _encoded(now), signal, outside, is_rest_unchanged, may_lag)

    def settled_listing(self) -> tuple[Listing, float | None]:
        """Like `_listed`, but waits a little if the listing may lag behind the table."""
        listing, age = self._listed()
        if age is None or age >= _SECONDS_IF_CHANGED:
            return listing, age
        pause(min(_SECONDS_IF_CHANGED - age, _SECONDS_IF_CHANGED))
        return self._listed()

    def _listed(self) -> tuple[Listing, float | None]:
        """With the seconds since the table's last change, unless the listing surely shows that."""
        listing, now = self._partitions.listed()
        if not now:
            return {}, 0
        modified: datetime = self._table.modified
        is_current = any(stored.modified >= modified for stored in listing.values())
        return self._partitions.readable(listing, now), None if is_current else (
            now - modified
        ).total_seconds()

    def _hashes(self, listing: Listing) -> dict[str, str]:
        table = self._table
        columns = table_facts.fields(table)  # with their policy tags, which can mask values
        hashes = {_TABLE: fingerprint(str(table.created), table_facts.layout(table), columns)}
        return hashes | {partition: fingerprint(str(stored))[:10] for partition, stored in listing.items()}

    def counted(self, listing: Listing, changed: set[str]) -> dict[str, int]:
        """Each partition's rows, with those that are not listed. Counting a whole table's rows is free."""
        partitions, table = self._partitions, f"{self._engine.render(self._relation)} AS t"
        if self._table.require_partition_filter:
            table = f"(SELECT * FROM {table} WHERE {table_facts.partition_filter(self._table)}) AS t"
        # Streamed rows are mostly in the newest partitions. If not, the column is read in all of them.
        is_streamed = bool(self._table.streaming_buffer)
        likely = changed | (partitions.newest(listing) if is_streamed else set())
        counted = f"SELECT {partitions.id_sql} AS id, COUNT(*) AS n FROM {table}"
        counts = {}
        if len(partitions.ranges(likely).bounds) <= MOST_PARTITIONS:
            counts = self._counts(
                f"{counted} WHERE {partitions.condition(likely, 't', onward=is_streamed)} GROUP BY 1 "
                f"UNION ALL SELECT '{_TABLE}', COUNT(*) FROM {table}"
            )
        total = counts.pop(_TABLE, None)
        counts = {each: stored.rows for each, stored in listing.items() if each not in likely} | counts
        if sum(counts.values()) != total:
            counts = self._counts(f"{counted} GROUP BY 1")
        return counts

    def _counts(self, sql: str) -> dict[str, int]:
        return {row["id"]: row["n"] for row in self._engine.query(sql)}

    def _is_rest_unchanged(self, signal: str, hashes: Mapping[str, str], changed: Collection[str]) -> bool:
        if self._engine.signals.read(self._relation) == signal:
            return True
        return _differing(hashes, self._hashes(self._listed()[0])).issubset(changed)


def _differing(before: Mapping[str, object], now: Mapping[str, object]) -> set[str]:
    return {name for name in {*before, *now} if before.get(name) != now.get(name)}


def _encoded(hashes: Mapping[str, str]) -> str:
    return " ".join(f"{name}:{value}" for name, value in sorted(hashes.items()))
