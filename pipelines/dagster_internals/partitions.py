"""Partitioned assets in runs that name no partition, as a sensor's run finds out its windows as it goes."""

from dagster import AssetKey, DagsterEvent, DagsterInstance, DagsterRun
from dagster._core.events import AssetMaterializationPlannedData
from dagster._core.storage.tags import (
    ASSET_PARTITION_RANGE_END_TAG,
    ASSET_PARTITION_RANGE_START_TAG,
    PARTITION_NAME_TAG,
)


def asked_partitions(run: DagsterRun) -> tuple[str, str] | None:
    """The first and last."""
    one = run.tags.get(PARTITION_NAME_TAG)
    first, last = (
        run.tags.get(tag, one) for tag in (ASSET_PARTITION_RANGE_START_TAG, ASSET_PARTITION_RANGE_END_TAG)
    )
    return (first, last) if first and last else None


def plan_partition(
    instance: DagsterInstance, run: DagsterRun, step: str, key: AssetKey, partition: str
) -> None:
    """A partition shows as failed if the last run that planned it failed without materializing it."""
    planned = AssetMaterializationPlannedData(key, partition)
    instance.report_dagster_event(
        DagsterEvent.build_asset_materialization_planned_event(run.job_name, step, planned), run.run_id
    )
