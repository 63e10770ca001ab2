"""The `pipelines` command. Each subcommand is the function `command` of the module of its name."""

import gc
import os
import pkgutil
import sys
import warnings
from importlib import import_module
from typing import Any

import click

from pipelines.cli._options import CONFIG_OPTIONS, one_value_each
from pipelines.core.cancellation import has_abandoned_work
from pipelines.core.errors import PipelinesError
from pipelines.core.secrets import RedactedStream


class _LazyGroup(click.Group):
    """Imports only the subcommand that runs, as some need seconds of imports."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        modules = pkgutil.iter_modules(__path__)
        return [name for _, name, is_package in modules if not is_package and not name.startswith("_")]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command = import_module(f"{__name__}.{cmd_name}").command
        command.params += [option for option in CONFIG_OPTIONS if option not in command.params]
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Wraps each command's first sentence, where click would cut it short."""
        commands = filter(None, (self.get_command(ctx, name) for name in self.list_commands(ctx)))
        with formatter.section("Commands"):
            formatter.write_dl([(str(each.name), each.get_short_help_str(sys.maxsize)) for each in commands])

    def resolve_command(self, ctx: click.Context, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        selects = command and any(option.name == "exclude" for option in command.params)
        return name, command, one_value_each(rest) if selects else rest


@click.group(
    cls=_LazyGroup, params=[*CONFIG_OPTIONS], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="dagster-sql-pipelines")
def cli() -> None:
    """Run dbt and Dataform projects as one live Dagster asset graph."""


def main() -> None:
    # Dagster gives these warnings about our code, so users can do nothing about them.
    warnings.filterwarnings("ignore", message=".* is currently in (beta|preview)")
    # Imports and manifests make millions of objects that last, which the default would keep scanning.
    gc.set_threshold(100_000)
    sys.stderr = RedactedStream(sys.stderr)
    try:
        cli(prog_name="pipelines")
    except PipelinesError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(error.exit_status)
    finally:
        if has_abandoned_work():  # an orderly exit might wait for that thread, or crash it
            sys.stdout.flush()
            os._exit(getattr(sys.exception(), "code", 1))
        gc.freeze()  # or Python would spend up to a second collecting them as it exits
