"""The tables, variables and functions that a statement can refer to."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

from pipelines.core.errors import EngineError, PipelinesError
from pipelines.googlesql.engine import Engine
from pipelines.googlesql.errors import InvalidError
from pipelines.googlesql.types import Type
from pipelines.googlesql.writer import VARIABLE, text

Path = tuple[str, ...]  # the parts of a dotted name
Question = tuple[Callable[..., Any], tuple[Any, ...]]  # a method of Catalog, and its arguments
_Method = TypeVar("_Method", bound=Callable[..., Any])
_NO_SUCH_TABLE = re.compile(r"(Catalog Error: Table with name|relation|schema) .* does not exist")


class Table(NamedTuple):
    """A table or view that exists."""

    sql: str
    columns: tuple[tuple[str, str], ...]  # names, with types in the engine's SQL


class Location(NamedTuple):
    """Where a table is on the engine, or would be."""

    schema: str
    name: str
    database: str | None
    sql: str
    temporary: bool


class Function(NamedTuple):
    """A SQL function."""

    parameters: tuple[tuple[str, Type | None], ...]  # None for ANY TYPE
    returns: Type | None
    body: str


def check_spelling(engine: Engine[Any], relation: Any) -> None:
    """Refuses a name that DuckDB would take for a table with another case, as BigQuery would not."""
    schema, name, database = relation
    for stored in engine.tables(schema, database):
        if stored != name and stored.lower() == name.lower():
            raise PipelinesError(
                f"The name {schema}.{name} differs only in case from the table {schema}.{stored}. They are "
                "two tables on BigQuery, but one on DuckDB. Use one spelling, or drop or rename that table."
            )


def _recorded(method: _Method) -> _Method:
    return cast(_Method, lambda catalog, *arguments: catalog.ask((method, arguments)))


@dataclass
class Catalog:
    """All that a translation learns from outside its own text. One script has one catalog.

    It records its answers, because a translation stays valid for as long as they stay the same.
    """

    engine: Engine[Any]
    duckdb: bool
    make_relation: Callable[..., Any]
    resolve: Callable[[Path], Any]
    find_function: Callable[[Path], Function | None]
    exact_reads: bool = False  # a table must be read in the case of its name, and not only replaced in it
    variables: dict[str, tuple[Type, str | None]] = field(default_factory=dict)  # each value is held as text
    functions: dict[str, Function | None] = field(default_factory=dict)
    temporary_tables: set[str] = field(default_factory=set)
    answers: dict[Question, Any] = field(default_factory=dict)  # for the statement being translated

    def ask(self, question: Question) -> Any:
        if question not in self.answers:
            self.answers[question] = question[0](self, *question[1])
        return self.answers[question]

    def _locate(self, path: Path, temporary: bool = False, /) -> Location:
        """With `temporary`, where a new temporary table of this name would go."""
        name = path[-1].lower()
        if not temporary and not _is_local(path):
            relation = self.resolve(path)
        elif temporary or name in self.temporary_tables:
            relation = self.make_relation(*("main", name, "temp") if self.duckdb else ("pg_temp", name, None))
        else:
            raise InvalidError(f'Table "{path[-1]}" must be qualified with a dataset (e.g. dataset.table).')
        return Location._make((*relation, self.engine.render(relation), temporary or _is_local(path)))

    def _table(self, path: Path) -> Table:
        relation = self._relation(path)
        try:
            return Table(self.engine.render(relation), tuple(self.engine.columns(relation).items()))
        except EngineError as error:
            if not _NO_SUCH_TABLE.match(str(error)):
                raise
            raise InvalidError(
                f"Table {relation} does not exist on engine '{self.engine.name}'. "
                "Create or load it there, or correct its name."
            ) from None

    # Other methods use the unrecorded forms, so that checking an old answer never asks for a dropped table.
    locate = _recorded(_locate)

    @_recorded
    def table(self, path: Path) -> Table:
        return self._exact(path) if self.exact_reads else self._table(path)

    def _exact(self, path: Path) -> Table:
        if self.duckdb and not _is_local(path):
            check_spelling(self.engine, self._relation(path))
        return self._table(path)

    @_recorded
    def existing(self, path: Path) -> Table | None:
        if _is_local(path):
            return self._table(path) if path[-1].lower() in self.temporary_tables else None
        return self._exact(path) if self.engine.kind(self._relation(path)) else None

    @_recorded
    def shards(self, path: Path) -> tuple[tuple[str, Table], ...]:
        """The tables that a wildcard matches, by suffix."""
        pattern = self._locate(path)
        prefix = pattern.name.removesuffix("*")
        names = sorted(
            n for n in self.engine.tables(pattern.schema, pattern.database) if n.startswith(prefix)
        )
        return tuple((name.removeprefix(prefix), self._table((*path[:-1], name))) for name in names)

    @_recorded
    def variable_type(self, name: str) -> Type | None:
        return self.variables.get(name.lower(), (None, None))[0]

    @_recorded
    def variable_text(self, name: str) -> str | None:
        """Only for an argument that decides the translation, such as a format."""
        return self.variables.get(name.lower(), (None, None))[1]

    @_recorded
    def constant_text(self, sql: str) -> str | None:
        """Has the engine compute such an argument, which reads only literals and variables."""
        found: str | None = self.engine.query(f"SELECT {self.with_variables(sql)} AS found")[0]["found"]
        return found

    def with_variables(self, sql: str) -> str:
        def literal(marker: re.Match[str]) -> str:
            value = self.variables[marker[1]][1]
            return "NULL" if value is None else text(value)

        return VARIABLE.sub(literal, sql)

    @_recorded
    def function(self, name: str) -> Function | None:
        return self.functions.get(name.lower())

    @_recorded
    def stored_function(self, path: Path) -> Function | None:
        return self.find_function(path) if path[1:] else None

    def _relation(self, path: Path) -> Any:
        return self.make_relation(*self._locate(path)[:3])


def _is_local(path: Path) -> bool:
    return len(path) == 1 or path[-2].upper() == "_SESSION"
