"""The op that builds any part of the graph.

With one op, a run starts one process, holds its claims from start to end, and may cross between
projects in any order. The executor, not Dagster, orders the steps within it.
"""

import threading
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import Future, wait
from typing import Any

from dagster import AssetsDefinition, DagsterExecutionInterruptedError, Failure, OpExecutionContext

from pipelines.assets.relay import Relay
from pipelines.assets.run_status import RunStatus, is_automatic, tag_with_reason
from pipelines.assets.specs import asset_spec, check_spec
from pipelines.assets.step_request import ids_of, step_request
from pipelines.core.config import Config
from pipelines.core.errors import PipelinesError
from pipelines.core.graph import Check, Graph, Node, Step
from pipelines.core.report import Listener, Report
from pipelines.core.requests import Request
from pipelines.dagster_internals.definitions import subsettable_assets
from pipelines.dagster_internals.runs import step_has_failed
from pipelines.dagster_internals.steps import RunStep
from pipelines.execution.executor import Execution
from pipelines.execution.progress import problems
from pipelines.sensors.run_requests import BuildConfig, steps_by_op
from pipelines.sensors.views import view_updates

# Storing events slows the build, as both need the interpreter, so they are held back for up to this long.
_REPORT_SECONDS = 1.0
_WATCH_SECONDS = 0.2

Start = Callable[[Request, Listener, str], Execution]  # given the run's id too


def graph_assets(
    config: Config,
    graph: Graph,
    steps: Collection[Step],
    start: Start,
    *,
    in_location: bool = False,
    is_customized: bool = False,
) -> list[AssetsDefinition]:
    """The ops for those of `steps` that the executor runs. A code location's may be split by Dagster."""

    def op_for(name: str, own: list[Step]) -> AssetsDefinition:
        engines = {step.engine for step in own}
        return subsettable_assets(
            name,
            [asset_spec(config, graph, step) for step in own if isinstance(step, Node)],
            [check_spec(graph, step) for step in own if isinstance(step, Check)],
            BuildConfig,
            lambda context: _run(context, graph, start),
            pool=min(engines) if in_location and len(engines) == 1 else None,
            may_be_split=in_location,
            is_customized=is_customized,
        )

    return [op_for(name, own) for name, own in steps_by_op(graph, steps).items()]


def _stop_with_step(context: OpExecutionContext, execution: Execution, outcome: Future) -> None:
    """If an interrupt comes while Dagster stores an event, it ends the step and never resumes the op."""
    while not wait([outcome], timeout=_WATCH_SECONDS).done:
        if execution.is_cancelled or step_has_failed(context):
            return execution.stop()


def _run(context: OpExecutionContext, graph: Graph, start: Start) -> Iterator[Any]:
    step = RunStep(context.get_step_execution_context())

    def say_waiting(pool: str) -> None:
        context.log.info(f"Waiting for a slot in the pool {pool}.")

    tag_with_reason(step)
    try:
        request, skipped = step_request(step, graph)
        relay = Relay(step, context.log, graph, request)
        with step.in_pools({each.engine for each in graph.steps(request.ids)}, say_waiting):
            relay.execution = start(request, relay, context.run.run_id)
            report = yield from _execute(context, step, relay)
    except PipelinesError as error:
        RunStatus(step, graph, Report(failed={"": str(error)})).withdraw_what_was_not_tried()
        raise Failure(str(error)) from None
    relay.log_slowest_steps()
    status = RunStatus(step, graph, report)
    is_known = status.is_known_incident(relay.execution.observed, relay.failing_before)
    status.withdraw_what_was_not_tried()
    yield from status.held_back()
    errors = {name for name, ran in report.checks.items() if ran.is_error}
    unsound = {*report.failed, *report.held, *errors}
    if report.built:
        yield from view_updates(step.instance, step.location_graph)
    yield from step.release(lambda key: unsound.isdisjoint(ids_of(graph, [key])))
    only_waits = not (report.failed or errors)
    if is_known:
        context.log.warning("\n".join(["This has failed an earlier run already.", *problems(report)]))
    elif only_waits and (is_automatic(step) or skipped.issuperset(report.held.values())):
        if report.held:  # the step that they wait for has raised any alert that is due
            context.log.warning("\n".join(problems(report)))
    else:
        relay.show_failed_windows()
        raise Failure("\n".join(problems(report)), allow_retries=not only_waits)


def _execute(context: OpExecutionContext, step: RunStep, relay: Relay) -> Generator[Any, None, Report]:
    def events() -> Iterator[Any]:
        return step.report(relay.events(), may_fail_step=not is_automatic(step))

    execution = relay.execution
    outcome = execution.start()
    try:
        threading.Thread(target=_stop_with_step, args=(context, execution, outcome)).start()
        while not wait([outcome], timeout=_REPORT_SECONDS).done:
            yield from events()
            relay.log_running_steps()
    except (DagsterExecutionInterruptedError, KeyboardInterrupt):
        execution.stop()
        yield from events()  # what was built before the cancel
        raise
    finally:
        execution.stop()
    yield from events()
    return outcome.result()
