import os
from typing import TYPE_CHECKING, Literal

from dagster import Definitions

from pipelines.assets.graph_op import graph_assets
from pipelines.assets.jobs import resources_for
from pipelines.assets.schedules import build_schedules
from pipelines.assets.specs import asset_spec
from pipelines.core.errors import UsageError
from pipelines.core.graph import Node, Refresh
from pipelines.core.report import Listener
from pipelines.core.requests import Request
from pipelines.execution.executor import Execution
from pipelines.sensors.definitions import build_sensors
from pipelines.sensors.run_requests import asset_key
from pipelines.sensors.views import views_sensor
from pipelines.tools.python.fragment import team_assets
from pipelines.workspace import LiveWorkspace, Workspace, load_config

if TYPE_CHECKING:
    from dagster_dbt import DagsterDbtTranslator


def load_definitions(
    path: str | os.PathLike[str] | None = None,
    env: str | None = None,
    *,
    sources: Literal["all", "watched", "none"] = "watched",
    translator: "DagsterDbtTranslator | None" = None,
) -> Definitions:
    """The assets, checks, sensors and schedules of a pipelines.toml. Contacts no engine.

    `path` is the file or its folder. `path` and `env` default as they do for the `pipelines` command.
    `sources` says which sources to define. Any other may be defined by an asset of your own, and shows
    as a bare dependency if not. "watched" means streams, and sources that promise freshness.
    `translator` gives dbt's nodes their keys and other fields in Dagster, as it does in dagster-dbt.

    The result has the resource `tables`, and all of the module that the file names as `definitions`.
    """
    if sources not in ("all", "watched", "none"):
        raise UsageError(f"sources is '{sources}'. Write all, watched or none.")
    live = LiveWorkspace(Workspace(load_config(path, env), translator))
    config, graph, team = live.loaded.config, live.loaded.graph, live.loaded.team

    def start(request: Request, listener: Listener, run_id: str) -> Execution:
        return Execution(live.current(), request, None, listener, run_id)

    def is_defined_here(node: Node) -> bool:
        if sources != "watched":
            return sources == "all"
        if node.dagster_key and not (translator or (team and team.translator)):
            return False  # its `meta` names the asset that loads it
        unread = not (graph.children[node.key] or graph.checks_on[node.key])  # so it would not show at all
        return node.key in config.streams or node.key in graph.freshness or unread

    theirs = team_assets(team) if team else []
    taken = {key for assets in theirs for key in assets.keys}
    externals = (node for node in graph.nodes.values() if node.external and not node.state_engine)
    specs = {asset_key(graph, node.key): node for node in externals if is_defined_here(node)}
    ours = Definitions(
        assets=[
            *(asset_spec(config, graph, node) for key, node in specs.items() if key not in taken),
            *graph_assets(
                config, graph, graph.needs, start, in_location=True, is_customized=bool(translator)
            ),
        ],
        sensors=build_sensors(live),
        schedules=build_schedules(live.loaded),
        resources=resources_for(live.loaded, lambda: live.loaded),
    )
    if any(node.refresh is Refresh.LIVE for node in graph.nodes.values()):
        ours = Definitions.merge(ours, Definitions(sensors=[views_sensor()]))
    return Definitions.merge(ours, team.defs) if team else ours
