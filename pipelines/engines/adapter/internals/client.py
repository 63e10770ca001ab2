"""An instance of a dbt adapter that belongs to no project, with a pool of its connections."""

import multiprocessing.dummy
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from types import SimpleNamespace
from typing import Any

from dbt.adapters.base import BaseAdapter
from dbt.adapters.capability import Capability
from dbt.adapters.contracts.connection import QueryComment
from dbt.adapters.exceptions import FailedToConnectError
from dbt.adapters.sql import SQLConnectionManager

from pipelines.core.cancellation import stop_if_cancelled
from pipelines.core.errors import EngineError, PipelinesError, UnreachableError
from pipelines.core.graph import Relation
from pipelines.engines.adapter.internals.macros import Macros
from pipelines.engines.adapter.internals.profile import plugin_of
from pipelines.engines.adapter.settings import AdapterSettings
from pipelines.engines.adapter.traits import without_java_stack

_IDLE_SECONDS = 300  # after which a server or a firewall may have dropped a connection
_MOST_IDLE = 4
_MOST_USES = 100  # of a Spark session, whose server keeps every statement's result until it ends
_LISTING_TRIES = 6
_QUOTED = {"database": True, "schema": True, "identifier": True}


@dataclass(eq=False)
class _Slot:
    """Takes the place of a thread's id as the key of one of the adapter's connections."""

    used_at: float = 0
    uses: int = 0
    is_spent: bool = False  # it must not be used again
    may_be_cancelled: bool = False  # state and the catalog are left alone, so that a run can clean up
    has_failed: bool = False  # a statement has, even if the adapter then hid the error


class Client:
    """Names are spelt as the warehouse stores them. Its methods may be called from any thread."""

    def __init__(self, name: str, settings: AdapterSettings) -> None:
        self._name = name
        self._traits = settings.traits
        self._thread = threading.local()
        self._lock = threading.Lock()
        self._idle: list[_Slot] = []
        self._most_idle = max(_MOST_IDLE, settings.threads)  # each look lists schemas in that many threads
        self._busy: set[_Slot] = set()
        self.adapter = adapter = _new_adapter(settings)
        self.macros = Macros(adapter, {**dict(adapter.config.credentials.connection_info()), "name": name})
        self.has_last_modified = adapter.supports(Capability.TableLastModifiedMetadata)
        self._connections = adapter.connections
        self._has_cursors = isinstance(self._connections, SQLConnectionManager) and self._traits.has_cursors
        self._connections.get_thread_identifier = lambda: getattr(self._thread, "slot", None)
        self._execute, self._connections.execute = self._connections.execute, self._noting_failure

    def _noting_failure(self, *arguments: Any, **options: Any) -> Any:
        try:
            return self._execute(*arguments, **options)
        except Exception:
            self._thread.slot.has_failed = True
            raise

    # Connections

    @contextmanager
    def session(self, *, apart: bool = False) -> Iterator[_Slot]:
        """Gives this thread a connection, opened on first use. Nested blocks share it.

        One that is `apart` is not shared, and is new if a used one could have cached a table's old state.
        """
        outer = getattr(self._thread, "slot", None)
        if outer and not apart:
            yield outer
            return
        with self._lock:
            must_be_new = apart and self._traits.stale_sessions
            slot = self._idle.pop() if self._idle and not must_be_new else _Slot(time.time())
            self._busy.add(slot)
        if time.time() - slot.used_at > _IDLE_SECONDS:
            self._close(slot)
        self._thread.slot = slot
        try:
            yield slot
        finally:
            self._thread.slot, slot.used_at = outer, time.time()
            slot.uses += 1
            slot.is_spent |= self._traits.stale_sessions and slot.uses >= _MOST_USES
            with self._lock:
                self._busy.remove(slot)
                if is_kept := not (slot.is_spent or len(self._idle) >= self._most_idle):
                    self._idle.append(slot)
            if not is_kept:
                self._close(slot)

    def _close(self, slot: _Slot) -> None:
        with self._connections.lock:
            connection = self._connections.thread_connections.pop(slot, None)
        with suppress(Exception):  # it may be broken
            self._connections.close(connection)

    def close(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for slot in idle:
            self._close(slot)

    def cancel(self) -> None:
        with self._lock:
            busy = [
                self._connections.thread_connections.get(slot) for slot in self._busy if slot.may_be_cancelled
            ]
        for connection in (each for each in busy if each and each.state == "open"):
            with suppress(EngineError), self.session(apart=True), self._connected():
                self._connections.cancel(connection)

    @contextmanager
    def _connected(self) -> Iterator[_Slot]:
        """Commits the block's statements, as dbt does a model's, and turns all errors into ours."""
        with self.session() as slot:
            try:
                connection = self._connections.set_connection_name("pipelines")
                if not connection.transaction_open:
                    self._connections.begin()
                yield slot
                if connection.transaction_open:
                    self._connections.commit()
            except BaseException as error:
                slot.is_spent = True
                with suppress(Exception):
                    self._connections.rollback_if_open()
                if isinstance(error, PipelinesError) or not isinstance(error, Exception):
                    raise
                raise self._as_ours(error) from None

    def _as_ours(self, error: BaseException) -> EngineError:
        message = without_java_stack(str(getattr(error, "msg", None) or error))
        cause: BaseException | None = error
        while cause and not isinstance(cause, FailedToConnectError):
            cause = cause.__context__
        if cause:
            return UnreachableError(f"Engine '{self._name}' cannot be reached: {message}")
        return EngineError(message)

    # Statements

    @contextmanager
    def _reading(self, reads_data: bool = True, *, lists_files: bool = True) -> Iterator[_Slot]:
        """With `reads_data`, the block uses a team's table. If it `lists_files`, its session may go stale."""
        if reads_data:
            stop_if_cancelled()
        goes_stale = reads_data and lists_files and self._traits.stale_sessions
        is_nested = bool(getattr(self._thread, "slot", None))
        with self.session(apart=goes_stale and not is_nested), self._connected() as slot:
            slot.is_spent |= goes_stale
            slot.may_be_cancelled = reads_data
            try:
                yield slot
            finally:
                slot.may_be_cancelled = False

    def query(self, sql: str, *, reads_data: bool = True) -> tuple[list[str], list[Sequence[Any]]]:
        """The columns and rows as the driver gives them. dbt would guess the values' types."""
        with self._reading(reads_data):
            if not self._has_cursors:
                table = self.adapter.execute(sql, fetch=True)[1]
                return list(table.column_names), [row.values() for row in table.rows]
            cursor = self._connections.add_query(sql, auto_begin=False)[1]
            names = [column[0] for column in cursor.description or ()]
            return names, list((cursor.fetchall() if names else None) or ())

    def execute(self, sql: str, *, reads_data: bool = True) -> int | None:
        """Returns the number of rows that it changed, if the adapter tells."""
        with self._reading(reads_data):
            rows = self.adapter.execute(sql)[0].rows_affected
        return rows if rows is not None and rows >= 0 else None

    def stream(self, sql: str, size: Callable[[], int]) -> Iterator[Sequence[Sequence[Any]]]:
        """A query's rows in lists of `size()`, each fetched from the server when it is asked for."""
        with self._reading(), self._fetcher(sql) as fetch:
            while rows := fetch(size()):
                yield rows
                stop_if_cancelled()

    @contextmanager
    def _fetcher(self, sql: str) -> Iterator[Callable[[int], Any]]:
        def send(statement: str) -> Any:
            return self._connections.add_query(statement, auto_begin=False)[1]

        if not self._has_cursors:
            raise EngineError(f"The adapter of engine '{self._name}' cannot read a table a part at a time.")
        if self._traits.like_postgres:  # these drivers fetch a whole result at once
            send(f"DECLARE pipelines_rows CURSOR FOR {sql}")
            yield lambda count: send(f"FETCH FORWARD {count} FROM pipelines_rows").fetchall()
            return
        driver = self._traits.wrapped_driver and self._connections.get_thread_connection().handle.handle
        with closing(driver.cursor() if driver else send(sql)) as cursor:
            if driver:
                with self._connections.exception_handler(sql):
                    cursor.execute(sql)
            yield getattr(cursor, "fetchmany", None) or (lambda n: _some(cursor.fetchone, n))

    # Catalog

    def fold(self, name: str) -> str:
        """How the warehouse stores a schema or a table that a project names so, under default quoting."""
        return self.adapter._make_match_kwargs(None, None, name)["identifier"]

    def relation(self, table: Relation, kind: str | None = None) -> Any:
        has_database = self.adapter.Relation.get_default_include_policy().database
        database = table.database or self.adapter.config.credentials.database
        relation = self.adapter.Relation.create(
            database=self.fold(database) if has_database and database else None,
            schema=table.schema,
            identifier=table.name or None,
            type=kind,
            quote_policy=_QUOTED,
        )
        return relation if table.name else relation.without_identifier()

    def schemas(self, database: str | None) -> list[str]:
        database = self.relation(Relation("any", "", database)).database
        is_quoted = database and self.adapter.config.quoting["database"]
        with self._connected():
            return self.adapter.list_schemas(self.adapter.quote(database) if is_quoted else database)

    def tables(self, schema: Relation) -> dict[str, str]:
        for _ in range(_LISTING_TRIES):
            with self._connected() as slot:
                slot.has_failed = False
                found = self.adapter.list_relations_without_caching(self.relation(schema))
            # An adapter may report an empty schema if someone drops one of its tables during the listing.
            if found or not slot.has_failed or schema.schema not in self.schemas(schema.database):
                return {each.identifier: str(each.type or "table") for each in found}
        raise EngineError(f"Engine '{self._name}' keeps failing to list the schema {schema.schema}.")

    def columns(self, table: Relation) -> dict[str, str]:
        with self._reading(lists_files=False):
            found = self.adapter.get_columns_in_relation(self.relation(table))
        return {column.name: _type_of(column) for column in found}

    def last_modified(self, table: Relation) -> datetime:
        with self._connected():
            return self.adapter.calculate_freshness_from_metadata(self.relation(table))[1]["max_loaded_at"]

    def create_schema(self, schema: Relation) -> None:
        with self._connected():
            self.adapter.create_schema(self.relation(schema))

    def drop_schema(self, schema: Relation) -> None:
        with self._connected():
            self.adapter.drop_schema(self.relation(schema))

    def drop(self, table: Relation, kind: str) -> None:
        with self._connected():
            self.adapter.drop_relation(self.relation(table, kind))


def _new_adapter(settings: AdapterSettings) -> Any:
    plugin, keys = plugin_of(settings.adapter), settings.dbt_profile(settings.project_schema or "main")
    del keys["type"], keys["threads"]
    stock = plugin.adapter
    config = SimpleNamespace(
        credentials=plugin.credentials.from_dict(keys),
        quoting=stock.Relation.get_default_quote_policy().to_dict(omit_none=True),
        project_name="pipelines",
        profile_name="pipelines",
        target_name="pipelines",
        target_path="",
        threads=settings.threads,
        query_comment=QueryComment(),
        cli_vars={},
        flags={},
        log_cache_events=False,
    )
    # dbt's setter would add this adapter's behaviour flags to a list that all adapters share.
    stock_behavior: Any = vars(BaseAdapter)["behavior"]
    behavior = stock_behavior.setter(lambda self, flags: stock_behavior.fset(self, list(flags)))
    return type(stock)(stock.__name__, (stock,), {"behavior": behavior})(config, multiprocessing.dummy)


def _type_of(column: Any) -> str:
    """dbt's `data_type` makes up a size for text that has none, and leaves out that of a time."""
    size = [each for each in (column.numeric_precision, column.numeric_scale) if each is not None]
    if column.is_numeric() and size:
        return f"{column.dtype}({','.join(map(str, size))})"
    return column.dtype + (f"({column.char_size})" if column.char_size else "")


def _some(fetch_one: Callable[[], Any], count: int) -> list[Any]:
    return [row for _, row in zip(range(count), iter(fetch_one, None), strict=False)]
