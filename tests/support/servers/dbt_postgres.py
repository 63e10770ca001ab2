"""PostgreSQL, reached through dbt-postgres and the engine for any adapter."""

from contextlib import contextmanager

from tests.support.servers import postgres

PARAMETER = ":{}"


@contextmanager
def fresh(folder):
    with postgres.fresh() as table:
        yield {**table, "type": "dbt-postgres"}
