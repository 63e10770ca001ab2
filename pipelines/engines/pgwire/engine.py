"""Connections over PostgreSQL's wire protocol. Nothing here needs PostgreSQL itself at the other end."""

import os
import selectors
import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from weakref import WeakSet

import psycopg2
from psycopg2.extensions import TRANSACTION_STATUS_IDLE
from psycopg2.extensions import connection as Link
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from pipelines.core.engine import Engine, Parameters, Row, Stats, distinct_names
from pipelines.core.errors import EngineError, UnreachableError
from pipelines.core.graph import Relation
from pipelines.core.turns import stepping_aside
from pipelines.engines.pgwire.settings import WireSettings

AnySettings = TypeVar("AnySettings", bound=WireSettings, covariant=True)

_KEEPALIVE_SECONDS = 30
_SPARE_SECONDS = 5


class ServerError(EngineError):
    """The server rejected a statement. `code` is its SQLSTATE."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class WireEngine(Engine[AnySettings]):
    """Statements run in autocommit, with parameters written as `%(name)s`.

    A connection that died while idle is replaced silently. One that dies during a statement raises
    UnreachableError, and the statement is not sent again, as it may have taken effect.
    """

    driver_options: dict[str, str] = {}

    def __init__(self, name: str, settings: AnySettings) -> None:
        super().__init__(name, settings)
        self._pid = os.getpid()
        self._idle: deque[tuple[Link, float]] = deque()  # each with the time of its last use, oldest first
        self._not_reusable: WeakSet[Link] = WeakSet()
        self._in_use: dict[int, Link] = {}

    @property
    def address(self) -> str:
        return f"{self.settings.host}:{self.settings.port}"

    def session_statements(self) -> list[str]:
        """What each new connection runs first."""
        statements = []
        if self.settings.search_path:
            schemas = [name.strip() for name in self.settings.search_path.split(",")]
            spelt = (name if name.startswith('"') else self.quote(name.lower()) for name in schemas)
            statements.append(f"SET search_path TO {', '.join(spelt)}")
        if self.settings.role:
            statements.append(f"SET ROLE {self.quote(self.settings.role)}")
        return statements

    def check_server(self, cursor: psycopg2.extensions.cursor) -> None:
        """Raises if a new connection has reached a server that is not supported."""

    def connect(self) -> Link:
        """A new connection outside the pool, which the caller closes."""
        retrying = Retrying(
            retry=retry_if_exception(_is_transient),
            stop=stop_after_attempt(self.settings.retries + 1),
            wait=wait_exponential(multiplier=0.5, max=10),
            reraise=True,
        )
        try:
            return retrying(self._connect_once)
        except psycopg2.Error as error:
            raise UnreachableError(
                f"Cannot connect to engine '{self.name}' at {self.address}: {' '.join(str(error).split())}. "
                "Check that the server is up, and the engine's settings."
            ) from None

    def _connect_once(self) -> Link:
        settings = self.settings
        link = psycopg2.connect(
            **settings.model_dump(include={"host", "port", "user", "dbname", "application_name"}),
            **settings.model_dump(include={"sslmode", "sslcert", "sslkey", "sslrootcert"}),
            password=settings.password.get_secret_value() or None,
            connect_timeout=settings.connect_timeout,
            client_encoding="UTF8",
            # These detect an unreachable server within about a minute.
            keepalives_idle=settings.keepalives_idle or _KEEPALIVE_SECONDS,
            keepalives_interval=10,
            keepalives_count=3,
            **self.driver_options,
        )
        try:
            link.autocommit = True
            with link.cursor() as cursor:
                self.check_server(cursor)
                for statement in self.session_statements():
                    cursor.execute(statement)
        except BaseException:
            link.close()
            raise
        return link

    @contextmanager
    def _errors(self, link: Link) -> Iterator[None]:
        """Turns the driver's errors on `link` into ours."""
        try:
            yield
        except psycopg2.Error as error:
            cause = str(error).strip()
            if link.closed:
                lost = f"Lost the connection to engine '{self.name}' at {self.address}"
                raise UnreachableError(f"{lost}: {' '.join(cause.split())}") from None
            raise ServerError(cause, error.pgcode) from None

    @contextmanager
    def session(self) -> Iterator[Link]:
        """Also yields the driver's connection, and turns its errors into EngineError."""
        self._forget_inherited()
        thread = threading.get_ident()
        outer = self._in_use.get(thread)
        link = self._in_use[thread] = outer or self._take()
        try:
            with self._errors(link):
                yield link
        finally:
            if not outer:
                del self._in_use[thread]
                if (
                    link.get_transaction_status() == TRANSACTION_STATUS_IDLE
                    and link not in self._not_reusable
                ):
                    self._idle.append((link, time.monotonic()))
                    self._close_spare()
                else:
                    link.close()

    def close_after_session(self, link: Link) -> None:
        self._not_reusable.add(link)

    def _take(self) -> Link:
        while True:
            try:
                link, _ = self._idle.pop()
            except IndexError:
                return self.connect()
            if _is_alive(link):
                return link
            link.close()

    def _close_spare(self) -> None:
        """Closes a connection that only an earlier burst of work needed."""
        with suppress(IndexError):
            if time.monotonic() - self._idle[0][1] > _SPARE_SECONDS:
                self._idle.popleft()[0].close()

    def _forget_inherited(self) -> None:
        """After a fork the sockets are still the parent's, so they are neither used nor closed."""
        if self._pid != os.getpid():
            self._pid, self._idle, self._in_use = os.getpid(), deque(), {}

    def query(self, sql: str, parameters: Parameters = None) -> list[Row]:
        with self._run(sql, parameters) as cursor:
            names = distinct_names([column.name for column in cursor.description or ()])
            return [dict(zip(names, map(_plain, row), strict=True)) for row in cursor] if names else []

    def execute(self, sql: str, parameters: Parameters = None, *, job_key: str | None = None) -> Stats:
        with self._run(sql, parameters) as cursor:
            return {"rows_affected": cursor.rowcount} if cursor.rowcount >= 0 else {}

    @contextmanager
    def _run(self, sql: str, parameters: Parameters) -> Iterator[psycopg2.extensions.cursor]:
        if "\0" in sql:  # the driver would send the statement only up to there
            raise EngineError(f"Engine '{self.name}' takes no NUL character in a statement. Remove it.")
        with stepping_aside(), self.session() as link, link.cursor() as cursor:
            try:
                cursor.execute(sql, parameters or None)
                yield cursor
            except KeyError as error:
                raise EngineError(f"The statement needs a value for the parameter {error}.") from None
            except (ValueError, TypeError, OverflowError) as error:
                raise EngineError(f"A value cannot pass to or from engine '{self.name}': {error}") from None

    def server_version(self) -> str:
        return self.query("SELECT version() AS version")[0]["version"]

    def fetch(self, link: Link, sql: str) -> list[tuple[Any, ...]]:
        """Runs a statement on a given connection, such as one from `connect`, and returns any rows."""
        with self._errors(link), link.cursor() as cursor:
            cursor.execute(sql)
            return cursor.fetchall() if cursor.description else []

    @abstractmethod
    def _kinds_in(self, schemas: Collection[str]) -> dict[Relation, str]:
        """The kind of each table and view in these schemas, from one query."""

    def _as_stored(self, name: str) -> str:
        """A name as the catalog lists it."""
        return name

    def kinds(self, relations: Collection[Relation]) -> dict[Relation, str]:
        found = self._kinds_in({relation.schema for relation in relations}) if relations else {}
        stored = {r: Relation(self._as_stored(r.schema), self._as_stored(r.name)) for r in relations}
        return {relation: found[name] for relation, name in stored.items() if name in found}

    def tables(self, schema: str, database: str | None = None) -> dict[str, str]:
        return {relation.name: kind for relation, kind in self._kinds_in([schema]).items()}

    def row_count_to_report(self, relation: Relation, *, is_new: bool) -> int | None:
        return self.row_count(relation) if is_new or not self.signals.hints({relation: None}) else None

    def cancel(self) -> None:
        self._forget_inherited()
        for link in list(self._in_use.values()):
            with suppress(psycopg2.Error):
                link.cancel()

    def close(self) -> None:
        self._forget_inherited()
        with suppress(IndexError):
            while True:
                self._idle.pop()[0].close()


def _is_transient(error: BaseException) -> bool:
    # Never retry a failed login, which can lock the account. Only its message identifies it.
    return isinstance(error, psycopg2.OperationalError) and "password" not in str(error).lower()


def _is_alive(link: Link) -> bool:
    """An idle connection has something to read only if the server has hung up."""
    with selectors.DefaultSelector() as selector:
        selector.register(link, selectors.EVENT_READ)
        return not selector.select(0)


def _plain(value: object) -> object:
    return bytes(value) if isinstance(value, memoryview) else value
