from pathlib import Path

import click

from pipelines.cli._artifacts import artifacts_option
from pipelines.cli._options import Wanted, defer_option, json_option, selection_options
from pipelines.cli._runs import run_selection
from pipelines.core.requests import check_request


@click.command("check")
@selection_options
@defer_option
@artifacts_option
@json_option
def command(select: Wanted, artifacts: Path | None, as_json: bool) -> None:
    """Run checks and unit tests, and build nothing."""
    run_selection(check_request, select, artifacts, as_json)
