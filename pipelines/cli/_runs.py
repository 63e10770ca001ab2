"""What `build`, `sync` and `check` share."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import click

from pipelines.assets.selection import command_selection
from pipelines.cli._artifacts import Artifacts
from pipelines.cli._options import Wanted
from pipelines.cli._output import print_json, progress, stdout_to_stderr
from pipelines.cli._signals import cancelled_by_signals
from pipelines.core.graph import Graph
from pipelines.core.report import Report
from pipelines.core.requests import Request, backfill_request
from pipelines.core.windows import Span
from pipelines.execution.executor import names_for
from pipelines.execution.progress import problems
from pipelines.workspace import Workspace


def selected(workspace: Workspace, wanted: Wanted, everything: Request) -> Request:
    """The part of a request for the whole graph that the options select."""
    return command_selection(workspace, *wanted).narrow(everything)


def run_selection(
    request_for: Callable[[Graph], Request],
    select: Wanted,
    artifacts: Path | None,
    as_json: bool,
    span: Span | None = None,
) -> NoReturn:
    def run(workspace: Workspace) -> Report:
        request = backfill_request(
            workspace.graph, selected(workspace, select, request_for(workspace.graph)), span
        )
        deferred = names_for(workspace, request)[0].deferred if workspace.config.defer else frozenset()
        from pipelines.assets.launch import run_request  # Dagster is slow to import

        report = run_request(workspace, request.without(deferred))
        report.unchanged += sorted(request.assets & deferred)
        return report

    run_and_exit(with_artifacts(run, artifacts), as_json)


def with_artifacts(run: Callable[[Workspace], Report], folder: Path | None) -> Callable[[Workspace], Report]:
    def run_and_write(workspace: Workspace) -> Report:
        artifacts = Artifacts(workspace, folder)
        report = run(workspace)
        artifacts.write(report)
        return report

    return run_and_write


def run_and_exit(run: Callable[[Workspace], Report], as_json: bool) -> NoReturn:
    started = time.monotonic()
    with cancelled_by_signals(), stdout_to_stderr():
        workspace = Workspace.load()
        report = run(workspace)
    skipped = [*report.unchanged, *(step for step in report.held if step in workspace.graph.nodes)]
    failed = [step for step in report.failed if step not in workspace.graph.checks]
    checks = [(ran.check, ran.verdict.passed) for ran in report.checks.values()]
    checks += [(workspace.graph.checks[step], False) for step in report.failed if step not in failed]
    if not report.ok:
        progress("\n" + "\n".join(problems(report)))
    if as_json:
        listed = [{"asset": check.asset, "name": check.name, "passed": passed} for check, passed in checks]
        print_json({"built": list(report.built), "skipped": skipped, "failed": failed, "checks": listed})
    elif report.ok and not (report.built or report.checks):
        click.echo("Everything is up to date." if report.unchanged else "Nothing to do.")
    else:
        passed = sum(passed for _, passed in checks)
        warned = sum(not (ran.verdict.passed or ran.is_error) for ran in report.checks.values())
        click.echo(
            f"\n{'Done' if report.ok else 'FAILED'} in {time.monotonic() - started:.1f} s. "
            f"Assets: {len(report.built)} built, {len(skipped)} skipped, {len(failed)} failed. "
            f"Checks: {passed} passed, {warned} warned, {len(checks) - passed - warned} failed."
        )
    sys.exit(0 if report.ok else 1)
