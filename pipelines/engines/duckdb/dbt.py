"""dbt projects on DuckDB."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from string import Template
from typing import cast

from pipelines.core.builder import Attempt, Built, RunContext
from pipelines.core.graph import Node, Refresh
from pipelines.core.settings import EngineSettings
from pipelines.engines.duckdb.dbt_internals import (
    OVERRIDES,
    DuckDBConnection,
    skip_registering_external_models,
)
from pipelines.engines.duckdb.plugin_sources import plugin_source, plugin_sql
from pipelines.engines.duckdb.settings import DuckDBSettings
from pipelines.tools.dbt.backend import DbtBackend, Kind
from pipelines.tools.dbt.code_hashes import Props
from pipelines.tools.dbt.session import DbtSession
from pipelines.tools.dbt.transactional import TransactionalBackend


class DuckDBDbt(TransactionalBackend):
    """Builds materialized views as views, since DuckDB has none, and watches sources that are files."""

    materializations = {"table_function": Kind("table_function", Refresh.LIVE, has_table=False)}
    adapter_overrides = OVERRIDES
    connection_type = DuckDBConnection
    repeats_tests = True

    def __init__(self, run: RunContext, session: DbtSession) -> None:
        super().__init__(run, session)
        if run.names.deferred:
            skip_registering_external_models(session.runner.manifest)
        sources = (node for node in run.names.graph.nodes.values() if node.external and not node.has_table)
        loads_sources = any(plugin_source(node.sql) for node in sources)
        # Each reader of a plugin's source replaces its table, which two transactions cannot do at once.
        self._turn: AbstractContextManager[object] = threading.RLock() if loads_sources else nullcontext()

    @contextmanager
    def checking(self) -> Iterator[None]:
        with self._turn, super().checking():
            yield

    def build(self, node: Node, attempt: Attempt) -> Built:
        with self._turn:
            # Our transaction could not write there, so dbt uses its own connection.
            if self.engine.settings.is_attached(node.relation.database):
                return DbtBackend.build(self, node, attempt)
            return super().build(node, attempt)

    @classmethod
    def settings_used(cls, node: Node, connection: EngineSettings) -> list[str]:
        """A plugin may define a function that any model calls."""
        has_plugins = bool(cast(DuckDBSettings, connection).plugins) and node.kind != "seed"
        return ["external_root"] * (node.kind == "external") + ["plugins"] * has_plugins

    def cancel(self) -> None:
        for connection in self.session.runner.own_connections():
            connection.cursor().interrupt()

    @classmethod
    def adjust_kind(cls, kind: Kind) -> Kind:
        return Kind("view", Refresh.LIVE) if kind.name == "materialized_view" else kind

    @classmethod
    def source_files(cls, source: Props) -> str | None:
        config = source["config"]
        settings = {**source["source_meta"], **source["meta"], **config.get("meta", {}), **config}
        fields = {
            name: source[name] for name in ("name", "identifier", "schema", "database", "tags", "columns")
        }
        if "plugin" in settings:
            return plugin_sql({**fields, "meta": {k: v for k, v in settings.items() if v is not None}})
        if not (location := settings.get("external_location")):
            return None
        if (formatter := settings.get("formatter")) == "template":
            location = Template(location).safe_substitute({**settings, **fields})
        for name, value in {**settings, **source}.items():
            location = location.replace(
                f"%({name})s" if formatter == "oldstyle" else f"{{{name}}}", str(value)
            )
        return (
            location
            if "(" in location or location.startswith("'")
            else "'{}'".format(location.replace("'", "''"))
        )
