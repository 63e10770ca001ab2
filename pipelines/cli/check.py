import click

from pipelines.cli._options import Wanted, defer_option, json_option, selection_options
from pipelines.cli._runs import run_selection
from pipelines.core.requests import check_request


@click.command("check")
@selection_options
@defer_option
@json_option
def command(select: Wanted, as_json: bool) -> None:
    """Run checks and unit tests, and build nothing."""
    run_selection(check_request, select, as_json)
