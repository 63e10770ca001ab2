"""What one step of a Dagster run asks of the executor."""

from collections.abc import Collection
from dataclasses import replace

from dagster import AssetCheckKey, AssetKey

from pipelines.assets.partitions import asked_span
from pipelines.core.graph import CheckKind, Graph
from pipelines.core.requests import Request, backfill_request
from pipelines.core.windows import Span
from pipelines.dagster_internals.runs import is_manual_reexecution
from pipelines.dagster_internals.steps import RunStep
from pipelines.sensors.run_requests import ONLY_OUTDATED_TAG, QUICK_TAG, step_ids


def ids_of(graph: Graph, keys: Collection[AssetKey | AssetCheckKey]) -> frozenset[str]:
    assets = [key for key in keys if isinstance(key, AssetKey)]
    return step_ids(graph, assets, [key for key in keys if isinstance(key, AssetCheckKey)])


def is_only_outdated(step: RunStep) -> bool:
    asked = ONLY_OUTDATED_TAG in step.run.tags or _is_set(step, "only_outdated")
    # Someone who re-executes a sensor's run wants it done again, up to date or not.
    return asked and not is_manual_reexecution(step.run) and not _is_set(step, "full_refresh")


def _is_set(step: RunStep, setting: str) -> bool:
    """A setting for any of our ops holds for the whole run."""
    return any(config.get(setting) for config in step.graph_op_configs())


def excluded_checks(step: RunStep) -> frozenset[str]:
    return frozenset(id_ for each in step.graph_op_configs() for id_ in each.get("excluded_checks", ()))


def step_request(step: RunStep, graph: Graph) -> tuple[Request, frozenset[str]]:
    """The request, and those of its `stopped` assets that did not fail but were skipped."""
    assets_def = step.assets_def
    assert assets_def
    assets, checks = ids_of(graph, assets_def.keys), ids_of(graph, assets_def.check_keys)
    if assets:  # Dagster selects every check with its asset, but a drift check runs only when asked for
        checks = frozenset(each for each in checks if graph.checks[each].kind is not CheckKind.DRIFT)
    only_outdated = is_only_outdated(step)
    # With `only_outdated`, the planner can tell what is due after an asset that had nothing new.
    failed, skipped = (ids_of(graph, keys) for keys in step.unmet_inputs(unchanged_too=not only_outdated))
    nodes = {key: graph.nodes[id_] for key in assets_def.keys for id_ in ids_of(graph, [key])}
    request = Request(
        assets,
        checks,
        only_outdated,
        _is_set(step, "full_refresh"),
        excluded=excluded_checks(step),
        stopped=failed | skipped,
        elsewhere=ids_of(graph, step.checks_of_other_steps()),
        # A model that has materialized some windows may have more to build.
        done=ids_of(graph, step.earlier_successes()) - {node.key for node in nodes.values() if node.windows},
        quick=only_outdated and QUICK_TAG in step.run.tags,
    )
    span = asked_span(step, assets_def, nodes) or _configured_span(step)
    # One op of several may have none of the run's windowed models.
    is_windowed = step.is_alone or any(node.windows for node in nodes.values())
    return backfill_request(graph, request, span) if is_windowed else replace(request, span=span), skipped


def _configured_span(step: RunStep) -> Span | None:
    spans = (Span.parse(each.get("windows_from"), each.get("windows_to")) for each in step.graph_op_configs())
    return next(filter(None, spans), None)
