"""A loaded `pipelines.toml`: its projects, their one graph, and its engines."""

import logging
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pipelines.branches.resolve import BranchResolver
from pipelines.config.parser import parse_config
from pipelines.config.registry import create_engine
from pipelines.config.variables import with_command_vars
from pipelines.core.cancellation import Cancellation
from pipelines.core.config import Config
from pipelines.core.engine import Engine
from pipelines.core.errors import UsageError, suggest
from pipelines.core.graph import Fragment, Graph
from pipelines.core.linking import declared_nodes, link
from pipelines.core.naming import Names
from pipelines.core.secrets import register_named_secrets
from pipelines.core.workspace import LoadedProject
from pipelines.tools.loader import load_project

if TYPE_CHECKING:
    from pipelines.tools.python.module import TeamModule

CONFIG_NAME = "pipelines.toml"
_LARGEST_CONFIG_BYTES = 5_000_000


def find_config(path: str | os.PathLike[str] | None = None) -> Path:
    if given := path or os.environ.get("PIPELINES_CONFIG"):
        file = Path(given).expanduser().resolve()
        file = file / CONFIG_NAME if file.is_dir() else file
        if not file.is_file():
            raise UsageError(f"{file} does not exist. Correct the path, or run `pipelines init` to write it.")
        return file
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / CONFIG_NAME).is_file():
            return folder / CONFIG_NAME
    raise UsageError(f"No {CONFIG_NAME} in {Path.cwd()} or above it. Run `pipelines init`, or pass --config.")


def load_config(
    path: str | os.PathLike[str] | None = None,
    env: str | None = None,
    environ: Mapping[str, str] = os.environ,
    *,
    placeholders: bool = False,
) -> Config:
    file = find_config(path)
    if file.stat().st_size > _LARGEST_CONFIG_BYTES:
        raise UsageError(f"{file} is over the limit of 5 MB. Check that it is the right file.")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}.") from None
    env = env or os.environ.get("PIPELINES_ENV") or None
    register_named_secrets(environ)
    config = with_command_vars(parse_config(text, file, env, environ, placeholders=placeholders))
    for project in config.projects.values():
        register_named_secrets(project.vars)
    return config


class Workspace:
    """Projects load on first use of `projects` or `graph`. No engine is contacted until it is used."""

    def __init__(self, config: Config, translator: object = None) -> None:
        """`translator` is dagster-dbt's. By default it is that of the `definitions` module, if any."""
        self.config = config
        self._translator = translator
        self._team: TeamModule | None = None
        self._engines: dict[str, Engine] = {}
        self._projects: dict[str, LoadedProject] = {}
        self._graph: Graph | None = None
        self._branch = BranchResolver(self)
        for warning in config.warnings:
            logging.getLogger(__name__).warning(warning)

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None, env: str | None = None) -> "Workspace":
        return cls(load_config(path, env))

    def project(self, name: str) -> LoadedProject:
        if name not in self.config.projects:
            raise UsageError(
                f"{self.config.file} has no project '{name}'.{suggest(name, self.config.projects)}"
            )
        if name not in self._projects:
            self._projects[name] = load_project(self.config, name)
            with suppress(OSError), (self.config.local_dir / ".gitignore").open("x") as ignored:
                ignored.write("*\n")
        return self._projects[name]

    @property
    def graph(self) -> Graph:
        if self._graph is None:
            self._graph = link(self.config, self._fragments())
        return self._graph

    @property
    def team(self) -> "TeamModule | None":
        """The module that `definitions` names."""
        if self._team is None and self.config.definitions:
            from pipelines.tools.python.module import TeamModule  # Dagster is slow to import

            self._team = TeamModule(self.config)
        return self._team

    def _fragments(self) -> list[Fragment]:
        projects, team = [self.project(name) for name in self.config.projects], self.team
        translator = self._translator or (team and team.translator)
        fragments = [each.translated(translator) if translator else each.fragment for each in projects]
        if team:
            from pipelines.tools.python.fragment import DefinitionsReader

            fragments.append(
                DefinitionsReader(self.config, team, declared_nodes(self.config, fragments)).fragment
            )
        return fragments

    def engine(self, name: str) -> Engine:
        if name not in self.config.engines:
            raise UsageError(
                f"{self.config.file} has no engine '{name}'.{suggest(name, self.config.engines)}"
            )
        engine = self._engines.get(name) or self._engines.setdefault(
            name, create_engine(name, self.config.engines[name])
        )
        engine.graph_tables = lambda: (
            (node.relation, not node.external)
            for node in (self._graph.nodes.values() if self._graph else ())
            if node.engine == name and not node.state_engine
        )
        return engine

    def names(self, *, create: bool) -> Names:
        """The physical names to use now. With `create`, sets up the branch's schemas, or refuses to."""
        return self._branch.names(create=create)

    def refreshed(self) -> "Workspace":
        """This workspace if no file has changed; otherwise a new one, which keeps what is still current."""
        config = load_config(self.config.file, self.config.env)
        if config != self.config:
            self.close()
            return Workspace(config, self._translator)
        current = {name: project for name, project in self._projects.items() if project.is_current()}
        team = self._team if self._team and self._team.is_current() else None
        if len(current) == len(self._projects) and team is self._team:
            return self
        fresh = Workspace(config, self._translator)
        fresh._engines, fresh._projects, fresh._team = self._engines, current, team
        return fresh

    @contextmanager
    def deferred_maintenance(self, engines: Iterable[str]) -> Iterator[None]:
        """Has these engines leave their upkeep until the block ends."""
        with ExitStack() as stack:
            for name in engines:
                stack.enter_context(self.engine(name).deferred_maintenance())
            yield

    def cancellation(self) -> Cancellation:
        """A way to cancel one piece of work on these engines."""
        return Cancellation(self.cancel, self.config.seconds_to_stop)

    def cancel(self) -> None:
        for engine in list(self._engines.values()):
            engine.cancel()

    def close(self) -> None:
        for engine in self._engines.values():
            engine.close()


class LiveWorkspace:
    """A workspace that follows edits to its files, for long-lived processes."""

    def __init__(self, workspace: Workspace) -> None:
        self.loaded = workspace
        self._lock = threading.Lock()

    def current(self) -> Workspace:
        """Raises UsageError while the files are broken."""
        with self._lock:
            workspace = self.loaded.refreshed()
            workspace.graph  # noqa: B018
            self.loaded = workspace
            return workspace
