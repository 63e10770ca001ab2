"""DuckDB: the embedded default, one file per engine."""

import shutil
import threading
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import duckdb

from pipelines.core.cancellation import stop_if_cancelled
from pipelines.core.engine import Engine, Parameters, Row, Stats, distinct_names
from pipelines.core.errors import EngineError
from pipelines.core.footprint import PROCESS, Footprint
from pipelines.core.graph import Relation
from pipelines.engines.duckdb.claims import FileClaims
from pipelines.engines.duckdb.file import FileVersion, shared_file
from pipelines.engines.duckdb.inspector import DuckDBInspector
from pipelines.engines.duckdb.lookup import look_up
from pipelines.engines.duckdb.plugin_sources import PLUGIN_ROWS, plugin_source
from pipelines.engines.duckdb.records import DuckDBRecords
from pipelines.engines.duckdb.settings import DuckDBSettings
from pipelines.engines.duckdb.signals import DuckDBSignals

if TYPE_CHECKING:
    from pipelines.engines.duckdb.internals.profile import Profile

_MOST_NAMES_IN_A_FILTER = 100
_MOST_NAMES_TO_LOOK_UP = 4  # one by one; for more, listing the catalog is quicker
_LOADED_EXTENSION = "SELECT 1 FROM duckdb_extensions() WHERE loaded AND extension_name = lower($name)"
TABLES_AND_VIEWS = """
    SELECT database_name, schema_name, table_name AS name, 'table' AS kind FROM duckdb_tables() UNION ALL
    SELECT database_name, schema_name, view_name, 'view' FROM duckdb_views() WHERE NOT internal
"""


class DuckDBEngine(Engine[DuckDBSettings]):
    """Keeps its file open only while a thread uses it. Parameters are written as `$name`."""

    def __init__(self, name: str, settings: DuckDBSettings) -> None:
        super().__init__(name, settings)
        self._file = shared_file(settings.path)
        self.files_folder: Path = settings.path.with_name(f"{settings.path.name}.branches")
        self.records = DuckDBRecords(self)
        self.claims = FileClaims(self._file.locks_dir)
        self.signals = DuckDBSignals(self, self._file)
        self._cursors: dict[int, duckdb.DuckDBPyConnection] = {}
        self._in_transaction: set[int] = set()
        self._user = object()
        self._may_alter = True
        self._at_start = threading.local()

    @property
    def file_version(self) -> FileVersion:
        """As of the start of this thread's session, which must be open."""
        return self._at_start.versions

    @property
    def is_in_transaction(self) -> bool:
        return threading.get_ident() in self._in_transaction

    @contextmanager
    def session(self) -> Iterator[duckdb.DuckDBPyConnection]:
        """Also yields the driver's connection, and turns its errors into EngineError."""
        stop_if_cancelled()
        thread = threading.get_ident()
        try:
            if thread in self._cursors:
                yield self._cursors[thread]
                return
            with (
                self._file.use(self.settings.lock_timeout, self._user, may_alter=self._may_alter) as database,
                database.cursor() as cursor,
            ):
                self._cursors[thread] = cursor
                self._at_start.versions = FileVersion(self._file.openings, self._file.outside_writes)
                try:
                    if self.settings.extensions or self.settings.needs_dbt:
                        self._file.set_up(repr(self.settings), lambda: self._set_up(cursor))
                    if self.settings.plugins:
                        self.profile.configure(cursor)
                    for setting, value in self.settings.settings.items():
                        cursor.execute(f"SET {self.quote(setting)} = {self.literal(str(value))}")
                    yield cursor
                finally:
                    del self._cursors[thread]
        except duckdb.Error as error:
            raise EngineError(str(error)) from None

    def _set_up(self, cursor: duckdb.DuckDBPyConnection) -> AbstractContextManager[object]:
        for name in (each for each in self.settings.extensions if isinstance(each, str)):
            # DuckDB would download even an extension that is built in.
            if not cursor.execute(_LOADED_EXTENSION, {"name": name}).fetchall():
                cursor.install_extension(name)
                cursor.load_extension(name)
        return self.profile.applied(self._file.address) if self.settings.needs_dbt else nullcontext()

    @cached_property
    def profile(self) -> "Profile":
        from pipelines.engines.duckdb.internals.profile import Profile

        return Profile(self.name, self.settings)

    @contextmanager
    def reading_files(self, sql: str, folder: Path) -> Iterator[None]:
        with self.session() as cursor:
            if source := plugin_source(sql):
                cursor.register(PLUGIN_ROWS, self.profile.source_rows(source, folder))
            self.execute(f"SET file_search_path = {self.literal(str(folder))}")
            yield

    @contextmanager
    def transaction(self) -> Iterator[None]:
        thread = threading.get_ident()
        with self.session() as cursor:
            if thread in self._in_transaction:
                yield
                return
            cursor.begin()
            self._in_transaction.add(thread)
            try:
                yield
                stop_if_cancelled()
                cursor.commit()
            except BaseException:
                with suppress(duckdb.TransactionException):  # a failed commit has rolled back already
                    cursor.rollback()
                raise
            finally:
                self._in_transaction.discard(thread)

    def footprint(self) -> Footprint:
        # Another engine may use an attached database too, and a plugin changes the working directory.
        reaches_out = bool(self.settings.attach or self.settings.plugins)
        return super().footprint() | Footprint(frozenset([PROCESS] * reaches_out))

    def keep_warm(self, *, only_watches: bool) -> None:
        self._file.keeps_spare = True
        self._may_alter = not only_watches or bool(self.settings.settings or self.settings.plugins)

    def hold(self) -> AbstractContextManager[object]:
        return self._file.hold()

    def deferred_maintenance(self) -> AbstractContextManager[object]:
        return self._file.one_checkpoint(self.settings.lock_timeout)

    def query(self, sql: str, parameters: Parameters = None) -> list[Row]:
        with self.session() as cursor:
            cursor.execute(sql, parameters)
            names = distinct_names([column[0] for column in cursor.description or ()])
            return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()] if names else []

    def execute(self, sql: str, parameters: Parameters = None, *, job_key: str | None = None) -> Stats:
        with self.session() as cursor:
            cursor.execute(sql, parameters)
            counted = [column[0] for column in cursor.description or ()] == ["Count"]
            row = cursor.fetchone() if counted else None
            return {"rows_affected": row[0]} if row else {}

    def cancel(self) -> None:
        for cursor in list(self._cursors.values()):
            with suppress(duckdb.ConnectionException):
                cursor.interrupt()

    def close(self) -> None:
        self._file.close_if_idle()

    def inspector(self) -> type[DuckDBInspector]:
        return DuckDBInspector

    def drop_schema(self, schema: str, database: str | None = None) -> None:
        if (files := self.files_folder / schema).parent == self.files_folder and files.is_dir():
            shutil.rmtree(files)
        super().drop_schema(schema, database)

    def server_version(self) -> str:
        return f"DuckDB {duckdb.__version__}"

    def _catalog(
        self, schemas: Collection[str], names: Collection[str] = (), database: str | None = None
    ) -> list[Row]:
        if not schemas or not (database or self._file.path.exists()):
            return []

        def among(column: str, values: Collection[str]) -> str:
            listed = ", ".join(f"lower({self.literal(value)})" for value in values)
            return f"lower({column}) IN ({listed})"

        named = among("name", names) if 0 < len(names) <= _MOST_NAMES_IN_A_FILTER else "true"
        return self.query(
            f"SELECT schema_name, name, kind FROM ({TABLES_AND_VIEWS}) "
            f"WHERE {self._is_in(database)} AND {among('schema_name', schemas)} AND {named}"
        )

    def _is_in(self, database: str | None) -> str:
        return f"lower(database_name) = lower({self.literal(database) if database else 'current_database()'})"

    def kinds(self, relations: Collection[Relation]) -> dict[Relation, str]:
        """Translated BigQuery SQL can read a wildcard, which counts as a table if it matches any."""
        wildcards = {relation: "table" for relation in relations if self.shards(relation)}
        return self._kinds(relations) | wildcards

    def _kinds(self, relations: Collection[Relation]) -> dict[Relation, str]:
        is_few = 0 < len(relations) <= _MOST_NAMES_TO_LOOK_UP
        if is_few and self._file.path.exists() and not self.settings.attach:
            with self.session() as cursor:
                own = self.settings.default_database
                known = {each: look_up(cursor, own, each.schema, each.name) for each in relations}
            if "unknown" not in known.values():
                return {relation: kind for relation, kind in known.items() if kind != "absent"}
        schemas, names = {relation.schema for relation in relations}, {r.name for r in relations}
        found = {
            (database, row["schema_name"].lower(), row["name"].lower()): row["kind"]
            for database in {relation.database for relation in relations}
            for row in self._catalog(schemas, names, database)
        }
        return {
            relation: kind
            for relation in relations
            if (kind := found.get((relation.database, relation.schema.lower(), relation.name.lower())))
        }

    def tables(self, schema: str, database: str | None = None) -> dict[str, str]:
        return {row["name"]: row["kind"] for row in self._catalog([schema], (), database)}

    def comment(self, relation: Relation) -> str | None:
        return self._from_catalog("comment", "table", relation)

    def view_sql(self, relation: Relation) -> str | None:
        return self._from_catalog("sql", "view", relation)

    def _from_catalog(self, column: str, kind: str, relation: Relation) -> str | None:
        rows = self.query(
            f"SELECT {column} FROM duckdb_{kind}s() WHERE {self._is_in(relation.database)} "
            f"AND lower(schema_name) = lower($schema) AND lower({kind}_name) = lower($name)",
            {"schema": relation.schema, "name": relation.name},
        )
        return rows[0][column] if rows else None

    def row_count(self, relation: Relation) -> int | None:
        return None if self.shards(relation) else super().row_count(relation)

    def columns(self, relation: Relation) -> dict[str, str]:
        relation = (self.shards(relation) or [relation])[-1]
        return {
            row["column_name"]: row["column_type"] for row in self.query(f"DESCRIBE {self.render(relation)}")
        }

    def schemas(self, database: str | None = None) -> set[str]:
        if not (database or self._file.path.exists()):
            return set()
        rows = self.query(f"SELECT schema_name FROM duckdb_schemas() WHERE {self._is_in(database)}")
        return {row["schema_name"] for row in rows}

    def drop(self, relation: Relation) -> None:
        if relation.database == "temp":
            self.execute(f"DROP TABLE IF EXISTS {self.render(relation)}")
        else:
            super().drop(relation)

    def render(self, relation: Relation) -> str:
        # A schema with the same name as a database is ambiguous unless its own database is given too.
        own = self.settings.default_database
        if relation.schema.lower() == own.lower() or self.settings.is_attached(relation.schema):
            relation = relation._replace(database=relation.database or own)
        return super().render(relation)
