"""Runs a request from a command, as a Dagster run in this process."""

import os
import socket
import sys
from contextlib import ExitStack

from pipelines.assets.graph_op import graph_assets
from pipelines.assets.instance import LOCATION, LOCATION_MODULE, open_instance
from pipelines.core.errors import Cancelled, PipelinesError
from pipelines.core.report import Listener, Report
from pipelines.core.requests import Request
from pipelines.dagster_internals.definitions import IMPLICIT_ASSET_JOB_NAME, job_of
from pipelines.dagster_internals.runs import create_run, execute_run, module_origin
from pipelines.execution.executor import Execution, names_for
from pipelines.execution.progress import Progress
from pipelines.sensors.run_requests import REASON_TAG, run_config
from pipelines.workspace import Workspace

PROCESS_TAG = "pipelines/process"


def run_request(workspace: Workspace, request: Request) -> Report:
    """Prints progress on standard error. Raises Cancelled after SIGINT or SIGTERM."""
    if not request.ids:
        return Report()
    names_for(workspace, request)  # a refusal comes before there is a run
    executions: list[Execution] = []
    with open_instance(workspace.config) as instance, ExitStack() as stack:

        def start(request: Request, relay: Listener, run_id: str) -> Execution:
            progress = Progress(lambda line: print(line, file=sys.stderr, flush=True), relay)
            stack.enter_context(progress.reminding())
            executions.append(Execution(workspace, request, None, progress, run_id))
            stack.callback(executions[0].stop)
            return executions[0]

        job = job_of(
            graph_assets(workspace.config, workspace.graph, workspace.graph.steps(request.ids), start),
            IMPLICIT_ASSET_JOB_NAME,
        )
        wanted = "what is out of date" if request.only_outdated else "its selection"
        tags = {
            PROCESS_TAG: f"{os.getpid()}@{socket.gethostname()}",
            REASON_TAG: f"A `pipelines` command asked to {'build' if request.assets else 'check'} {wanted}.",
        }
        run = create_run(
            instance,
            job,
            module_origin(LOCATION_MODULE, LOCATION),
            run_config(workspace.graph, request),
            tags,
        )
        failure = execute_run(instance, job, run)
    if any(each.is_cancelled for each in executions) or (not executions and "Interrupt" in str(failure)):
        raise Cancelled
    if not executions:
        raise PipelinesError(f"The run did not start. {failure}")
    if executions[0].error:
        raise executions[0].error
    if failure and executions[0].report.ok:
        raise Cancelled if "Interrupt" in failure else PipelinesError(failure)
    return executions[0].report
