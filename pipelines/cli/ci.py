import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import click

from pipelines.branches.deferral import Deferral, deferral_for, differing_from_production
from pipelines.branches.names import Owner
from pipelines.ci.changes import commit_of, deferral_since
from pipelines.ci.reports import Case, cases, junit_xml, markdown_summary
from pipelines.ci.schemas import ci_owner, drop_schemas, fresh_names, one_run_at_a_time
from pipelines.cli._artifacts import Artifacts, artifacts_option
from pipelines.cli._options import json_option, vars_option
from pipelines.cli._output import progress
from pipelines.cli._runs import run_and_exit
from pipelines.core.cancellation import interruptibly
from pipelines.core.errors import PipelinesError, UsageError
from pipelines.core.graph import PYTHON
from pipelines.core.naming import Names
from pipelines.core.report import Listener, Report
from pipelines.core.requests import Request, build_request
from pipelines.execution.executor import execute, refuse_environment
from pipelines.execution.progress import Progress
from pipelines.workspace import Workspace

_FILE = click.Path(dir_okay=False, resolve_path=True, path_type=Path)


class _Signalled(KeyboardInterrupt):
    """SIGINT or SIGTERM arrived."""


class _Signals:
    """The first signal stops the run. Later ones are ignored, so that cleaning up can finish."""

    def __init__(self) -> None:
        self.received = 0
        self.interrupting = True

    def _handle(self, number: int, frame: object) -> None:
        self.received = number
        if self.interrupting:
            self.interrupting = False
            raise _Signalled

    @contextmanager
    def handled(self) -> Iterator[None]:
        previous = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        if self.received:
            progress(f"Stopped by {signal.Signals(self.received).name}.")
            sys.exit(128 + self.received)


@click.command("ci")
@click.option("--changed-since", metavar="REF", help="Build only what differs from REF, and its descendants.")
@click.option("--defer", is_flag=True, help="Build only what differs from production, and its descendants.")
@click.option("--persist", is_flag=True, help="Keep the schemas afterwards.")
@click.option("--junit", type=_FILE, help="Where to write JUnit XML. Default: .pipelines/ci/junit.xml")
@click.option("--summary", type=_FILE, help="Where to write Markdown. Default: .pipelines/ci/summary.md")
@vars_option
@artifacts_option
@json_option
def command(
    changed_since: str | None,
    defer: bool,
    persist: bool,
    junit: Path | None,
    summary: Path | None,
    artifacts: Path | None,
    as_json: bool,
) -> None:
    """Build and check this branch in schemas of its own, then drop them."""
    if defer and changed_since is not None:
        raise UsageError("--defer and --changed-since each say what to compare with. Pass one of them.")

    def run(workspace: Workspace) -> Report:
        config = workspace.config
        owner = ci_owner(config)
        commit = commit_of(config.root, changed_since) if changed_since is not None else None
        folder = config.local_dir / "ci"
        report, signals, made = Report(), _Signals(), False
        results = [Case("pipelines", "ci", "", "error", message="The run was stopped before it finished.")]
        with one_run_at_a_time(config, owner, progress), signals.handled():
            try:
                graph, names = workspace.graph, Names(config, workspace.graph)
                for_dbt = Artifacts(workspace, artifacts)
                deferral = deferral_since(workspace, commit, progress) if commit else Deferral()
                if defer:
                    deferral = deferral_for(workspace, differing_from_production(workspace))
                request = build_request(graph).without(deferral.deferred)
                refuse_environment(workspace, replace(request, full_refresh=True))  # its schemas begin empty
                if request.ids:
                    made = True
                    names = interruptibly(
                        lambda: fresh_names(workspace, owner, deferral), workspace.cancellation()
                    )
                    report = _build(workspace, request, names)
                results = list(cases(graph, report))
                for_dbt.write(report, names)
            except _Signalled:
                pass
            except PipelinesError as error:
                results = [Case("pipelines", "ci", "", "error", message=str(error))]
                raise
            finally:
                signals.interrupting = False
                try:
                    _write_reports(
                        owner, results, junit or folder / "junit.xml", summary or folder / "summary.md"
                    )
                finally:
                    if made and persist:
                        progress(f"Kept the schemas of {owner}. `pipelines clean --yes` drops them.")
                    elif made:
                        progress(f"Dropped {drop_schemas(workspace, owner)} schemas.")
        return report

    run_and_exit(run, as_json)


def _build(workspace: Workspace, request: Request, names: Names) -> Report:
    if any(step.tool == PYTHON for step in workspace.graph.steps(request.ids)):
        from pipelines.assets.launch import run_request  # Dagster is slow to import

        return run_request(workspace, request, names)
    printer = Progress(progress, Listener())
    with printer.reminding():
        return execute(workspace, request, names, printer)


def _write_reports(owner: Owner, results: Sequence[Case], junit: Path, summary: Path) -> None:
    markdown = markdown_summary(owner.branch or "pipelines ci", results).encode()
    outputs = [(junit, "wb", junit_xml(results)), (summary, "wb", markdown)]
    if job_page := os.environ.get("GITHUB_STEP_SUMMARY"):
        outputs.append((Path(job_page), "ab", markdown))
    for path, mode, content in outputs:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open(mode) as file:
                file.write(content)
        except OSError as error:
            raise UsageError(f"{path} cannot be written: {error.strerror}. Choose another path.") from None
    progress(f"Wrote {junit} and {summary}.")
