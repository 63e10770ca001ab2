import click

from pipelines.cli._options import defer_option
from pipelines.cli._output import timed_progress
from pipelines.workspace import Workspace


@click.command("dev")
@click.option("--port", default=3000, show_default=True, type=click.IntRange(1, 65535))
@click.option("--open", "open_browser", is_flag=True, help="Open the UI in a browser once it is up.")
@click.option(
    "--keep-runs",
    default=200,
    show_default=True,
    type=click.IntRange(1),
    help="Successful automatic runs that the local instance keeps. An instance in DAGSTER_HOME keeps all.",
)
@defer_option
def command(port: int, open_browser: bool, keep_runs: int) -> None:
    """Run the Dagster UI, the daemon and the fast rebuild path, until Ctrl-C."""
    workspace = Workspace.load()
    timed_progress(f"Loading {workspace.config.file}")
    from pipelines.worker.dev import DevServer

    DevServer(workspace, port, keep_runs, timed_progress).run(open_browser)
