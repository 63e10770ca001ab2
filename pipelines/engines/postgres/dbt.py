"""dbt projects on PostgreSQL."""

from collections.abc import Iterator
from typing import Any, cast

from pipelines.core.builder import RunContext
from pipelines.core.engine import Engine
from pipelines.core.graph import Relation
from pipelines.engines.postgres.dbt_internals import OVERRIDES
from pipelines.engines.postgres.engine import WATCH_CLIENT, PostgresEngine
from pipelines.engines.postgres.late_hooks import replacing
from pipelines.sql.additions import Addition
from pipelines.tools.dbt.lent_connection import LentConnection
from pipelines.tools.dbt.session import DbtSession
from pipelines.tools.dbt.transactional import TransactionalBackend
from pipelines.tools.draft import Draft


class _Connection(LentConnection):
    def __init__(self, engine: Engine, driver: Any, draft: Draft | None) -> None:
        super().__init__(engine, driver, draft)
        # Like dbt's own connections, it has no time limit, and keeps no settings or temporary tables.
        cast(PostgresEngine, engine).close_after_session(driver)
        if cast(PostgresEngine, engine).settings.statement_timeout:
            engine.execute("SET statement_timeout TO DEFAULT")

    def _add_again(self, table: Relation, addition: Addition, statement: str) -> Iterator[str]:
        return replacing(self.engine, table, addition, statement)


class PostgresDbt(TransactionalBackend):
    """`PostgresDraft` does the rest, by adapting the statements that dbt sends."""

    adapter_overrides = OVERRIDES
    connection_type = _Connection
    repeats_tests = True
    builds_windows_at_once = True

    def __init__(self, run: RunContext, session: DbtSession) -> None:
        super().__init__(run, session)
        session.runner.on_connect = _watch_client

    def cancel(self) -> None:
        for connection in self.session.runner.own_connections():
            connection.cancel()


def _watch_client(connection: Any) -> None:
    with connection, connection.cursor() as cursor:
        cursor.execute(WATCH_CLIENT)
