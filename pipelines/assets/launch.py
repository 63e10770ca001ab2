"""Runs a request from a command, as a Dagster run in this process."""

import os
import socket
import sys
from contextlib import ExitStack, nullcontext

from dagster import DagsterEvent, DagsterInstance, JobDefinition, in_process_executor

from pipelines.assets.instance import LOCATION, LOCATION_MODULE, open_instance
from pipelines.assets.jobs import has_python, invalid_definitions_as_usage_error, job_for
from pipelines.assets.run_report import RunReport
from pipelines.core.errors import Cancelled, PipelinesError
from pipelines.core.graph import Graph
from pipelines.core.naming import Names
from pipelines.core.report import Listener, Report
from pipelines.core.requests import Request
from pipelines.dagster_internals.definitions import IMPLICIT_ASSET_JOB_NAME
from pipelines.dagster_internals.runs import (
    ReconstructableJob,
    create_run,
    execute_run,
    module_job,
    module_origin,
    was_interrupted,
)
from pipelines.execution.executor import Execution, names_for
from pipelines.execution.progress import Progress
from pipelines.sensors.run_requests import REASON_TAG, run_config, run_tags, selection
from pipelines.workspace import Workspace

PROCESS_TAG = "pipelines/process"


def run_request(workspace: Workspace, request: Request, names: Names | None = None) -> Report:
    """Prints progress on standard error. Raises Cancelled after SIGINT or SIGTERM.

    A run with `names` of its own, as that of `ci`, is kept out of Dagster's history.
    """
    if not request.ids:
        return Report()
    if not names:
        names_for(workspace, request)  # a refusal comes before there is a run
    graph, team = workspace.graph, workspace.team
    steps = graph.steps({*request.ids, *(id_ for step in graph.steps(request.ids) for id_ in step.runs_with)})
    progress = Progress(_show, Listener(), in_terminal=sys.stderr.isatty())
    result = RunReport(graph, progress)
    with ExitStack() as stack:
        instance = stack.enter_context(
            DagsterInstance.ephemeral() if names else open_instance(workspace.config)
        )
        stack.enter_context(progress.reminding())

        def start(request: Request, relay: Listener, run_id: str) -> Execution:
            progress.relay_to(relay)
            result.executions.append(execution := Execution(workspace, request, names, progress, run_id))
            stack.callback(execution.stop)
            return execution

        def on_event(event: DagsterEvent) -> None:
            if event.is_step_success or event.is_step_failure or event.is_step_up_for_retry:
                progress.relay_to(Listener())
            result.read(job, event, in_process=runnable is job)

        runnable: JobDefinition | ReconstructableJob
        executor = team.defs.executor if team and has_python(steps) and not names else None
        with invalid_definitions_as_usage_error(team.file) if team else nullcontext():
            if executor is None or executor is in_process_executor:
                runnable = job = job_for(workspace, steps, start, IMPLICIT_ASSET_JOB_NAME, names)
            else:  # other processes load the code location, which finds its configuration by these
                os.environ.update(
                    PIPELINES_CONFIG=str(workspace.config.file), PIPELINES_ENV=workspace.config.env or ""
                )
                runnable = module_job(LOCATION_MODULE, *selection(graph, request.ids))
                job = runnable.get_definition()
            origin = module_origin(LOCATION_MODULE, LOCATION)
            run = create_run(instance, job, origin, run_config(graph, request), _tags(graph, request))
        if has_python(steps):
            progress.planned(steps)
        failure = execute_run(instance, runnable, run, on_event)
    if result.is_cancelled or was_interrupted(failure):
        raise Cancelled
    if error := next((each.error for each in result.executions if each.error), None):
        raise error
    report = result.whole(steps)
    if failure and report.ok:
        raise PipelinesError(failure if result.executions else f"The run did not start. {failure}")
    return report


def _show(line: str) -> None:
    """A line that ends in a carriage return is replaced by the next."""
    erase = "\x1b[K" * sys.stderr.isatty()
    print(erase + line, end="" if line.endswith("\r") else "\n", file=sys.stderr, flush=True)


def _tags(graph: Graph, request: Request) -> dict[str, str]:
    wanted = "what is out of date" if request.only_outdated else "its selection"
    return {
        **run_tags(graph, request),
        PROCESS_TAG: f"{os.getpid()}@{socket.gethostname()}",
        REASON_TAG: f"A `pipelines` command asked to {'build' if request.assets else 'check'} {wanted}.",
    }
