import shlex

import click

from pipelines.branches import cleaning
from pipelines.branches.git import current_branch
from pipelines.branches.ownership import BranchRecord
from pipelines.cli._options import json_option
from pipelines.cli._output import counted, format_rows, print_json, progress, stdout_to_stderr
from pipelines.core.errors import UsageError
from pipelines.workspace import Workspace


@click.command("clean")
@click.option("--yes", "-y", is_flag=True, help="Drop the schemas. Without it they are only listed.")
@click.option("--gone", is_flag=True, help="Take your schemas of this repository's deleted branches instead.")
@click.option("--anyone", is_flag=True, help="Also take those that other people, clones or CI jobs created.")
@json_option
def command(yes: bool, gone: bool, anyone: bool, as_json: bool) -> None:
    """List or drop your schemas for this git branch."""
    workspace = Workspace.load()
    if workspace.config.production:
        raise UsageError(
            "`clean` never drops production's schemas. Run it with the --env that built the branch."
        )
    branch = current_branch(workspace.config.root)
    with stdout_to_stderr():
        choose = cleaning.of_gone_branches if gone else cleaning.of_branch
        choice = choose(workspace, branch or "", anyone=anyone)
    rows = [
        {
            "engine": each.ownership.engine.name,
            "schema": str(schema),
            "branch": each.record.owner.branch,
            "creator": each.record.creator,
            "owner": each.record.owner.holder,
        }
        for each in choice.taken
        for schema in each.schemas
    ]
    if yes:
        cleaning.drop(workspace, choice.taken)
    for note in dict.fromkeys(_why_left(each.record, gone) for each in choice.left):
        progress(note)
    if as_json:
        print_json([{**row, "dropped": yes} for row in rows])
    elif rows:
        dropped = f"Dropped {counted(len(rows), 'schema')}."
        outcome = dropped if yes else "Nothing was dropped. Pass --yes to drop these."
        click.echo(f"{format_rows(rows)}\n\n{outcome}")
    else:
        click.echo(
            f"No schemas of yours are recorded for {'branches that are gone' if gone else 'this branch'}."
        )


def _why_left(record: BranchRecord, gone: bool) -> str:
    owner = record.owner
    why = "nothing here shows that it is gone" if gone else "it was built elsewhere, or by someone else"
    named = f"PIPELINES_BRANCH={shlex.quote(owner.branch)}"
    if owner.holder:
        listing = f"{named} PIPELINES_OWNER={shlex.quote(owner.holder)} pipelines clean"
    else:
        listing = f"{named} pipelines clean --anyone"
    return f"Left {owner}, made by {record.creator}, as {why}. To list its schemas: {listing}"
