import click

from pipelines.branches.resolve import current_owner
from pipelines.cli._options import json_option
from pipelines.cli._output import format_rows, print_json
from pipelines.core.engine import Engine
from pipelines.sql.guard import Guard
from pipelines.sql.scope import Leeway
from pipelines.workspace import Workspace


@click.command("sql")
@click.argument("engine")
@click.argument("query")
@json_option
def command(engine: str, query: str, as_json: bool) -> None:
    """Run a query in an engine's own dialect."""
    workspace = Workspace.load()
    rows = _guarded(workspace, workspace.engine(engine)).query(query)
    if as_json:
        print_json(rows)
    else:
        click.echo(format_rows(rows) if rows else "No rows.")


def _guarded(workspace: Workspace, engine: Engine) -> Engine | Guard:
    """Samples may be loaded into sources, except by a branch on an engine that other people use."""
    is_branch, is_shared = current_owner(workspace.config) is not None, engine.capabilities.shared
    if workspace.config.production or not (is_branch or is_shared):
        return engine
    leeway = Leeway.NONE if is_branch and is_shared else Leeway.ALL_BUT_MODELS
    return Guard(engine, lambda: workspace.names(create=False), leeway)
