"""A DuckDB engine that takes BigQuery's scripts, and BigQuery's names for its tables."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from pipelines.core.config import Config
from pipelines.core.engine import Engine, Row
from pipelines.core.graph import Relation
from pipelines.core.naming import stored_name
from pipelines.core.turns import stepping_aside
from pipelines.googlesql import Script, Translator
from pipelines.googlesql.stored import stored_type
from pipelines.googlesql.types import Type
from pipelines.sql.guard import Guard
from pipelines.tools.dbt.lent_connection import LentConnection

_MACROS = """
SELECT 1 FROM duckdb_functions()
WHERE database_name = current_database() AND lower(schema_name) = lower($schema) AND function_name = $name
"""


class Result(NamedTuple):
    """What a script gave. It has columns only if it ended in a query whose rows were asked for."""

    columns: dict[str, Type]
    rows: list[Row]
    rows_affected: int | None


class _Sender:
    """The engine, as one script writes to it: past the branch's guard, and through the build's draft."""

    def __init__(self, engine: Engine, guard: Guard | None, lent: LentConnection | None) -> None:
        self._engine = engine
        self._guard = guard
        self._lent = lent
        self.rows_affected: Any = None  # by the last statement that counted rows

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def execute(self, sql: str) -> None:
        for statement in filter(None, self._lent.adapt(sql) if self._lent else [sql]):
            stats = (self._guard or self._engine).execute(statement)
            self.rows_affected = stats.get("rows_affected", self.rows_affected)

    def create_schema(self, schema: str, database: str | None) -> None:
        if schema not in self._engine.schemas(database):
            self.execute(f"CREATE SCHEMA IF NOT EXISTS {self._engine.render(Relation(schema, '', database))}")


class Warehouse:
    """Runs one project's statements. `context` gives the guard and the lent connection of the moment."""

    def __init__(
        self,
        engine: Engine,
        config: Config,
        context: Callable[[], tuple[Guard | None, LentConnection | None]],
    ) -> None:
        self.engine = engine
        self._config = config
        self._context = context
        self._translator = Translator(engine.capabilities.dialect, exact_reads=True)

    def locate(self, written: Relation) -> Relation:
        """The engine's name for a table. dbt has given it the branch's dataset already."""
        return stored_name(self._config, self.engine.name, written)

    def columns(self, written: Relation) -> dict[str, Type]:
        """Empty if there is no such table."""
        table = self.locate(written)
        found = self.engine.columns(table) if self.engine.kind(table) else {}
        return {name: stored_type(native) for name, native in found.items()}

    def execute(self, sql: str) -> None:
        """Runs a statement that is in the engine's own SQL."""
        with stepping_aside():
            _Sender(self.engine, *self._context()).execute(sql)

    def run(self, sql: str, *, fetch: bool = False, limit: int | None = None) -> Result:
        with self._script() as (script, sender):
            if not fetch:
                script.run(sql)
            elif query := script.run_to_query(sql):
                described = self.engine.query(f"DESCRIBE {query}")
                columns = {row["column_name"]: stored_type(row["column_type"]) for row in described}
                rows = self.engine.query(query if limit is None else f"FROM ({query}) LIMIT {limit}")
                return Result(columns, rows, len(rows))
            return Result({}, [], sender.rows_affected)

    @contextmanager
    def _script(self) -> Iterator[tuple[Script, _Sender]]:
        sender: Any = _Sender(self.engine, *self._context())
        script = Script(sender, self._translator, Relation, self.locate, self._definition, self._define)
        with stepping_aside(), script:
            yield script, sender

    # A stored function's calls are replaced with its body. Its CREATE statement is kept in a macro beside
    # the tables, so that it commits with a build, and belongs to whichever branch owns that schema.

    def _macro(self, function: Relation) -> Relation:
        return self.locate(function)._replace(name=f"{function.name} (definition)")

    def _definition(self, function: Relation) -> str | None:
        macro = self._macro(function)
        if not self.engine.query(_MACROS, {"schema": macro.schema, "name": macro.name}):
            return None
        return str(self.engine.query(f"SELECT {self.engine.render(macro)}() AS statement")[0]["statement"])

    def _define(self, function: Relation, statement: str | None) -> None:
        macro, engine = self._macro(function), self.engine
        if statement == self._definition(function):
            return
        sender = _Sender(engine, *self._context())
        if statement:
            sender.create_schema(macro.schema, macro.database)
            sender.execute(f"CREATE OR REPLACE MACRO {engine.render(macro)}() AS {engine.literal(statement)}")
        else:
            sender.execute(f"DROP MACRO {engine.render(macro)}")
