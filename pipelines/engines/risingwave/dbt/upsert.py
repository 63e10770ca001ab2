"""dbt's incremental strategies in RisingWave's SQL, which has no MERGE, and no alias or join in a DELETE."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pipelines.sql.tokens import STANDARD, replace, tokenize

_SOURCE, _DESTINATION = "DBT_INTERNAL_SOURCE", "DBT_INTERNAL_DEST"  # as `incremental_predicates` call them


class Upsert(NamedTuple):
    """Says which of a table's rows a set of new rows replaces. Names are given as SQL."""

    table: str
    alias: str  # the last part of the table's name
    key: Sequence[str] = ()  # columns or expressions; without any, no row is replaced
    predicates: Sequence[str] = ()
    merges: bool = False  # predicates may read the new row, and a matched row keeps its other columns
    window: str = ""  # a condition for the rows that go even if no new row has their key

    def statements(self, rows: str, columns: Sequence[str]) -> list[str]:
        listed = ", ".join(columns)
        gone = filter(None, [self.window, self.key and self.is_replaced(rows)])
        delete = [f"DELETE FROM {self.table} WHERE {condition}" for condition in gone]
        return [*delete, f"INSERT INTO {self.table} ({listed}) SELECT {listed} FROM {rows}"]

    def is_replaced(self, rows: str) -> str:
        """A condition on a row of the table."""
        if self.merges:
            return f"EXISTS (SELECT 1 FROM {rows} AS {_SOURCE} WHERE {self._match()})"
        # The subquery shows no other column, so a plain name in a key or predicate is the table's.
        keys = ", ".join(f"{key} AS pipelines_key_{at}" for at, key in enumerate(self.key))
        same = [f"pipelines_key_{at} = ({key})" for at, key in enumerate(self.key)]
        return f"EXISTS (SELECT 1 FROM (SELECT {keys} FROM {rows}) AS incoming WHERE {self._all(same)})"

    def merged(self, rows: str, values: Mapping[str, str], kept: Sequence[str]) -> str:
        """A query for the new rows. In the `kept` columns, one that matches has the old row's values."""
        matched = f"{self.alias}.{self.key[0]} IS NOT NULL"
        new = {name: f"{_SOURCE}.{name}" for name in values}
        for name in kept:
            new[name] = f"CASE WHEN {matched} THEN {self.alias}.{name} ELSE {new.get(name, 'NULL')} END"
        inner = ", ".join(f"{value} AS {name}" for name, value in values.items())
        return (
            f"SELECT {', '.join(f'{value} AS {name}' for name, value in new.items())} "
            f"FROM (SELECT {inner} FROM {rows}) AS {_SOURCE} LEFT JOIN {self.table} ON {self._match()}"
        )

    def _match(self) -> str:
        return self._all([f"{_SOURCE}.{key} = {self.alias}.{key}" for key in self.key])

    def _all(self, conditions: list[str]) -> str:
        for predicate in self.predicates:
            aliases = (t for t in tokenize(predicate, STANDARD, paths=False) if t.word == _DESTINATION)
            conditions.append(f"({replace(predicate, ((token, self.alias) for token in aliases))}\n)")
        return " AND ".join(conditions)


def key_parts(unique_key: str | Sequence[str] | None) -> list[str]:
    """dbt takes a list, or one text that may have commas."""
    if not isinstance(unique_key, str):
        return list(unique_key or ())
    commas = [t.start for t in tokenize(unique_key, STANDARD) if t.text == "," and not t.depth]
    ends = zip([-1, *commas], [*commas, len(unique_key)], strict=True)
    return [part for start, end in ends if (part := unique_key[start + 1 : end].strip())]


def not_updated(
    columns: Sequence[str], only: Sequence[str] | None, excluded: Sequence[str] | None
) -> list[str]:
    """The columns that `merge_update_columns` or `merge_exclude_columns` leave as they are."""
    named = {tokenize(name, STANDARD)[0].parts[-1].lower() for name in only or excluded or ()}
    return [name for name in columns if (name.lower() in named) != bool(only)]
