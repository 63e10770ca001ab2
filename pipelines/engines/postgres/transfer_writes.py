"""How a transfer writes its table on PostgreSQL: rows in place, and new columns by way of a staged table."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import pyarrow as pa
from psycopg2 import errorcodes

from pipelines.core.builder import Built
from pipelines.core.errors import EngineError
from pipelines.core.graph import Relation
from pipelines.engines.pgwire.engine import ServerError
from pipelines.engines.postgres.dependants import foreign_keys_to
from pipelines.engines.postgres.draft import PostgresDraft
from pipelines.engines.postgres.engine import PostgresEngine
from pipelines.engines.postgres.replacing import change_columns, savepoint
from pipelines.tools.draft import Draft
from pipelines.tools.transfer.bulk import Conflict, Published
from pipelines.tools.transfer.in_place import InPlaceBulk

_CAN_LOCK = """
SELECT oid FROM pg_class WHERE oid = to_regclass(%(table)s) AND relkind IN ('r', 'p', 'v')
  AND has_table_privilege(oid, 'SELECT')
"""
_UNIQUE_KEYS = """
SELECT ARRAY(SELECT attname::text FROM pg_attribute
  WHERE attrelid = indrelid AND attnum = ANY(indkey[0:indnkeyatts - 1])) AS names
FROM pg_index WHERE indrelid = %(table)s::regclass AND indisunique AND indpred IS NULL AND indexprs IS NULL
ORDER BY EXISTS (SELECT FROM pg_constraint WHERE contype = 'f' AND conindid = indexrelid) DESC,
  indisprimary DESC, indexrelid
"""
_NOT_NULL = "SELECT attname FROM pg_attribute WHERE attrelid = %(table)s::regclass AND attnotnull"
# Foreign keys act through triggers too. Bit 8 marks those that a delete sets off.
_DELETE_TRIGGERS = "SELECT oid FROM pg_trigger WHERE tgrelid = %(table)s::regclass AND tgtype & 8 > 0"
_MAY_HAVE_TRIGGERS = """
SELECT oid FROM pg_class WHERE oid = %(table)s::regclass AND (relhastriggers OR relhasrules OR relhassubclass)
"""


class PostgresWrites(InPlaceBulk[PostgresEngine]):
    """The half of `PostgresBulk` that changes a destination. It also opens snapshots."""

    row_id = "tableoid, ctid"

    @contextmanager
    def snapshot(self, table: Relation) -> Iterator[None]:
        engine, name = self.engine, self.engine.render(table)
        # A table that is truncated or swapped after the snapshot begins looks empty, so it is locked first.
        lock = f"LOCK {name} IN ACCESS SHARE MODE" if engine.query(_CAN_LOCK, {"table": name}) else ""
        try:
            with engine.transaction():
                engine.execute(f"SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; {lock}")
                yield
        except ServerError as error:
            if error.code in (errorcodes.SERIALIZATION_FAILURE, errorcodes.DEADLOCK_DETECTED):
                raise Conflict(str(error)) from None
            raise

    def image(self, values: str) -> str:
        return f'(ROW({values})::text COLLATE "C")'

    def unique_keys(self, table: Relation) -> list[list[str]]:
        return [row["names"] for row in self.engine.query(_UNIQUE_KEYS, {"table": self.engine.render(table)})]

    def apply(self, statements: Sequence[str]) -> None:
        """As one statement, so that foreign keys between the table's own rows judge only the outcome."""
        steps = []
        for place, statement in enumerate(statements):
            after = f" AND (SELECT count(*) FROM pipelines_{place - 1}) >= 0" if place else ""
            steps.append(f"pipelines_{place} AS ({statement}{after} RETURNING 1)")
        self.engine.execute(f"WITH {', '.join(steps)} SELECT")

    def _upsert(
        self, target: Relation, staging: Relation, schema: pa.Schema, key: Sequence[str], deletes: list[str]
    ) -> None:
        engine = self.engine
        try:
            with engine.transaction(), savepoint(engine):
                super()._upsert(target, staging, schema, key, deletes)
        except ServerError as error:
            # A unique index refuses updates that exchange two values. If nothing notices a delete, use that.
            is_clash = error.code == errorcodes.UNIQUE_VIOLATION
            if not is_clash or engine.query(_DELETE_TRIGGERS, {"table": engine.render(target)}):
                raise
            for delete in (
                *deletes,
                self._delete(target, f"EXISTS {self._match(engine.render(staging), key)}"),
            ):
                engine.execute(delete)
            self.append(target, staging, schema, key)

    def has_side_effects(self, target: Relation) -> bool:
        return bool(self.engine.query(_MAY_HAVE_TRIGGERS, {"table": self.engine.render(target)}))

    def verify_count(self, target: Relation, expected: Relation) -> None:
        engine, table = self.engine, self.engine.render(target)
        if not self.has_side_effects(target):
            return
        [rows] = engine.query(
            f"SELECT count(*) AS found, (SELECT count(*) FROM {engine.render(expected)}) AS wanted "
            f"FROM {table}"
        )
        if rows["found"] != rows["wanted"]:
            raise EngineError(
                f"A trigger or a cascading foreign key would leave {target} with {rows['found']:,} rows "
                f"where its source has {rows['wanted']:,}, so nothing was written. Correct the source, or "
                "remove that trigger or key."
            )

    def replace(self, target: Relation, staging: Relation, schema: pa.Schema, key: Sequence[str]) -> None:
        """Keeps the table, with its grants, indexes and views."""
        engine = self.engine
        with engine.transaction():
            if engine.kind(target):
                key = key or self.implied_key(target, staging, schema)
                required = [
                    row["attname"] for row in engine.query(_NOT_NULL, {"table": engine.render(target)})
                ]
                change_columns(engine, target, self._wanted(staging, schema), converted={*key, *required})
                self.refill(target, staging, schema, key)
                self.verify_count(target, staging)
            else:
                engine.execute(f"CREATE TABLE {engine.render(target)} ({self.definitions(schema)})")
                self.append(target, staging, schema, key)
            engine.execute(f"ANALYZE {engine.render(target)}")
            if key:
                engine.index(target, key)

    def publish(self, draft: Draft, staging: Relation, schema: pa.Schema, key: Sequence[str]) -> Published:
        assert isinstance(draft, PostgresDraft)
        engine, table, wanted = self.engine, draft.table, self._wanted(staging, schema)
        exists = engine.kind(table)
        if exists:  # other writers wait, so that the signal covers our rows alone; readers do not
            engine.execute(f"LOCK {engine.render(table)} IN SHARE ROW EXCLUSIVE MODE")
        if not exists or engine.columns(table) == wanted:
            return super().publish(draft, staging, schema, key)
        draft.before_altering(rows="false")
        if draft.staged:
            return self._swap_in(draft, staging, schema, key)
        # The table has triggers, policies or partitions, so it must stay. Altering it makes readers wait.
        preview = staging._replace(name=f"{staging.name}_preview")
        self.preview(preview, f"SELECT {self.listed(schema.names)} FROM {engine.render(staging)}")
        draft.attempt.check(preview)
        engine.drop(preview)
        self.replace(table, staging, schema, key)
        return Published(engine.signals.read(table), None, frozenset())

    def _write_draft(self, draft: Draft, staging: Relation, schema: pa.Schema, key: Sequence[str]) -> None:
        self.replace(draft.table, staging, schema, key)

    def _swap_in(self, draft: Draft, staging: Relation, schema: pa.Schema, key: Sequence[str]) -> Published:
        engine, table, clone = self.engine, draft.table, draft.location
        wanted, identity = self._wanted(staging, schema), self._identity(clone)
        change_columns(engine, clone, wanted)
        self.append(clone, staging, schema, key)
        engine.execute(f"ANALYZE {engine.render(clone)}")
        key = key or self.implied_key(table, staging, schema)
        if key and set(key) <= engine.columns(table).keys() and foreign_keys_to(engine, table):
            # A swap would not tell foreign keys about the rows that have really gone.
            same = " AND ".join(f"t.{engine.quote(n)}::{wanted[n]} = s.{engine.quote(n)}" for n in key)
            engine.execute(
                self._delete(table, f"NOT EXISTS (SELECT FROM {engine.render(clone)} s WHERE {same})")
            )
        signal = engine.signals.read(clone)  # a scan, which readers would wait for after the swap
        draft.publish(Built())
        if self._identity(table) != identity:  # a view kept the old table, so that was refilled
            signal = engine.signals.read(table)
        return Published(signal, None, draft.invalidated)

    def _identity(self, table: Relation) -> int:
        return self.engine.query("SELECT %(t)s::regclass::oid AS oid", {"t": self.engine.render(table)})[0][
            "oid"
        ]

    def _wanted(self, staging: Relation, schema: pa.Schema) -> Mapping[str, str]:
        staged = self.engine.columns(staging)
        return {name: staged[name] for name in schema.names}
