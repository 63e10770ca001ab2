"""A loaded `pipelines.toml`, as the layers below `pipelines.workspace` see it."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Protocol

from pipelines.core.config import Config
from pipelines.core.engine import Engine
from pipelines.core.footprint import Footprint
from pipelines.core.graph import Fragment, Graph
from pipelines.core.lineage import Renderer
from pipelines.core.requests import Request

if TYPE_CHECKING:
    from pipelines.core.builder import Builder, RunContext


class LoadedProject(ABC):
    """A dbt or Dataform project, as its own compiler understood it."""

    name: str
    fragment: Fragment
    fails_fast = False  # once one of a run's steps has failed, it starts none of this project's

    def refuse_environment(self, request: Request) -> None:  # noqa: B027
        """Raises UsageError if the environment asks the tool for something that the request will not do."""

    @abstractmethod
    def is_current(self) -> bool:
        """Whether its files are still those it was loaded from. Called before every warm run."""

    def translated(self, translator: object) -> Fragment:
        """`fragment`, as one of dagster-dbt's translators would have Dagster show it."""
        return self.fragment

    @abstractmethod
    def compiled(self) -> dict[str, Any]:
        """The tool's own compiled graph, as `pipelines compile --json` prints it."""

    def definition_hash(self, path: tuple[str, ...]) -> str:
        """The value of an implicit input of the kind DEFINITION, if its builder reports any."""
        raise NotImplementedError

    @abstractmethod
    def builder(self, run: "RunContext") -> "Builder":
        """What builds and checks this project's assets during `run`."""

    def footprint(self) -> Footprint:
        """What its builder needs of this process while its session is open."""
        return Footprint()

    @abstractmethod
    def renderer(self) -> Renderer:
        """What gives its assets' SQL, for column lineage."""


class WorkspaceView(Protocol):
    """Gives the projects and engines that a configuration names."""

    config: Config

    @property
    def graph(self) -> Graph: ...

    def project(self, name: str) -> LoadedProject: ...

    def engine(self, name: str) -> Engine: ...
