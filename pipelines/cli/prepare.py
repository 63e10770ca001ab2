import click

from pipelines.cli._output import counted, progress, stdout_to_stderr
from pipelines.tools.loader import install_packages
from pipelines.workspace import Workspace, load_config


@click.command("prepare")
def command() -> None:
    """Install dbt and npm packages and compile. Needs no engine and no secrets."""
    workspace = Workspace(load_config(placeholders=True))
    with stdout_to_stderr():
        for name in workspace.config.projects:
            progress(f"Preparing {name}")
            install_packages(workspace.config, name)
            workspace.project(name)
        graph = workspace.graph
    click.echo(f"Ready: {counted(len(graph.nodes), 'asset')}, {counted(len(graph.checks), 'check')}.")
