"""A DuckDB instance that is kept without its file, for the next opening.

Starting an instance and binding its catalog's views takes about 50 ms, and attaching a file takes 1 ms.
The file goes back under the name that it had, so it is every connection's default database again.
"""

from contextlib import suppress

import duckdb

_PLACEHOLDER = "pipelines_spare"  # a connection must have some database in use
_DATABASES = (
    "SELECT database_name, c.* FROM duckdb_databases(), duckdb_connection_count() c WHERE NOT internal"
)


class SpareInstance:
    """Holds at most one instance. Until it is dropped, DuckDB gives it to whoever connects to its address."""

    def __init__(self, address: str) -> None:
        self._address = "'" + address.replace("'", "''") + "'"
        self._kept: list[tuple[duckdb.DuckDBPyConnection, str]] = []  # with the database's quoted name
        self._is_bound = False

    def keep(self, database: duckdb.DuckDBPyConnection) -> None:
        """Lets go of the file, as closing `database` would."""
        try:
            [(name, connections), *others] = database.execute(_DATABASES).fetchall()
            if connections == 1 and not others:  # or someone needs the file, or more files are locked
                name = '"' + name.replace('"', '""') + '"'
                database.execute(f"ATTACH ':memory:' AS {_PLACEHOLDER}; USE {_PLACEHOLDER}; DETACH {name}")
                self._kept.append((database, name))
                return
        except duckdb.Error:
            pass
        database.close()

    def bind_catalog(self) -> None:
        """Does now what the first query of the catalog would. Call it once the file is unlocked."""
        for database, _ in [] if self._is_bound else list(self._kept):
            with suppress(duckdb.Error):
                database.execute("SELECT count(*) FROM duckdb_columns()").fetchall()
            self._is_bound = True

    def take(self) -> duckdb.DuckDBPyConnection | None:
        """The instance with its file attached. After None, a new instance will meet any error again."""
        with suppress(IndexError):
            database, name = self._kept.pop()
            try:
                return database.execute(
                    f"ATTACH {self._address} AS {name}; USE {name}; DETACH {_PLACEHOLDER}"
                )
            except duckdb.Error:
                database.close()
        self._is_bound = False
        return None

    def drop(self) -> None:
        with suppress(IndexError):
            self._kept.pop()[0].close()
