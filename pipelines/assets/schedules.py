"""Each `[schedules.x]` as a Dagster job and schedule."""

from dagster import (
    AssetSelection,
    DagsterInvalidDefinitionError,
    DefaultScheduleStatus,
    ScheduleDefinition,
    define_asset_job,
)

from pipelines.assets.selection import resolve_selection
from pipelines.core.config import ScheduleConfig
from pipelines.core.errors import UsageError
from pipelines.core.requests import Request, build_request, drift_request
from pipelines.sensors.run_requests import SCHEDULE_JOB_TAG, dagster_request, run_config, selection
from pipelines.workspace import Workspace


def build_schedules(workspace: Workspace) -> list[ScheduleDefinition]:
    schedules = []
    for name, settings in workspace.config.schedules.items():
        try:
            schedules.append(_schedule(workspace, name.replace("-", "_"), settings))
        except (UsageError, DagsterInvalidDefinitionError) as error:
            raise UsageError(f"{workspace.config.file}: schedules.{name}: {error}") from None
    return schedules


def _request(workspace: Workspace, settings: ScheduleConfig) -> Request:
    selected = resolve_selection(workspace, [settings.select])
    if settings.drift:
        request = drift_request(workspace.graph, selected.keys)
    else:
        request = selected.narrow(build_request(workspace.graph, full_refresh=settings.full_refresh))
    if not request.ids:
        raise UsageError(f"'{settings.select}' selects no {'incremental ' * settings.drift}model. Widen it.")
    return request


def _schedule(workspace: Workspace, name: str, settings: ScheduleConfig) -> ScheduleDefinition:
    graph, request = workspace.graph, _request(workspace, settings)
    keys, check_keys = selection(graph, request.ids)
    assets = AssetSelection.assets(*keys).without_checks()
    checks = AssetSelection.checks(*check_keys)
    return ScheduleDefinition(
        name=name,
        job=define_asset_job(
            f"{name}_job",
            assets | checks,
            config=run_config(graph, request),
            run_tags={SCHEDULE_JOB_TAG: name},
        ),
        # Naming the assets lets sensors see what the run will build.
        execution_fn=lambda context: dagster_request(graph, request),
        cron_schedule=settings.cron,
        execution_timezone=settings.timezone,
        description=f"{'Checks for drift in' if settings.drift else 'Builds'} {settings.select}.",
        default_status=DefaultScheduleStatus.RUNNING,
    )
