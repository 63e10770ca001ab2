"""The settings and capabilities of a PostgreSQL engine."""

from pipelines.core.settings import Capabilities
from pipelines.engines.pgwire.settings import WireSettings


class PostgresSettings(WireSettings):
    """The keys of a PostgreSQL engine."""

    capabilities = Capabilities(
        dialect="postgres",
        default_schema="public",
        max_name_length=63,
        poll_seconds=0.5,
        transactions=True,
        holds_back=frozenset({"table", "incremental", "seed", "transfer", "materialized_view"}),
        folds_unquoted_names=True,
        cuts_long_names=True,
        bound_views=True,
        unbinds_views=True,
        runs_sqlx=True,
    )

    type: str = "postgres"
