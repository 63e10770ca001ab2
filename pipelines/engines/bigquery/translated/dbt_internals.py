"""dbt-bigquery's adapter, with a `Warehouse` in place of Google's client. It opens no connection."""

import json
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from decimal import Decimal
from itertools import zip_longest
from typing import Any, NoReturn

from dbt.adapters.bigquery.column import BigQueryColumn
from dbt.adapters.bigquery.connections import BigQueryAdapterResponse, BigQueryConnectionManager
from dbt_common.clients.agate_helper import empty_table, table_from_data_flat
from dbt_common.exceptions import DbtRuntimeError
from google.cloud.bigquery import SchemaField

from pipelines.core.config import Config
from pipelines.core.engine import Engine
from pipelines.core.errors import PipelinesError
from pipelines.core.graph import Relation
from pipelines.engines.bigquery.translated import tables
from pipelines.engines.bigquery.translated.warehouse import Warehouse
from pipelines.googlesql.catalog import check_spelling
from pipelines.googlesql.errors import unsupported
from pipelines.googlesql.types import Type
from pipelines.tools.dbt.internals.guarding import as_dbt_error
from pipelines.tools.dbt.internals.invocation import AdapterOverrides
from pipelines.tools.dbt.internals.uncached import UncachedRelations

# dbt asks this before it applies `grants`. A DuckDB file has no users, so nothing has been granted.
_SHOWS_GRANTS = re.compile(r"\s*select privilege_type, grantee\s+from \S+OBJECT_PRIVILEGES\b")
_MAKES_SCRATCH = re.compile(r"create or replace table (\S+__dbt_tmp\d+`)")
_API_TYPES = {"STRUCT": "RECORD", "BOOL": "BOOLEAN"}
_CATALOG_COLUMNS = (
    *("table_database", "table_schema", "table_name", "table_type", "column_name", "column_index"),
    *("column_type", "table_comment", "table_owner", "column_comment"),
)
_thread = threading.local()


def _refuse(construct: str) -> NoReturn:
    raise DbtRuntimeError(unsupported(construct))


def _table(relation: Any) -> Relation:
    return Relation(relation.schema, relation.identifier or "", relation.database)


def _field(name: str, type_: Type) -> SchemaField:
    one = type_.element if type_.kind == "ARRAY" else type_
    fields = [_field(*member) for member in zip(one.names, one.members, strict=True)]
    mode = "NULLABLE" if one is type_ else "REPEATED"
    return SchemaField(name, _API_TYPES.get(one.kind) or str(one), mode, fields=fields)


def _columns(types: Mapping[str, Type]) -> list[Any]:
    return [BigQueryColumn.create_from_field(_field(name, type_)) for name, type_ in types.items()]


def _as_the_client_gives(value: Any, type_: Type) -> Any:
    """Macros write these values into SQL and into the names of columns, so their text matters too."""
    if value is None:
        return None
    if type_.kind == "ARRAY":
        return [_as_the_client_gives(item, type_.element) for item in value]
    if type_.kind == "STRUCT":
        return dict(zip(value, map(_as_the_client_gives, value.values(), type_.members), strict=True))
    if type_.kind == "JSON":
        return json.loads(value)
    if isinstance(value, Decimal) and "." in (text := format(value, "f")):
        return Decimal(text.rstrip("0").rstrip("."))
    return value.astimezone(UTC) if isinstance(value, datetime) and value.tzinfo else value


class _NoClient:
    """Refuses by name whatever the adapter would still ask of Google's client."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(f"The call {name} of BigQuery's API")


class _Connections(BigQueryConnectionManager):
    warehouse: Warehouse

    @classmethod
    def open(cls, connection: Any) -> Any:
        connection.handle, connection.state = _NoClient(), "open"
        return connection

    @classmethod
    def close(cls, connection: Any) -> Any:
        connection.state = "closed"
        return connection

    def cancel_open(self) -> list[str]:
        self.warehouse.engine.cancel()
        return []

    def raw_execute(self, *arguments: Any, **options: Any) -> NoReturn:
        _refuse("A job that the adapter starts for its metadata")

    @as_dbt_error()
    def execute(self, sql: str, auto_begin: bool = False, fetch: Any = None, limit: int | None = None) -> Any:
        if _SHOWS_GRANTS.match(sql):
            return BigQueryAdapterResponse("OK"), table_from_data_flat([], ["privilege_type", "grantee"])
        if made := _MAKES_SCRATCH.search(sql):
            _thread.scratch = made[1]
        result = self.warehouse.run(sql, fetch=bool(fetch), limit=limit if limit and limit > 0 else None)
        rows = [
            {name: _as_the_client_gives(row[name], type_) for name, type_ in result.columns.items()}
            for row in result.rows
        ]
        table = table_from_data_flat(rows, list(result.columns)) if result.columns else empty_table()
        return BigQueryAdapterResponse("OK", rows_affected=result.rows_affected), table


class _Adapter(UncachedRelations):
    """Replaces each of the adapter's methods that would call BigQuery's API."""

    ConnectionManager = _Connections
    warehouse: Warehouse

    # What exists

    @as_dbt_error()
    def get_relation(self, database: str, schema: str, identifier: str) -> Any:
        table = self.warehouse.locate(Relation(str(schema), str(identifier), database))
        kind = self.warehouse.engine.kind(table)
        if kind:
            check_spelling(self.warehouse.engine, table)
        return self._listed(database, schema, identifier, kind) if kind else None

    @as_dbt_error()
    def list_relations_without_caching(self, schema_relation: Any) -> list[Any]:
        written = _table(schema_relation)
        place = self.warehouse.locate(written)
        found = self.warehouse.engine.tables(place.schema, place.database)
        return [self._listed(schema_relation.database, written.schema, *each) for each in found.items()]

    @as_dbt_error()
    def list_schemas(self, database: str) -> list[str]:
        prefix = self.warehouse.locate(Relation("", "", database and database.strip("`"))).schema
        return [
            each.removeprefix(prefix) for each in self.warehouse.engine.schemas() if each.startswith(prefix)
        ]

    def check_schema_exists(self, database: str, schema: str) -> bool:
        return schema in self.list_schemas(database)

    @as_dbt_error()
    def get_columns_in_relation(self, relation: Any) -> list[Any]:
        return _columns(self.warehouse.columns(_table(relation)))

    @as_dbt_error()
    def get_columns_in_select_sql(self, select_sql: str) -> list[Any]:
        return _columns(self.warehouse.run(select_sql, fetch=True, limit=0).columns)

    def get_column_schema_from_query(self, sql: str) -> list[Any]:
        return [leaf for column in self.get_columns_in_select_sql(sql) for leaf in column.flatten()]

    def validate_sql(self, sql: str) -> Any:
        self.get_columns_in_select_sql(f"SELECT * FROM (\n{sql}\n)")
        return BigQueryAdapterResponse("OK")

    def get_dataset_location(self: Any, relation: Any) -> str:
        return self.config.credentials.location or "US"

    def _get_one_catalog(self: Any, information_schema: Any, schemas: Iterable[str], used: Any) -> Any:
        listed = (
            each for schema in schemas for each in self.list_relations(information_schema.database, schema)
        )
        return self._get_one_catalog_by_relations(information_schema, listed, used)

    def _get_one_catalog_by_relations(
        self, information_schema: Any, relations: Iterable[Any], used: Any
    ) -> Any:
        rows = [
            (
                each.database,
                each.schema,
                each.identifier,
                str(found.type),
                column.name,
                place,
                column.data_type,
            )
            for each in relations
            if (found := self.get_relation(each.database, each.schema, each.identifier))
            for place, column in enumerate(self.get_columns_in_relation(each), 1)
        ]
        return table_from_data_flat([dict(zip_longest(_CATALOG_COLUMNS, r)) for r in rows], _CATALOG_COLUMNS)

    # Partitions, which decide only the rows that `insert_overwrite` replaces

    def parse_partition_by(self, raw_partition_by: Any) -> Any:
        found = _thread.partition_by = super().parse_partition_by(raw_partition_by)  # type: ignore[misc]
        if found and found.time_ingestion_partitioning:
            _refuse("time_ingestion_partitioning")
        return found

    def is_replaceable(self, *arguments: Any, **options: Any) -> bool:
        return True

    @as_dbt_error()
    def copy_table(self, source: Any, destination: Any, materialization: str) -> str:
        if "$" in destination.identifier:
            tables.copy_partition(self.warehouse, _table(source), _table(destination), _thread.partition_by)
        else:
            sources = list(map(_table, source if isinstance(source, list) else [source]))
            tables.copy(self.warehouse, sources, _table(destination), append=materialization == "incremental")
        return f"COPY TABLE with materialization: {materialization}"

    # Writes

    @contextmanager
    def expiring_scratch(self) -> Iterator[None]:
        """Drops the table that a unit test leaves if it has an error. On BigQuery, that table expires."""
        _thread.scratch = None
        try:
            yield
        finally:
            if _thread.scratch:
                with suppress(PipelinesError):  # the test's own error is the one to report
                    self.warehouse.run(f"DROP TABLE IF EXISTS {_thread.scratch}")

    @as_dbt_error()
    def drop_relation(self, relation: Any) -> None:
        engine, table = self.warehouse.engine, self.warehouse.locate(_table(relation))
        if kind := engine.kind(table):
            self.warehouse.execute(f"DROP {kind.upper()} {engine.render(table)}")

    @as_dbt_error()
    def drop_schema(self, relation: Any) -> None:
        self.warehouse.run(f"DROP SCHEMA IF EXISTS {relation.without_identifier()} CASCADE")

    def rename_relation(self, from_relation: Any, to_relation: Any) -> None:
        if "view" in (from_relation.type, to_relation.type):
            raise DbtRuntimeError("Renaming of views is not currently supported in BigQuery")
        self.copy_table(from_relation, to_relation, "table")
        self.drop_relation(from_relation)

    @as_dbt_error()
    def alter_table_add_remove_columns(self, relation: Any, add_columns: Any, remove_columns: Any) -> None:
        changes = [f"DROP COLUMN {column.quoted}" for column in remove_columns or ()]
        changes += [f"ADD COLUMN {column.quoted} {column.data_type}" for column in add_columns or ()]
        self.warehouse.run(";".join(f"ALTER TABLE {relation} {change}" for change in changes))

    @as_dbt_error()
    def sync_struct_columns(
        self, on_schema_change: str, source_relation: Any, target_relation: Any, schema_changes_dict: Any
    ) -> Any:
        done = tables.add_fields(self.warehouse, _table(source_relation), _table(target_relation))
        left = [each for each in schema_changes_dict["new_target_types"] if each["column_name"] not in done]
        return {**schema_changes_dict, "new_target_types": left}

    @as_dbt_error()
    def load_dataframe(
        self: Any,
        database: str,
        schema: str,
        table_name: str,
        agate_table: Any,
        column_override: Mapping[str, str],
        field_delimiter: str,
    ) -> None:
        types = {
            field.name: field.field_type for field in self._agate_to_schema(agate_table, column_override)
        }
        table = Relation(schema, table_name, database)
        tables.load_csv(self.warehouse, table, agate_table.original_abspath, types, field_delimiter)

    @as_dbt_error()
    def update_columns(self, relation: Any, columns: Mapping[str, Any]) -> None:
        described = {name: column.get("description") or "" for name, column in columns.items()}
        tables.describe(self.warehouse, _table(relation), described)

    @as_dbt_error()
    def update_table_description(self, database: str, schema: str, identifier: str, description: str) -> None:
        tables.describe(self.warehouse, Relation(schema, identifier, database), {"": description})

    def grant_access_to(self, *arguments: Any, **options: Any) -> None:
        """A DuckDB file has no users."""

    def submit_python_job(self, *arguments: Any, **options: Any) -> NoReturn:
        _refuse("A Python model")


def _connect(adapter: Any, engine: Engine, config: Config) -> None:
    def context() -> tuple[Any, Any]:
        return getattr(adapter, "branch_guard", None), getattr(
            getattr(adapter, "lent", None), "connection", None
        )

    adapter.warehouse = adapter.connections.warehouse = Warehouse(engine, config, context)


OVERRIDES = AdapterOverrides(_Adapter, connect=_connect)
