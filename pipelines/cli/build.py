from functools import partial
from pathlib import Path

import click

from pipelines.cli._artifacts import artifacts_option
from pipelines.cli._options import Wanted, defer_option, json_option, range_options, selection_options
from pipelines.cli._runs import run_selection
from pipelines.config.variables import spellings
from pipelines.core.requests import build_request
from pipelines.core.windows import Span


@click.command("build")
@selection_options
@click.option(
    "--full-refresh",
    is_flag=True,
    envvar=spellings("FULL_REFRESH"),
    help="Build incremental tables from scratch.",
)
@range_options
@defer_option
@artifacts_option
@json_option
def command(
    select: Wanted, full_refresh: bool, span: Span | None, artifacts: Path | None, as_json: bool
) -> None:
    """Build the selection and run its checks."""
    run_selection(partial(build_request, full_refresh=full_refresh), select, artifacts, as_json, span)
