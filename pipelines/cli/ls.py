import click

from pipelines.assets.selection import resolve_selection
from pipelines.cli._options import Wanted, json_option, selection_options
from pipelines.cli._output import format_rows, print_json, stdout_to_stderr
from pipelines.core.graph import Node
from pipelines.workspace import Workspace


@click.command("ls")
@selection_options
@json_option
def command(select: Wanted, as_json: bool) -> None:
    """List the graph, without contacting any engine."""
    workspace = Workspace.load()
    with stdout_to_stderr():
        graph = workspace.graph
        chosen = resolve_selection(workspace, *select)
    names = {key: [c.name for c in on if c.id in chosen.checks] for key, on in graph.checks_on.items()}
    # Where only checks are selected, they are shown on their assets.
    nodes = [node for key, node in graph.nodes.items() if (key in chosen.keys if chosen.keys else names[key])]
    if as_json:
        print_json(
            [
                {"key": n.key, "kind": n.kind, "deps": n.deps, "checks": names[n.key], **_renamed(n)}
                for n in nodes
            ]
        )
        return
    rows = [
        {
            "key": "\n= ".join([n.key, *_renamed(n).values()]),
            "kind": n.kind,
            "checks": len(names[n.key]),
            "reads": "\n".join(n.deps),
        }
        for n in nodes
    ]
    click.echo(
        format_rows(rows) if rows else "No assets." + " Add a project to pipelines.toml." * (not graph.nodes)
    )


def _renamed(node: Node) -> dict[str, str]:
    return {"asset_key": "/".join(node.dagster_key)} if node.dagster_key else {}
