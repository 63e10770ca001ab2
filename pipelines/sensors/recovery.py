"""Builds what failed, and what waited for it, once its code or its inputs have changed.

It is for the assets that no stream needs. Nobody asked to keep those live, so time alone retries nothing.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

from dagster import DagsterInstance

from pipelines.core.config import Config
from pipelines.core.graph import CheckKind, Graph, Node, Step, asset_of
from pipelines.core.naming import Names
from pipelines.core.planner import Planner
from pipelines.core.requests import steps_request, sync_request
from pipelines.dagster_internals.history import unfulfilled_runs
from pipelines.dagster_internals.status import shown_as_failed
from pipelines.sensors.run_requests import asset_key, check_key, step_ids
from pipelines.sensors.watch import Decision
from pipelines.state.observer import Observer
from pipelines.workspace import Workspace


def unfed_assets(config: Config, graph: Graph) -> set[str]:
    """Those that no stream's sensor looks at, and that have a build or a check which could fail."""
    unfed = graph.nodes.keys() - graph.upstream(graph.downstream(config.streams))
    return {key for key in unfed if not graph.nodes[key].external or _checks(graph, [key])}


def _checks(graph: Graph, keys: Collection[str]) -> list[str]:
    kinds = (CheckKind.DATA, CheckKind.UNIT)
    return [check.id for key in keys for check in graph.checks_on[key] if check.kind in kinds]


def decide_after_fix(
    instance: DagsterInstance,
    workspace: Workspace,
    keys: Collection[str],
    busy: Callable[[Names, Collection[Step]], Collection[Step]],
) -> Decision:
    """Contacts no engine unless the UI shows one of these assets, or a check of theirs, as failed."""
    graph = workspace.graph
    keys = graph.nodes.keys() & set(keys)
    unbuilt = unfulfilled_runs(instance, [asset_key(graph, key) for key in keys])
    checks = [check_key(graph, check) for check in _checks(graph, keys)]
    windowed = [asset_key(graph, key) for key in keys if graph.nodes[key].windows]
    shown = graph.steps(step_ids(graph, *shown_as_failed(instance, unbuilt, windowed, checks)))
    if not shown:
        return Decision(None, "Nothing shows as failed.")
    names, roots = workspace.names(create=False), {asset_of(step) for step in shown}
    waited = graph.downstream(roots) & step_ids(graph, unbuilt, ())
    request = sync_request(graph, waited | roots)
    planner = Planner(names, replace(request, with_prerequisites=True))
    observed = Observer(workspace, names).observe(planner.scope, quick=True)
    failed = [step for step in graph.in_order(shown) if observed.record(step).failures]
    for node in (step for step in failed if isinstance(step, Node)):
        record = observed.record(node)
        if record.failed_inputs not in ("", observed.failure_hash(node)):
            observed.records[node] = replace(record, retry_at=0)
    # With no failure on record, as when an engine was out of reach, nothing would tell when to try again.
    unexplained = {step for step in shown if isinstance(step, Node) and step not in failed}
    plan = planner.plan(observed, now=0)  # a time at which no backoff has ended
    plan = planner.plan(observed, now=0, busy={*unexplained, *busy(names, plan.steps)})
    if not (failed and plan.steps):
        first = min(step.id for step in failed or shown)
        return Decision(None, f"{first} failed, and waits for a change to its code or its inputs.")
    step, why = next(iter(plan.steps.items()))
    return Decision(steps_request(plan.steps), f"{failed[0].id} may be fixed. {step.id}: {why}.")
