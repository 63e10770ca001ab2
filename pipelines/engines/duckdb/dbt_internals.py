"""Our use of dbt-duckdb's private APIs."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import duckdb
from dbt.adapters.duckdb.connections import DuckDBConnectionManager
from dbt.adapters.duckdb.environments.local import LocalEnvironment
from dbt.adapters.factory import FACTORY

from pipelines.core.cancellation import abandoning
from pipelines.core.engine import Engine
from pipelines.core.graph import Relation
from pipelines.engines.duckdb import python_models
from pipelines.engines.duckdb.attached import AttachedWrites
from pipelines.engines.duckdb.attachments import present_indexes
from pipelines.engines.duckdb.engine import TABLES_AND_VIEWS, DuckDBEngine
from pipelines.engines.duckdb.file import shared_file
from pipelines.engines.duckdb.lookup import look_up
from pipelines.sql.additions import Addition
from pipelines.sql.tokens import Token
from pipelines.tools.dbt.internals.invocation import AdapterOverrides
from pipelines.tools.dbt.internals.uncached import UncachedRelations
from pipelines.tools.dbt.lent_connection import LentConnection, LentCursor
from pipelines.tools.draft import Draft

# dbt would write a data frame through a second connection, which is outside our transaction.
_RETURN_A_RELATION = """
_own_model = model
def model(dbt, session):
    return session.as_relation(_own_model(dbt, session))
"""


class DuckDBConnection(LentConnection):
    """DuckDB's `cursor()` opens another connection, so dbt gets this one as its cursor."""

    def __init__(self, engine: Engine, driver: Any, draft: Draft | None) -> None:
        super().__init__(engine, driver, draft)
        self._attached = draft and AttachedWrites(driver, draft, self.postponed)

    def cursor(self) -> LentCursor:
        engine = cast(DuckDBEngine, self.engine)
        return _Cursor(self, engine.profile.for_dbt(self.driver) if engine.settings.plugins else self.driver)

    def _add_again(self, table: Relation, addition: Addition, statement: str) -> Iterator[str]:
        if addition.kind == "INDEX" and addition.name:
            for index in present_indexes(cast(DuckDBEngine, self.engine), table):
                if index.name.lower() == addition.name.parts[-1].lower():
                    yield f"DROP INDEX {self.engine.render(table._replace(name=index.name))}"
        yield statement

    def _send(self, statement: str, tokens: Sequence[Token]) -> str:
        return (
            ""
            if self._attached and self._attached.takes(statement, tokens, self.guard)
            else super()._send(statement, tokens)
        )


class _Cursor(LentCursor):
    def as_relation(self, rows: Any) -> duckdb.DuckDBPyRelation:
        """Whatever a Python model returned, as a relation of this connection."""
        if isinstance(rows, duckdb.DuckDBPyRelation):
            return rows
        import pyarrow as pa

        from pipelines.tools.transfer.spool import Spool

        if isinstance(
            rows, pa.RecordBatchReader
        ):  # it may be reading from this connection, so drain it first
            spool = Spool(tempfile.TemporaryFile())  # noqa: SIM115  (the reader below keeps it open)
            spool.fill(rows.schema, rows)
            rows = pa.RecordBatchReader.from_batches(rows.schema, spool)
        self._cursor.register("pipelines_model_rows", rows)
        return self._cursor.sql("FROM pipelines_model_rows")


class _Adapter(UncachedRelations):
    def get_relation(self: Any, database: str, schema: str, identifier: str) -> Any:
        """Finds a name in any letter case, as DuckDB does."""
        lent: Any = getattr(self.lent, "connection", None)
        is_own = lent and schema and identifier and database == self.config.credentials.database
        found = look_up(lent.driver, database, schema, identifier) if is_own else "unknown"
        if found == "unknown":
            return super().get_relation(database, schema, identifier)
        return None if found == "absent" else self._listed(database, schema, identifier, found)

    def find_relations(self, database: str, schema: str, identifier: str) -> tuple[str, Any]:
        wanted = " AND ".join(
            f"lower({column}) = lower('{escaped}')"
            for column, value in (("database_name", database), ("schema_name", schema), ("name", identifier))
            if (escaped := (value or "").replace("'", "''"))
        )
        return f"SELECT schema_name, name, kind FROM ({TABLES_AND_VIEWS}) WHERE {wanted}", None

    def store_relation(self, *arguments: Any, **options: Any) -> None:
        """A plugin would publish an external model to production's catalog or system."""
        guard = getattr(self, "branch_guard", None)
        if not (guard and guard.scope.names.schemas):
            super().store_relation(*arguments, **options)  # type: ignore[misc]

    def submit_python_job(self, parsed_model: dict[str, Any], compiled_code: str) -> Any:
        return super().submit_python_job(parsed_model, compiled_code + _RETURN_A_RELATION)  # type: ignore[misc]


_submit_python_job = LocalEnvironment.submit_python_job


def skip_registering_external_models(manifest: Any) -> None:
    """That macro would replace production's views of deferred models, and our file needs none of it."""
    macro = manifest.macros["macro.dbt_duckdb.register_upstream_external_models"]
    macro.macro_sql = f"{{% macro {macro.name}() %}}{{% endmacro %}}"


def _run_python_model(environment: LocalEnvironment, handle: Any, *job: Any) -> Any:
    """Nothing can interrupt a Python model, so a cancelled run closes its connection and leaves it behind."""
    guard = getattr(FACTORY.adapters["duckdb"], "branch_guard", None)

    def run() -> Any:
        with python_models.guarded(guard, handle.cursor()._cursor) if guard else nullcontext():
            return _submit_python_job(environment, handle, *job)

    return abandoning(run)


def _join_our_database(self: LocalEnvironment, credentials: Any, plugins: Any = None) -> Any:
    """DuckDB shares an open database only with those who give the same address. Our engine has set it up."""
    return duckdb.connect(shared_file(Path(credentials.path)).address)


def _create_environment(adapter: Any) -> None:
    """The adapter would do this as it opens a connection of its own, and most runs open none."""
    with DuckDBConnectionManager._LOCK:
        if not DuckDBConnectionManager._ENV:
            DuckDBConnectionManager._ENV = cast(Any, LocalEnvironment(adapter.config.credentials))


_load_source = LocalEnvironment.load_source


def _load_source_in_transaction(self: LocalEnvironment, plugin: str, source: Any) -> None:
    """dbt would load it through a second connection, whose table our transaction could not see."""
    lent = getattr(getattr(FACTORY.adapters["duckdb"], "lent", None), "connection", None)
    if not lent:
        return _load_source(self, plugin, source)
    kept_open = SimpleNamespace(
        execute=lent.driver.execute, register=lent.driver.register, close=lambda: None
    )
    kept_open.cursor = lambda: kept_open
    environment: Any = SimpleNamespace(_plugins=self._plugins, lock=self.lock, handle=lambda: kept_open)
    # A view of the plugin's rows could be read only on this connection.
    _load_source(environment, plugin, replace(source, meta={**source.meta, "materialization": "table"}))


OVERRIDES = AdapterOverrides(
    _Adapter,
    patches={
        (DuckDBConnectionManager, "_ENV"): None,  # the adapter's one open database
        (DuckDBConnectionManager, "_LOGGED_MESSAGES"): set(),
        (LocalEnvironment, "submit_python_job"): _run_python_model,
        # Our engine keeps the file open between nodes, and checkpoints when it closes it.
        (LocalEnvironment, "checkpoint"): lambda self: None,
        (LocalEnvironment, "initialize_db"): _join_our_database,
        (LocalEnvironment, "load_source"): _load_source_in_transaction,
    },
    start=_create_environment,
    needs_project_folder=True,
)
