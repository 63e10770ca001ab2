"""The op that builds any part of the graph.

With one op, a run starts one process, holds its claims from start to end, and may cross between
projects in any order. The executor, not Dagster, orders the steps within it.
"""

import threading
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import Future, wait
from typing import Any

from dagster import AssetsDefinition, DagsterExecutionInterruptedError, Failure, OpExecutionContext

from pipelines.assets.events import built_event, check_event
from pipelines.assets.specs import asset_spec, check_spec
from pipelines.assets.step_request import ids_of, step_request
from pipelines.core.builder import Built
from pipelines.core.config import Config
from pipelines.core.errors import PipelinesError
from pipelines.core.graph import Check, Graph, Node, Step
from pipelines.core.report import CheckResult, Listener, Report
from pipelines.core.requests import Request
from pipelines.dagster_internals.definitions import subsettable_assets
from pipelines.dagster_internals.runs import step_has_failed
from pipelines.dagster_internals.steps import RunStep
from pipelines.execution.executor import Execution
from pipelines.execution.progress import problems
from pipelines.sensors.run_requests import BuildConfig, steps_by_op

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
    is_standard: bool = True,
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
            is_standard=is_standard,
        )

    return [op_for(name, own) for name, own in steps_by_op(graph, steps).items()]


class _Relay(Listener):
    """Queues what the run's threads report, since only the op's own thread may give it to Dagster."""

    def __init__(self, context: OpExecutionContext, graph: Graph, request: Request) -> None:
        self._graph = graph
        self._log = context.log
        self._request = request
        self._queued: deque[Callable[[], Any]] = deque()

    def log(self, line: str) -> None:
        self._queued.append(lambda: self._log.info(line))

    def built(self, node: Node, built: Built) -> None:
        self._queued.append(
            lambda: built_event(self._graph, node, built, selected=node.key in self._request.assets)
        )

    def checked(self, result: CheckResult) -> None:
        self._queued.append(
            lambda: check_event(self._graph, result, selected=result.check.id in self._request.checks)
        )

    def failed(self, name: str, problem: str) -> None:
        self._queued.append(lambda: self._log.error(f"{name} failed: {problem}"))

    def events(self) -> Iterator[Any]:
        while self._queued:
            if event := self._queued.popleft()():
                yield event


def _stop_with_step(context: OpExecutionContext, execution: Execution, outcome: Future) -> None:
    """If an interrupt comes while Dagster stores an event, it ends the step and never resumes the op."""
    while not wait([outcome], timeout=_WATCH_SECONDS).done:
        if execution.is_cancelled or step_has_failed(context):
            return execution.stop()


def _run(context: OpExecutionContext, graph: Graph, start: Start) -> Iterator[Any]:
    step = RunStep(context.get_step_execution_context())

    def say_waiting(pool: str) -> None:
        context.log.info(f"Waiting for a slot in the pool {pool}.")

    try:
        request, skipped = step_request(step, graph)
        with step.in_pools({each.engine for each in graph.steps(request.ids)}, say_waiting):
            report = yield from _execute(context, step, graph, request, start)
    except PipelinesError as error:
        raise Failure(str(error)) from None
    errors = {name for name, ran in report.checks.items() if ran.is_error}
    unsound = {*report.failed, *report.held, *errors}
    yield from step.release(lambda key: unsound.isdisjoint(ids_of(graph, [key])))
    if report.failed or errors or not skipped.issuperset(report.held.values()):
        # Trying again cannot help what only waits for another step.
        raise Failure("\n".join(problems(report)), allow_retries=bool(report.failed or errors))


def _execute(
    context: OpExecutionContext, step: RunStep, graph: Graph, request: Request, start: Start
) -> Generator[Any, None, Report]:
    relay = _Relay(context, graph, request)
    execution = start(request, relay, context.run.run_id)
    outcome = execution.start()
    try:
        threading.Thread(target=_stop_with_step, args=(context, execution, outcome)).start()
        while not wait([outcome], timeout=_REPORT_SECONDS).done:
            yield from step.report(relay.events())
    except (DagsterExecutionInterruptedError, KeyboardInterrupt):
        execution.stop()
        yield from step.report(relay.events())  # what was built before the cancel
        raise
    finally:
        execution.stop()
    yield from step.report(relay.events())
    return outcome.result()
