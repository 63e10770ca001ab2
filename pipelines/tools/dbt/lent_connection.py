"""The engine's own connection, as a dbt adapter is given it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby
from typing import Any

from pipelines.core.cancellation import is_cancelled
from pipelines.core.engine import Engine
from pipelines.core.errors import Cancelled, PipelinesError
from pipelines.core.graph import Relation
from pipelines.core.turns import stepping_aside
from pipelines.sql.additions import Addition, addition_of
from pipelines.sql.guard import Guard
from pipelines.sql.tokens import STANDARD, Token, tokenize
from pipelines.tools.draft import Draft

_TRANSACTION_CONTROL = ("BEGIN", "START", "COMMIT", "END")
_NEVER_IN_A_TRANSACTION = ("VACUUM", "CHECKPOINT", "FORCE")


class LentConnection:
    """Passes dbt's statements on, except those that would end our transaction or cannot be part of one."""

    def __init__(self, engine: Engine, driver: Any, draft: Draft | None) -> None:
        self.engine = engine
        self.driver = driver
        self.published: Sequence[Relation] = ()  # the tables whose hooks are running after their commits
        self.draft = draft
        self.guard: Guard | None = None  # set on a branch
        self.postponed: list[str] = []  # statements to run after the commit

    def cursor(self) -> "LentCursor":
        return LentCursor(self, self.driver.cursor())

    def rollback(self) -> None:
        """dbt's error reaches the builder, which rolls back."""

    def close(self) -> None:
        """The engine closes it."""

    def transaction_of(self, script: str) -> AbstractContextManager[object]:
        """Outside a build, a script that is a whole transaction of its own stays one."""
        if self.draft is None and ";" in script:
            verbs = [tokens[0].word for _, tokens in _statements(tokenize(script, STANDARD))]
            if verbs[2:] and verbs[0] in ("BEGIN", "START") and verbs[-1] in ("COMMIT", "END"):
                return self.engine.transaction()
        return nullcontext()

    def adapt(self, script: str) -> Iterator[str]:
        """The statements to send for a script. Each must be sent before the next is asked for."""
        for start, tokens in _statements(tokenize(script, STANDARD)):
            # The comments before a statement stay with it, as dbt's query comment is among them.
            statement, words = script[start : tokens[-1].end], [token.word for token in tokens[:4]]
            if words[0] in _TRANSACTION_CONTROL:
                continue
            if self.draft is None:
                yield from self._outside_a_build(statement, tokens)
            elif words[0] in ("ROLLBACK", "ABORT") and "TO" not in words:
                raise PipelinesError("A hook or macro rolled the build back. Remove its ROLLBACK.")
            elif _must_follow_the_commit(tokens):
                self.postponed.append(statement)
            else:
                moved = [token._replace(start=token.start - start) for token in tokens] if start else tokens
                yield self._send(statement, moved)

    def _outside_a_build(self, statement: str, tokens: Sequence[Token]) -> Iterator[str]:
        """A hook expects a bare table, but this one has kept its indexes, or the hook is being retried."""
        if self.published and (addition := addition_of(tokens)):
            written = ".".join(addition.table.parts[-2:]).lower()
            for table in self.published:
                if written == f"{table.schema}.{table.name}".lower():
                    return self._add_again(table, addition, statement)
        return iter([statement])

    def _add_again(self, table: Relation, addition: Addition, statement: str) -> Iterator[str]:
        """The statements that add something to a table which may have it already."""
        yield statement

    def _send(self, statement: str, tokens: Sequence[Token]) -> str:
        """What to send in the build's transaction in place of a statement, which may be nothing."""
        assert self.draft
        self.draft.attempt.before_statement(tokens)
        return self.draft.adapt(statement, tokens)


class LentCursor:
    """A driver's cursor, whose statements pass through the connection's `adapt`."""

    def __init__(self, connection: LentConnection, cursor: Any) -> None:
        self._connection = connection
        self._cursor = cursor

    def __getattr__(self, name: str) -> Any:
        if is_cancelled():
            raise Cancelled
        return getattr(self._cursor, name)

    def execute(self, script: str, parameters: Any = None) -> Any:
        def send(statement: str) -> None:
            self._cursor.execute(statement, parameters)

        if guard := self._connection.guard:
            guard.check(script)
        with stepping_aside(), self._connection.transaction_of(script):
            for statement in filter(None, self._connection.adapt(script)):
                if is_cancelled():
                    raise Cancelled
                if guard:
                    guard.send(statement, self._connection.driver, send)
                else:
                    send(statement)
        return self._cursor


def _must_follow_the_commit(tokens: Sequence[Token]) -> bool:
    verb, *rest = (token.word for token in tokens[:20])
    if verb in ("GRANT", "REVOKE"):  # on a whole schema, it would collide with other builds' transactions
        return "SCHEMA" in rest
    return verb in _NEVER_IN_A_TRANSACTION or ("CONCURRENTLY" in rest[:3] and verb != "REFRESH")


def _statements(tokens: Sequence[Token]) -> Iterator[tuple[int, Sequence[Token]]]:
    """Each statement's tokens, with the position after the semicolon before it."""
    # A function with a BEGIN ATOMIC body has semicolons of its own, so its script is not split.
    is_whole, start = any(token.word == "ATOMIC" for token in tokens), 0
    for is_separator, group in groupby(tokens, lambda t: t.text == ";" and not (t.depth or is_whole)):
        part = list(group)
        if is_separator:
            start = part[-1].end
        else:
            yield start, part
