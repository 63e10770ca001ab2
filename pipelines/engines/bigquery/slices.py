"""Signals for stretches of time, from the metadata of a table's partitions or date shards."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from google.api_core.exceptions import Forbidden

from pipelines.core.errors import EngineError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Relation
from pipelines.core.windows import DAY, Listed, Slice, SliceQuery
from pipelines.engines.bigquery.catalog import is_wildcard
from pipelines.engines.bigquery.changed_partitions import ChangedPartitions, may_still_lag
from pipelines.engines.bigquery.engine import BigQueryEngine
from pipelines.engines.bigquery.partitions import Partitions
from pipelines.engines.bigquery.row_views import RowView, row_view
from pipelines.engines.bigquery.table_facts import INGESTION_TIME, PSEUDO_COLUMNS

# Its first time and the next one's, or None for rows with no time; how many rows it has; and its metadata.
_Part = tuple[tuple[datetime, datetime] | None, int, Any]


def listed_slices(engine: BigQueryEngine, relation: Relation, query: SliceQuery) -> Listed | None:
    with engine.api.errors():
        try:
            view = row_view(engine.catalog, relation)
        except Forbidden:  # as behind an authorized view
            return None
    if not (view and (time := view.time_column(query.time))):
        return None
    (column, is_date), layout = time, view.table.time_partitioning
    if is_wildcard(view.relation):
        if column != "_table_suffix":
            return None
        parts, may_lag = list(_shards(engine, view.relation)), False
    elif layout and column.upper() in ([layout.field.upper()] if layout.field else PSEUDO_COLUMNS):
        try:
            parts, may_lag = _partitions(engine, view)
        except EngineError as error:  # a passing fault must not change the kind of signal
            if "Access Denied" in str(error):
                return None
            raise
    else:
        return None
    made = fingerprint(
        view.filters, {name: [kind, view.definition(name)] for name, kind in query.columns.items()}
    )
    slices = []
    for span, rows, metadata in parts:
        start, end = (moment.replace(tzinfo=UTC).timestamp() for moment in span) if span else (None, 0)
        seconds = 0 if start is None else end - start
        if start is not None and seconds < DAY and (is_date or column == "_partitiondate"):
            start, seconds = start - start % DAY, DAY
        slices.append(Slice(start, seconds, rows, int(fingerprint(made, span, rows, metadata)[:12], 16)))
    return Listed(slices, is_filtered=bool(view.filters), may_lag=may_lag)


def _partitions(engine: BigQueryEngine, view: RowView) -> tuple[list[_Part], bool]:
    """With whether their listing may lag behind the table."""
    table = view.table
    if not (table.num_rows or table.streaming_buffer):
        return [], False
    partitions = Partitions(engine, view.relation, table, table.time_partitioning.field or INGESTION_TIME)
    changes = ChangedPartitions(engine, view.relation, partitions)
    listing, age = changes.settled_listing()
    counts = {partition: stored.rows for partition, stored in listing.items()}
    # A streamed row has no ingestion time until it leaves the buffer.
    if table.time_partitioning.field and (table.streaming_buffer or sum(counts.values()) != table.num_rows):
        counts = changes.counted(listing, set())
    parts: list[_Part] = [
        (partitions.span(partition) if partition.isdigit() else None, rows, listing.get(partition))
        for partition, rows in counts.items()
        if partition == "__NULL__" or partition.isdigit()
    ]
    return parts, may_still_lag(age)


def _shards(engine: BigQueryEngine, wildcard: Relation) -> Iterator[_Part]:
    with engine.api.errors():
        tables = engine.catalog.find_all(engine.catalog.shards(wildcard))
    for table in filter(None, tables):
        suffix, rows = table.table_id[len(wildcard.name) - 1 :], table.num_rows
        if not re.fullmatch(r"\d{4}(0[1-9]|1[0-2])[0-3]\d", suffix):
            continue
        if table.streaming_buffer:  # counting a whole table's rows is free
            shard = engine.render(wildcard._replace(name=table.table_id))
            rows = engine.query(f"SELECT COUNT(*) AS n FROM {shard}")[0]["n"]
        if rows:
            day = datetime.strptime(suffix[:6], "%Y%m") + timedelta(int(suffix[6:]) - 1)
            yield (day, day + timedelta(1)), rows, table.modified
