"""Finds and reads the rows of a source that the destination may lack."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import pyarrow as pa

from pipelines.core.builder import Attempt
from pipelines.core.config import TransferConfig
from pipelines.core.graph import Relation
from pipelines.core.hints import totals_in
from pipelines.tools.transfer.buckets import BUCKETS, BucketSums
from pipelines.tools.transfer.bulk import Bulk, ChangedRanges, Decimals
from pipelines.tools.transfer.checked_read import CheckedRead
from pipelines.tools.transfer.source import Source
from pipelines.tools.transfer.spool import Spool
from pipelines.tools.transfer.state import TransferState

_NO_BUCKETS = pa.nulls(0, pa.int64())
# More rows than this are left to the checksums, which skip those that were written but not changed.
_FEWEST_SELECTED, _MOST_SELECTED = 10_000, 250_000
_SELECTED_SHARE = 0.02
_MOST_BUCKETS = BUCKETS // 2  # if more differ, all are read


class Delta(NamedTuple):
    """How the rows that were read relate to those that the destination has."""

    buckets: pa.Array = _NO_BUCKETS  # those that were read whole
    # What the destination has in those buckets. If None, each row replaces the one with its key.
    before: BucketSums | None = None
    source_rows: int | None = None  # if the result would have another number of rows, some were deleted
    by_cursor: bool = False  # the source may have other rows with the same keys, which were not read
    within: str = ""  # a condition on the destination's rows, if only those were compared


class Part(NamedTuple):
    """The only rows that need be compared."""

    changed: ChangedRanges
    key: list[str]
    within: str  # a condition that selects them in the destination


class Reading(NamedTuple):
    """One read of the source, whose rows are in the spool."""

    source: Source
    delta: Delta | None  # None if they are all of its rows
    signal: str = ""  # the source's; empty if other changes were not looked for
    bookmark: str = ""


class Reader:
    """The ways to read, from the cheapest. Each gives None if it does not apply."""

    def __init__(
        self,
        bulk: Bulk,
        writer: Bulk,
        config: TransferConfig,
        checked: CheckedRead,
        with_progress: Callable[[Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch]],
        is_large: Callable[[int], bool],
    ) -> None:
        self._bulk = bulk
        self._writer = writer
        self._config = config
        self._checked = checked
        self._with_progress = with_progress
        self._is_large = is_large

    def known_changes(self, spool: Spool, state: TransferState, attempt: Attempt) -> Reading | None:
        """The rows that this run wrote to the source, or else those above the watermark. It scans nothing."""
        table, changed = self._checked.source, attempt.changed_rows
        if not (changed or attempt.may_follow_cursor):
            return None
        with self._bulk.snapshot(table):
            source = self._source(table, state.decimals)
            if changed and changed.totals:
                now = self._bulk.engine.signals.sums(changed.table, changed.in_table)
                if not now or now.totals != changed.totals:  # its checks saw other rows
                    return None
            where = changed.where if changed else source.above(state.mark)
            is_read = source.layout == state.layout and self._select(spool, source, state, where)
            if is_read and changed and changed.may_leave_view:  # then the copy might have a row to delete
                engine = self._bulk.engine
                count = f"SELECT COUNT(*) AS n FROM {engine.render(changed.table)} WHERE {changed.in_table}"
                is_read = engine.query(count)[0]["n"] == spool.rows
        reading = Reading(source, Delta(by_cursor=not changed), "", state.bookmark)
        return reading if is_read and (changed or spool.rows) else None

    def written_since_bookmark(self, spool: Spool, state: TransferState) -> Reading | None:
        """The rows that the engine says were written since the last comparison. It computes no checksum."""

        def read(table: Relation) -> Reading | None:
            source = self._source(table, state.decimals)
            written = source.layout == state.layout and self._bulk.written_since(table, state.bookmark)
            if not written:
                return None
            rows = source.with_keys_of(written.where, _most_rows(state) + 1)
            if not self._select(spool, source, state, among=rows):
                return None
            signal = self._checked.signal
            return Reading(source, Delta(source_rows=totals_in(signal)[0]), signal, written.bookmark)

        has_snapshots = self._bulk.engine.capabilities.transactions
        return self._checked.run(read) if state.bookmark and has_snapshots else None

    def changed_part(self, state: TransferState, attempt: Attempt) -> Part | None:
        """The ranges that the source's engine says have changed, or else those that this run rebuilt."""
        table = self._checked.source
        changed = self._bulk.changed_ranges(table, state.bookmark) if state.bookmark else None
        if attempt.changed_ranges and not changed:
            changed = ChangedRanges(attempt.changed_ranges, state.bookmark)
        if not changed or (source := self._source(table, state.decimals)).layout != state.layout:
            return None
        return Part(changed, source.key, source.within(changed.ranges, self._writer))

    def compared_in_part(
        self, spool: Spool, state: TransferState, stored: BucketSums, watermark: str | None, part: Part
    ) -> Reading | None:
        """Like `compared`, for the rows in `part`. So are the `stored` sums."""
        changed = part.changed

        def read(table: Relation) -> Reading | None:
            source = self._source(table, state.decimals)
            source.limit_to(changed.ranges)
            buckets = self._differing(source, state, stored, watermark)
            if buckets is None:
                return None
            if len(buckets) > _MOST_BUCKETS:
                buckets = pa.array(range(BUCKETS), pa.int64())
            self._fill_buckets(spool, source, buckets, watermark)
            delta = Delta(buckets, stored.within(buckets), within=part.within)
            return Reading(source, delta, changed.signal, changed.bookmark)

        if changed.signal or self._checked.has_checks:
            reading = self._checked.run(read)
        else:  # no signal is needed, and reading one might be a scan
            with self._bulk.snapshot(self._checked.source):
                reading = read(self._checked.source)
        # A row that has moved out of the ranges meanwhile must not be taken for a deleted one.
        return reading if reading and changed.is_rest_unchanged() else None

    def compared(
        self, spool: Spool, state: TransferState | None, stored: BucketSums | None, watermark: str | None
    ) -> Reading:
        """The rows above `watermark` and those of the buckets that differ from `stored`, or else all."""
        may_be_large = self._config.key and (not state or self._is_large(state.rows))
        # It is taken before any row is read, so that a write during the read comes after it.
        bookmark = self._bulk.bookmark(self._checked.source) if may_be_large else ""

        def read(table: Relation) -> Reading:
            source = self._source(table, {})
            for field in source.columns:
                self._writer.column_type(field)  # refuses a column before any row is read
            buckets = self._differing(source, state, stored, watermark) if state and stored else None
            if stored and buckets is not None and len(buckets) <= _MOST_BUCKETS:
                self._fill_buckets(spool, source, buckets, watermark)
                return Reading(source, Delta(buckets, stored.within(buckets)), "", bookmark)
            self._fill(spool, source, "")
            return Reading(source, None, "", bookmark if self._is_large(spool.rows) else "")

        return self._checked.run(read)._replace(signal=self._checked.signal)

    def _differing(
        self, source: Source, state: TransferState, stored: BucketSums, watermark: str | None
    ) -> pa.Array | None:
        """The buckets, if they can be told."""
        if source.layout != state.layout:
            return None
        if self._config.append_only and watermark is not None and source.count(watermark) == stored.rows:
            return _NO_BUCKETS
        return stored.differing(source.sums(watermark)) if self._bulk.checksums else None

    def _fill_buckets(self, spool: Spool, source: Source, buckets: pa.Array, watermark: str | None) -> None:
        if len(buckets) or watermark is not None:
            self._fill(spool, source, source.in_buckets(buckets, watermark))
        else:
            spool.fill(source.staged, ())

    def _source(self, table: Relation, decimals: Decimals) -> Source:
        native = self._bulk.engine.settings.type == self._writer.engine.settings.type
        return Source(self._bulk, table, self._config, decimals, native=native)

    def _select(
        self, spool: Spool, source: Source, state: TransferState, where: str = "", among: str = ""
    ) -> bool:
        """Returns False if there are too many rows."""
        self._fill(spool, source, where, _most_rows(state) + 1, among)
        return spool.rows <= _most_rows(state)

    def _fill(
        self, spool: Spool, source: Source, where: str, limit: int | None = None, among: str = ""
    ) -> None:
        with closing(source.read(where, limit, among)) as batches:
            spool.fill(source.staged, self._with_progress(batches))


def _most_rows(state: TransferState) -> int:
    return min(max(_FEWEST_SELECTED, int(state.rows * _SELECTED_SHARE)), _MOST_SELECTED)
