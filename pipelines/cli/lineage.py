import sys

import click

from pipelines.cli._options import json_option, resolve_key
from pipelines.cli._output import format_rows, print_json, progress, stdout_to_stderr
from pipelines.core.lineage import OTHERS
from pipelines.lineage.search import search
from pipelines.workspace import Workspace


@click.command("lineage")
@click.argument("key")
@click.argument("column")
@click.option("--downstream", is_flag=True, help="List the columns that are made from it instead.")
@json_option
def command(key: str, column: str, downstream: bool, as_json: bool) -> None:
    """List the columns that a column comes from, at any depth."""
    with stdout_to_stderr():
        workspace = Workspace.load()
        key = resolve_key(workspace.graph, key)
        found = search(workspace, workspace.names(create=False), key, column, downstream=downstream)
    rows = [each._asdict() for each in found.columns]
    if as_json:
        print_json(rows)
    elif rows:
        click.echo(format_rows(rows))
    elif not found.gaps:
        click.echo("No column is made from it." if downstream else "It comes from no other column.")
    for reader in found.conditions:
        progress(f"{reader} filters, joins, groups or sorts by it, so a change may alter its rows too.")
    for (asset, name), why in found.gaps.items():
        what = asset if name == OTHERS else f"the column {name} of {asset}"
        progress(f"{workspace.graph.nodes[asset].file}: {what} cannot be traced, because {why}.")
    if found.gaps and not rows:
        sys.exit(1)
