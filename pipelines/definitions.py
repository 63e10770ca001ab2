import os
from typing import Literal

from dagster import AssetsDefinition, AssetSpec, Definitions

from pipelines.assets.graph_op import graph_assets
from pipelines.assets.schedules import build_schedules
from pipelines.assets.specs import asset_spec
from pipelines.core.graph import Node
from pipelines.core.report import Listener
from pipelines.core.requests import Request
from pipelines.execution.executor import Execution
from pipelines.sensors.definitions import build_sensors
from pipelines.workspace import LiveWorkspace, Workspace


def load_definitions(
    path: str | os.PathLike[str] | None = None,
    env: str | None = None,
    *,
    sources: Literal["all", "watched", "none"] = "watched",
) -> Definitions:
    """The assets, checks, sensors and schedules of a pipelines.toml. Contacts no engine.

    `path` is the file or its folder. `path` and `env` default as they do for the `pipelines` command.
    `sources` says which sources to define. Any other may be defined by an asset of your own, and shows
    as a bare dependency if not. "watched" means streams, and sources that promise freshness.
    """
    live = LiveWorkspace(Workspace.load(path, env))
    config, graph = live.loaded.config, live.loaded.graph

    def start(request: Request, listener: Listener, run_id: str) -> Execution:
        return Execution(live.current(), request, None, listener, run_id)

    def is_defined_here(node: Node) -> bool:
        watched = node.key in config.streams or node.key in graph.freshness
        unread = not (graph.children[node.key] or graph.checks_on[node.key])  # so it would not show at all
        return sources == "all" or (sources == "watched" and watched) or unread

    assets: list[AssetsDefinition | AssetSpec] = [
        asset_spec(config, graph, node)
        for node in graph.nodes.values()
        if node.external and is_defined_here(node)
    ]
    assets += graph_assets(config, graph, graph.needs, start, in_location=True)
    return Definitions(assets=assets, sensors=build_sensors(live), schedules=build_schedules(live.loaded))
