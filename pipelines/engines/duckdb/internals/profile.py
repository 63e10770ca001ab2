"""Sets up a database as dbt-duckdb would from its profile, by dbt-duckdb's own code."""

import copy
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import Any

import duckdb
from dbt.adapters.duckdb.credentials import DuckDBCredentials
from dbt.adapters.duckdb.environments import Environment
from dbt.adapters.duckdb.environments.local import LocalEnvironment
from dbt.adapters.duckdb.utils import SourceConfig

from pipelines.core.cancellation import pause
from pipelines.core.errors import EngineError, UnreachableError
from pipelines.engines.duckdb.settings import DuckDBSettings

_RETRY_SECONDS = 0.02
_WRITABLE_FILES = """
SELECT database_name FROM duckdb_databases()
WHERE type = 'duckdb' AND NOT internal AND NOT readonly AND database_name <> current_database()
"""
_WORKING_DIRECTORY = threading.Lock()


class Profile:
    """An engine's attached databases, plugins, secrets and file systems."""

    def __init__(self, engine: str, settings: DuckDBSettings) -> None:
        self._engine = engine
        self._timeout = settings.lock_timeout
        with self._errors("has a key that dbt-duckdb refuses"):
            self._credentials = DuckDBCredentials.from_dict(settings.dbt_profile("main"))
        with self._errors("cannot load its plugins"):
            self._plugins = LocalEnvironment(self._credentials)._plugins

    @contextmanager
    def _errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a plugin may raise anything
            traceback.clear_frames(error.__traceback__)  # one of them may be keeping the database open
            raise EngineError(f"Engine '{self._engine}' {what}: {error}") from None

    @contextmanager
    def applied(self, address: str) -> Iterator[None]:
        """For as long as the database is open. A plugin's functions last only as long as its connection."""
        credentials = copy.copy(self._credentials)
        credentials.path, credentials.attach = address, None
        # The engine loads those that are given by name alone.
        credentials.extensions = [each for each in credentials.extensions or () if isinstance(each, dict)]
        with self._errors("cannot be set up as its keys say"):
            connection = Environment.initialize_db(credentials, self._plugins)
        with connection:
            for attachment in self._credentials.attach or ():
                self._attach(connection, attachment)
            yield
            with suppress(duckdb.Error):  # the log still has the commits
                for (name,) in connection.execute(_WRITABLE_FILES).fetchall():
                    connection.execute('CHECKPOINT "{}"'.format(name.replace('"', '""')))

    def _attach(self, connection: duckdb.DuckDBPyConnection, attachment: Any) -> None:
        deadline = time.monotonic() + self._timeout
        with self._errors("has an attach that dbt-duckdb refuses"):
            statement = attachment.to_sql()
        while True:
            try:
                connection.execute(statement)
                return
            except duckdb.Error as error:
                if "Could not set lock" not in str(error) or time.monotonic() > deadline:
                    raise UnreachableError(
                        f"Engine '{self._engine}' cannot attach {attachment.path}: {error}"
                    ) from None
            pause(_RETRY_SECONDS)

    def configure(self, cursor: duckdb.DuckDBPyConnection) -> None:
        with self._errors("cannot set up a connection for its plugins"):
            for plugin in self._plugins.values():
                plugin.configure_cursor(cursor)

    def for_dbt(self, cursor: Any) -> Any:
        """A plugin may wrap the cursor that dbt's statements go through."""
        for plugin in self._plugins.values():
            cursor = plugin.modify_cursor(cursor)
        return cursor

    def source_rows(self, source: Mapping[str, Any], folder: Path) -> Any:
        """What a plugin loads for a source, which is given as the fields of a `SourceConfig`."""
        name = source["meta"]["plugin"]
        if name not in self._plugins:
            raise EngineError(f"Engine '{self._engine}' has no plugin '{name}'. Add it to its `plugins`.")
        # A plugin opens its relative paths itself, so they begin at the working directory.
        with self._errors(f"cannot load {source['name']} with '{name}'"), _WORKING_DIRECTORY, chdir(folder):
            return self._plugins[name].load(SourceConfig(**source))
