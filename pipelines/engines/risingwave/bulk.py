"""Transfers from and to RisingWave, through a cursor and through INSERT: it cannot load by COPY."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from pipelines.core.errors import EngineError, UsageError
from pipelines.core.graph import Relation
from pipelines.engines.pgwire.text import ARROW_TYPES, PostgresText
from pipelines.engines.risingwave.catalog import RELATIONS, Catalog
from pipelines.engines.risingwave.engine import RisingWaveEngine
from pipelines.engines.risingwave.rows import as_number, as_text, digest, has_no_text, refill
from pipelines.engines.risingwave.swaps import Swaps
from pipelines.engines.risingwave.views import broken_by_columns
from pipelines.tools.transfer import types
from pipelines.tools.transfer.buckets import BUCKET, HASH
from pipelines.tools.transfer.bulk import BATCH_BYTES, HASH_LIMIT, Bulk, Decimals, in_tables

_ARROW_TYPES = {**ARROW_TYPES, "character varying": pa.string()}
_SQL_TYPES = {arrow: name for name, arrow in _ARROW_TYPES.items()} | {pa.int8(): "smallint"}
_AS_JSON = ("jsonb", "struct", "map", "serial[]")
_OWN_TYPE = b"risingwave"  # in a field's metadata: its SQL type, if that has no cast to text

_NEW = "pipelines_new"  # the alias of the rows that a write reads

_DECIMAL_DIGITS = 28
_FIRST_FETCH_ROWS, _MOST_FETCH_ROWS = 100, 50_000
_INSERT_BYTES = 1_000_000  # the server parses and plans every value, so statements are kept short

log = logging.getLogger(__name__)


class RisingWaveBulk(Bulk[RisingWaveEngine]):
    """Moves values as text, which `PostgresText` converts to and from Arrow."""

    def schema(self, relation: Relation, *, native: bool = False) -> pa.Schema:
        return self.schema_again(relation, {}, native=native)

    def schema_again(self, relation: Relation, decimals: Decimals, *, native: bool) -> pa.Schema:
        fields = []
        for name, spelt in self.engine.columns(relation).items():
            item_type, column = spelt.removesuffix("[]"), self.engine.quote(name)
            own = spelt if native and item_type in ("jsonb", "numeric") else None
            if spelt.startswith(_AS_JSON) or item_type.endswith("[]"):
                own = own if spelt == "jsonb" else None
                field = types.field(name, pa.string(), logical=types.JSON, native=own)
                marked = field.with_metadata({**field.metadata, _OWN_TYPE: spelt})
                fields.append(marked if has_no_text(spelt) else field)
                continue
            if spelt == "serial":
                fields.append(pa.field(name, pa.int64(), metadata={_OWN_TYPE: spelt}))
                continue
            kind, fitted = _ARROW_TYPES.get(item_type, pa.string()), None
            if item_type == "numeric" and not native:
                values = column if spelt == item_type else f"unnest({column})"
                kind = types.decimal(*decimals[name]) if name in decimals else self._fit(relation, values)
                fitted = types.FITTED
            fields.append(
                types.field(name, kind if spelt == item_type else pa.list_(kind), logical=fitted, native=own)
            )
        return pa.schema(fields)

    def _fit(self, relation: Relation, values: str) -> pa.DataType:
        """RisingWave's numeric declares no scale: each value has up to 28 digits, with the point anywhere."""
        [found] = self.engine.query(
            "SELECT coalesce(max(min_scale(x)), 0) AS scale, coalesce(max(abs(x)), 0) AS largest "
            f"FROM (SELECT {values} AS x FROM {self.engine.render(relation)}) AS numbers"
        )
        for scale in (9, 20, found["scale"]):
            if found["scale"] <= scale < 38 - found["largest"].adjusted():
                return types.decimal(38, scale)
        return types.decimal(76, 38)

    def hash(self, fields: Sequence[pa.Field]) -> str:
        columns = {field.name: _own_type(field) for field in fields}
        return f"MOD({as_number(digest(self.engine, columns))}, {HASH_LIMIT})"

    def text_of(self, field: pa.Field) -> str:
        return as_text(self.engine, field.name, _own_type(field))

    def read(self, sql: str, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        engine, text, wanted = self.engine, PostgresText(self.refuse), _FIRST_FETCH_ROWS
        select = f"SELECT {', '.join(map(self._as_text, schema))} FROM ({sql}) AS q"
        # Timestamps inside an array are printed in the session's time zone.
        in_utc = pa.list_(types.TIMESTAMP_TZ) in schema.types
        with engine.session() as link, link.cursor() as cursor:
            if in_utc:
                cursor.execute("SET timezone TO 'UTC'")
            cursor.execute("BEGIN READ ONLY")
            try:
                cursor.execute(f"DECLARE transfer CURSOR FOR {select}")
                while True:
                    cursor.execute(f"FETCH {wanted} FROM transfer")
                    if not (rows := cursor.fetchall()):
                        return
                    columns = [pa.array(values, pa.string()) for values in zip(*rows, strict=True)]
                    texts = pa.Table.from_arrays(columns, schema.names)
                    fitting = len(rows) * BATCH_BYTES // (4 * texts.nbytes)
                    wanted = max(1, min(fitting, wanted * 8, _MOST_FETCH_ROWS))
                    yield from text.parse(texts, schema).to_batches()
            finally:
                with suppress(EngineError):
                    engine.execute("ROLLBACK")  # which closes the cursor
                    if in_utc:
                        engine.execute("SET timezone TO DEFAULT")

    def _as_text(self, field: pa.Field) -> str:
        value = self.engine.quote(field.name)
        if pa.types.is_list(field.type):
            value = f"to_jsonb(CAST({value} AS VARCHAR[]))"
        elif types.logical(field) == types.JSON:
            value = f"to_jsonb({value})"
        elif _own_type(field) == "serial":
            value = f"CAST({value} AS BIGINT)"
        elif field.type == types.TIMESTAMP_TZ:
            value = f"{value} AT TIME ZONE 'UTC'"
        return f"CAST({value} AS VARCHAR)"

    def column_type(self, field: pa.Field) -> str:
        # JSON from other engines stays text, as RisingWave's jsonb rounds long numbers.
        kind, brackets = (field.type.value_type, "[]") if pa.types.is_list(field.type) else (field.type, "")
        if not (spelt := "numeric" if pa.types.is_decimal(kind) else _SQL_TYPES.get(kind)):
            raise self.refuse(field.name, f"a transfer cannot write {field.type} to RisingWave")
        return types.native(field) or spelt + brackets

    def load(self, staging: Relation, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        engine, table, text = self.engine, self.engine.render(staging), PostgresText(self.refuse)
        with engine.session():
            engine.execute(f"CREATE TABLE {table} ({self.definitions(schema)})")
            with engine.one_flush():
                for rows in in_tables(batches):
                    self._refuse_what_would_change(rows)
                    for values in _values_lists(text.format(rows)):
                        engine.execute(f"INSERT INTO {table} VALUES {values}")

    def _refuse_what_would_change(self, rows: pa.Table) -> None:
        for name, column in zip(rows.schema.names, rows.columns, strict=True):
            values = pc.list_flatten(column) if pa.types.is_list(column.type) else column
            if pa.types.is_decimal(values.type) and values.type.precision > _DECIMAL_DIGITS:
                for value in values.drop_null().to_pylist():
                    whole, _, fraction = f"{value:f}".lstrip("-0").partition(".")
                    if len(whole + fraction.rstrip("0")) > _DECIMAL_DIGITS:
                        raise self.refuse(name, f"it holds a number of more than {_DECIMAL_DIGITS} digits")
            elif pa.types.is_date(values.type) or pa.types.is_timestamp(values.type):
                numbers = values.cast(pa.int32() if pa.types.is_date(values.type) else pa.int64())
                if pc.max(pc.abs(numbers)).as_py() == 2 ** (values.type.bit_width - 1) - 1:
                    raise self.refuse(name, "it holds an infinite date or time")

    def replace(self, target: Relation, staging: Relation, schema: pa.Schema, key: Sequence[str]) -> None:
        """Refills the table in place where its definition allows, which keeps its grants and readers."""
        engine, table, names = self.engine, self.engine.render(target), self.listed(schema.names)
        staged = engine.columns(staging)
        wanted = {name: staged[name] for name in schema.names}
        exists = engine.kind(target)
        have = engine.columns(target) if exists else {}
        if exists and not key and have.keys() == wanted.keys() and not engine.row_count(staging):
            engine.execute(f"DELETE FROM {table}")  # emptying a table needs no new definition
            return
        primary_key = self._primary_key(target)
        if exists and have.items() <= wanted.items() and primary_key in (set(), set(key)):
            for name in (name for name in wanted if name not in have):
                engine.execute(f"ALTER TABLE {table} ADD COLUMN {engine.quote(name)} {wanted[name]}")
            if primary_key:
                keys = f"SELECT {self.listed(key)} FROM"
                self.merge(
                    target, staging, schema, key, f"{keys} {table} EXCEPT {keys} {engine.render(staging)}"
                )
            else:
                if key:
                    self._update(target, staging, wanted, key)
                refill(engine, target, staging, wanted)
            return
        if exists and (readers := self._dependants(target, None)):
            raise UsageError(f"{target} needs a new definition. First drop {', '.join(map(str, readers))}.")
        replacement = target._replace(name=f"{target.name}__pipelines_new")
        primary = f", PRIMARY KEY ({self.listed(key)})" if key else ""
        engine.drop(replacement)
        engine.execute(f"CREATE TABLE {engine.render(replacement)} ({self.definitions(schema)}{primary})")
        engine.execute(
            f"INSERT INTO {engine.render(replacement)} SELECT {names} FROM {engine.render(staging)}"
        )
        swaps = Swaps(engine, log.warning)
        try:
            swaps.promote(replacement, target)
        except UsageError:
            engine.drop(replacement)
            raise
        if exists:
            swaps.drop_unread(Catalog(engine), [target.schema])

    def merge(
        self, target: Relation, staging: Relation, schema: pa.Schema, key: Sequence[str], gone: str | None
    ) -> None:
        engine, table, staged = self.engine, self.engine.render(target), self.engine.render(staging)
        names, same_key = self.listed(schema.names), self._same_key(target, key)
        if gone:
            engine.execute(
                f"DELETE FROM {table} WHERE EXISTS (SELECT 1 FROM ({gone}) AS {_NEW} WHERE {same_key})"
            )
        insert = f"INSERT INTO {table} ({names}) SELECT {names} FROM {staged} AS {_NEW}"
        if not self._primary_key(target):  # with one, an insert overwrites
            self._update(target, staging, engine.columns(target), key)
            insert += f" WHERE NOT EXISTS (SELECT 1 FROM {table} WHERE {same_key})"
        engine.execute(insert)

    def _same_key(self, target: Relation, key: Sequence[str]) -> str:
        table = self.engine.quote(target.name)  # DELETE and UPDATE take no alias
        return " AND ".join(f"{_NEW}.{name} = {table}.{name}" for name in map(self.engine.quote, key))

    def _update(
        self, target: Relation, staging: Relation, columns: Mapping[str, str], key: Sequence[str]
    ) -> None:
        """Changes the rows that differ in place, in a table that has no primary key."""
        engine, row = self.engine, digest(self.engine, columns)
        staged, same_key = engine.render(staging), self._same_key(target, key)
        digests = f"(SELECT {self.listed(key)}, {row} AS pipelines_digest FROM {staged}) AS {_NEW}"
        if values := self.listed(name for name in columns if name not in key):
            engine.execute(
                f"UPDATE {engine.render(target)} "
                f"SET ({values}) = (SELECT {values} FROM {staged} AS {_NEW} WHERE {same_key}) "
                f"WHERE EXISTS (SELECT 1 FROM {digests} WHERE {same_key} AND pipelines_digest <> {row})"
            )

    def _primary_key(self, table: Relation) -> set[str]:
        rows = self.engine.query(
            f"SELECT c.name FROM {RELATIONS} JOIN rw_catalog.rw_columns c ON c.relation_id = r.id "
            "WHERE s.name = %(schema)s AND r.name = %(name)s AND c.is_primary_key AND NOT c.is_hidden",
            table._asdict(),
        )
        return {row["name"] for row in rows}

    def views_in_the_way(self, target: Relation, staging: Relation) -> list[Relation]:
        staged, have = self.engine.columns(staging), self.engine.columns(target)
        wanted = {name: kind for name, kind in staged.items() if name not in (BUCKET.name, HASH.name)}
        if have == wanted:
            return []
        return self._dependants(target, {**have, **wanted} if have.items() <= wanted.items() else None)

    def _dependants(self, table: Relation, widened: Mapping[str, str] | None) -> list[Relation]:
        """The views over a table, in an order to drop them. Refuses if anything else would be lost.

        Given the columns that the table is `widened` to, it lists only the views that those would break.
        """
        catalog = Catalog(self.engine)
        if not (item := catalog.get(table)):
            return []
        dependants = (
            broken_by_columns(self.engine, catalog, item, widened) if widened else catalog.dependants(item)
        )
        if others := [item for item in dependants if item.kind not in ("view", "materialized_view")]:
            raise UsageError(f"{table} needs a new definition. First drop {', '.join(map(str, others))}.")
        return [item.relation for item in reversed(dependants) if item.relation]  # a reader has a higher id


def _own_type(field: pa.Field) -> str:
    return (field.metadata or {}).get(_OWN_TYPE, b"").decode()


def _values_lists(texts: pa.Table) -> Iterator[str]:
    cells = [
        pc.binary_join_element_wise("'", pc.replace_substring(column, "'", "''"), "'", "").fill_null("NULL")
        for column in texts.columns
    ]
    rows: list[str] = []
    size = 0
    for row in pc.binary_join_element_wise(*cells, ",").to_pylist():
        rows.append(f"({row})")
        size += len(row)
        if size > _INSERT_BYTES:
            yield ",".join(rows)
            rows, size = [], 0
    if rows:
        yield ",".join(rows)
