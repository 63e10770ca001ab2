"""The resource named `tables`: the configured engines, with the branch's names."""

from collections.abc import Callable, Mapping
from typing import Any

from pipelines.core.engine import Engine
from pipelines.core.errors import UsageError, suggest
from pipelines.core.naming import Names
from pipelines.dagster_internals.definitions import TreatAsResourceParam
from pipelines.sql.guard import Guard
from pipelines.sql.renaming import with_physical_names
from pipelines.sql.scope import Leeway
from pipelines.workspace import Workspace


class Tables(TreatAsResourceParam):
    """Runs SQL on the engines of pipelines.toml. Take it as an asset's argument `tables: Tables`.

    Write each table's production name. On a branch, those of the graph become the branch's, and a statement
    that would change production is refused.
    """

    def __init__(self, workspace: Callable[[], Workspace], names: Names | None = None) -> None:
        """`load_definitions` makes one. `names` are for a run that has its own, as that of `ci` does."""
        self._workspace = workspace
        self._given_names = names

    def query(
        self, engine: str, sql: str, parameters: Mapping[str, Any] | None = None
    ) -> list[dict[str, Any]]:
        """Runs a query in the engine's own dialect, with its own style of named parameters."""
        target, text = self._prepare(engine, sql, create=False)
        return target.query(text, parameters)

    def execute(
        self, engine: str, sql: str, parameters: Mapping[str, Any] | None = None
    ) -> dict[str, int | float | str]:
        """Runs statements, and returns figures about them that suit asset metadata."""
        target, text = self._prepare(engine, sql, create=True)
        return target.execute(text, parameters)

    def name(self, key: str) -> str:
        """The quoted name that the table `engine/schema/table` has here, for a client of your own."""
        workspace, names = self._workspace(), self._names(create=False)
        if (node := workspace.graph.nodes.get(key)) is None:
            raise UsageError(f"The graph has no table {key}.{suggest(key, workspace.graph.nodes)}")
        return workspace.engine(node.engine).render(names.relation(key))

    def _names(self, *, create: bool) -> Names:
        return self._given_names or self._workspace().names(create=create)

    def _prepare(self, name: str, sql: str, *, create: bool) -> tuple[Engine | Guard, str]:
        engine, names = self._workspace().engine(name), self._names(create=create)
        text = with_physical_names(sql, engine, names)
        if not names.schemas:
            return engine, text
        # In a database that only this machine has, an asset may keep tables in schemas of its own.
        leeway = Leeway.NONE if engine.capabilities.shared else Leeway.OUTSIDE_THE_GRAPH
        return Guard(engine, names, leeway), text
