import sys

import click

from pipelines.assets.selection import resolve_selection
from pipelines.cli._options import Wanted, json_option, selection_options
from pipelines.cli._output import print_json, progress, stdout_to_stderr
from pipelines.cli._signals import cancelled_by_signals
from pipelines.core.errors import UsageError
from pipelines.pull.puller import Puller
from pipelines.pull.sources import sources_of
from pipelines.workspace import Workspace


@click.command("pull")
@click.option("--from", "origin", metavar="ENV", required=True, help="The environment to read, such as prod.")
@selection_options
@click.option(
    "--rows",
    type=click.IntRange(min=0),
    default=10_000,
    show_default=True,
    help="The size of each source's sample. With 0, only the columns are copied.",
)
@json_option
def command(origin: str, select: Wanted, rows: int, as_json: bool) -> None:
    """Copy the selection's sources, with a sample of their rows, from another environment to this one."""
    here = Workspace.load()
    if here.config.production or here.config.env == origin:
        raise UsageError(
            f"`pull` writes to the environment in use, which is '{here.config.env}'. "
            "Leave out --env, and unset PIPELINES_ENV."
        )
    there = Workspace.load(here.config.file, origin)
    try:
        with stdout_to_stderr(), cancelled_by_signals():
            chosen = resolve_selection(here, *select)
            left_out = (
                resolve_selection(here, select.exclude, (), select.state).keys if select.exclude else ()
            )
            keys = sources_of(here.graph, chosen.keys, chosen.checks).difference(left_out)
            pulled = Puller(here, there, rows, progress).pull(keys)
    finally:
        here.close()
        there.close()
    for key, problem in pulled.failed.items():
        progress(f"Error: {key} was not pulled: {problem}")
    if as_json:
        print_json({"pulled": pulled.rows, "failed": pulled.failed})
    else:
        click.echo(
            f"{len(pulled.rows)} pulled, {len(pulled.failed)} failed." if keys else "No sources to pull."
        )
    sys.exit(1 if pulled.failed else 0)
