"""Watches the tables that depend on the clock and that no stream's sensor looks at."""

import time
from collections.abc import Callable, Collection

from pipelines.core.config import Config
from pipelines.core.graph import Graph, Step, adds_again
from pipelines.core.implicit import CLOCK
from pipelines.core.naming import Names
from pipelines.core.observation import Observation
from pipelines.core.planner import Planner
from pipelines.core.requests import steps_request, sync_request
from pipelines.sensors.watch import Decision
from pipelines.state.implicit import InputReader
from pipelines.state.observer import Observer
from pipelines.state.records import StepRecords
from pipelines.workspace import Workspace


def clocked_assets(config: Config, graph: Graph) -> set[str]:
    """The assets that read the clock, and their descendants."""
    readers = (
        key
        for key, node in graph.nodes.items()
        if any(read.kind in CLOCK for read in node.implicit) and not adds_again(node)
    )
    below = graph.downstream(set(readers) - graph.downstream(config.streams))
    return {key for key in below if not graph.nodes[key].external}


def decide_by_clock(
    workspace: Workspace, keys: Collection[str], busy: Callable[[Names, Collection[Step]], Collection[Step]]
) -> Decision:
    """Reads only records until the clock makes one of these assets out of date."""
    graph, names = workspace.graph, workspace.names(create=False)
    steps = graph.steps(graph.nodes.keys() & set(keys))
    recorded = Observation(graph, StepRecords(workspace, names).read(steps))
    InputReader(workspace, names, recorded).look(steps, only=CLOCK)
    due = [step.id for step in steps if any(read.kind in CLOCK for read in recorded.changed_implicit(step))]
    if not due:
        return Decision(None, "No table is due for the clock.")
    planner = Planner(names, sync_request(graph, graph.downstream(due) & set(keys)))
    observed, now = Observer(workspace, names).observe(planner.scope, quick=True), time.time()
    plan = planner.plan(observed, now=now)
    plan = planner.plan(observed, now=now, busy=busy(names, plan.steps))
    if not plan.steps:
        return Decision(None, f"{min(due)} is due, and waits for a run or a retry.")
    step, why = next(iter(plan.steps.items()))
    return Decision(steps_request(plan.steps), f"{step.id}: {why}.")
