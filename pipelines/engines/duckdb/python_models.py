"""Guards what a dbt Python model does through DuckDB's Python API, on a branch.

The API's classes cannot be subclassed, so their methods are replaced while the model runs. Other threads
get the stock behaviour.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from duckdb import DuckDBPyConnection, DuckDBPyRelation

from pipelines.sql.guard import Guard
from pipelines.tools.dbt.internals.patches import swapped_in

_thread = threading.local()  # `guard` and `connection`, while this thread is in a model's own code
_TAKE_SQL = ("execute", "executemany", "from_query", "query", "sql")
# What each method does to the table or view that it names, as the start of a statement.
_NAME_A_TABLE: dict[tuple[type, str], str] = {
    (DuckDBPyConnection, "append"): "INSERT INTO",
    (DuckDBPyConnection, "appender"): "INSERT INTO",
    (DuckDBPyRelation, "insert_into"): "INSERT INTO",
    (DuckDBPyRelation, "create"): "CREATE TABLE",
    (DuckDBPyRelation, "to_table"): "CREATE TABLE",
    (DuckDBPyRelation, "create_view"): "CREATE VIEW",
    (DuckDBPyRelation, "to_view"): "CREATE VIEW",
}
_WRITE_A_FILE = ("to_csv", "to_parquet", "write_csv", "write_parquet")

# Given a call's object, its main argument, and a way to make the call with another such argument.
Rule = Callable[[Guard, Any, Any, Callable[[Any], Any]], Any]


class _Patches:
    """In place for as long as any thread is running a model."""

    lock = threading.Lock()
    users = 0
    context: Any = None


@contextmanager
def guarded(guard: Guard, connection: DuckDBPyConnection) -> Iterator[None]:
    """Surrounds a model that runs in this thread, with `connection` as its session."""
    with _Patches.lock:
        if not _Patches.users:
            _Patches.context = swapped_in(_replacements())
            _Patches.context.__enter__()
        _Patches.users += 1
    _thread.guard, _thread.connection = guard, connection
    try:
        yield
    finally:
        _thread.guard = _thread.connection = None
        with _Patches.lock:
            _Patches.users -= 1
            if not _Patches.users:
                _Patches.context.__exit__(None, None, None)


def _replacements() -> dict[tuple[Any, str], Any]:
    rules: dict[tuple[type, str], tuple[Rule, int, str]] = {
        **{(DuckDBPyConnection, name): (_sql, 0, "query") for name in (*_TAKE_SQL, "query_appender")},
        (DuckDBPyRelation, "query"): (_sql, 1, "sql_query"),
        **{
            method: (partial(_named_table, verb), 0, "view_name" if "VIEW" in verb else "table_name")
            for method, verb in _NAME_A_TABLE.items()
        },
        **{(DuckDBPyRelation, name): (_own_table, 0, "") for name in ("insert", "update")},
        **{(DuckDBPyRelation, name): (_file, 0, "file_name") for name in _WRITE_A_FILE},
    }
    return {method: _replacement(getattr(*method), *rule) for method, rule in rules.items()}


def _replacement(stock: Callable[..., Any], rule: Rule, place: int, keyword: str) -> Callable[..., Any]:
    def method(self: Any, *given: Any, **options: Any) -> Any:
        caller, arguments = sys._getframe(1), list(given)

        def call(value: Any) -> Any:
            if keyword in options:
                options[keyword] = value
            elif place < len(arguments):
                arguments[place] = value
            # DuckDB finds the data frames that a query names among the variables of its direct caller.
            variables = {**caller.f_locals, "_pipelines_call": partial(stock, self, *arguments, **options)}
            return eval("_pipelines_call()", caller.f_globals, variables)

        value = options.get(keyword, arguments[place] if place < len(arguments) else None)
        guard, _thread.guard = getattr(_thread, "guard", None), None  # the guard's own queries pass
        try:
            return rule(guard, self, value, call) if guard else call(value)
        finally:
            _thread.guard = guard

    return method


def _session_of(owner: Any) -> DuckDBPyConnection:
    """A relation does not tell its connection, so it counts as the model's."""
    return owner if isinstance(owner, DuckDBPyConnection) else _thread.connection


def _is_in_memory(connection: DuckDBPyConnection) -> bool:
    files = "SELECT 1 FROM duckdb_databases() WHERE path IS NOT NULL"
    return connection is not _thread.connection and not connection.execute(files).fetchall()


def _sql(guard: Guard, owner: Any, sql: Any, call: Callable[[Any], Any]) -> Any:
    if _is_in_memory(_session_of(owner)):
        return call(sql)
    text = getattr(sql, "query", sql)  # it may be a parsed statement
    guard.check(text)
    return guard.send(text, _session_of(owner), call)


def _named_table(verb: str, guard: Guard, owner: Any, name: str, call: Callable[[Any], Any]) -> Any:
    return _sql(guard, owner, f"{verb} {name}", lambda statement: call(name))


def _own_table(guard: Guard, relation: Any, value: Any, call: Callable[[Any], Any]) -> Any:
    table = relation.sql_query().removeprefix("SELECT * FROM ")
    return _sql(guard, relation, f"INSERT INTO {table}", lambda statement: call(value))


def _file(guard: Guard, relation: Any, path: Any, call: Callable[[Any], Any]) -> Any:
    return call(guard.file_to_write(str(path)))
