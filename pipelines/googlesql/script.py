"""Runs the statements of one BigQuery script, and holds its variables, temporary tables and functions."""

import re
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import Any, Self

from pipelines.core.errors import EngineError, PipelinesError
from pipelines.googlesql import steps
from pipelines.googlesql.catalog import Catalog, Function, Path, Question
from pipelines.googlesql.ddl import defined_function, stored_function_change
from pipelines.googlesql.dml import SEVERAL_MATCHES
from pipelines.googlesql.engine import Engine, Relation, Row
from pipelines.googlesql.errors import InvalidError
from pipelines.googlesql.reader import Reader
from pipelines.googlesql.statements import QUERIES, statements_of, translate_statement
from pipelines.googlesql.writer import MESSAGE_END, MESSAGE_START

_MOST_VARIANTS = 4  # translations kept for one statement, which differ from branch to branch
_OUR_MESSAGE = re.compile(
    f'invalid input syntax for type boolean: "{MESSAGE_START}(.*){MESSAGE_END}"', re.DOTALL
)


class Translator:
    """Translates statements into one dialect, "duckdb" or "postgres". Keep it between scripts.

    It reuses a translation while the tables, variables and functions that it read keep their types.
    With `exact_reads`, it refuses to read a DuckDB table by a name in another case.
    """

    def __init__(self, dialect: str, *, exact_reads: bool = False) -> None:
        self.duckdb = dialect == "duckdb"
        self.exact_reads = exact_reads
        self._variants: dict[tuple[str, str], deque[tuple[dict[Question, Any], tuple[steps.Step, ...]]]]
        self._variants = defaultdict(lambda: deque(maxlen=_MOST_VARIANTS))

    def translate(self, statement: str, use: str, catalog: Catalog) -> tuple[steps.Step, ...]:
        variants, catalog.answers = self._variants[statement, use], {}
        for answers, translation in list(variants):
            # Questions are asked in their first order, so none is asked that a new translation would not ask.
            if all(catalog.ask(question) == answer for question, answer in answers.items()):
                return translation
        translation = translate_statement(statement, use, catalog)
        variants.appendleft((dict(catalog.answers), translation))
        return translation


class Script:
    """The scope of one BigQuery script. Use it as a context manager, which holds one connection.

    `relation` makes the caller's name for a table from a schema, a name and an optional database.
    `resolve` maps a table as the SQL names it to its physical name. `definition` gives the statement that
    creates a stored function, if that is known. With `define`, scripts may create and drop such functions:
    it gets the statement to keep, or None to forget one.
    """

    def __init__(
        self,
        engine: Engine[Relation],
        translator: Translator,
        relation: Callable[..., Relation],
        resolve: Callable[[Relation], Relation],
        definition: Callable[[Relation], str | None] = lambda function: None,
        define: Callable[[Relation, str | None], None] | None = None,
    ) -> None:
        def named(path: Path) -> Any:
            return relation(*path[-2:], *path[:-2])

        def function(path: Path) -> Function | None:
            return defined_function(statement) if (statement := definition(named(path))) else None

        self._engine = engine
        self._translator = translator
        self._catalog = Catalog(
            engine, translator.duckdb, relation, lambda p: resolve(named(p)), function, translator.exact_reads
        )
        self._definition = lambda path: definition(named(path))
        self._define: Callable[[Path, str | None], None] | None = (
            (lambda path, statement: define(named(path), statement)) if define else None
        )
        self._exit = ExitStack()
        self._transaction: ExitStack | None = None

    def __enter__(self) -> Self:
        self._exit.enter_context(self._engine.session())
        self._exit.push(self._drop_temporary)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._exit.__exit__(kind, error, trace)
        if isinstance(error, EngineError) and (message := _plain(str(error))) != str(error):
            raise type(error)(message) from None

    def run(self, sql: str) -> None:
        """Runs any number of statements."""
        for statement in statements_of(sql):
            self._run_statement(statement)

    def run_to_query(self, sql: str) -> str | None:
        """Like `run`, but if the last statement is a query, only translates and returns that."""
        statements = list(statements_of(sql))
        query = statements.pop() if statements and Reader(statements[-1]).peek() in QUERIES else None
        for statement in statements:
            self._run_statement(statement)
        return query and self._select(query, "rows")

    def _run_statement(self, statement: str) -> None:
        if self._define and (change := stored_function_change(statement, self._definition)):
            self._define(*change)
            return
        for step in self._translator.translate(statement, "script", self._catalog):
            self._run_step(step)

    def select(self, sql: str, *, view: bool = False) -> str:
        """A query in the engine's dialect. Except for a view, its arrays are as BigQuery stores them."""
        return self._select(sql, "view" if view else "table")

    def query(self, sql: str) -> list[Row]:
        return self._engine.query(self._select(sql, "rows"))

    def _select(self, sql: str, use: str) -> str:
        statements = statements_of(sql)
        if len(statements) != 1:
            raise InvalidError(
                f"Expected one query, not {len(statements)} statements. Move the others to pre_operations."
            )
        (step,) = self._translator.translate(statements[0], use, self._catalog)
        assert isinstance(step, steps.Execute)
        return self._catalog.with_variables(step.sql)

    def _run_step(self, step: steps.Step) -> None:
        engine, catalog = self._engine, self._catalog
        match step:
            case steps.Execute(sql):
                engine.execute(self._catalog.with_variables(sql))
            case steps.FailIfRows(sql, message):
                if engine.query(self._catalog.with_variables(sql)):
                    raise PipelinesError(message)
            case steps.Assign(sql, variables):
                (row,) = engine.query(self._catalog.with_variables(sql))
                for (name, type_), value in zip(variables, row.values(), strict=True):
                    catalog.variables[name] = (type_, value)
            case steps.SetFunction(name, function):
                catalog.functions[name] = function
            case steps.SetTemporary(name, exists):
                (catalog.temporary_tables.add if exists else catalog.temporary_tables.discard)(name)
            case steps.CreateSchema(location):
                engine.create_schema(location.schema, location.database)
            case steps.Transaction(begins):
                self._begin() if begins else self._commit()

    def _begin(self) -> None:
        if self._transaction:
            raise InvalidError("Transactions cannot be nested.")
        self._transaction = self._exit.enter_context(ExitStack())
        self._transaction.enter_context(self._engine.transaction())
        self._transaction.push(self._expect_commit)

    def _expect_commit(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._transaction and not kind:
            raise InvalidError("The script ends inside a transaction. Add COMMIT TRANSACTION.")

    def _commit(self) -> None:
        transaction, self._transaction = self._transaction, None
        if not transaction:
            raise InvalidError("COMMIT has no BEGIN TRANSACTION before it.")
        transaction.close()

    def _drop_temporary(self, *_: object) -> None:
        for name in self._catalog.temporary_tables:
            with suppress(EngineError):  # this fails only in a failed transaction, whose rollback drops it
                self._engine.execute(f"DROP TABLE IF EXISTS {self._catalog.locate((name,), True).sql}")


def _plain(message: str) -> str:
    """An engine's message without what it wraps our own errors in, or its excerpt of translated SQL."""
    if message.startswith("MERGE command cannot affect row a second time"):
        return SEVERAL_MATCHES
    ours = _OUR_MESSAGE.search(message)
    return ours[1] if ours else re.split(r"\n+LINE \d+:", message.removeprefix("Invalid Input Error: "))[0]
