"""Dagster's SQLite storages, with their connections kept open.

The stock classes build an engine for each statement, so every event compiles its SQL anew and ends in a
checkpoint. The files and their schemas are Dagster's own.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from functools import cache, cached_property
from typing import Any

import sqlalchemy
from dagster import AssetKey, DagsterInstance, RunsFilter
from dagster._core.instance.utils import RUNLESS_RUN_ID
from dagster._core.storage.event_log.schema import (
    AssetCheckExecutionsTable,
    AssetEventTagsTable,
    SqlEventLogStorageTable,
)
from dagster._core.storage.event_log.sqlite.consolidated_sqlite_event_log import (
    ConsolidatedSqliteEventLogStorage,
)
from dagster._core.storage.noop_compute_log_manager import NoOpComputeLogManager
from dagster._core.storage.runs.sqlite.sqlite_run_storage import SqliteRunStorage
from dagster._core.storage.schedules.sqlite.sqlite_schedule_storage import SqliteScheduleStorage

__all__ = ["EventLogStorage", "NoOpComputeLogManager", "RunStorage", "ScheduleStorage"]


@cache
def _engine(url: str) -> sqlalchemy.Engine:
    engine = sqlalchemy.create_engine(url, connect_args={"timeout": 60}, max_overflow=-1)
    # A power cut may then lose the last moments of history, but cannot corrupt it.
    sqlalchemy.event.listen(engine, "connect", lambda raw, _: raw.execute("PRAGMA synchronous = NORMAL"))
    return engine


@contextmanager
def _connect(storage: Any) -> Iterator[sqlalchemy.Connection]:
    with _engine(storage._conn_string).begin() as connection:
        yield connection


@cache
def _opened(storage: Any, inst_data: Any, base_dir: str) -> Any:
    """Dagster opens its instance anew for each tick, and would load all its migrations each time."""
    return storage.from_local(base_dir, inst_data=inst_data)


class _Pooled:
    connect = _connect

    @classmethod
    def from_config_value(cls: Any, inst_data: Any, config_value: Any) -> Any:
        return copy(_opened(cls, inst_data, config_value["base_dir"]))  # each instance must have its own


class RunStorage(_Pooled, SqliteRunStorage):
    """The local instance's runs."""


class ScheduleStorage(_Pooled, SqliteScheduleStorage):
    """The local instance's sensor and schedule ticks."""


class EventLogStorage(ConsolidatedSqliteEventLogStorage):
    """The local instance's events."""

    _connect = _connect

    @cached_property
    def supports_asset_checks(self) -> bool:  # Dagster would look for the table at every check event
        return super().supports_asset_checks

    def _has_asset_key_col_on_connection(self, conn: sqlalchemy.Connection, column_name: str) -> bool:
        """Dagster would read the table's definition at every asset event."""
        known = vars(self).setdefault("_known_columns", set())
        if column_name not in known and super()._has_asset_key_col_on_connection(conn, column_name):
            known.add(column_name)
        return column_name in known

    def delete_events(self, run_id: str) -> None:
        super().delete_events(run_id)
        with self._connect() as connection:  # Dagster leaves these behind
            connection.execute(AssetCheckExecutionsTable.delete().filter_by(run_id=run_id))


def delete_old_runs(instance: DagsterInstance, which: RunsFilter, keep: int) -> None:
    """Keeps the newest `keep`, re-executions, and any with an asset's, partition's or check's last result."""
    if not (old := set(instance.get_run_ids(which)[keep:])):
        return
    entries = [record.asset_entry for record in instance.get_asset_records()]
    old -= {entry.last_materialization.run_id for entry in entries if entry.last_materialization}
    checks = AssetCheckExecutionsTable.c
    latest = (
        sqlalchemy.select(sqlalchemy.func.max(checks.id))
        .where(checks.execution_status != "PLANNED")
        .group_by(checks.asset_key, checks.check_name)
    )
    events = SqlEventLogStorageTable.c
    is_of_partition = events.dagster_event_type == "ASSET_MATERIALIZATION", events.partition.is_not(None)
    partitions = (
        sqlalchemy.select(sqlalchemy.func.max(events.id))
        .where(*is_of_partition)
        .group_by(events.asset_key, events.partition)
    )
    with _events(instance) as connection:
        old -= set(connection.scalars(sqlalchemy.select(events.run_id).where(events.id.in_(partitions))))
        old -= set(connection.scalars(sqlalchemy.select(checks.run_id).where(checks.id.in_(latest))))
    for run in map(instance.get_run_by_id, old):
        if run and not run.parent_run_id:
            instance.delete_run(run.run_id)


def trim_reports(instance: DagsterInstance, assets: Iterable[AssetKey], keep: int) -> None:
    """Keeps the newest of each asset's events outside runs, of each type."""
    events = SqlEventLogStorageTable.c
    place = sqlalchemy.func.row_number().over(
        partition_by=events.dagster_event_type, order_by=events.id.desc()
    )
    kinds = (events.asset_key, events.dagster_event_type)
    crowded = sqlalchemy.select(events.asset_key).filter_by(run_id=RUNLESS_RUN_ID).group_by(*kinds)
    with _events(instance) as connection:
        with_too_many = set[str](connection.scalars(crowded.having(sqlalchemy.func.count() > keep)))
    for asset in (asset for asset in assets if asset.to_string() in with_too_many):
        ranked = (
            sqlalchemy.select(events.id, place.label("place"))
            .where(events.run_id == RUNLESS_RUN_ID, events.asset_key == asset.to_string())
            .subquery()
        )
        old = sqlalchemy.select(ranked.c.id).where(ranked.c.place > keep)
        with _events(instance) as connection:
            connection.execute(AssetEventTagsTable.delete().where(AssetEventTagsTable.c.event_id.in_(old)))
            connection.execute(SqlEventLogStorageTable.delete().where(events.id.in_(old)))


def _events(instance: DagsterInstance) -> AbstractContextManager[sqlalchemy.Connection]:
    assert isinstance(instance.event_log_storage, EventLogStorage)
    return instance.event_log_storage.index_connection()
