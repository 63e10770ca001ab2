import json

import click

from pipelines.cli._options import json_option, vars_option
from pipelines.cli._output import counted, format_rows, stdout_to_stderr
from pipelines.core.secrets import redact_within
from pipelines.workspace import Workspace


@click.command("compile")
@click.argument("project")
@vars_option
@json_option
def command(project: str, as_json: bool) -> None:
    """Show a project's compiled graph."""
    with stdout_to_stderr():
        loaded = Workspace.load().project(project)
        compiled = json.dumps(redact_within(loaded.compiled())) if as_json else None
    if compiled:
        click.echo(compiled)
        return
    nodes, checks = loaded.fragment.nodes, loaded.fragment.checks
    click.echo(format_rows([{"key": node.key, "kind": node.kind, "file": node.file} for node in nodes]))
    click.echo(f"\n{counted(len(nodes), 'asset')}, {counted(len(checks), 'check')}.")
