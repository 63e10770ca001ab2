"""`load_definitions` as a component, for projects that `dg` lays out."""

from pkgutil import resolve_name
from typing import Literal

from dagster import Component, ComponentLoadContext, Definitions, Model, Resolvable
from pydantic import Field

from pipelines.core.errors import UsageError
from pipelines.definitions import load_definitions


class PipelinesComponent(Component, Model, Resolvable):
    """The dbt and Dataform projects of a pipelines.toml, as one live asset graph."""

    path: str = Field(".", description="pipelines.toml or its folder, relative to the project's root.")
    env: str | None = Field(None, description="The [env.NAME] overlay to apply. Default: PIPELINES_ENV.")
    sources: Literal["all", "watched", "none"] = Field("watched", description="Which sources to define.")
    translator: str | None = Field(None, description="A DagsterDbtTranslator or its class, as module.name.")

    def build_defs(self, context: ComponentLoadContext) -> Definitions:
        try:
            found = resolve_name(self.translator) if self.translator else None
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(f"{context.path}: translator: {error}. Write it as module.name.") from None
        translator = found() if isinstance(found, type) else found
        return load_definitions(
            context.project_root / self.path, self.env, sources=self.sources, translator=translator
        )
