import os

import click

from pipelines.cli._options import defer_option
from pipelines.cli._output import counted, timed_progress
from pipelines.core.errors import UsageError
from pipelines.workspace import Workspace


@click.command("worker")
@click.option("--location", default="pipelines", show_default=True, help="The code location that it serves.")
@click.option("--processes", default=4, show_default=True, type=click.IntRange(1), help="Most runs at once.")
@defer_option
def command(location: str, processes: int) -> None:
    """Run the fast rebuild path beside a Dagster deployment."""
    if not os.environ.get("DAGSTER_HOME"):
        raise UsageError(
            "Set DAGSTER_HOME to the folder of the deployment's dagster.yaml, or use `pipelines dev`."
        )
    from pipelines.assets.instance import open_instance
    from pipelines.worker.supervisor import Supervisor

    workspace = Workspace.load()
    assets = counted(len(workspace.graph.nodes), "asset")
    timed_progress(f"Serving {assets} for the code location '{location}'.")
    with open_instance(workspace.config) as instance:
        supervisor = Supervisor(workspace, instance, location, processes=processes, say=timed_progress)
        supervisor.run()
        supervisor.resign()
