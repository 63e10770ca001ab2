"""Hooks that write to an attached database. A DuckDB transaction may write to only one."""

from collections.abc import Sequence

import duckdb

from pipelines.sql.effects import target_of
from pipelines.sql.guard import Guard
from pipelines.sql.tokens import Token
from pipelines.tools.draft import Draft

_ATTACHED = """
SELECT 1 FROM duckdb_databases()
WHERE NOT internal AND database_name <> current_database() AND lower(database_name) = $name
"""


class AttachedWrites:
    """Runs such a write on its own: at once if it comes before the model, or else after the commit."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, draft: Draft, postponed: list[str]) -> None:
        self._connection = connection
        self._table = draft.table
        self._database = draft.engine.settings.default_database.lower()
        self._postponed = postponed
        self._attaches: list[str] = []  # a later run that retries the postponed writes needs these too
        self._is_built = self._has_postponed = False

    def takes(self, statement: str, tokens: Sequence[Token], guard: Guard | None) -> bool:
        """Whether the statement has been dealt with, and must stay out of the build's transaction."""
        verb, start = tokens[0].word, list(tokens[:12])
        names_another = any(t.is_name and t.parts[1:] and t.parts[0].lower() != self._database for t in start)
        # Parsing is slow, and only these statements' targets matter.
        target = target_of(start, "duckdb") if names_another or verb in ("CREATE", "INSERT") else None
        parts = [part.lower() for part in target.parts] if target else []
        if verb == "ATTACH" and (path := next((token for token in tokens if token.kind == "string"), None)):
            self._attaches.append(f"ATTACH IF NOT EXISTS {statement[path.start :]}")
        elif verb == "DETACH" and self._has_postponed:
            self._postponed.append(statement)
            return True
        elif parts[1:] and parts[0] != self._database and self._is_attached(parts[0]):
            if guard:  # it will not be sent on the connection that the guard asks
                guard.check(statement, dialect="duckdb")
            self._divert(statement)
            return True
        if verb in ("CREATE", "INSERT") and parts and parts[-1].startswith(self._table.name.lower()):
            self._is_built = True
        return False

    def _is_attached(self, name: str) -> bool:
        return bool(self._connection.execute(_ATTACHED, {"name": name}).fetchall())

    def _divert(self, statement: str) -> None:
        if self._is_built:
            self._postponed += [*self._attaches, statement]
            self._attaches, self._has_postponed = [], True
        else:
            with self._connection.cursor() as other:
                other.execute(statement)
