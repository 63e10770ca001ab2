"""Writes to a destination without deleting a row that stays, for engines with foreign keys and triggers."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence

import pyarrow as pa

from pipelines.core.graph import Relation
from pipelines.tools.transfer.bulk import AnEngine, Bulk

# Equal values of these types can still read differently, as 1.0 and 1.00 do.
_LOOSELY_EQUAL = re.compile(r"numeric$|double|real|float|interval|jsonb", re.IGNORECASE)


class InPlaceBulk(Bulk[AnEngine]):
    """Updates the rows that differ, and leaves equal rows alone. In its SQL, `t` is the target."""

    keeps_sums = True
    row_id: str  # the system columns that tell equal rows apart

    @abstractmethod
    def image(self, values: str) -> str:
        """SQL for one value that is never NULL, and is equal only where all of `values` read the same."""

    @abstractmethod
    def unique_keys(self, table: Relation) -> list[list[str]]:
        """The columns of each of a table's unique constraints, the best to match rows by first."""

    def apply(self, statements: Sequence[str]) -> None:
        """Runs writes in order. Each ends in a WHERE clause, and need not see what the earlier ones did."""
        for statement in statements:
            self.engine.execute(statement)

    def append(self, target: Relation, staging: Relation, schema: pa.Schema, key: Sequence[str]) -> None:
        names, render = self.listed(schema.names), self.engine.render
        self.engine.execute(f"INSERT INTO {render(target)} ({names}) SELECT {names} FROM {render(staging)}")

    def merge(
        self, target: Relation, staging: Relation, schema: pa.Schema, key: Sequence[str], gone: str | None
    ) -> None:
        deletes = [self._delete(target, f"EXISTS {self._match(f'({gone})', key)}")] if gone else []
        self._upsert(target, staging, schema, key, deletes)

    def refill(self, target: Relation, staging: Relation, schema: pa.Schema, key: Sequence[str]) -> None:
        """Gives `target`, which has the columns of `schema`, exactly the rows of `staging`."""
        if not (key := key or self.implied_key(target, staging, schema)):
            return self._refill_without_key(target, staging, schema)
        table, names = self.engine.render(target), self.listed(key)
        doubled = f"(SELECT {names} FROM {table} GROUP BY {names} HAVING COUNT(*) > 1)"
        self.engine.execute(self._delete(target, f"EXISTS {self._match(doubled, key)}"))
        gone = self._delete(target, f"NOT EXISTS {self._match(self.engine.render(staging), key)}")
        self._upsert(target, staging, schema, key, [gone])

    def implied_key(self, target: Relation, staging: Relation, schema: pa.Schema) -> Sequence[str]:
        """A unique key that someone has given the table, which is what their foreign keys refer to."""
        for key in self.unique_keys(target):
            names = self.listed(key)
            present = " AND ".join(f"{name} IS NOT NULL" for name in map(self.engine.quote, key))
            if set(key) <= set(schema.names) and not self.engine.query(
                f"SELECT 1 FROM {self.engine.render(staging)} WHERE {present} "
                f"GROUP BY {names} HAVING COUNT(*) > 1 LIMIT 1"
            ):
                return key
        return ()

    def _upsert(
        self, target: Relation, staging: Relation, schema: pa.Schema, key: Sequence[str], deletes: list[str]
    ) -> None:
        table, staged, names = (
            self.engine.render(target),
            self.engine.render(staging),
            self.listed(schema.names),
        )
        updates = []
        if values := [
            f.name for f in schema if f.name not in key or _LOOSELY_EQUAL.match(self.column_type(f))
        ]:
            assignments = ", ".join(f"{name} = s.{name}" for name in map(self.engine.quote, values))
            updates.append(
                f"UPDATE {table} AS t SET {assignments} FROM {staged} AS s WHERE {self._same(key)} "
                f"AND {self._image_of('t', values)} <> {self._image_of('s', values)}"
            )
        insert = (
            f"INSERT INTO {table} ({names}) SELECT {names} FROM {staged} AS s "
            f"WHERE NOT EXISTS (SELECT 1 FROM {table} AS t WHERE {self._same(key)})"
        )
        self.apply([*deletes, *updates, insert])

    def _refill_without_key(self, target: Relation, staging: Relation, schema: pa.Schema) -> None:
        """Rows are matched by all their values. Where one is repeated, only the difference is written."""
        table, staged, names = (
            self.engine.render(target),
            self.engine.render(staging),
            self.listed(schema.names),
        )
        image = self._image_of("r", schema.names)

        def surplus(selected: str, rows: str, others: str) -> str:
            return (
                f"SELECT {selected} FROM (SELECT {selected}, {image} AS pipelines_image, "
                f"row_number() OVER (PARTITION BY {image}) AS pipelines_place FROM {rows} AS r) AS numbered "
                f"LEFT JOIN (SELECT {image} AS pipelines_image, COUNT(*) AS pipelines_count "
                f"FROM {others} AS r GROUP BY 1) AS counted USING (pipelines_image) "
                "WHERE pipelines_place > COALESCE(pipelines_count, 0)"
            )

        delete = self._delete(target, f"({self.row_id}) IN ({surplus(self.row_id, table, staged)})")
        self.apply([delete, f"INSERT INTO {table} ({names}) {surplus(names, staged, table)}"])

    def _delete(self, target: Relation, condition: str) -> str:
        return f"DELETE FROM {self.engine.render(target)} AS t WHERE {condition}"

    def _match(self, rows: str, key: Sequence[str]) -> str:
        return f"(SELECT 1 FROM {rows} AS s WHERE {self._same(key)})"

    def _same(self, key: Sequence[str]) -> str:
        return " AND ".join(f"t.{name} = s.{name}" for name in map(self.engine.quote, key))

    def _image_of(self, alias: str, names: Iterable[str]) -> str:
        return self.image(", ".join(f"{alias}.{self.engine.quote(name)}" for name in names))
