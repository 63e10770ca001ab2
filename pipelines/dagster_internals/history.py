"""What Dagster's history says of some assets."""

from collections.abc import Collection
from typing import NamedTuple

from dagster import AssetKey, DagsterEventType, DagsterInstance, EventLogRecord, RunsFilter
from dagster._core.definitions.data_version import (
    CODE_VERSION_TAG,
    DATA_VERSION_TAG,
    get_input_event_pointer_tag,
)


def latest_materializations(
    instance: DagsterInstance, keys: Collection[AssetKey]
) -> dict[AssetKey, EventLogRecord]:
    entries = [record.asset_entry for record in instance.get_asset_records(list(keys))] if keys else []
    return {entry.asset_key: last for entry in entries if (last := entry.last_materialization_record)}


def inputs_as_read(materialization: EventLogRecord, keys: Collection[AssetKey]) -> dict[AssetKey, int]:
    """For each input, the id of the last event that a materialization can have seen."""
    event = materialization.asset_materialization
    pointers = {key: ((event and event.tags) or {}).get(get_input_event_pointer_tag(key), "") for key in keys}
    return {
        key: int(each) if each.isdigit() else materialization.storage_id for key, each in pointers.items()
    }


class Attempt(NamedTuple):
    """A run that was to materialize an asset, and has not."""

    ended_at: float | None
    had_nothing_new: bool  # every step ran, so the asset's own code chose that


def unfulfilled_runs(instance: DagsterInstance, keys: Collection[AssetKey]) -> dict[AssetKey, Attempt]:
    """The assets whose latest run is such a one."""
    entries = [record.asset_entry for record in instance.get_asset_records(list(keys))] if keys else []
    planned = {
        entry.asset_key: entry.last_run_id
        for entry in entries
        if entry.last_run_id
        and not (entry.last_materialization and entry.last_materialization.run_id == entry.last_run_id)
    }
    runs = instance.get_run_records(RunsFilter(run_ids=list(planned.values()))) if planned else []
    ended = {
        (run := record.dagster_run).run_id: Attempt(
            record.update_timestamp.timestamp() if run.is_finished else None,
            run.is_success and not instance.all_logs(run.run_id, of_type=DagsterEventType.STEP_SKIPPED),
        )
        for record in runs
    }
    return {key: ended[run_id] for key, run_id in planned.items() if run_id in ended}


def version_tags(data_version: str, code_version: str | None) -> dict[str, str]:
    return {DATA_VERSION_TAG: data_version, **({CODE_VERSION_TAG: code_version} if code_version else {})}
