"""Finds the partitions that a transfer's merge touches, so that no other is scanned in full."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from functools import partial

from google.cloud import bigquery

from pipelines.core.cancellation import pause
from pipelines.core.errors import EngineError
from pipelines.core.graph import Relation
from pipelines.engines.bigquery.engine import BigQueryEngine
from pipelines.engines.bigquery.values import column_type
from pipelines.tools.transfer.bulk import Touched

_NULL, _OUT_OF_RANGE = "__NULL__", "__UNPARTITIONED__"
_MOST_PARTITIONS = 500  # a longer filter is not worth its planning
_LISTING_PAUSES = (1, 4, 0)  # the seconds after each listing that lags behind the table
# For each unit: how a partition's id is written, and a span that leads from its start into the next.
_UNITS = {
    "HOUR": ("%Y%m%d%H", timedelta(hours=1)),
    "DAY": ("%Y%m%d", timedelta(days=1)),
    "MONTH": ("%Y%m", timedelta(days=31)),
    "YEAR": ("%Y", timedelta(days=366)),
}

_Listing = dict[str, tuple[int, datetime]]  # each partition's row count and time of change, by its id


class Partitions:
    """Those of a table that is partitioned by one of its columns."""

    def __init__(
        self, engine: BigQueryEngine, relation: Relation, table: bigquery.Table, column: str
    ) -> None:
        self._engine = engine
        self._relation = relation
        self._table = table
        [self._field] = (field for field in table.schema if field.name.lower() == column.lower())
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
        return ids if 0 < len(ids) <= _MOST_PARTITIONS and _OUT_OF_RANGE not in ids else None

    def _ids(self, rows: str) -> set[str]:
        value = f"t.{self._column}"
        if by_range := self._table.range_partitioning:
            start, end, width = by_range.range_.start, by_range.range_.end, by_range.range_.interval
            in_range = f"{value} >= {start} AND {value} < {end}"
            name = f"CAST({value} - MOD({value} - ({start}), {width}) AS STRING)"
        else:
            moment = f"CAST({value} AS TIMESTAMP)"
            in_range = f"{moment} >= TIMESTAMP '1960-01-01' AND {moment} < TIMESTAMP '2160-01-01'"
            name = f"FORMAT_TIMESTAMP('{self._unit[0]}', {moment})"
        found = self._engine.query(
            f"SELECT DISTINCT CASE WHEN {value} IS NULL THEN '{_NULL}' WHEN {in_range} THEN {name} "
            f"ELSE '{_OUT_OF_RANGE}' END AS id FROM {rows} LIMIT {_MOST_PARTITIONS + 1}"
        )
        return {row["id"] for row in found}

    @property
    def _unit(self) -> tuple[str, timedelta]:
        return _UNITS[self._table.time_partitioning.type_]

    def condition(self, ids: Collection[str], alias: str) -> str:
        """Selects these partitions whole. BigQuery prunes by such comparisons with constants."""
        column = f"{alias}.{self._column}"
        ranges = (self._bounds(each) for each in sorted(ids) if each != _NULL)
        parts = [f"({column} >= {low} AND {column} < {high})" for low, high in ranges]
        return f"({' OR '.join(parts + [f'{column} IS NULL'] * (_NULL in ids))})"

    def _bounds(self, partition: str) -> tuple[str, str]:
        if by_range := self._table.range_partitioning:
            return partition, str(min(int(partition) + by_range.range_.interval, by_range.range_.end))
        (form, span), kind = self._unit, column_type(self._field)
        start = datetime.strptime(partition, form)
        end = datetime.strptime((start + span).strftime(form), form)
        text = "%Y-%m-%d" if kind == "DATE" else "%Y-%m-%d %H:%M:%S"
        return f"{kind} '{start:{text}}'", f"{kind} '{end:{text}}'"

    def watch_others(self, ids: Collection[str], alias: str) -> Touched:
        """Narrows the checks of a merge to these partitions, if the metadata can vouch for the others."""
        before = self._listing()
        return (
            Touched(self.condition(ids, alias), partial(self._are_others_unchanged, ids, before))
            if before
            else Touched()
        )

    def _are_others_unchanged(self, ids: Collection[str], before: _Listing) -> bool:
        for seconds in _LISTING_PAUSES:
            after = self._listing()
            changed = {
                each for each in {*before, *(after or ())} if before.get(each) != (after or {}).get(each)
            }
            if after is not None and changed:  # a listing that shows no change has yet to see the merge
                return changed <= set(ids)
            pause(seconds)
        return False

    def _listing(self) -> _Listing | None:
        """None if it cannot be read, or does not account for all of the table's rows."""
        engine, table = self._engine, self._table
        view = f"{engine.quote(table.project)}.{engine.quote(table.dataset_id)}.INFORMATION_SCHEMA.PARTITIONS"
        try:
            rows = engine.query(
                "SELECT partition_id, SUM(total_rows) AS total, MAX(last_modified_time) AS modified "
                f"FROM {view} WHERE table_name = {engine.literal(table.table_id)} AND total_rows > 0 "
                "GROUP BY partition_id"
            )
            with engine.api.errors():
                now = engine.catalog.get(self._relation)
        except EngineError:
            return None
        is_whole = sum(row["total"] for row in rows) == now.num_rows and not now.streaming_buffer
        return {row["partition_id"]: (row["total"], row["modified"]) for row in rows} if is_whole else None
