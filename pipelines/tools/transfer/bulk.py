"""Rows in and out of an engine, as Arrow batches.

A transfer runs like this. Nothing in it needs a transaction, or two engines that hash alike.

1. The source describes the table (`schema`) and sums its own `hash` of each row, by bucket.
2. It reads the rows of the buckets that differ from last time (`read`), each with its bucket and hash.
   Where a large source's changed rows can be selected directly, it reads those, and sums nothing.
   Where they are known to be in some ranges of a column, it sums and reads only those ranges.
3. The destination creates a staging table of them (`load`).
4. It checks the new rows (`preview`), and publishes staging to the table (`replace` or `merge`), and
   then in the same way to the table's inventory, which lists each key with its bucket and hash.

Steps 3 and 4 run inside `engine.transaction()`. Where that is not atomic, the next transfer sees from
its signal that the table was written after the last record, and copies all of it. So no call is
ever resumed: a new call is new work, and must not join an earlier call's job.

Around these methods the transfer sends plain SQL, which each engine must accept: MOD, COUNT, SUM,
COALESCE, IN lists, GROUP BY, HAVING, LIMIT, UNION ALL, subqueries in FROM, and inner, left and cross joins.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from decimal import Decimal
from typing import Generic, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from pipelines.config.registry import engine_spec
from pipelines.core.builder import Built
from pipelines.core.engine import Engine, Row
from pipelines.core.errors import EngineError, UsageError
from pipelines.core.graph import Relation
from pipelines.core.hints import Ranges
from pipelines.core.implicit import Input
from pipelines.tools.draft import Draft
from pipelines.tools.transfer import types

AnEngine = TypeVar("AnEngine", bound=Engine, covariant=True)

Decimals = Mapping[str, Sequence[int]]  # a precision and a scale, by column

HASH_LIMIT = 2**44  # low enough that the hashes of a bucket add up within 64 bits
BATCH_BYTES = 16_000_000
_MOST_VALUES = 10_000  # in one IN list


class Conflict(EngineError):
    """Someone else has written to the destination, so that a merge would not make it equal the source."""


class Published(NamedTuple):
    """What a whole copy did to its table."""

    signal: str
    signal_before: str | None
    invalidated: frozenset[str]  # keys of the views that must be built again


class Touched(NamedTuple):
    """The part of a table that a merge can change. By default it is the whole table."""

    where: str = ""  # a condition on the rows of `pipelines_rows`
    is_rest_unchanged: Callable[[], bool] = lambda: (
        True
    )  # asked after the merge, and it may err towards False


class Written(NamedTuple):
    """The rows of a source that were inserted or updated since a bookmark."""

    where: str  # a condition that selects at least those
    bookmark: str  # the next one


class ChangedRanges(NamedTuple):
    """The part of a source outside which no row has been written or deleted since the last transfer."""

    ranges: Ranges
    bookmark: str  # the next one
    signal: str = ""  # the source's, from before the ranges were found; empty if they may miss a change
    rows_outside: int | None = None
    is_rest_unchanged: Callable[[], bool] = lambda: True  # asked after the read
    may_lag: bool = False  # the engine may yet show other ranges, with no change to the signal


class Bulk(ABC, Generic[AnEngine]):
    """How one type of engine reads and writes rows in bulk. Its `EngineSpec` names a subclass.

    Schemas use only the types listed in `types.py`. Failures are raised as EngineError.
    A value is never rounded, cut short or turned into NULL: it arrives whole, or `refuse` names its column.
    """

    own_columns: tuple[str, ...] = ()  # those that the engine adds to every row, which `diff` leaves out
    to_json: str | None = None  # the function to use where arrays, structs and JSON cannot be cast to text

    checksums = True  # False if `hash` cannot tell rows apart: such a source is copied whole, or appended
    keeps_sums = False  # True if it has transactions and UPDATE ... FROM, which `KeptSums` needs

    def __init__(self, engine: AnEngine) -> None:
        self.engine = engine

    # As a source

    @abstractmethod
    def schema(self, relation: Relation, *, native: bool = False) -> pa.Schema:
        """The columns of a table or view, in order. It is also asked about tables that `load` made.

        `native` says that the rows go to an engine of this same type. A field may then carry its own SQL
        type (`types.field`) for `column_type` to use. An engine is free to ignore this.
        """

    def schema_again(self, relation: Relation, decimals: Decimals, *, native: bool) -> pa.Schema:
        """Like `schema`, but with no scan: a fitted decimal keeps its earlier size, so `read` may fail."""
        return self.schema(relation, native=native)

    def bookmark(self, relation: Relation) -> str:
        """A text for a later `written_since` or `changed_ranges`. Empty if the engine has neither."""
        return ""

    def written_since(self, relation: Relation, bookmark: str) -> Written | None:
        """For an engine whose rows have versions. Call it in a snapshot."""
        return None

    def changed_ranges(self, relation: Relation, bookmark: str) -> ChangedRanges | None:
        """For an engine that knows which of a table's partitions have changed."""
        return None

    def expiry(self, relation: Relation) -> Input | None:
        """The clock by which a table's rows expire, if they do so with no change to its signal."""
        return None

    @abstractmethod
    def hash(self, fields: Sequence[pa.Field]) -> str:
        """SQL for an integer from 0 up to HASH_LIMIT, never NULL, from these columns of a row.

        It is the same in every session for the same values, is evenly spread, and differs when any value
        does: NULL from the empty string, and two values that swap columns. Columns are not qualified.
        """

    @abstractmethod
    def read(self, sql: str, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        """The rows of one SELECT, as of one moment, in batches of this schema and near BATCH_BYTES or less.

        The SELECT's columns have the schema's names and order. Each is a table's column, unconverted, whose
        field came from `schema()`, or else a computed whole number whose field is int64. Memory stays
        bounded. The caller takes every batch, or closes the iterator, before it uses the engine again.
        """

    def snapshot(self, table: Relation) -> AbstractContextManager[object]:
        """Where there are transactions, one in which every query sees the same moment, and its own writes.

        It is about to read `table`. A write to a row that has changed since that moment raises Conflict.
        """
        return self.engine.transaction()

    def copy(self, name: Relation, source: Relation) -> None:
        """Where there are no transactions, creates the table `name` with a source's rows as of one moment."""
        render = self.engine.render
        self.engine.execute(f"CREATE TABLE {render(name)} AS SELECT * FROM {render(source)}")

    def literal(self, field: pa.Field, text: str) -> str:
        """SQL for a value to compare with a column, from Arrow's text for a number, time or string."""
        return f"CAST({self.engine.literal(text)} AS {self.column_type(field)})"

    def within(self, field: pa.Field, ranges: Ranges) -> str:
        """A condition for the rows in `ranges`, whose column is `field`."""
        column = self.engine.quote(field.name)

        def between(*limits: str | None) -> str:
            pairs = zip((">=", "<"), limits, strict=True)
            tests = [f"{column} {sign} {self.literal(field, text)}" for sign, text in pairs if text]
            return f"({' AND '.join(tests) or f'{column} IS NOT NULL'})"

        parts = [between(*each) for each in ranges.bounds] + [f"{column} IS NULL"] * ranges.with_nulls
        return f"({' OR '.join(parts) or '1 = 0'})"

    def text_of(self, field: pa.Field) -> str:
        """SQL for a column as text, with which `diff` compares types that the engine cannot group by."""
        column = self.engine.quote(field.name)
        is_whole = pa.types.is_nested(field.type) or types.logical(field) == types.JSON
        if is_whole and self.to_json:
            return f"{self.to_json}({column})"
        return f"CAST({column} AS {self.engine.text_type})"

    # As the source of a sample, which is held in memory

    def sample_schema(self, relation: Relation, *, native: bool) -> pa.Schema:
        """Like `schema`, for an engine that can spare a scan by giving a wider type."""
        return self.schema(relation, native=native)

    def sample(self, relation: Relation, schema: pa.Schema, rows: int) -> pa.Table:
        """Any `rows` of a table or view, or all of them if it has fewer."""
        return self._selected(relation, schema, f"LIMIT {rows}")

    def matching(
        self, relation: Relation, schema: pa.Schema, column: str, values: Collection[str]
    ) -> pa.Table:
        """The rows that have one of `values` in a column. Each value is as `key_texts` gives it."""
        field = schema.field(column)
        literals = [self.literal(field, text) for text in sorted(values) if _can_be(field.type, text)]
        lists = (", ".join(literals[at : at + _MOST_VALUES]) for at in range(0, len(literals), _MOST_VALUES))
        found = (
            self._selected(relation, schema, f"WHERE {self.listed([column])} IN ({each})") for each in lists
        )
        return pa.concat_tables([schema.empty_table(), *found])

    def _selected(self, relation: Relation, schema: pa.Schema, clause: str) -> pa.Table:
        sql = f"SELECT {self.listed(schema.names)} FROM {self.engine.render(relation)} {clause}"
        return pa.Table.from_batches(self.read(sql, schema), schema)

    # As a destination

    @abstractmethod
    def column_type(self, field: pa.Field) -> str:
        """The SQL type that holds every value of `field`. Raises `refuse(...)` if there is none.

        A transfer asks about every column before it reads a row.
        """

    def staging_for(self, usual: Relation, size: int) -> Relation:
        """Where to stage rows of about `size` bytes. One session loads, reads and drops that table."""
        return usual

    @abstractmethod
    def load(self, staging: Relation, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        """Creates `staging`, which does not exist, and returns once queries see all of `batches` in it.

        Its schema exists. There may be no batches. Rows with the same key are all kept, to be reported.
        Two columns are the transfer's own: `pipelines_bucket` and `pipelines_hash`.
        """

    @abstractmethod
    def replace(self, target: Relation, staging: Relation, schema: pa.Schema, key: Sequence[str]) -> None:
        """Makes `target` a table of exactly the columns in `schema`, and the rows of `staging`.

        `schema` is a part of staging's, and staging must be left as it is. `target` may be missing, or a
        table with other columns; its schema exists. Readers see the old rows or the new, where the engine
        allows. Views that read it survive. `key` is empty, or is unique and not NULL in staging; an engine
        with a primary key or an `_id` derives it from these columns, as `merge` will be given the same.
        """

    @abstractmethod
    def merge(
        self, target: Relation, staging: Relation, schema: pa.Schema, key: Sequence[str], gone: str | None
    ) -> None:
        """Upserts staging's rows into `target` by `key`, and deletes the keys that `gone` selects.

        `replace` made `target`, with this schema and key. `gone` is a SELECT of the key's columns, none of
        them in staging, or None if there is nothing to delete. It may read `target`, and gives the same rows
        before and after the upsert. Use one atomic statement where the engine has no transactions.
        """

    def append(self, target: Relation, staging: Relation, schema: pa.Schema, key: Sequence[str]) -> None:
        """Like `merge`, where every staged key is new and there is nothing to delete."""
        self.merge(target, staging, schema, key, None)

    def has_side_effects(self, target: Relation) -> bool:
        """Whether a write to some of a table's rows may change others, as through a trigger."""
        return False

    def touched(
        self, target: Relation, staging: Relation, inventory: Relation, key: Sequence[str], gone: str | None
    ) -> Touched:
        """Where there are no transactions, this comes before `merge` or `append`, to narrow their checks."""
        return Touched()

    def verify_count(self, target: Relation, expected: Relation) -> None:
        """Raises if a user's trigger has left `target` with more or fewer rows than `expected` has."""
        return

    def publish(self, draft: Draft, staging: Relation, schema: pa.Schema, key: Sequence[str]) -> Published:
        """Where there are transactions, does what `replace` does to the draft's table, with its checks."""
        before = self.engine.signals.read(draft.table) if self.engine.kind(draft.table) else None
        self._write_draft(draft, staging, schema, key)
        draft.publish(Built())
        signal = self.engine.signals.read(draft.table)
        return Published(signal, before, draft.invalidated)

    def _write_draft(self, draft: Draft, staging: Relation, schema: pa.Schema, key: Sequence[str]) -> None:
        draft.before_replacing()
        self.replace(draft.location, staging, schema, key)

    def preview(self, name: Relation, select: str) -> None:
        """Creates `name`, which does not exist, as a view or table with the rows of `select`.

        `select` gives exactly the columns and rows that the destination will have after `replace` or `merge`.
        The transfer runs its checks on `name`, drops it with `engine.drop`, and only then writes. It is used
        where there are no transactions, if the engine's `holds_back` has "transfer" and there are checks.
        """
        self.engine.execute(f"CREATE VIEW {self.engine.render(name)} AS {select}")

    def publishing(
        self, table: Relation, inventory: Relation, sums: str, probe: str | None
    ) -> AbstractContextManager[list[tuple[str, Row]]]:
        """Surrounds the write to `inventory`, and a `merge` or `append` before it. They may share a job.

        `sums` is the query that the next transfer will give to `read_sums`. The job may end with `probe`, a
        query for one row. The list then gets the signal that `table` had at that moment, with the row.
        """
        return nullcontext([])

    def read_sums(self, inventory: Relation, sums: str, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        """Like `read`. An engine may have kept the result, for as long as `inventory` has not changed."""
        return self.read(sums, schema)

    def views_in_the_way(self, target: Relation, staging: Relation) -> list[Relation]:
        """Views that must go before `replace` can give `target` staging's columns, in an order to drop them.

        Where there are no transactions, the transfer drops those that it can build again, and refuses if
        there are others.
        """
        return []

    # For implementations

    def listed(self, names: Iterable[str]) -> str:
        return ", ".join(map(self.engine.quote, names))

    def definitions(self, schema: pa.Schema) -> str:
        return ", ".join(f"{self.engine.quote(field.name)} {self.column_type(field)}" for field in schema)

    def refuse(self, column: str, reason: str) -> EngineError:
        return EngineError(
            f"Column '{column}' cannot be transferred on engine '{self.engine.name}': {reason.rstrip('.')}. "
            "Cast it to another type in the source, or leave it out."
        )


def _can_be(kind: pa.DataType, text: str) -> bool:
    with suppress(pa.ArrowException):
        return pa.scalar(text).cast(kind).is_valid
    return False


def key_texts(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """A text for each value, which is the same for equal values of different types, such as 1 and 1.00."""
    texts = values.cast(pa.string())
    if pa.types.is_decimal(values.type) or pa.types.is_floating(values.type):
        plain = [text and format(Decimal(text), "f") for text in texts.to_pylist()]
        return pc.replace_substring_regex(
            pa.chunked_array([plain], pa.string()), r"(\.\d*[1-9])0+$|\.0+$", r"\1"
        )
    if pa.types.is_timestamp(values.type):
        return pc.replace_substring_regex(texts, r" 00:00:00(\.0+)?$", "")
    return texts


def among(rows: pa.Table, column: str, values: Collection[str], *, invert: bool = False) -> pa.Table:
    """The rows whose column, as text, is one of `values`, or with `invert` the others."""
    found = pc.is_in(key_texts(rows[column]), pa.array(list(values), pa.string()))
    return rows.filter(pc.invert(found) if invert else found)


def bulk_for(engine: Engine) -> Bulk:
    if bulk := engine_spec(engine.settings.type).bulk():
        return bulk(engine)
    raise UsageError(f"Engine '{engine.name}' cannot move rows in bulk, which transfers and `diff` need.")


def in_tables(batches: Iterable[pa.RecordBatch], size: int = BATCH_BYTES) -> Iterator[pa.Table]:
    """Gathers batches into tables of about `size` bytes."""
    gathered, total = [], 0
    for batch in batches:
        gathered.append(batch)
        total += batch.nbytes
        if total >= size:
            yield pa.Table.from_batches(gathered)
            gathered, total = [], 0
    if gathered:
        yield pa.Table.from_batches(gathered)
