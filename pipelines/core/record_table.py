"""The `records` table of a state schema, which holds all that is remembered between runs."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from pipelines.core.graph import Relation

if TYPE_CHECKING:
    from pipelines.core.engine import Engine

RECORDS_TABLE = "records"
_MOST_NAMES_IN_A_FILTER = 500


class RecordTable:
    """Reads and writes records, which are short texts with a name. It is `engine.records`.

    This class uses plain SQL in a transaction. An engine that needs another way overrides `_select`
    and `_write`.
    """

    name_column = "name"

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine

    def read(self, schema: str, names: Collection[str] | None = None) -> dict[str, str]:
        """The records with these names, or all of them. Reading creates nothing."""
        table = Relation(schema, RECORDS_TABLE)
        if names is None:
            return self._select(table, "true")
        where = self._among(names) if len(names) <= _MOST_NAMES_IN_A_FILTER else "true"
        found = self._select(table, where) if names else {}
        return {name: found[name] for name in names if name in found}

    def read_under(self, schema: str, prefix: str) -> dict[str, str]:
        """The records whose names start with `prefix`."""
        found = self._select(Relation(schema, RECORDS_TABLE), self._starts_with(prefix))
        return {name: body for name, body in found.items() if name.startswith(prefix)}

    def write(self, schema: str, records: Mapping[str, str | None]) -> None:
        """Sets each record, or deletes it if its value is None. Joins this thread's transaction, if any."""
        if records:
            bodies = {name: body for name, body in records.items() if body is not None}
            deleted = [name for name in records if name not in bodies]
            self._write(Relation(schema, RECORDS_TABLE), bodies, deleted)

    def prepare(self, schema: str) -> None:
        """Creates the table now. Builds that each created it in their own transactions would conflict."""
        with self.engine.transaction():
            self._ensure(Relation(schema, RECORDS_TABLE))

    def _select(self, table: Relation, where: str) -> dict[str, str]:
        """At least the records that match `where`, or none if the table does not exist."""
        with self.engine.session():
            return self._query(table, where) if self.engine.kind(table) else {}

    def _write(self, table: Relation, bodies: Mapping[str, str], deleted: list[str]) -> None:
        """Creates the table if need be, and returns once readers see the change."""
        engine = self.engine
        with engine.transaction():
            self._ensure(table)
            delete = f"DELETE FROM {engine.render(table)} WHERE {self._among([*bodies, *deleted])}"
            engine.execute(f"{delete}; {self._insert(table, bodies)}" if bodies else delete)

    def _ensure(self, table: Relation) -> None:
        if not self.engine.kind(table):
            self._create(table)

    def _create(self, table: Relation) -> None:
        self.engine.create_schema(table.schema)
        columns = f"name {self.engine.text_type}, body {self.engine.text_type}"
        self.engine.execute(f"CREATE TABLE IF NOT EXISTS {self.engine.render(table)} ({columns})")

    def _query(self, table: Relation, where: str) -> dict[str, str]:
        rows = self.engine.query(f"SELECT name, body FROM {self.engine.render(table)} WHERE {where}")
        return {row["name"]: row["body"] for row in rows}

    def _insert(self, table: Relation, bodies: Mapping[str, str]) -> str:
        rows = (
            f"({self.engine.literal(name)}, {self.engine.literal(body)})" for name, body in bodies.items()
        )
        return f"INSERT INTO {self.engine.render(table)} VALUES {', '.join(rows)}"

    def _among(self, names: Collection[str]) -> str:
        return f"{self.name_column} IN ({', '.join(map(self.engine.literal, names))})"

    def _starts_with(self, prefix: str) -> str:
        return f"SUBSTR({self.name_column}, 1, {len(prefix)}) = {self.engine.literal(prefix)}"
