"""Resources for a workspace's code location, and jobs for the runs that commands and the worker start."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dagster import (
    DagsterInvalidConfigError,
    DagsterInvalidDefinitionError,
    FilesystemIOManager,
    InitResourceContext,
    IOManager,
    JobDefinition,
    io_manager,
)

from pipelines.assets.graph_op import Start, graph_assets
from pipelines.assets.specs import asset_spec
from pipelines.assets.team_steps import step_wrapper
from pipelines.core.errors import UsageError
from pipelines.core.graph import PYTHON, Step
from pipelines.core.naming import Names
from pipelines.dagster_internals.definitions import job_of, job_of_selection
from pipelines.dagster_internals.patches import WRAPPER_KEY
from pipelines.dagster_internals.runs import storage_folder
from pipelines.resources.tables import Tables
from pipelines.sensors.run_requests import selection
from pipelines.tools.python.fragment import TABLES_KEY, team_assets
from pipelines.workspace import Workspace


def has_python(steps: Collection[Step]) -> bool:
    return any(step.tool == PYTHON for step in steps)


def resources_for(
    loaded: Workspace, current: Callable[[], Workspace], names: Names | None = None
) -> dict[str, Any]:
    """Those that we add to the team's own. `current` follows edits, and `loaded` is what was defined."""
    resources: dict[str, Any] = {TABLES_KEY: Tables(current, names)}
    if not (team := loaded.team):
        return resources
    resources[WRAPPER_KEY] = step_wrapper(loaded, names)
    theirs = team.defs.resources or {}
    if taken := resources.keys() & theirs.keys():
        raise UsageError(
            f"{team.file}: pipelines provides the resource '{min(taken)}'. Give yours another name."
        )

    @io_manager(description="Dagster's default, with a folder for each branch.")
    def by_branch(context: InitResourceContext) -> IOManager:
        assert context.instance
        used = names or loaded.names(create=False)
        branch = used.state_schema(min(loaded.config.engines)) if used.schemas else ""
        return FilesystemIOManager(
            base_dir=str(Path(storage_folder(context.instance), branch))
        ).create_io_manager(context)

    return resources if "io_manager" in theirs else {**resources, "io_manager": by_branch}


def job_for(
    workspace: Workspace, steps: Collection[Step], start: Start, name: str, names: Names | None = None
) -> JobDefinition:
    """A job that runs `steps` in this process. It has nothing of the team's unless one of them is Python."""
    config, graph, team = workspace.config, workspace.graph, workspace.team
    ours = graph_assets(config, graph, steps, start)
    if not (team and has_python(steps)):
        return job_of(ours, name)
    theirs = team_assets(team)
    defined = {key for assets in (*ours, *theirs) for key in assets.keys}
    # An asset that takes a table as an argument needs its spec, even if this run does not build it.
    read = {key for step in graph.needs if step.tool == PYTHON for key in step.reads}
    specs = {spec.key: spec for spec in (asset_spec(config, graph, graph.nodes[key]) for key in read)}
    resources = {**(team.defs.resources or {}), **resources_for(workspace, lambda: workspace, names)}
    with invalid_definitions_as_usage_error(team.file):
        return job_of_selection(
            [*ours, *theirs],
            [spec for key, spec in specs.items() if key not in defined],
            *selection(graph, [step.id for step in steps]),
            name,
            resources,
        )


@contextmanager
def invalid_definitions_as_usage_error(file: str) -> Iterator[None]:
    try:
        yield
    except (DagsterInvalidDefinitionError, DagsterInvalidConfigError) as error:
        cause = str(error).partition("\n\nStack Trace:")[0]
        raise UsageError(f"{file}: Dagster cannot run these definitions. {cause}") from None
