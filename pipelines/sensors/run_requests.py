"""A request in Dagster's terms: keys, config and tags."""

from collections.abc import Collection
from typing import Any

from dagster import AssetCheckKey, AssetKey, Config, RunRequest
from pydantic import Field

from pipelines.core.graph import PYTHON, Check, Graph, Step, check_id
from pipelines.core.requests import Request

OP_NAME = "pipelines"
AUTOMATIC_TAG = "pipelines/automatic"
REASON_TAG = "pipelines/reason"  # why the run started, in a sentence
QUICK_TAG = "pipelines/quick"
SCHEDULE_JOB_TAG = "pipelines/schedule"
ONLY_OUTDATED_TAG = "pipelines/only_outdated"  # for a team's steps, as their run may have no op of ours


class BuildConfig(Config):
    """How to build the selection."""

    full_refresh: bool = Field(default=False, description="Build incremental tables from scratch.")
    only_outdated: bool = Field(
        default=False, description="Skip what is up to date, unless this is a full refresh."
    )
    excluded_checks: list[str] = Field(default=[], description="KEY:NAME of checks that guard no build.")
    windows_from: str | None = Field(default=None, description="Backfill the time windows from this time.")
    windows_to: str | None = Field(default=None, description="Backfill up to, but not including, this time.")


def asset_key(graph: Graph, key: str) -> AssetKey:
    return AssetKey(graph.nodes[key].dagster_key or key.split("/"))


def check_key(graph: Graph, step: str) -> AssetCheckKey:
    return AssetCheckKey(asset_key(graph, graph.checks[step].asset), graph.checks[step].name)


def step_ids(
    graph: Graph, assets: Collection[AssetKey] | None, checks: Collection[AssetCheckKey] | None
) -> frozenset[str]:
    """A key that the graph does not have is returned as Dagster spells it."""

    def keys(asset: AssetKey) -> list[str]:
        return graph.by_dagster_key.get(tuple(asset.path)) or ["/".join(asset.path)]

    ids = [key for asset in assets or () for key in keys(asset)]
    for check in checks or ():
        named = [check_id(key, check.name) for key in keys(check.asset_key)]
        ids += [step for step in named if step in graph.checks] or named[:1]
    return frozenset(ids)


def steps_by_op(graph: Graph, steps: Collection[Step]) -> dict[str, list[Step]]:
    """There is one op, unless a team's Python comes between the executor's steps."""
    ops: dict[str, list[Step]] = {}
    for step in graph.in_order(steps):
        if step.tool != PYTHON and (isinstance(step, Check) or not step.external):
            stage = graph.stages[step]
            ops.setdefault(f"{OP_NAME}_stage_{stage + 1}" if stage else OP_NAME, []).append(step)
    return ops


def run_config(graph: Graph, request: Request) -> dict[str, Any]:
    config: dict[str, Any] = {"full_refresh": request.full_refresh, "only_outdated": request.only_outdated}
    if request.excluded:
        config["excluded_checks"] = sorted(request.excluded)
    if request.span:
        config |= {
            name: time.isoformat()
            for name, time in zip(("windows_from", "windows_to"), request.span, strict=True)
            if time
        }
    return {"ops": {name: {"config": config} for name in steps_by_op(graph, graph.steps(request.ids))}}


def run_tags(graph: Graph, request: Request) -> dict[str, str]:
    has_python = any(step.tool == PYTHON for step in graph.steps(request.ids))
    applies = {ONLY_OUTDATED_TAG: has_python and request.only_outdated, QUICK_TAG: request.quick}
    return {tag: "true" for tag in applies if applies[tag]}


def selection(graph: Graph, ids: Collection[str]) -> tuple[list[AssetKey], list[AssetCheckKey]]:
    """With the steps that Dagster can only run together with these."""
    whole = sorted({*ids, *(other for step in graph.steps(ids) for other in step.runs_with)})
    assets = dict.fromkeys(asset_key(graph, step) for step in whole if step in graph.nodes)
    return list(assets), [check_key(graph, step) for step in whole if step in graph.checks]


def dagster_request(graph: Graph, request: Request, tags: dict[str, str] | None = None) -> RunRequest:
    assets, checks = selection(graph, request.ids)
    return RunRequest(
        asset_selection=assets,
        asset_check_keys=checks,
        run_config=run_config(graph, request),
        tags={**run_tags(graph, request), **(tags or {})},
    )
