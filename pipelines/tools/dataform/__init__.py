"""Dataform projects, compiled by their own @dataform/core."""

from functools import cached_property
from typing import Any

from pipelines.config.registry import engine_spec, engine_types
from pipelines.core.builder import Builder, RunContext
from pipelines.core.config import Config
from pipelines.core.errors import UsageError
from pipelines.core.graph import Fragment
from pipelines.core.lineage import Renderer
from pipelines.core.workspace import LoadedProject
from pipelines.tools.dataform.actions import Actions
from pipelines.tools.dataform.compilation import Compilation
from pipelines.tools.dataform.fragment import FragmentBuilder
from pipelines.tools.dataform.rendering import SqlxRenderer


class DataformProject(LoadedProject):
    """A compiled Dataform project: its part of the asset graph, and the builder that runs it."""

    def __init__(self, config: Config, name: str) -> None:
        engine = config.projects[name].engine
        if not config.engines[engine].capabilities.runs_sqlx:
            able = sorted(t for t in engine_types() if engine_spec(t).settings.capabilities.runs_sqlx)
            raise UsageError(
                f"{config.file}: projects.{name}: a Dataform project cannot run on '{engine}', whose type is "
                f"{config.engines[engine].type}. Give it an engine of one of these types: {', '.join(able)}."
            )
        self.name = name
        self._config = config
        self._compilation = Compilation(config, name)

    @cached_property
    def actions(self) -> Actions:
        return Actions(self._config, self.name, self._compilation.graph, self._compilation.tests)

    @cached_property
    def fragment(self) -> Fragment:  # type: ignore[override]
        return FragmentBuilder(self.actions).fragment()

    def is_current(self) -> bool:
        return self._compilation.is_current()

    def compiled(self) -> dict[str, Any]:
        return self._compilation.graph

    def renderer(self) -> Renderer:
        return SqlxRenderer(self.actions)

    def builder(self, run: RunContext) -> Builder:
        from pipelines.tools.dataform.builder import SqlxBuilder

        return SqlxBuilder(run, self.actions)
