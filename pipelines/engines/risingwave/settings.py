"""The settings and capabilities of a RisingWave engine."""

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from pipelines.core.settings import Capabilities
from pipelines.engines.pgwire.settings import WireSettings

Parallelism = NonNegativeInt | str  # a count, or a strategy such as "adaptive"


class RisingWaveSettings(WireSettings):
    """The keys of a RisingWave engine. docs/engines/risingwave.md explains each."""

    capabilities = Capabilities(
        dialect="risingwave",
        default_schema="public",
        max_name_length=63,  # the server sets no limit, but PostgreSQL's client tools do
        poll_seconds=1.0,  # the server's default barrier interval: nothing changes more often
        holds_back=frozenset({"table", "incremental", "seed", "transfer", "materialized_view"}),
        self_updating_views=True,
        folds_unquoted_names=True,
        bound_views=True,
        sql_writes=frozenset({"insert", "update", "delete", "new column"}),
    )
    not_for_dbt = {*WireSettings.not_for_dbt, "lease_seconds"}

    type: str = "risingwave"
    port: int = Field(4566, ge=1, le=65535)
    lease_seconds: PositiveFloat = 30

    # Session settings, which dbt applies before it creates a streaming job.
    streaming_parallelism: Parallelism | None = None
    streaming_parallelism_for_backfill: Parallelism | None = None
    streaming_parallelism_for_index: Parallelism | None = None
    streaming_parallelism_for_materialized_view: Parallelism | None = None
    streaming_parallelism_for_sink: Parallelism | None = None
    streaming_parallelism_for_source: Parallelism | None = None
    streaming_parallelism_for_table: Parallelism | None = None
    streaming_max_parallelism: PositiveInt | None = None
    backfill_rate_limit: int | None = None
    sink_rate_limit: int | None = None
    source_rate_limit: int | None = None
    enable_index_selection: bool | None = None
    enable_serverless_backfill: bool | None = None
