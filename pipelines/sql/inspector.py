"""The extension point through which an engine tells the guard what a statement's text cannot."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from pipelines.core.engine import Engine
from pipelines.sql.statement import Statement, Target

# Raises UsageError unless the branch may write this. A text says why the writes are unknown.
Verify = Callable[[Target | str], None]


class Inspector(ABC):
    """Asks one connection about the statements that are sent on it. `Engine.inspector` names the class."""

    # Whether `watching` sees what blocks and procedures write, and can undo it. Then a script is atomic too.
    watches_code = False

    def __init__(self, engine: Engine, connection: Any) -> None:
        """`connection` is the driver's."""
        self.engine = engine
        self.connection = connection

    @abstractmethod
    def locate(self, name: str, *, creating: bool) -> Iterable[Target]:
        """What a name without a schema may mean on this connection, apart from temporary objects."""

    @abstractmethod
    def exists(self, target: Target) -> bool:
        """Whether CREATE ... IF NOT EXISTS would do nothing. It is a schema, an extension or an `ensures`."""

    @abstractmethod
    def watching(self, statement: Statement, verify: Verify) -> AbstractContextManager[None]:
        """Surrounds the sending of a statement, and passes what it writes indirectly to `verify`.

        If that raises, the statement must not have run, or its transaction must be unable to commit.
        """

    def readers_of(self, path: str) -> Iterable[Target]:
        """The views that may read this file."""
        return ()
