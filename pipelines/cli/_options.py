"""Options that several commands share."""

import os
from collections.abc import Callable, Iterable
from functools import reduce, wraps
from pathlib import Path
from typing import Any, NamedTuple

import click

from pipelines.config.variables import VARS_VARIABLE, environment, spellings
from pipelines.core.errors import UsageError, suggest
from pipelines.core.graph import Graph
from pipelines.core.windows import Span


def _export(ctx: click.Context, parameter: click.Parameter, value: str | None) -> None:
    """Sets PIPELINES_CONFIG or PIPELINES_ENV, which `Workspace.load` and child processes read."""
    if value:
        is_path = parameter.name == "config"
        os.environ[f"PIPELINES_{parameter.name}".upper()] = os.path.abspath(value) if is_path else value


# The group takes these, and gives them to every command.
CONFIG_OPTIONS = [
    click.Option([flag], metavar=metavar, help=text, expose_value=False, callback=_export)
    for flag, metavar, text in (
        ("--config", "PATH", "The pipelines.toml to use. Default: the nearest one at or above this folder."),
        ("--env", "NAME", "The [env.NAME] overlay to apply."),
    )
]


def _export_defer(ctx: click.Context, parameter: click.Parameter, value: bool | None) -> None:
    if value is not None:
        ctx.with_resource(environment({"PIPELINES_DEFER": str(value).lower()}))


defer_option = click.option(
    "--defer/--no-defer",
    default=None,
    expose_value=False,
    callback=_export_defer,
    help="On a branch, take only what differs from production, and read the rest there.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON value and nothing else.")


def _export_vars(ctx: click.Context, parameter: click.Parameter, value: str | None) -> None:
    if value is not None:
        ctx.with_resource(environment({VARS_VARIABLE: value}))


vars_option = click.option(
    "--vars",
    metavar="YAML",
    expose_value=False,
    callback=_export_vars,
    help="Replace these vars in every project, as in '{region: eu}'.",
)


def range_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --from and --to, and passes them on as `span`."""

    @click.option("--from", "start", metavar="TIME", help="Backfill the time windows from this time on.")
    @click.option("--to", "end", metavar="TIME", help="Backfill up to, but not including, this time.")
    @wraps(command)
    def with_range(start: str | None, end: str | None, **rest: Any) -> None:
        command(span=Span.parse(start, end), **rest)

    return with_range


class Wanted(NamedTuple):
    """The options that select, as they were typed."""

    select: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    state: Path | None = None


_TAKE_SEVERAL = ("--select", "-s", "--exclude")
_SELECTING = (
    click.option(
        "--select",
        "-s",
        multiple=True,
        metavar="SELECTION",
        help="Names, keys, dbt's selectors or Dagster's selection syntax, as in orders+ or tag:x.",
    ),
    click.option("--exclude", multiple=True, metavar="SELECTION", help="Leave these out."),
    click.option("--selector", metavar="NAME", help="Select by a definition in a selectors.yml."),
    click.option(
        "--state",
        type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
        envvar=spellings("STATE"),
        help="An earlier run's artifacts, for state: and result:.",
    ),
    vars_option,
)


def selection_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that select, and passes them on as `select`."""

    @wraps(command)
    def with_selection(
        select: tuple[str, ...], exclude: tuple[str, ...], selector: str, state: Path | None, **rest: Any
    ) -> None:
        named = (f"selector:{selector}",) if selector else ()
        command(select=Wanted((*select, *named), exclude, state), **rest)

    return reduce(lambda function, option: option(function), reversed(_SELECTING), with_selection)


def one_value_each(arguments: Iterable[str]) -> list[str]:
    """dbt takes `--select a b`, which click needs as `--select a --select b`."""
    spread: list[str] = []
    for argument in arguments:
        if spread[1:] and spread[-2] in _TAKE_SEVERAL and not argument.startswith("-"):
            spread.append(spread[-2])
        spread.append(argument)
    return spread


def resolve_key(graph: Graph, given: str) -> str:
    """The asset that a KEY argument means: by its key, by the key that Dagster shows, or by its name."""
    if given in graph.nodes:
        return given
    named = [key for key in graph.nodes if key.rpartition("/")[2] == given]
    found = graph.by_dagster_key.get(tuple(given.split("/"))) or named
    if len(found) > 1:
        raise UsageError(f"'{given}' could mean any of {', '.join(sorted(found))}. Give one of these keys.")
    if not found:
        raise UsageError(
            f"No asset has the key '{given}'.{suggest(given, graph.nodes)} `pipelines ls` lists them."
        )
    return found[0]
