"""A source's new data as a materialization, by which Dagster judges freshness and shows readers as unsynced.

Its data version stands for the table's signal. Whichever sees a signal first, a run or a sensor, reports it.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from dagster import AssetKey, AssetMaterialization, DagsterInstance, EventLogRecord, TableColumn, TableSchema

from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Graph, Node, reachable
from pipelines.dagster_internals.sensors import report_materialization
from pipelines.dagster_internals.status import DATA_VERSION_TAG, NO_DATA_VERSION
from pipelines.sensors.run_requests import asset_key

COLUMNS = "dagster/column_schema"
_SIGNAL_TAG = "pipelines/signal"
_SEEN_TAG = "pipelines/seen_at"
_PROVISIONAL_TAG = "pipelines/provisional"
_REPORTS_TO_SEARCH = 10


def column_schema(node: Node, types: Mapping[str, str]) -> TableSchema:
    about = {column.name.lower(): column.description for column in node.docs.columns}
    return TableSchema(
        [TableColumn(name, type_, about.get(name.lower()) or None) for name, type_ in types.items()]
    )


class Reported(NamedTuple):
    """A source's materialization, as Dagster has stored it."""

    record: EventLogRecord

    @property
    def tags(self) -> Mapping[str, str]:
        return self.record.event_log_entry.tags or {}

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self.record.asset_materialization.metadata if self.record.asset_materialization else {}

    @property
    def is_ours(self) -> bool:
        return _SIGNAL_TAG in self.tags

    @property
    def is_provisional(self) -> bool:
        """Whether a run made it, which spends no query on the table's columns or on the age of its rows."""
        return _PROVISIONAL_TAG in self.tags

    @property
    def version(self) -> str:
        return self.tags.get(DATA_VERSION_TAG, NO_DATA_VERSION)

    @property
    def seen_at(self) -> float:
        return float(self.tags.get(_SEEN_TAG, self.record.timestamp))

    def shows(self, signal: str) -> bool:
        return self.tags.get(_SIGNAL_TAG) == version_of(signal)


def version_of(signal: str) -> str:
    return fingerprint(signal)


def last_reported(instance: DagsterInstance, key: AssetKey) -> Reported | None:
    return next(map(Reported, instance.fetch_materializations(key, limit=1).records), None)


def report_new_data(
    instance: DagsterInstance,
    graph: Graph,
    key: str,
    signal: str,
    metadata: Mapping[str, Any],
    *,
    seen_at: float,
    arrived_at: float,
    provisional: bool = False,
) -> None:
    version = version_of(signal)
    tags = {_SIGNAL_TAG: version, DATA_VERSION_TAG: version, _SEEN_TAG: f"{seen_at:.3f}"}
    tags |= {_PROVISIONAL_TAG: "true"} if provisional else {}
    event = AssetMaterialization(asset_key(graph, key), "New data.", metadata, tags=tags)
    report_materialization(instance, event, min([arrived_at, *_times_built_on(instance, graph, key, signal)]))


def _times_built_on(instance: DagsterInstance, graph: Graph, key: str, signal: str) -> Iterator[float]:
    """When this very data was seen before, if a table behind a view was last built from it.

    Dagster calls such a table unsynced if the source has a later time, as it would once a bad row is deleted.
    """
    views = reachable(graph.views_of(key), graph.views_of)
    if not (readers := {child for view in views for child in graph.children[view]} - views):
        return
    next_id = math.inf
    for report in map(
        Reported, instance.fetch_materializations(asset_key(graph, key), _REPORTS_TO_SEARCH).records
    ):
        own_id = report.record.storage_id
        if report.shows(signal):
            builds = (last_reported(instance, asset_key(graph, reader)) for reader in readers)
            if any(build and own_id < build.record.storage_id < next_id for build in builds):
                yield report.seen_at
        next_id = own_id
