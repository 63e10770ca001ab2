"""Surrounds the Dagster steps of a team's own assets and checks, so that the planner knows of them."""

from collections.abc import Iterator
from contextlib import ExitStack, chdir

from dagster import AssetCheckEvaluation, AssetCheckSeverity, DagsterEvent, Failure

from pipelines.assets.run_status import STILL_FAILING_TAG, is_automatic
from pipelines.assets.step_request import excluded_checks, ids_of, is_only_outdated
from pipelines.core.errors import PipelinesError
from pipelines.core.graph import PYTHON, Check, Node, Step
from pipelines.core.naming import Names
from pipelines.core.requests import Request
from pipelines.dagster_internals.patches import StepWrapper
from pipelines.dagster_internals.runs import tag_run
from pipelines.dagster_internals.status import failed_before, withdraw_plans
from pipelines.dagster_internals.steps import (
    DagsterAssetCheckFailedError,
    RunStep,
    StepExecutionContext,
    declared_version,
    result_of,
)
from pipelines.execution.executor import names_for
from pipelines.execution.python_steps import HELD_BACK, PythonSteps
from pipelines.sensors.run_requests import check_key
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
            if obstacle and obstacle.startswith(HELD_BACK) and is_automatic(step):  # the check was the alert
                yield from step.succeed_without_running(obstacle, with_outputs=False)
                withdraw_plans(step.instance, step.run, set(step.outputs.values()))
            elif obstacle:
                raise Failure(obstacle, allow_retries=False)
            elif step.is_whole_asset and is_only_outdated(step) and steps.is_up_to_date():
                yield from step.succeed_without_running("It is up to date.", with_outputs=True)
            else:
                steps.begin()
                yield from _until_the_end(workspace, step, events, steps)
        except PipelinesError as error:
            raise Failure(str(error)) from None


def _until_the_end(
    workspace: Workspace, step: RunStep, events: Iterator[DagsterEvent], steps: PythonSteps
) -> Iterator[DagsterEvent]:
    graph, built, errors = workspace.graph, dict[Node, str | None](), dict[Check, bool]()
    try:
        for event in events:
            if isinstance(result := result_of(event), AssetCheckEvaluation):
                is_error = not result.passed and result.severity is AssetCheckSeverity.ERROR
                for id_ in ids_of(graph, [result.asset_check_key]) & graph.checks.keys():
                    errors[graph.checks[id_]] = is_error and graph.checks[id_].blocking
            elif result:
                for id_ in ids_of(graph, [result.asset_key]) & graph.nodes.keys():
                    built[graph.nodes[id_]] = declared_version(result)
            elif (
                event.is_step_success and step.outputs
            ):  # before Dagster starts the steps that read the records
                steps.end(built, errors, ok=True)
            yield event
    except Exception as error:
        steps.end(built, errors, ok=False)
        failing = [check for check in errors if errors[check]]
        is_known = all(
            steps.was_failing(check) and failed_before(step.instance, step.run, check_key(graph, check.id))
            for check in failing
        )
        if not (isinstance(error, DagsterAssetCheckFailedError) and is_automatic(step) and is_known):
            raise
        # One incident is one alert. The check's record goes on holding back what it guards.
        tag_run(step.instance, step.run, STILL_FAILING_TAG, ", ".join(check.id for check in failing))
        yield step.success()
