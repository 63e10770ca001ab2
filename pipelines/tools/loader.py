"""Loads a project with the tool that the files in its folder call for."""

from pathlib import Path

from pipelines.core.config import Config
from pipelines.core.errors import UsageError
from pipelines.core.workspace import LoadedProject
from pipelines.tools.dataform import DataformProject
from pipelines.tools.dbt.project import DbtProject, settings_for

MARKERS = {"dbt_project.yml": "dbt", "workflow_settings.yaml": "dataform", "dataform.json": "dataform"}
_DBT_PACKAGE_LISTS = ("packages.yml", "dependencies.yml")


def project_tool(folder: Path) -> str | None:
    """Gives "dbt" or "dataform", or None if the folder holds no project."""
    return next((tool for marker, tool in MARKERS.items() if (folder / marker).is_file()), None)


def load_project(config: Config, name: str) -> LoadedProject:
    folder = config.projects[name].path
    where = f"{config.file}: projects.{name}.path"
    if not folder.is_dir():
        raise UsageError(f"{where}: the folder {folder} does not exist. Paths are relative to this file.")
    tool = project_tool(folder)
    if tool is None:
        raise UsageError(
            f"{where}: {folder} has none of {', '.join(MARKERS)}. Point it at a project's folder."
        )
    if tool != "dbt" and config.projects[name].dialect not in (None, "bigquery"):
        raise UsageError(f"{config.file}: projects.{name}.dialect: SQLX is always BigQuery's SQL. Remove it.")
    return DbtProject(config, name) if tool == "dbt" else DataformProject(config, name)


def install_packages(config: Config, name: str) -> None:
    """Runs `dbt deps` if the project lists packages. Dataform's npm packages are installed on loading."""
    folder = config.projects[name].path
    if project_tool(folder) == "dbt" and any((folder / file).is_file() for file in _DBT_PACKAGE_LISTS):
        from pipelines.tools.dbt.internals.invocation import run_deps

        run_deps(settings_for(config, name))
