"""Puts a branch's guard between a dbt adapter and its engine."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from inspect import signature
from typing import Any

from dbt.adapters.sql import SQLConnectionManager
from dbt_common.exceptions import DbtRuntimeError

from pipelines.core.errors import PipelinesError
from pipelines.core.graph import Relation
from pipelines.sql.guard import Guard, Refused
from pipelines.tools.dbt.internals.invocation import AdapterOverrides
from pipelines.tools.dbt.lent_connection import LentConnection

Written = Callable[[Mapping[str, Any]], Iterable[Any]]


def arguments(*names: str) -> Written:
    """For `AdapterOverrides.api_writes`: a method that writes the relations in these arguments."""
    return lambda given: [given[name] for name in names]


# Adapters that have no SQL connection do these through an API.
_COMMON_API_WRITES = {
    **dict.fromkeys(("drop_relation", "truncate_relation"), arguments("relation")),
    **dict.fromkeys(("create_schema", "drop_schema"), lambda given: [given["relation"].without_identifier()]),
    "rename_relation": arguments("from_relation", "to_relation"),
}


def guard_adapter(adapter: Any, guard: Guard, overrides: AdapterOverrides) -> None:
    """From now on, all that this adapter sends or writes passes `guard`. A refusal is an error of dbt's."""
    adapter.branch_guard = guard
    if overrides.connect:
        return
    if isinstance(adapter.connections, SQLConnectionManager):
        _guard_connections(adapter.connections, guard)
        api_writes = overrides.api_writes
    else:
        _guard_statements(adapter.connections, guard)
        api_writes = {**_COMMON_API_WRITES, **overrides.api_writes}
    for name, written in api_writes.items():
        guard_method(adapter, name, written)
    if guard.engine.capabilities.shared:
        _refuse_python_models(adapter, guard)


def guard_method(adapter: Any, name: str, written: Written | None = None) -> None:
    """Guards one of the adapter's methods. Call it again after replacing a method that writes."""
    method, guard = getattr(adapter, name), getattr(adapter, "branch_guard", None)
    find = written or _COMMON_API_WRITES[name]

    def guarded(*given: Any, **options: Any) -> Any:
        for each in find(signature(method).bind(*given, **options).arguments):
            table = (
                each
                if isinstance(each, Relation)
                else Relation(each.schema, each.identifier or "", each.database)
            )
            if table.database == adapter.config.credentials.database:
                table = table._replace(database=None)
            with as_dbt_error(Refused):
                adapter.branch_guard.check_relation(table, f"adapter.{name}({table})")
        return method(*given, **options)

    if guard:
        setattr(adapter, name, guarded)


@contextmanager
def as_dbt_error(kind: type[PipelinesError] = PipelinesError) -> Iterator[None]:
    """dbt reports an error of any other type as a bug of its own."""
    try:
        yield
    except kind as error:
        raise DbtRuntimeError(str(error)) from None


def _guard_connections(connections: Any, guard: Guard) -> None:
    """Every statement of an SQL adapter goes through `add_query`, a seed's too."""
    add_query, cancel, thread = connections.add_query, connections.cancel, threading.local()

    def cancel_unguarded(connection: Any) -> None:
        """The adapter ends its own sessions with a statement that no project may send."""
        thread.is_cancelling = True
        try:
            cancel(connection)
        finally:
            thread.is_cancelling = False

    def guarded(sql: str, *given: Any, **options: Any) -> Any:
        def send(statement: str) -> Any:
            return add_query(statement, *given, **options)

        if getattr(thread, "is_cancelling", False):
            return send(sql)
        handle = connections.get_thread_connection().handle if guard.engine.inspector() else None
        with as_dbt_error(Refused):
            if isinstance(handle, LentConnection) and handle.guard:  # it guards what it has adapted
                return send(sql)
            guard.check(sql)
            return guard.send(sql, handle, send)

    connections.add_query, connections.cancel = guarded, cancel_unguarded


def _guard_statements(connections: Any, guard: Guard) -> None:
    execute = connections.execute

    def guarded(sql: str, *given: Any, **options: Any) -> Any:
        with as_dbt_error(Refused):
            guard.check(sql)
        return execute(sql, *given, **options)

    connections.execute = guarded


def _refuse_python_models(adapter: Any, guard: Guard) -> None:
    """On a server, such a model runs elsewhere with the login's full rights, where nothing can watch it."""
    submit = adapter.submit_python_job

    def guarded(parsed_model: Mapping[str, Any], compiled_code: str) -> Any:
        names = guard.scope.names
        key = next(
            key for key, node in names.graph.nodes.items() if node.native_id == parsed_model["unique_id"]
        )
        if not guard.scope.allows(names.production(key)):
            raise DbtRuntimeError(
                "Refused on a branch, because what a Python model writes cannot be seen on this engine. "
                f'If it writes only its own table, add "{key}" to branch_may_write in pipelines.toml.'
            )
        return submit(parsed_model, compiled_code)

    adapter.submit_python_job = guarded
