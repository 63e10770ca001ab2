"""Surrounds the Dagster steps of a team's own assets and checks, so that the planner knows of them."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, chdir

from dagster import AssetCheckEvaluation, AssetCheckSeverity, AssetKey, DagsterEvent, Failure

from pipelines.assets.run_status import STILL_FAILING_TAG, is_automatic, key_of
from pipelines.assets.step_request import excluded_checks, ids_of, is_only_outdated
from pipelines.core.errors import PipelinesError
from pipelines.core.graph import PYTHON, Check, Graph, Node, Step, asset_of
from pipelines.core.naming import Names
from pipelines.core.requests import Request
from pipelines.dagster_internals.patches import StepWrapper
from pipelines.dagster_internals.runs import tag_run
from pipelines.dagster_internals.status import failed_before, withdraw_plans
from pipelines.dagster_internals.steps import (
    DagsterAssetCheckFailedError,
    Key,
    RunStep,
    StepExecutionContext,
    declared_version,
    result_of,
)
from pipelines.execution.executor import names_for
from pipelines.execution.python_steps import HELD_BACK, PythonSteps
from pipelines.sensors.run_requests import asset_key
from pipelines.sensors.staleness import held_back
from pipelines.workspace import Workspace


def step_wrapper(loaded: Workspace, names: Names | None = None) -> StepWrapper:
    """`loaded` has the code that the steps run, so theirs are the hashes to record."""

    def wrap(context: StepExecutionContext, events: Iterator[DagsterEvent]) -> Iterator[DagsterEvent]:
        step, graph = RunStep(context), loaded.graph
        if step.is_graph_op:
            return events
        # An inner op of a graph-backed asset reports nothing, but it may be the one that reads the inputs.
        keys = step.outputs.values() or step.keys_fed()
        found = (graph.nodes.get(id_) or graph.checks.get(id_) for id_ in ids_of(graph, keys))
        own = [each for each in found if each and each.tool == PYTHON]
        return _in_team_folder(loaded, _recorded(loaded, names, step, own, events) if own else events)

    return StepWrapper(wrap)


def _in_team_folder(workspace: Workspace, events: Iterator[DagsterEvent]) -> Iterator[DagsterEvent]:
    assert workspace.team
    with workspace.team.importable(), chdir(workspace.config.root):
        yield from events


def _recorded(
    workspace: Workspace, names: Names | None, step: RunStep, own: list[Step], events: Iterator[DagsterEvent]
) -> Iterator[DagsterEvent]:
    def say_waiting(engine: str) -> None:
        step.log.info(f"Waiting for another run that is building this, on {engine}.")

    with ExitStack() as stack:
        try:
            request = Request(assets=frozenset(each.id for each in own if isinstance(each, Node)))
            names, writable = (names, True) if names else names_for(workspace, request)
            claiming = PythonSteps.claiming(
                workspace, names, own, step.run.run_id, say_waiting, writable=writable
            )
            steps = stack.enter_context(claiming)
            obstacle = steps.obstacle(excluded_checks(step))
            if obstacle and obstacle.startswith(HELD_BACK):
                yield from _hold_back(
                    workspace.graph, step, step.keys_fed(), obstacle.removeprefix(HELD_BACK)
                )
                if not is_automatic(step):  # for a sensor's run, the check was the alert
                    raise Failure(obstacle, allow_retries=False)
                yield from step.succeed_without_running(obstacle, with_outputs=False)
            elif obstacle:
                raise Failure(obstacle, allow_retries=False)
            elif step.is_whole_asset and is_only_outdated(step) and steps.is_up_to_date():
                # Otherwise it would show as failed if another step fails the run.
                withdraw_plans(step.instance, step.run, step.keys_fed())
                yield from step.succeed_without_running("It is up to date.", with_outputs=True)
            else:
                steps.begin()
                yield from _until_the_end(workspace.graph, step, own, events, steps)
        except PipelinesError as error:
            raise Failure(str(error)) from None


def _until_the_end(
    graph: Graph, step: RunStep, own: list[Step], events: Iterator[DagsterEvent], steps: PythonSteps
) -> Iterator[DagsterEvent]:
    built, errors = dict[Node, str | None](), dict[Check, bool]()
    try:
        for event in events:
            if isinstance(result := result_of(event), AssetCheckEvaluation):
                is_error = not result.passed and result.severity is AssetCheckSeverity.ERROR
                for id_ in ids_of(graph, [result.asset_check_key]) & graph.checks.keys():
                    check = graph.checks[id_]
                    # Trying a check again would run its asset's function again, which only a gate is worth.
                    errors[check] = is_error and (
                        check.blocking or graph.nodes.keys().isdisjoint(check.runs_with)
                    )
            elif result:
                for id_ in ids_of(graph, [result.asset_key]) & graph.nodes.keys():
                    built[graph.nodes[id_]] = declared_version(result)
            elif event.is_step_success and step.outputs:
                steps.end(built, errors, ok=True)  # before Dagster starts the steps that read the records
            yield event
    except Exception as error:
        if step.will_be_retried(error):
            raise
        steps.end(built, errors, ok=False)
        unreported = [each for each in own if each not in built and each not in errors]
        is_verdict = isinstance(error, DagsterAssetCheckFailedError)
        failing: list[Step] = [c for c in errors if errors[c] and c.blocking] if is_verdict else unreported
        failing = [each for each in failing if isinstance(each, Node)] or failing
        for each in failing:
            if isinstance(each, Node) or each.blocking:
                below = step.later_assets_below(asset_key(graph, asset_of(each)))
                yield from _hold_back(graph, step, below.difference(step.keys_fed()), each.id)
        # A step that joins several outputs would go on with those that it has, if this one did not fail.
        can_skip = step.is_whole_asset and (is_verdict or not errors)
        keys = {each: key_of(graph, each.id) for each in failing}
        is_known = all(steps.was_failing(s) and failed_before(step.instance, step.run, keys[s]) for s in keys)
        if not (failing and can_skip and is_automatic(step) and is_known):
            raise
        # One incident is one alert. The records go on holding back what waits for these.
        tag_run(step.instance, step.run, STILL_FAILING_TAG, ", ".join(each.id for each in failing)[:500])
        withdraw_plans(step.instance, step.run, {key_of(graph, each.id) for each in unreported})
        yield from step.end_without_failing()


def _hold_back(graph: Graph, step: RunStep, keys: Collection[Key], cause: str) -> Iterator[DagsterEvent]:
    """Has these assets, and the team's others below them, say what they wait for and not show as failed."""
    assets = {key for key in keys if isinstance(key, AssetKey)}
    assets = assets.union(*map(step.later_assets_below, assets))
    withdraw_plans(step.instance, step.run, {*keys, *assets, *step.checks_of_later_steps(assets)})
    return (step.observation(held_back(graph, key, cause)) for key in sorted(assets))
