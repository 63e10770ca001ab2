"""Tells Dagster's automation conditions of new data behind a view, which no build of the view would."""

from dagster import (
    AssetKey,
    AssetMaterialization,
    DagsterInstance,
    DefaultSensorStatus,
    SensorDefinition,
    SensorEvaluationContext,
    SkipReason,
    sensor,
)

from pipelines.dagster_internals.definitions import AssetGraph, is_graph_op
from pipelines.dagster_internals.history import latest_materializations, version_tags
from pipelines.dagster_internals.sensors import location_graph
from pipelines.sensors.merged import tables_under

_LOOK_SECONDS = 5


def automated_views(located: AssetGraph) -> dict[AssetKey, list[AssetKey]]:
    """Each of our views that an asset with an automation condition reads, with those assets."""
    found: dict[AssetKey, list[AssetKey]] = {}
    for node in located.asset_nodes:
        for key in node.parent_keys if node.automation_condition and not node.is_virtual else ():
            if located.get(key).is_virtual and is_graph_op(located.get(key).assets_def):
                found.setdefault(key, []).append(node.key)
    return found


def view_updates(instance: DagsterInstance, located: AssetGraph) -> list[AssetMaterialization]:
    """For each such view, if a table under it is newer than both the view and one of those assets."""
    readers = automated_views(located)
    tables = {view: tables_under(located, [view]) - {view} for view in readers}
    keys = {each for view in readers for each in (view, *readers[view], *tables[view])}
    latest = {key: record.storage_id for key, record in latest_materializations(instance, keys).items()}
    updates = []
    for view in readers.keys() & latest.keys():
        stored = [key for key in tables[view] if not located.get(key).is_virtual]
        newest = max((latest.get(key, 0) for key in stored), default=0)
        if newest > max(latest[view], min(latest.get(key, 0) for key in readers[view])):
            tags = version_tags(str(newest), located.get(view).code_version)
            updates.append(AssetMaterialization(view, "A table under this view has new data.", tags=tags))
    return updates


def views_sensor() -> SensorDefinition:
    @sensor(
        name="new_data_behind_views",
        description="Reports new data behind a view, for automation conditions that depend on it.",
        minimum_interval_seconds=_LOOK_SECONDS,
        default_status=DefaultSensorStatus.RUNNING,
    )
    def new_data_behind_views(context: SensorEvaluationContext) -> SkipReason:
        located = location_graph(context)
        for update in view_updates(context.instance, located) if located else ():
            context.instance.report_runless_asset_event(update)
        return SkipReason("This sensor only reports. It starts no runs.")

    return new_data_behind_views
