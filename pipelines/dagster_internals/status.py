"""What the UI goes by when it calls an asset failed or unsynced, or a check passed.

An asset is "Failed" if the last run that planned it failed without materializing it, and a check likewise.
Dagster stores those plans when it creates a run, before it is known what the run will attempt.
"""

import uuid
from collections.abc import Collection, Iterable, Mapping

import sqlalchemy
from dagster import (
    AssetCheckKey,
    AssetCheckSeverity,
    AssetKey,
    DagsterEventType,
    DagsterInstance,
    DagsterRun,
    DagsterRunStatus,
    EventLogRecord,
)
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData,
)
from dagster._core.definitions.data_version import (
    CODE_VERSION_TAG,
    DATA_VERSION_TAG,
    DEFAULT_DATA_VERSION,
    get_input_data_version_tag,
)
from dagster._core.remote_origin import RemoteJobOrigin, RemoteRepositoryOrigin
from dagster._core.storage.asset_check_execution_record import AssetCheckExecutionRecord
from dagster._core.storage.asset_check_execution_record import AssetCheckExecutionRecordStatus as Status
from dagster._core.storage.event_log.schema import AssetCheckExecutionsTable, SqlEventLogStorageTable
from dagster._core.storage.event_log.sql_event_log import SqlEventLogStorage
from dagster._core.storage.tags import BACKFILL_ID_TAG, SCHEDULE_NAME_TAG, SENSOR_NAME_TAG
from dagster._record import replace

from pipelines.dagster_internals.history import latest_materializations

__all__ = ["CODE_VERSION_TAG", "DATA_VERSION_TAG", "get_input_data_version_tag"]

NO_DATA_VERSION = DEFAULT_DATA_VERSION.value
_STARTED_BY = {
    SCHEDULE_NAME_TAG: "The schedule {} was due.",
    SENSOR_NAME_TAG: "The sensor {} asked for it.",
    BACKFILL_ID_TAG: "It is part of the backfill {}.",
}


def _plans_of(key: AssetKey | None) -> list[sqlalchemy.ColumnElement[bool]]:
    events = SqlEventLogStorageTable.c
    is_plan = events.dagster_event_type == DagsterEventType.ASSET_MATERIALIZATION_PLANNED.value
    return [is_plan, events.asset_key == key.to_string()] if key else [is_plan]


def withdraw_plans(
    instance: DagsterInstance, run: DagsterRun, keys: Collection[AssetKey | AssetCheckKey]
) -> None:
    """Deletes a run's plans for these assets and checks, so that they show as they did before it."""
    storage = instance.event_log_storage
    # A backfill waits until each asset that it asked for has been materialized, or planned by a failed run.
    if not keys or BACKFILL_ID_TAG in run.tags or not isinstance(storage, SqlEventLogStorage):
        return
    events, executions = SqlEventLogStorageTable, AssetCheckExecutionsTable
    assets = [key.to_string() for key in keys if isinstance(key, AssetKey)]
    checks = [(key.asset_key.to_string(), key.name) for key in keys if isinstance(key, AssetCheckKey)]
    with storage.index_transaction() as connection:
        if assets:
            planned = events.delete().where(*_plans_of(None), events.c.asset_key.in_(assets))
            connection.execute(planned.filter_by(run_id=run.run_id))
        for asset, name in checks:
            unstarted = {"run_id": run.run_id, "execution_status": Status.PLANNED.value}
            connection.execute(executions.delete().filter_by(asset_key=asset, check_name=name, **unstarted))


def failed_before(instance: DagsterInstance, run: DagsterRun, key: AssetKey | AssetCheckKey) -> bool:
    """Whether an asset or a check showed as failed until `run` planned it."""
    storage = instance.event_log_storage
    if isinstance(key, AssetCheckKey):
        history = storage.get_asset_check_execution_history(key, limit=3)
        last = next((each for each in history if each.run_id != run.run_id), None)
        return last is not None and _check_failed(instance, last)
    if isinstance(storage, SqlEventLogStorage):
        events = SqlEventLogStorageTable.c
        query = sqlalchemy.select(events.run_id).where(*_plans_of(key), events.run_id != run.run_id)
        with storage.index_connection() as connection:
            run_id = connection.scalar(query.order_by(events.id.desc()).limit(1))
        return _run_failed(instance, run_id)
    return False


def shown_as_failed(
    instance: DagsterInstance,
    unbuilt: Collection[AssetKey],
    windowed: Collection[AssetKey],
    checks: Collection[AssetCheckKey],
) -> tuple[list[AssetKey], list[AssetCheckKey]]:
    """Those that show so now. `unbuilt` are assets that their latest runs did not materialize.

    A `windowed` asset may have failed in a run that materialized some of its partitions.
    """
    plans = {key: instance.get_latest_planned_materialization_info(key) for key in {*unbuilt, *windowed}}
    latest = latest_materializations(instance, set(unbuilt).difference(windowed))
    built = {key: last.run_id for key, last in latest.items()}
    results = (
        instance.event_log_storage.get_latest_asset_check_execution_by_key(list(checks)) if checks else {}
    )
    return (
        [
            k
            for k, plan in plans.items()
            if plan and plan.run_id != built.get(k) and _run_failed(instance, plan.run_id)
        ],
        [key for key, last in results.items() if _check_failed(instance, last)],
    )


def _check_failed(instance: DagsterInstance, last: AssetCheckExecutionRecord) -> bool:
    if last.status is Status.PLANNED:
        return _run_failed(instance, last.run_id)
    result = last.evaluation
    return bool(result and not result.passed and result.severity is AssetCheckSeverity.ERROR)


def _run_failed(instance: DagsterInstance, run_id: str | None) -> bool:
    run = instance.get_run_by_id(run_id) if run_id else None
    return run is not None and run.status is DagsterRunStatus.FAILURE


def carry_over_results(
    instance: DagsterInstance, checks: Iterable[AssetCheckKey], old: EventLogRecord, new: EventLogRecord
) -> None:
    """Has the results that were about one materialization count for another, of the same data."""
    target = AssetCheckEvaluationTargetMaterializationData(
        storage_id=new.storage_id, run_id=new.run_id, timestamp=new.timestamp
    )
    for last in instance.event_log_storage.get_latest_asset_check_execution_by_key(list(checks)).values():
        result = last.evaluation if last.status is not Status.PLANNED else None
        if result and (about := result.target_materialization_data) and about.storage_id == old.storage_id:
            instance.report_runless_asset_event(replace(result, target_materialization_data=target))


def who_started(run: DagsterRun) -> str | None:
    """A sentence about the part of Dagster that started a run, if no person did."""
    if run.parent_run_id:
        return f"It repeats the run {run.parent_run_id[:8]}."
    return next((text.format(run.tags[tag]) for tag, text in _STARTED_BY.items() if tag in run.tags), None)


def record_failed_run(
    instance: DagsterInstance, origin: RemoteRepositoryOrigin, name: str, tags: Mapping[str, str], why: str
) -> None:
    """Shows a problem among the runs, where run-failure sensors see it too."""
    run = instance.add_run(
        DagsterRun(
            job_name=name,
            run_id=str(uuid.uuid4()),
            tags=dict(tags),
            remote_job_origin=RemoteJobOrigin(origin, name),
        )
    )
    instance.report_run_failed(run, why)
