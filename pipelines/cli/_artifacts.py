"""`--artifacts`: dbt's `manifest.json` and `run_results.json`, for catalogs and observability tools."""

import time
from pathlib import Path

import click

from pipelines.cli._output import progress
from pipelines.core.errors import UsageError
from pipelines.core.naming import Names
from pipelines.core.report import Report
from pipelines.files import write_atomically
from pipelines.tools.dbt.project import DbtProject
from pipelines.workspace import Workspace

artifacts_option = click.option(
    "--artifacts",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    metavar="DIR",
    help="Write each dbt project's manifest.json and run_results.json to DIR/PROJECT.",
)


class Artifacts:
    """Make it before the run, so that the projects keep dbt's results. With no folder, it does nothing."""

    def __init__(self, workspace: Workspace, folder: Path | None) -> None:
        self._workspace = workspace
        self._started = time.monotonic()
        self._folders: dict[DbtProject, Path] = {}
        for name in workspace.config.projects:
            if folder and isinstance(project := workspace.project(name), DbtProject):
                project.results, self._folders[project] = [], folder / name
                try:
                    (folder / name).mkdir(parents=True, exist_ok=True)
                except OSError as error:
                    raise _unwritable(folder / name, error) from None

    def write(self, report: Report, names: Names | None = None) -> None:
        """`names` are those that the run had, by default the branch's."""
        workspace, seconds = self._workspace, time.monotonic() - self._started
        for project, folder in self._folders.items():
            from pipelines.tools.dbt.backend import session_outside_a_run
            from pipelines.tools.dbt.internals.artifacts import artifact_files  # dbt is slow to import

            names = names or workspace.names(create=False)
            runner = session_outside_a_run(workspace, project, names).runner
            command = click.get_current_context().info_name
            files = artifact_files(project, runner, workspace.graph, report, str(command), seconds)
            for name, content in files.items():
                try:
                    write_atomically(folder / name, content)
                except OSError as error:
                    raise _unwritable(folder / name, error) from None
            progress(f"Wrote {' and '.join(files)} to {folder}.")


def _unwritable(path: Path, error: OSError) -> UsageError:
    return UsageError(f"--artifacts: {path} cannot be written: {error.strerror}. Choose another folder.")
