"""Transfers from and to DuckDB, which speaks Arrow itself."""

import re
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType

from pipelines.core.engine import Row
from pipelines.core.errors import EngineError
from pipelines.core.graph import Relation
from pipelines.engines.duckdb.engine import DuckDBEngine
from pipelines.tools.draft import Draft
from pipelines.tools.transfer import types
from pipelines.tools.transfer.bulk import HASH_LIMIT, in_tables
from pipelines.tools.transfer.in_place import InPlaceBulk

_BATCH_ROWS = 8192
_MOST_TEMPORARY_BYTES = 150_000_000
_OF_TABLE = (
    "database_name = current_database() AND lower(schema_name) = lower($schema) "
    "AND lower(table_name) = lower($name)"
)
_SAME = {
    "BOOLEAN": pa.bool_(),
    "TINYINT": pa.int8(),
    "SMALLINT": pa.int16(),
    "INTEGER": pa.int32(),
    "BIGINT": pa.int64(),
    "FLOAT": pa.float32(),
    "DOUBLE": pa.float64(),
    "VARCHAR": pa.string(),
    "BLOB": pa.binary(),
    "DATE": pa.date32(),
    "TIME": types.TIME,
    "TIMESTAMP": types.TIMESTAMP,
    "TIMESTAMP WITH TIME ZONE": types.TIMESTAMP_TZ,
    "TIMESTAMP_NS": pa.timestamp("ns"),
    "INTERVAL": types.INTERVAL,
}
_SQL_TYPES = {arrow: name for name, arrow in _SAME.items()}
_WIDENED = {
    "UTINYINT": pa.int16(),
    "USMALLINT": pa.int32(),
    "UINTEGER": pa.int64(),
    "UBIGINT": pa.decimal128(20, 0),
    "HUGEINT": pa.decimal128(38, 0),
    "UHUGEINT": pa.decimal128(38, 0),
    "TIMESTAMP_S": types.TIMESTAMP,
    "TIMESTAMP_MS": types.TIMESTAMP,
}
# These come back from text exactly, and might not fit the Arrow type that other engines get.
_NATIVE_AS_TEXT = ("hugeint", "uhugeint", "interval", "map")


def _field(name: str, of: DuckDBPyType, native: bool) -> pa.Field:
    spelt = str(of)
    if native and of.id in _NATIVE_AS_TEXT:
        return pa.field(name, pa.string())
    if spelt in _SAME or spelt in _WIDENED:
        return pa.field(name, _SAME.get(spelt) or _WIDENED[spelt])
    if of.id == "decimal":
        return pa.field(name, pa.decimal128(*(number for _, number in of.children)))
    if of.id in ("list", "array"):
        return pa.field(name, pa.list_(_field("item", _members(of)[0][1], native)))
    if of.id == "struct":
        return pa.field(name, pa.struct([_field(*member, native) for member in _members(of)]))
    is_json = spelt == "JSON" or of.id in ("map", "union", "variant")
    return types.field(name, pa.string(), logical=types.JSON if is_json else types.UUID * (of.id == "uuid"))


def _members(of: DuckDBPyType) -> list[tuple[str, DuckDBPyType]]:
    return [(name, member) for name, member in of.children if isinstance(member, DuckDBPyType)]


class DuckDBBulk(InPlaceBulk[DuckDBEngine]):
    """Passes Arrow batches straight to and from DuckDB's connection."""

    row_id = "rowid"

    def schema(self, relation: Relation, *, native: bool = False) -> pa.Schema:
        with self.engine.session() as cursor:
            columns = cursor.execute(f"FROM {self.engine.render(relation)} LIMIT 0").description
        fields = []
        for name, of, *_ in columns:
            field = _field(name, of, native)
            # JSON keeps what is in a union or variant, but does not turn back into one.
            own_type = str(of) if native and not re.search(r"UNION\(|VARIANT", str(of)) else None
            fields.append(types.field(name, field.type, logical=types.logical(field), native=own_type))
        return pa.schema(fields)

    def hash(self, fields: Sequence[pa.Field]) -> str:
        values = []
        for field in fields:
            column, kind = self.engine.quote(field.name), field.type
            # DuckDB hashes some unequal values alike: 128-bit 0 and -1, or a month and 30 days.
            if pa.types.is_nested(kind) or kind == types.INTERVAL or getattr(kind, "precision", 0) > 18:
                column = f"CAST({column} AS VARCHAR)"
            elif pa.types.is_string(kind):
                column = f"encode(CAST({column} AS VARCHAR))"  # as bytes, so that no collation applies
            values.append(column)
        # A mix after each column's hash keeps equal or swapped values from cancelling out.
        mixed = ", ".join(f"hash(hash({value}, {place}))" for place, value in enumerate(values))
        return f"CAST(hash(hash({mixed})) & {HASH_LIMIT - 1} AS BIGINT)"

    def read(self, sql: str, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        casts = ", ".join(map(self._cast_for_arrow, schema))
        with self.engine.session() as cursor:
            try:
                for batch in cursor.sql(f"SELECT {casts} FROM ({sql})").to_arrow_reader(_BATCH_ROWS):
                    yield batch.rename_columns(schema.names).cast(schema)
            except (OSError, pa.ArrowException) as error:  # how a failure after the first batch arrives
                raise EngineError(str(error)) from None

    def _cast_for_arrow(self, field: pa.Field) -> str:
        column, portable = self.engine.quote(field.name), self._portable_type(field, field.name)
        if str(types.INTERVAL) in str(field.type):
            refusal = self.engine.literal(str(self.refuse(field.name, types.LONG_INTERVAL_REASON)))
            too_long = f"regexp_matches(CAST({column} AS VARCHAR), '{types.LONG_INTERVAL}')"
            column = f"CASE WHEN {too_long} THEN error({refusal}) ELSE {column} END"
        return f"CAST({column} AS {portable})"

    def column_type(self, field: pa.Field) -> str:
        return types.native(field) or self._portable_type(field, field.name)

    def _portable_type(self, field: pa.Field, column: str) -> str:
        kind = field.type
        if pa.types.is_list(kind):
            return f"{self._portable_type(kind.value_field, column)}[]"
        if pa.types.is_struct(kind):
            members = (
                f"{self.engine.quote(member.name)} {self._portable_type(member, column)}" for member in kind
            )
            return f"STRUCT({', '.join(members)})"
        if pa.types.is_decimal(kind) and kind.precision <= 38:
            return f"DECIMAL({kind.precision}, {kind.scale})"
        if types.logical(field) in (types.JSON, types.UUID):
            return types.logical(field).upper()
        if kind not in _SQL_TYPES:
            raise self.refuse(column, f"DuckDB has no type that holds {kind}")
        return _SQL_TYPES[kind]

    def staging_for(self, usual: Relation, size: int) -> Relation:
        """A temporary table is neither compressed nor logged, but is kept in memory."""
        fits = size <= _MOST_TEMPORARY_BYTES and self.engine.capabilities.transactions
        return Relation("main", usual.name, "temp") if fits else usual

    def load(self, staging: Relation, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        table, what = self.engine.render(staging), "TEMP TABLE" if staging.database == "temp" else "TABLE"
        with self.engine.session() as cursor:
            cursor.execute(f"CREATE {what} {table} ({self.definitions(schema)})")
            for rows in in_tables(batches):
                # As a bare stream, so that DuckDB does not import pyarrow's scanner and its threads.
                cursor.register("pipelines_rows", rows.__arrow_c_stream__())
                cursor.execute(f"INSERT INTO {table} FROM pipelines_rows")
                cursor.unregister("pipelines_rows")

    def replace(self, target: Relation, staging: Relation, schema: pa.Schema, key: Sequence[str]) -> None:
        """Keeps the table, with its indexes and comments, unless it would lose or change a column."""
        engine, table = self.engine, self.engine.render(target)
        if (added := self._added_columns(target, staging, schema)) is None:
            names = self.listed(schema.names)
            engine.execute(f"CREATE OR REPLACE TABLE {table} AS SELECT {names} FROM {engine.render(staging)}")
            return
        for field in added:
            engine.execute(f"ALTER TABLE {table} ADD COLUMN {self.definitions(pa.schema([field]))}")
        # A foreign key needs a unique key. With neither that nor a trigger, nothing notices a delete.
        is_noticed = self.unique_keys(target) or self.has_side_effects(target)
        has_row_id = self.row_id not in map(str.lower, schema.names)
        if is_noticed and (key or has_row_id):
            self.refill(target, staging, schema, key)
        else:
            engine.execute(f"DELETE FROM {table}")
            self.append(target, staging, schema, key)

    def _write_draft(self, draft: Draft, staging: Relation, schema: pa.Schema, key: Sequence[str]) -> None:
        if self._added_columns(draft.table, staging, schema) is None:
            draft.before_replacing()
        self.replace(draft.location, staging, schema, key)

    def _added_columns(self, target: Relation, staging: Relation, schema: pa.Schema) -> list[pa.Field] | None:
        """The columns to add at the end of `target`, or None if that would not give it `schema`."""
        if not self.engine.kind(target):
            return None
        have, staged = list(self.engine.columns(target).items()), self.engine.columns(staging)
        wanted = [(name, staged[name]) for name in schema.names]
        return list(schema)[len(have) :] if wanted[: len(have)] == have else None

    def has_side_effects(self, target: Relation) -> bool:
        return bool(self._about("duckdb_triggers()", target))

    def image(self, values: str) -> str:
        return f"encode(CAST(row({values}) AS VARCHAR))"  # as bytes, so that no collation applies

    def unique_keys(self, table: Relation) -> list[list[str]]:
        constraints = self._about("duckdb_constraints()", table)
        return [
            row["constraint_column_names"]
            for kind in ("PRIMARY KEY", "UNIQUE")
            for row in constraints
            if row["constraint_type"] == kind
        ]

    def _about(self, catalog: str, table: Relation) -> list[Row]:
        parameters = {"schema": table.schema, "name": table.name}
        return self.engine.query(f"FROM {catalog} WHERE {_OF_TABLE}", parameters)
