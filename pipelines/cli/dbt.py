import sys
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import click
import yaml

from pipelines.cli._output import progress
from pipelines.cli._signals import cancelled_by_signals
from pipelines.config.variables import VARS_VARIABLE, environment
from pipelines.core.config import Config
from pipelines.core.errors import UsageError, suggest
from pipelines.core.naming import Names
from pipelines.execution.claims import claimed
from pipelines.execution.outside_builds import OutsideBuilds, built_on
from pipelines.sql.guard import Guard
from pipelines.sql.scope import Leeway
from pipelines.tools.dbt.project import DbtProject, settings_for
from pipelines.tools.dbt.variables import refuse_other_target
from pipelines.tools.loader import project_tool
from pipelines.workspace import Workspace, load_config

if TYPE_CHECKING:
    from pipelines.tools.dbt.internals.command import DbtCommand

# Each command goes by its last word.
_BUILD = ("build", "run", "seed", "snapshot", "clone")
_RUN_HOOKS = ("test", "freshness", "snapshot-freshness")
_NEED_NO_ENGINE = ("ls", "list", "parse")
_NEED_NO_GRAPH = ("deps", "clean", "serve")
_REFUSED_COMMANDS = {
    "debug": "`pipelines debug` tests each connection",
    "init": "Make a project with dbt itself, and adopt it with `pipelines init`",
    "retry": "`pipelines sync` runs again what failed or was skipped",
}
_REFUSED_OPTIONS = {
    **dict.fromkeys(("--profile", "--profiles-dir"), "The profile is made from pipelines.toml. Use --env"),
    "--project-dir": "Use --project, with the project's name in pipelines.toml",
}


@click.command("dbt", context_settings={"ignore_unknown_options": True, "help_option_names": []})
@click.option("--project", metavar="NAME", help="Default: the only dbt project, or the one in this folder.")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def command(ctx: click.Context, project: str | None, arguments: tuple[str, ...]) -> None:
    """Run any other dbt command, with the generated profile and the branch's names."""
    if arguments in ((), ("-h",), ("--help",)):
        click.echo(ctx.get_help())
        return
    words = [argument.split("=")[0] for argument in arguments]
    if not {"--version", "-V", "-v"}.isdisjoint(words):  # dbt would look online for a newer one
        click.echo(f"dbt-core {version('dbt-core')}")
        return
    for word, remedy in _REFUSED_OPTIONS.items():
        if word in words:
            raise UsageError(f"`pipelines dbt` takes no {word}. {remedy}.")
    from pipelines.tools.dbt.internals.command import DbtCommand  # dbt is slow to import

    config = load_config()
    name = _chosen(config, project)
    if arguments in (("docs",), ("source",)):
        arguments = (*arguments, "--help")
    dbt = DbtCommand(arguments, config.projects[name].path, config.cache_dir / "dbt")
    if dbt.name in _REFUSED_COMMANDS:
        raise UsageError(f"`pipelines dbt` does not run `{dbt.name}`. {_REFUSED_COMMANDS[dbt.name]}.")
    given = {VARS_VARIABLE: yaml.safe_dump(dbt.flags.VARS)} if dbt.flags.VARS else {}
    with environment(given), cancelled_by_signals():
        workspace = Workspace.load()
        settings = settings_for(workspace.config, name)
        refuse_other_target(settings, dbt.flags.TARGET, "--target or DBT_TARGET")
        try:
            status = dbt.run(settings) if dbt.name in _NEED_NO_GRAPH else _run_on_graph(workspace, name, dbt)
        finally:
            workspace.close()
    sys.exit(status)


def _chosen(config: Config, name: str | None) -> str:
    names: Sequence[str] = [each for each, p in config.projects.items() if project_tool(p.path) == "dbt"]
    if name and name not in names:
        raise UsageError(f"{config.file} has no dbt project '{name}'.{suggest(name, names)}")
    here = [each for each in names if Path.cwd().resolve().is_relative_to(config.projects[each].path)]
    if not name and len(here or names) != 1:
        choices = f"Name one with --project: {', '.join(names)}." if names else "Add one."
        raise UsageError(f"{config.file} has {len(names) or 'no'} dbt projects. {choices}")
    return name or (here or names)[0]


def _run_on_graph(workspace: Workspace, name: str, dbt: "DbtCommand") -> int:
    from pipelines.tools.dbt.backend import session_outside_a_run
    from pipelines.tools.dbt.internals.command import Loaded

    project, engine = workspace.project(name), workspace.engine(workspace.config.projects[name].engine)
    assert isinstance(project, DbtProject)
    if dbt.name not in _NEED_NO_ENGINE:
        if project.settings.dialect.refusal:
            raise UsageError(project.settings.dialect.refusal)
        if project.settings.dialect.warning:
            progress(f"Warning: {project.settings.dialect.warning}")
    names, may_write = _names(workspace, dbt.name)
    runner = session_outside_a_run(workspace, project, names).runner

    def on_wait(engine: str) -> None:
        progress(f"Waiting for another run that is writing to {engine}.")

    # A macro or a hook may write to any table.
    steps = built_on(names, engine.name) if may_write else []
    with claimed(workspace, names, steps, on_wait) as claims, ExitStack() as stack:
        if dbt.name not in _NEED_NO_ENGINE:
            stack.enter_context(engine.session())  # waits for an engine that admits one process at a time
        builds = OutsideBuilds(workspace, names, engine.name, claims, is_a_build=dbt.name != "run-operation")
        is_unrestricted = not names.schemas and (names.config.production or not engine.capabilities.shared)
        guard = Guard(engine, names, Leeway.ANYTHING if is_unrestricted else Leeway.NONE)
        guard.on_write = builds.note_write
        return dbt.run(runner.invocation.settings, Loaded(project, runner, guard, builds.building))


def _names(workspace: Workspace, dbt_command: str) -> tuple[Names, bool]:
    """The names to run with, and whether the command may write to the graph's tables."""
    if dbt_command in (*_BUILD, "run-operation", *_RUN_HOOKS):
        try:
            return workspace.names(create=True), True
        except UsageError:
            if dbt_command not in _RUN_HOOKS:  # tests may read where builds may not write
                raise
    return workspace.names(create=False), False
