"""A table's partitions: their metadata, their bounds, and those that a transfer's merge touches."""

from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

from google.cloud import bigquery

from pipelines.core.cancellation import pause
from pipelines.core.errors import EngineError
from pipelines.core.graph import Relation
from pipelines.core.hints import Ranges
from pipelines.engines.bigquery.engine import BigQueryEngine
from pipelines.engines.bigquery.table_facts import INGESTION_TIME
from pipelines.engines.bigquery.values import column_type
from pipelines.tools.transfer.bulk import Touched

_NULL, _OUT_OF_RANGE = "__NULL__", "__UNPARTITIONED__"
_FIRST_DAY, _END_DAY = datetime(1960, 1, 1), datetime(2160, 1, 1)  # other times are out of range
MOST_PARTITIONS = 500  # a longer filter is not worth its planning
_LISTING_PAUSES = (1, 4, 0)  # the seconds after each listing that lags behind the table
# For each unit: how a partition's id is written, and a span that leads from its start into the next.
_UNITS = {
    "HOUR": ("%Y%m%d%H", timedelta(hours=1)),
    "DAY": ("%Y%m%d", timedelta(days=1)),
    "MONTH": ("%Y%m", timedelta(days=31)),
    "YEAR": ("%Y", timedelta(days=366)),
}


class Stored(NamedTuple):
    """A partition's metadata. It leaves out the streaming buffer, and a delete may not move its time."""

    rows: int
    size: int
    modified: datetime


Listing = dict[str, Stored]  # by partition id


class Partitions:
    """Those of a table that is partitioned by one of its columns."""

    def __init__(
        self, engine: BigQueryEngine, relation: Relation, table: bigquery.Table, column: str
    ) -> None:
        self._engine = engine
        self._relation = relation
        self.table = table
        fields = [*table.schema, bigquery.SchemaField(INGESTION_TIME, "TIMESTAMP")]
        [self._field] = (field for field in fields if field.name.lower() == column.lower())
        self._column = engine.quote(self._field.name)

    @classmethod
    def of(cls, engine: BigQueryEngine, relation: Relation) -> "Partitions | None":
        with engine.api.errors():
            table = engine.catalog.get(relation)
        layout = table.time_partitioning or table.range_partitioning
        return cls(engine, relation, table, layout.field) if layout and layout.field else None

    def touched(
        self, staging: Relation, inventory: Relation, key: Sequence[str], gone: str | None
    ) -> set[str] | None:
        """The ids of those that the staged rows go to, and that their old versions or the gone rows are in.

        None if no short filter selects them.
        """
        render, names = self._engine.render, list(map(self._engine.quote, key))
        keys = f"SELECT {', '.join(names)} FROM {render(staging)}" + (f" UNION ALL {gone}" if gone else "")
        leaving = f"AS t JOIN ({keys}) AS l ON {' AND '.join(f't.{name} = l.{name}' for name in names)}"
        if self._column in names:  # then no row can move to another partition
            ids = self._ids(f"({keys}) AS t")
        else:
            ids = self._ids(f"{render(staging)} AS t")
            if self._engine.query(f"SELECT 1 AS found FROM {render(inventory)} {leaving} LIMIT 1"):
                ids |= self._ids(
                    f"{render(self._relation)} {leaving}"
                )  # it scans only the key and one column
        return ids if 0 < len(ids) <= MOST_PARTITIONS and _OUT_OF_RANGE not in ids else None

    def _ids(self, rows: str) -> set[str]:
        found = self._engine.query(
            f"SELECT DISTINCT {self.id_sql} AS id FROM {rows} LIMIT {MOST_PARTITIONS + 1}"
        )
        return {row["id"] for row in found}

    @property
    def id_sql(self) -> str:
        """SQL for the id of the partition that the row `t` belongs in."""
        value = f"t.{self._column}"
        if by_range := self.table.range_partitioning:
            start, end, width = by_range.range_.start, by_range.range_.end, by_range.range_.interval
            in_range = f"{value} >= {start} AND {value} < {end}"
            name = f"CAST({value} - MOD({value} - ({start}), {width}) AS STRING)"
        else:
            moment = f"CAST({value} AS TIMESTAMP)"
            in_range = f"{moment} >= TIMESTAMP '{_FIRST_DAY:%F}' AND {moment} < TIMESTAMP '{_END_DAY:%F}'"
            name = f"FORMAT_TIMESTAMP('{self._unit[0]}', {moment})"
        return (
            f"CASE WHEN {value} IS NULL THEN '{_NULL}' WHEN {in_range} THEN {name} ELSE '{_OUT_OF_RANGE}' END"
        )

    @property
    def _unit(self) -> tuple[str, timedelta]:
        return _UNITS[self.table.time_partitioning.type_]

    def condition(self, ids: Collection[str], alias: str, *, onward: bool = False) -> str:
        """Selects these partitions whole, and with `onward` all after the last. BigQuery prunes by it."""
        column, kind, ranges = f"{alias}.{self._column}", column_type(self._field), self.ranges(ids)
        bounds, parts = list(ranges.bounds), []
        if onward and bounds:
            bounds[-1] = bounds[-1][0], None
        for limits in bounds:
            values = [text and (text if kind == "INT64" else f"{kind} '{text}'") for text in limits]
            tests = [
                f"{column} {sign} {value}" for sign, value in zip((">=", "<"), values, strict=True) if value
            ]
            parts.append(f"({' AND '.join(tests) or f'{column} IS NOT NULL'})")
        return f"({' OR '.join(parts + [f'{column} IS NULL'] * ranges.with_nulls) or 'FALSE'})"

    def ranges(self, ids: Collection[str]) -> Ranges:
        """Those of these partitions, in order. Neighbours share one."""
        by_range = self.table.range_partitioning
        first, end = (by_range.range_.start, by_range.range_.end) if by_range else (_FIRST_DAY, _END_DAY)
        spans = sorted(self.span(each) for each in ids if each not in (_NULL, _OUT_OF_RANGE))
        if _OUT_OF_RANGE in ids:
            spans = [(None, first), *spans, (end, None)]
        bounds: list[tuple[str | None, str | None]] = []
        for low, high in (map(self._text, span) for span in spans):
            bounds.append((bounds.pop()[0] if bounds and bounds[-1][1] == low else low, high))
        return Ranges(self._field.name, bounds, _NULL in ids)

    def span(self, partition: str) -> tuple[Any, Any]:
        """A partition's first number or time, and the next one's."""
        if by_range := self.table.range_partitioning:
            return int(partition), min(int(partition) + by_range.range_.interval, by_range.range_.end)
        form, span = self._unit
        start = datetime.strptime(partition, form)
        return start, datetime.strptime((start + span).strftime(form), form)

    def _text(self, value: int | datetime | None) -> str | None:
        if not isinstance(value, datetime):
            return None if value is None else str(value)
        return value.strftime({"DATE": "%F", "DATETIME": "%F %T"}.get(column_type(self._field), "%F %TZ"))

    def newest(self, ids: Collection[str]) -> set[str]:
        """The last of these that has a span, if any has."""
        return set(sorted((each for each in ids if not each.startswith("__")), key=int)[-1:])

    def watch_others(self, ids: Collection[str], alias: str) -> Touched:
        """Narrows the checks of a merge to these partitions, if the metadata can vouch for the others."""
        before = self._listing()
        return (
            Touched(self.condition(ids, alias), partial(self._are_others_unchanged, ids, before))
            if before
            else Touched()
        )

    def _are_others_unchanged(self, ids: Collection[str], before: Listing) -> bool:
        for seconds in _LISTING_PAUSES:
            after = self._listing()
            changed = {
                each for each in {*before, *(after or ())} if before.get(each) != (after or {}).get(each)
            }
            if after is not None and changed:  # a listing that shows no change has yet to see the merge
                return changed <= set(ids)
            pause(seconds)
        return False

    def _listing(self) -> Listing | None:
        """None if it cannot be read, or does not account for all of the table's rows."""
        try:
            listing, _ = self.listed()
            with self._engine.api.errors():
                now = self._engine.catalog.get(self._relation)
        except EngineError:
            return None
        is_whole = sum(each.rows for each in listing.values()) == now.num_rows and not now.streaming_buffer
        return listing if is_whole else None

    def listed(self) -> tuple[Listing, datetime | None]:
        """The partitions that have rows, and if there are any, BigQuery's time when it listed them."""
        engine, table = self._engine, self.table
        view = f"{engine.quote(table.project)}.{engine.quote(table.dataset_id)}.INFORMATION_SCHEMA.PARTITIONS"
        rows = engine.query(
            "SELECT partition_id, SUM(total_rows) AS total, SUM(total_logical_bytes) AS size, "
            f"MAX(last_modified_time) AS modified, CURRENT_TIMESTAMP() AS listed_at FROM {view} "
            f"WHERE table_name = {engine.literal(table.table_id)} AND total_rows > 0 GROUP BY partition_id"
        )
        listing = {row["partition_id"]: Stored(row["total"], row["size"], row["modified"]) for row in rows}
        return listing, rows[0]["listed_at"] if rows else None

    def readable(self, listing: Listing, now: datetime) -> Listing:
        """Without the streaming buffer's entry, or expired partitions, which can stay listed for days."""
        lifetime = self.table.time_partitioning and self.table.time_partitioning.expiration_ms

        def is_readable(partition: str | None) -> bool:
            if not partition or partition.startswith("__"):
                return partition in (_NULL, _OUT_OF_RANGE)
            if not lifetime:
                return True
            return now - self.span(partition)[1].replace(tzinfo=UTC) < timedelta(milliseconds=lifetime)

        return {partition: stored for partition, stored in listing.items() if is_readable(partition)}
