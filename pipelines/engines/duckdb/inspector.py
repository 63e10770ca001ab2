"""What DuckDB can tell a branch's guard. Its views and macros cannot change rows, but its triggers can."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

from pipelines.core.engine import Engine
from pipelines.sql.inspector import Inspector, Verify
from pipelines.sql.statement import Statement, Target

_NAMED = """
SELECT database_name, schema_name FROM (
  SELECT database_name, schema_name, table_name AS name FROM duckdb_tables() UNION ALL
  SELECT database_name, schema_name, view_name FROM duckdb_views() UNION ALL
  SELECT database_name, schema_name, index_name FROM duckdb_indexes() UNION ALL
  SELECT database_name, schema_name, sequence_name FROM duckdb_sequences())
WHERE lower(name) = lower($name) AND in_search_path(database_name, schema_name)
"""
_ROUTINES_AND_TYPES = """
SELECT database_name, schema_name FROM (
  SELECT database_name, schema_name, function_name AS name FROM duckdb_functions() WHERE NOT internal
  UNION ALL SELECT database_name, schema_name, type_name FROM duckdb_types() WHERE NOT internal)
WHERE lower(name) = lower($name) AND in_search_path(database_name, schema_name)
"""
_SCHEMA = """
SELECT 1 FROM duckdb_schemas()
WHERE lower(schema_name) = lower($name)
  AND lower(database_name) = lower(coalesce($database, current_database()))
"""
_OBJECT = """
SELECT 1 FROM duckdb_{plural}()
WHERE lower({singular}_name) = lower($name)
  AND lower(schema_name) = lower(coalesce($schema, current_schema()))
  AND lower(database_name) = lower(coalesce($database, current_database()))
"""
# By the word in CREATE: how the catalog calls one such object, and several.
_LISTED_AS = {
    **{word.upper(): (word, f"{word}s") for word in ("function", "sequence", "table", "type", "view")},
    "INDEX": ("index", "indexes"),
    "MACRO": ("function", "functions"),
}
_VIEWS = "SELECT database_name, schema_name, view_name FROM duckdb_views() WHERE contains(sql, $name)"


class DuckDBInspector(Inspector):
    """Reads the catalog and a statement's plan, before the statement runs."""

    def __init__(self, engine: Engine, connection: Any) -> None:
        # dbt's own connection has one cursor. A DuckDB connection's `cursor()` would open another session.
        super().__init__(engine, connection if hasattr(connection, "execute") else connection.cursor())

    def locate(self, name: str, *, creating: bool) -> list[Target]:
        if creating:
            places = self._rows("SELECT current_database(), current_schema()")
        elif self._is_temporary_table(name):
            return []
        else:
            places = self._rows(_NAMED, name=name) or self._rows(_ROUTINES_AND_TYPES, name=name)
        return [Target((database, schema, name)) for database, schema in places if database != "temp"]

    def _is_temporary_table(self, name: str) -> bool:
        """It hides any other of its name. dbt's incremental models make this the usual case."""
        query = self.engine.literal(f"FROM temp.main.{self.engine.quote(name)}")
        return not json.loads(self._rows(f"SELECT json_serialize_plan({query})")[0][0])["error"]

    def exists(self, target: Target) -> bool:
        *_, database, schema, name = None, None, *target.parts
        if target.kind == "SCHEMA":
            return bool(self._rows(_SCHEMA, name=name, database=schema))
        if target.kind not in _LISTED_AS:
            return False
        singular, plural = _LISTED_AS[target.kind]
        query = _OBJECT.format(singular=singular, plural=plural)
        return bool(self._rows(query, name=name, schema=schema, database=database))

    @contextmanager
    def watching(self, statement: Statement, verify: Verify) -> Iterator[None]:
        if statement.changes_rows and self._fires_a_trigger(statement):
            written: list[Target] = []

            def note(node: dict[str, Any]) -> dict[str, Any]:
                if "table_info" in node:
                    written.append(Target(tuple(node["table_info"]["qualified_name"]["path"])))
                return node

            plan = self._rows(f"SELECT json_serialize_plan({self.engine.literal(statement.text)})")[0][0]
            if problem := json.loads(plan, object_hook=note).get("error_message"):
                verify(f"fires a trigger whose writes cannot be seen ({problem.splitlines()[0]})")
            for target in written:
                if target.parts[0] != "temp":
                    verify(target)
        yield

    def _fires_a_trigger(self, statement: Statement) -> bool:
        tables = {table.lower() for (table,) in self._rows("SELECT table_name FROM duckdb_triggers()")}
        return any(target.parts[-1].lower() in tables for target in statement.targets)

    def readers_of(self, path: str) -> list[Target]:
        return [Target(row) for row in self._rows(_VIEWS, name=PurePath(path).name)]

    def _rows(self, sql: str, **parameters: Any) -> list[Any]:
        return self.connection.execute(sql, parameters or None).fetchall()
