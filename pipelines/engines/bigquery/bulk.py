"""Transfers from and to BigQuery: pages of a query's result out, Parquet load jobs and one MERGE in."""

import datetime
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, cast

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from google.cloud import bigquery

from pipelines.core.engine import Row
from pipelines.core.errors import EngineError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Relation
from pipelines.core.implicit import Input, InputKind
from pipelines.engines.bigquery import table_facts
from pipelines.engines.bigquery.catalog import is_system_view
from pipelines.engines.bigquery.changed_partitions import ChangedPartitions
from pipelines.engines.bigquery.engine import BigQueryEngine
from pipelines.engines.bigquery.partitions import Partitions
from pipelines.engines.bigquery.target import STAGED_LIFETIME, WHOLE_LAYOUT, Target
from pipelines.engines.bigquery.values import column_type
from pipelines.tools.transfer import types
from pipelines.tools.transfer.bulk import HASH_LIMIT, Bulk, ChangedRanges, Decimals, Touched, among, in_tables

_PAGE_ROWS = 50_000  # BigQuery also ends a page by its size
_FILE_BYTES = 1_000_000_000  # each file is a load job, and a table takes 1,500 a day
_LISTABLE = ("TABLE", "SNAPSHOT")
_MOST_BYTES_TO_LIST = 100_000_000  # a larger table is searched with a query, which is billed
_GONE = "pipelines_gone"
_NOT_IN_A_COLUMN_NAME = re.compile(r'[!"$()*,./;?@[\\\]^`{}~]')
_SAME = {
    "BOOLEAN": pa.bool_(),
    "INTEGER": pa.int64(),
    "FLOAT": pa.float64(),
    "STRING": pa.string(),
    "BYTES": pa.binary(),
    "DATE": pa.date32(),
    "TIME": types.TIME,
    "DATETIME": types.TIMESTAMP,
    "TIMESTAMP": types.TIMESTAMP_TZ,
}
_TYPE_NAMES = {arrow: name for name, arrow in _SAME.items()}
_DECIMALS = {"NUMERIC": types.decimal(38, 9), "BIGNUMERIC": types.decimal(76, 38)}
_PARSED_BY_ARROW = ("INTEGER", "FLOAT", "DATE", "DATETIME", *_DECIMALS)


def _arrow_field(column: bigquery.SchemaField, *, keeps_bignumeric: bool = False) -> pa.Field:
    """Geographies, intervals and ranges travel as BigQuery's text for them.

    With `keeps_bignumeric`, a BIGNUMERIC has all its digits even if it is declared with fewer.
    """
    kind = _SAME.get(column.field_type) or _DECIMALS.get(column.field_type) or pa.string()
    if column.fields:
        kind = pa.struct(_arrow_field(member, keeps_bignumeric=keeps_bignumeric) for member in column.fields)
    elif column.precision and not (keeps_bignumeric and column.field_type == "BIGNUMERIC"):
        kind = types.decimal(column.precision, column.scale or 0)
    field = types.field(column.name, kind, logical=types.JSON if column.field_type == "JSON" else None)
    return pa.field(column.name, pa.list_(field.with_name("item"))) if column.mode == "REPEATED" else field


def _unparsed(column: bigquery.SchemaField, *, is_member: bool = False) -> bigquery.SchemaField:
    """Declares a column as text, if it stays text or Arrow parses it faster than the client."""
    name = column.field_type
    # Arrow would also try to parse the blanks under a NULL struct.
    if name not in ("RECORD", *_SAME, *_DECIMALS) or (name in _PARSED_BY_ARROW and not is_member):
        name = "STRING"
    members = [_unparsed(member, is_member=True) for member in column.fields]
    return bigquery.SchemaField(
        column.name, "INTEGER" if name == "TIMESTAMP" else name, column.mode, fields=members
    )


def _declared(column: bigquery.SchemaField) -> dict[str, Any]:
    # BigQuery ignores a type's case, and `local-bigquery` takes upper-case BYTES for base64 text.
    name = "bytes" if column.field_type == "BYTES" else column.field_type
    members = {"fields": list(map(_declared, column.fields))} if column.fields else {}
    return {"name": column.name, "type": name, "mode": column.mode, **members}


def _stored(kind: pa.DataType) -> pa.DataType:
    """The type in which BigQuery keeps values of this one."""
    if pa.types.is_list(kind):
        return pa.list_(_stored(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(member.name, _stored(member.type)) for member in kind])
    if pa.types.is_integer(kind):
        return pa.int64()
    return {pa.float32(): pa.float64(), pa.timestamp("ns"): types.TIMESTAMP}.get(kind, kind)


def _unstorable(values: pa.Array) -> str | None:
    """Why BigQuery would change or reject one of these values, if it would."""
    if pa.types.is_list(values.type):
        if values.null_count:
            return "it holds a NULL array, which BigQuery would turn into an empty one"
        items = values.flatten()
        return "it holds an array with a NULL in it" if items.null_count else _unstorable(items)
    if pa.types.is_struct(values.type):
        return next(filter(None, map(_unstorable, values.drop_null().flatten())), None)
    if pa.types.is_date(values.type) or pa.types.is_timestamp(values.type):
        moments = datetime.date if pa.types.is_date(values.type) else datetime.datetime
        first, last = pa.array([moments.min, moments.max]).cast(values.type)
        if pc.any(pc.or_(pc.less(values, first), pc.greater(values, last))).as_py():
            return "it holds a time outside the years 1 to 9999"
    if values.type == types.TIME and (pc.max(values.cast(pa.int64())).as_py() or 0) >= 86_400_000_000:
        return "it holds the time 24:00"
    return None


def _sums_of(inventory: Relation) -> Relation:
    return inventory._replace(name=f"sums_{fingerprint(inventory.name)}")


class BigQueryBulk(Bulk[BigQueryEngine]):
    """Reads through the REST API, and loads Parquet files."""

    to_json = "TO_JSON_STRING"
    _script: list[str] | None = None  # the statements that `publishing` has gathered
    _pruning: dict[Relation, str] = {}  # for the next merge into a table, a condition on its rows

    def schema(self, relation: Relation, *, native: bool = False) -> pa.Schema:
        return self.schema_again(relation, {}, native=native)

    def schema_again(self, relation: Relation, decimals: Decimals, *, native: bool) -> pa.Schema:
        columns = self._table(relation).schema
        return pa.schema(
            self._fitted(relation, column.name, decimals)
            if column.field_type == "BIGNUMERIC" and column.mode != "REPEATED" and not column.precision
            else _arrow_field(column)
            for column in columns
        )

    def _fitted(self, relation: Relation, name: str, decimals: Decimals) -> pa.Field:
        """A BIGNUMERIC column with 38 digits if its values fit, as few engines hold all 76."""
        if name in decimals:
            return types.field(name, types.decimal(*decimals[name]), logical=types.FITTED)
        text = f"CAST(t.{self.engine.quote(name)} AS STRING)"
        [found] = self.engine.query(
            f"SELECT COALESCE(MAX(LENGTH(REGEXP_EXTRACT({text}, r'^-?0*([0-9]*)'))), 0) AS whole, "
            f"COALESCE(MAX(LENGTH(REGEXP_EXTRACT({text}, r'\\.([0-9]*[1-9])'))), 0) AS scale "
            f"FROM {self.engine.render(relation)} AS t"
        )
        fitting = (scale for scale in (18, found["scale"]) if found["scale"] <= scale <= 38 - found["whole"])
        kind = next((types.decimal(38, scale) for scale in fitting), _DECIMALS["BIGNUMERIC"])
        return types.field(name, kind, logical=types.FITTED)

    def bookmark(self, relation: Relation) -> str:
        partitions = ChangedPartitions.of(self.engine, relation)
        return partitions.bookmark() if partitions else ""

    def changed_ranges(self, relation: Relation, bookmark: str) -> ChangedRanges | None:
        signal = self.engine.signals.read(relation)
        partitions = ChangedPartitions.of(self.engine, relation)
        return partitions.since(bookmark, signal) if partitions else None

    def expiry(self, relation: Relation) -> Input | None:
        """An expired partition cannot be read, but the table's metadata may not change for days."""
        by_time = None if is_system_view(relation) else self._table(relation).time_partitioning
        if not (by_time and by_time.expiration_ms):
            return None
        at_midnight = by_time.type_ != "HOUR" and by_time.expiration_ms % 86_400_000 == 0
        return Input(InputKind.DATE, ("UTC",)) if at_midnight else Input(InputKind.TIME)

    def hash(self, fields: Sequence[pa.Field]) -> str:
        values = [self.engine.quote(field.name) for field in fields]
        # JSON's null and SQL's NULL have the same text.
        values += [f"{self.engine.quote(f.name)} IS NULL" for f in fields if types.logical(f) == types.JSON]
        row = ", ".join(f"{value} AS c{place}" for place, value in enumerate(values))
        digits = (HASH_LIMIT.bit_length() - 1) // 4
        return f"CAST(CONCAT('0x', SUBSTR(TO_HEX(MD5(TO_JSON_STRING(STRUCT({row})))), 1, {digits})) AS INT64)"

    def read(self, sql: str, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        yield from self._rows_of(self.engine.run_job(sql).destination, schema)

    def sample_schema(self, relation: Relation, *, native: bool) -> pa.Schema:
        return pa.schema(
            _arrow_field(column, keeps_bignumeric=True) for column in self._table(relation).schema
        )

    def sample(self, relation: Relation, schema: pa.Schema, rows: int) -> pa.Table:
        """Listing a table's rows is free, while a query with LIMIT is billed for all of them."""
        table = self._table(relation)
        if table.table_type not in _LISTABLE:
            return super().sample(relation, schema, rows)
        return pa.Table.from_batches(self._rows_of(table.reference, schema, rows), schema)

    def matching(
        self, relation: Relation, schema: pa.Schema, column: str, values: Collection[str]
    ) -> pa.Table:
        table = self._table(relation)
        if table.table_type not in _LISTABLE or (table.num_bytes or 0) > _MOST_BYTES_TO_LIST:
            return super().matching(relation, schema, column, values)
        pages = (pa.Table.from_batches([page]) for page in self._rows_of(table.reference, schema))
        return pa.concat_tables([schema.empty_table(), *(among(page, column, values) for page in pages)])

    def _table(self, relation: Relation) -> bigquery.Table:
        with self.engine.api.errors():
            return self.engine.catalog.get(relation)

    def _rows_of(
        self, result: bigquery.TableReference, schema: pa.Schema, most: int | None = None
    ) -> Iterator[pa.RecordBatch]:
        api = self.engine.api
        with api.errors():
            columns = list(map(_unparsed, api.call(api.client.get_table, result).schema))
            rows = api.call(
                api.client.list_rows, result, selected_fields=columns, page_size=_PAGE_ROWS, max_results=most
            )
            for page in rows.to_arrow_iterable():
                arrays = [self._cast(page[place], field) for place, field in enumerate(schema)]
                yield pa.RecordBatch.from_arrays(arrays, schema=schema)

    def _cast(self, values: pa.Array, field: pa.Field) -> pa.Array:
        try:
            return values.cast(field.type)
        except pa.ArrowInvalid as error:
            raise self.refuse(field.name, f"a value does not fit {field.type} ({error})") from None

    def column_type(self, field: pa.Field) -> str:
        return column_type(self._column(field, field.name))

    def _column(self, field: pa.Field, column: str) -> bigquery.SchemaField:
        if _NOT_IN_A_COLUMN_NAME.search(field.name):
            raise self.refuse(column, f"BigQuery does not allow the name {field.name!r}, so rename it")
        kind, mode = _stored(field.type), "NULLABLE"
        if pa.types.is_list(kind):
            kind, mode = kind.value_type, "REPEATED"
        if pa.types.is_struct(kind):
            members = [self._column(member, column) for member in kind]
            return bigquery.SchemaField(field.name, "RECORD", mode, fields=members)
        name = _TYPE_NAMES.get(kind)
        if pa.types.is_decimal(kind):
            name = next((name for name, widest in _DECIMALS.items() if types.holds(widest, kind)), None)
        if name is None:
            raise self.refuse(column, f"BigQuery cannot load {field.type}")
        return bigquery.SchemaField(field.name, name, mode)

    def load(self, staging: Relation, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        columns = [self._column(field, field.name) for field in schema]
        stored = pa.schema([(field.name, _stored(field.type)) for field in schema])
        tables = in_tables(self._storable(batch, stored) for batch in batches if batch.num_rows)
        table, rows = self.engine.catalog.reference(staging), next(tables, None)
        if rows is None:
            api = self.engine.api
            with api.errors():
                api.call(api.client.create_table, bigquery.Table(table, columns), exists_ok=True)
        while rows is not None:
            with tempfile.TemporaryFile() as file:
                with pq.ParquetWriter(file, stored) as writer:
                    while rows is not None and file.tell() < _FILE_BYTES:
                        writer.write_table(rows)
                        rows = next(tables, None)
                self._upload(file, table, columns)
        with self.engine.api.errors():  # in case the run is killed
            if not (loaded := self.engine.catalog.get(staging)).expires:
                self.engine.catalog.set_expiry(loaded, datetime.datetime.now(datetime.UTC) + STAGED_LIFETIME)

    def _storable(self, batch: pa.RecordBatch, stored: pa.Schema) -> pa.RecordBatch:
        arrays = [self._cast(batch[place], field) for place, field in enumerate(stored)]
        for name, values in zip(stored.names, arrays, strict=True):
            if reason := _unstorable(values):
                raise self.refuse(name, reason)
        return pa.RecordBatch.from_arrays(arrays, schema=stored)

    def _upload(
        self, file: IO[bytes], table: bigquery.TableReference, columns: list[bigquery.SchemaField]
    ) -> None:
        api, size = self.engine.api, file.tell()
        config = bigquery.LoadJobConfig(
            source_format="PARQUET",
            write_disposition="WRITE_APPEND",
            parquet_options=bigquery.ParquetOptions.from_api_repr({"enableListInference": True}),
            decimal_target_types=list(_DECIMALS),
            column_name_character_map="STRICT",  # a project's default may be to rewrite names
            **self.engine.job_options(),
        ).to_api_repr()
        # Parquet alone cannot tell DATETIME from TIMESTAMP.
        config["load"]["schema"] = {"fields": list(map(_declared, columns))}

        def submit(job_id: str) -> bigquery.LoadJob:
            return api.client.load_table_from_file(
                file,
                table,
                rewind=True,
                size=size,
                num_retries=0,
                job_id=job_id,
                job_config=cast(bigquery.LoadJobConfig, bigquery.LoadJobConfig.from_api_repr(config)),
                timeout=api.timeout,
            )

        self.engine.jobs.run(submit, atomic=True)

    def preview(self, name: Relation, select: str) -> None:
        view = bigquery.Table(self.engine.catalog.reference(name))
        view.view_query, view.expires = select, datetime.datetime.now(datetime.UTC) + STAGED_LIFETIME
        with self.engine.api.errors():  # unlike CREATE VIEW, this is no job
            self.engine.api.call(self.engine.api.client.create_table, view, exists_ok=True)

    @contextmanager
    def publishing(
        self, table: Relation, inventory: Relation, sums: str, probe: str | None
    ) -> Iterator[list[tuple[str, Row]]]:
        """The script also stores the sums, so that the next transfer can list them without a job."""
        engine, probed = self.engine, list[tuple[str, Row]]()
        script = self._script = list[str]()
        try:
            yield probed
        finally:
            self._script = None
        script.append(f"CREATE OR REPLACE TABLE {engine.render(_sums_of(inventory))} AS {sums}")
        if probe:
            script.append(f"SELECT *, CURRENT_TIMESTAMP() AS probed_at FROM ({probe}) AS probe")
        job = engine.run_job(";\n".join(script), repeatable=True)
        if probe:
            signal = engine.signals.read(table)
            with engine.api.errors():
                [row], now = engine.api.call(job.result, job_retry=None), engine.catalog.get(table)
            if now.modified <= row["probed_at"] and not now.streaming_buffer:
                probed.append((signal, dict(row)))

    def read_sums(self, inventory: Relation, sums: str, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        with self.engine.api.errors():
            source, kept = self.engine.catalog.find_all([inventory, _sums_of(inventory)])
        if source and kept and kept.modified >= source.modified:
            return self._rows_of(kept.reference, schema)
        return self.read(sums, schema)

    def replace(self, target: Relation, staging: Relation, schema: pa.Schema, key: Sequence[str]) -> None:
        engine = self.engine
        rows = f"SELECT {self.listed(schema.names)} FROM {engine.render(staging)}"
        if self._script is not None:  # an inventory, on which nobody else puts anything
            self._script.append(f"CREATE OR REPLACE TABLE {engine.render(target)} AS {rows}")
            return
        table, staged = Target(engine, target), engine.columns(staging)
        if not table.old:
            self._check_location(target, staging)
            engine.run_job(rows, destination=engine.catalog.reference(target))
        elif table_facts.columns(table.old) == [(name, staged[name]) for name in schema.names]:
            table.overwrite(staging, schema.names)
        else:
            with table.staging("stage", staging.schema) as stage:
                engine.run_job(rows, destination=engine.catalog.reference(stage))
                table.expire_soon(stage)
                table.publish(stage, keep_layout=WHOLE_LAYOUT, keep_expiry=True)

    def _check_location(self, target: Relation, staging: Relation) -> None:
        with self.engine.api.errors():
            there, here = (self.engine.catalog.location(t.schema, t.database) for t in (target, staging))
        if there and here and there.lower() != here.lower():
            raise EngineError(
                f"The dataset {target.schema} is in {there}, but rows are staged in {staging.schema}, which "
                f"is in {here}. BigQuery cannot write across locations. Use an engine whose state dataset is "
                f"in {there}: copy that dataset there, and set the engine's `location`."
            )

    def touched(
        self, target: Relation, staging: Relation, inventory: Relation, key: Sequence[str], gone: str | None
    ) -> Touched:
        self._pruning = {}
        partitions = Partitions.of(self.engine, target)
        if not (partitions and (ids := partitions.touched(staging, inventory, key, gone))):
            return Touched()
        self._pruning = {target: partitions.condition(ids, "t")}
        return partitions.watch_others(ids, "pipelines_rows")

    def merge(
        self, target: Relation, staging: Relation, schema: pa.Schema, key: Sequence[str], gone: str | None
    ) -> None:
        quote, render = self.engine.quote, self.engine.render
        names = list(map(quote, schema.names))
        rows = f"SELECT {', '.join(names)}, FALSE AS {_GONE} FROM {render(staging)}"
        if gone:
            keys = ", ".join(quote(name) if name in key else "NULL" for name in schema.names)
            rows += f" UNION ALL SELECT {keys}, TRUE FROM ({gone})"
        matches = [*(f"t.{name} = s.{name}" for name in map(quote, key)), self._pruning.get(target)]
        merge = (
            f"MERGE {render(target)} AS t USING ({rows}) AS s "
            f"ON {' AND '.join(filter(None, matches))} "
            f"WHEN MATCHED AND s.{_GONE} THEN DELETE "
            f"WHEN MATCHED THEN UPDATE SET {', '.join(f'{name} = s.{name}' for name in names)} "
            f"WHEN NOT MATCHED AND NOT s.{_GONE} THEN "
            f"INSERT ({', '.join(names)}) VALUES ({', '.join(f's.{name}' for name in names)})"
        )
        if self._script is None:
            self.engine.execute(merge)
        else:
            self._script.append(merge)
