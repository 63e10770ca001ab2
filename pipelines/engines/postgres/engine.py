"""PostgreSQL 13 or later."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

import psycopg2
from psycopg2.extensions import TRANSACTION_STATUS_IDLE, TRANSACTION_STATUS_INERROR
from psycopg2.extensions import connection as Link

from pipelines.core.cancellation import stop_if_cancelled
from pipelines.core.errors import EngineError
from pipelines.core.graph import Relation
from pipelines.core.record_table import RecordTable
from pipelines.engines.pgwire.engine import WireEngine
from pipelines.engines.postgres.claims import AdvisoryLocks, lock_id
from pipelines.engines.postgres.cloning import copy_table
from pipelines.engines.postgres.indexes import index_merge_key
from pipelines.engines.postgres.inspector import PostgresInspector
from pipelines.engines.postgres.settings import PostgresSettings
from pipelines.engines.postgres.signals import PostgresSignals

_KINDS = {"r": "table", "p": "table", "v": "view", "m": "materialized_view", "f": "foreign_table"}

# Has the server end the query of a process that was killed. PostgreSQL 13, and Windows, lack the setting.
WATCH_CLIENT = """
DO $$ BEGIN SET client_connection_check_interval = 1000;
EXCEPTION WHEN undefined_object OR invalid_parameter_value THEN NULL; END $$
"""

_VIEWS_OUTSIDE = """
WITH inside AS (
  SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
  WHERE nspname = ANY(%(schemas)s::name[]))
SELECT DISTINCT ev_class::regclass::text AS name FROM pg_depend JOIN pg_rewrite r ON r.oid = objid
WHERE classid = 'pg_rewrite'::regclass AND refclassid = 'pg_class'::regclass
  AND refobjid IN (TABLE inside) AND ev_class NOT IN (TABLE inside) ORDER BY 1
"""


class PostgresEngine(WireEngine[PostgresSettings]):
    """One PostgreSQL database, in which DDL and DML commit together."""

    signals: PostgresSignals
    text_type = "TEXT"

    def __init__(self, name: str, settings: PostgresSettings) -> None:
        super().__init__(name, settings)
        self.records = PostgresRecords(self)
        self.claims = AdvisoryLocks(self)
        self.signals = PostgresSignals(self)

    def session_statements(self) -> list[str]:
        settings = ["SET standard_conforming_strings = on", "SET extra_float_digits = 3"]
        if seconds := self.settings.statement_timeout:
            settings.append(f"SET statement_timeout = {max(1, round(seconds * 1000))}")
        return ["; ".join([*super().session_statements(), *settings, WATCH_CLIENT])]

    def session(self) -> AbstractContextManager[Link]:  # type: ignore[override]
        stop_if_cancelled()
        return super().session()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self.session() as link:
            if link.get_transaction_status() != TRANSACTION_STATUS_IDLE:
                yield
                return
            self.execute("BEGIN")
            try:
                yield
                if (
                    link.get_transaction_status() == TRANSACTION_STATUS_INERROR
                ):  # COMMIT would roll back silently
                    raise EngineError("A statement failed, so its whole transaction was rolled back.")
                self.signals.note_own_transaction()
                self.execute("COMMIT")
            except BaseException:
                with suppress(psycopg2.Error), link.cursor() as cursor:
                    cursor.execute("ROLLBACK")
                raise

    def inspector(self) -> type[PostgresInspector]:
        return PostgresInspector

    def _kinds_in(self, schemas: Collection[str]) -> dict[Relation, str]:
        rows = self.query(
            "SELECT nspname, relname, relkind FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace "
            "WHERE nspname = ANY(%(schemas)s::name[]) AND relkind::text = ANY(%(kinds)s)",
            {"schemas": list(schemas), "kinds": list(_KINDS)},
        )
        return {Relation(row["nspname"], row["relname"]): _KINDS[row["relkind"]] for row in rows}

    def kind(self, relation: Relation) -> str | None:
        """Uses the catalog's index, where `kinds` lists whole schemas."""
        rows = self.query(
            "SELECT relkind FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace "
            "WHERE nspname = %(schema)s::name AND relname = %(name)s::name",
            relation._asdict(),
        )
        return _KINDS.get(rows[0]["relkind"]) if rows else None

    def _as_stored(self, name: str) -> str:
        return name.encode()[: self.capabilities.max_name_length].decode(errors="ignore")

    def columns(self, relation: Relation) -> dict[str, str]:
        rows = self.query(
            "SELECT attname, format_type(atttypid, atttypmod) AS type FROM pg_attribute "
            "WHERE attrelid = %(table)s::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum",
            {"table": self.render(relation)},
        )
        return {row["attname"]: row["type"] for row in rows}

    def view_sql(self, relation: Relation) -> str | None:
        rows = self.query(
            "SELECT pg_get_viewdef(oid) AS sql FROM pg_class "
            "WHERE oid = to_regclass(%(view)s) AND relkind = 'v'",
            {"view": self.render(relation)},
        )
        return rows[0]["sql"] if rows else None

    def index(self, relation: Relation, key: Sequence[str]) -> None:
        index_merge_key(self, relation, key)

    def schemas(self, database: str | None = None) -> set[str]:
        return {row["nspname"] for row in self.query("SELECT nspname FROM pg_namespace")}

    def create_schema(self, schema: str, database: str | None = None) -> None:
        # IF NOT EXISTS needs the right to create schemas even if this one exists, and is not safe in a race.
        if schema not in self.schemas():
            with self.transaction():
                self.lock_for_creation(schema)
                super().create_schema(schema, database)

    def clone(self, source: Relation, copy: Relation) -> None:
        with self.transaction():
            self.drop(copy)
            copy_table(self, source, copy)

    def _dependants_outside(self, schemas: Collection[str]) -> list[str]:
        return [row["name"] for row in self.query(_VIEWS_OUTSIDE, {"schemas": list(schemas)})]

    def lock_for_creation(self, schema: str) -> None:
        """Waits until no other transaction is creating this schema or its records table."""
        self.execute(f"SELECT pg_advisory_xact_lock({lock_id('create', schema)})")
        # Only a lock on a table makes the server refresh what it has cached of the catalog.
        self.execute("SELECT FROM pg_depend LIMIT 0")


class PostgresRecords(RecordTable):
    """The default records, with the table's creation made safe in a race."""

    engine: PostgresEngine

    def _create(self, table: Relation) -> None:
        self.engine.lock_for_creation(table.schema)
        if not self.engine.kind(table):
            super()._create(table)
