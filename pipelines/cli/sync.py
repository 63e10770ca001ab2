from dataclasses import replace
from pathlib import Path

import click

from pipelines.cli._artifacts import artifacts_option
from pipelines.cli._options import Wanted, defer_option, json_option, selection_options
from pipelines.cli._runs import run_and_exit, selected, with_artifacts
from pipelines.core.cancellation import interruptibly
from pipelines.core.planner import Plan, Planner
from pipelines.core.report import Report
from pipelines.core.requests import Request, steps_request, sync_request
from pipelines.execution.executor import names_for
from pipelines.execution.feeders import prime_streams
from pipelines.state.observer import Observer
from pipelines.state.upgrade import store_upgraded_records
from pipelines.workspace import Workspace


@click.command("sync")
@selection_options
@defer_option
@artifacts_option
@json_option
def command(select: Wanted, artifacts: Path | None, as_json: bool) -> None:
    """Build only what is out of date, then exit."""

    def sync(workspace: Workspace) -> Report:
        graph = workspace.graph
        everything = selected(workspace, select, sync_request(graph))
        plan = interruptibly(lambda: _plan(workspace, everything), workspace.cancellation())
        request = steps_request([*plan.steps, *plan.waiting, *plan.unverified])
        request = replace(request, excluded=everything.excluded)
        report = Report()
        if request.ids:  # with nothing to do, there is no run
            from pipelines.assets.launch import run_request

            report = run_request(workspace, request)
        left = everything.assets - request.assets - report.built.keys() - report.failed.keys()
        report.unchanged += [node.id for node in graph.in_order(graph.steps(left))]
        return report

    run_and_exit(with_artifacts(sync, artifacts), as_json)


def _plan(workspace: Workspace, request: Request) -> Plan:
    names, writable = names_for(workspace, request)
    planner = Planner(names, request)
    prime_streams(workspace, names, planner.selected)
    observed = Observer(workspace, names).observe(planner.selected)
    if writable:
        store_upgraded_records(workspace, names, observed)
    return planner.plan(observed)
