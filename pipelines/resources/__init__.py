"""Dagster resources over the engines, each usable alone in any asset.

Give secrets as `dagster.EnvVar`, which keeps them out of the UI. A driver is imported on first use.
"""

# mypy: disable-error-code="misc"

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from pydantic import Field, SecretStr

from pipelines.core.errors import UsageError
from pipelines.core.settings import EngineSettings, UnknownType
from pipelines.engines.adapter.settings import AdapterSettings
from pipelines.engines.bigquery.settings import BigQuerySettings
from pipelines.engines.duckdb.settings import DuckDBSettings
from pipelines.engines.postgres.settings import PostgresSettings
from pipelines.engines.risingwave.settings import RisingWaveSettings
from pipelines.engines.rockset.settings import RocksetSettings
from pipelines.resources.base import EngineResource, resource_base
from pipelines.resources.tables import Tables as Tables

if TYPE_CHECKING:
    import duckdb
    import psycopg2.extensions
    from google.cloud import bigquery

    from pipelines.engines.rockset.client import RocksetClient


class DuckDBResource(resource_base(DuckDBSettings)):
    """A DuckDB file, opened only while in use. A busy file is waited for."""

    def get_connection(self) -> AbstractContextManager["duckdb.DuckDBPyConnection"]:
        """DuckDB's own connection, for a `with` block. Other processes wait until the block ends."""
        return self.engine.session()


class PostgresResource(resource_base(PostgresSettings)):
    """A PostgreSQL database. Queries take `%(name)s` parameters."""

    def get_connection(self) -> AbstractContextManager["psycopg2.extensions.connection"]:
        """psycopg2's own connection, in autocommit, for a `with` block."""
        return self.engine.session()


class RisingWaveResource(resource_base(RisingWaveSettings), PostgresResource):
    """A RisingWave database, used as a PostgreSQL one is. A write is visible when its call returns."""


class BigQueryResource(resource_base(BigQuerySettings)):
    """A BigQuery project. Queries take `@name` parameters."""

    def get_client(self) -> "bigquery.Client":
        """Google's own client, signed in. Jobs started on it get none of this resource's job settings."""
        return self.engine.api.client


class AdapterResource(EngineResource):
    """Any warehouse that has an installed dbt adapter. Queries take `:name` parameters.

    `profile` has the keys of a dbt target. Put those whose values are secret or `EnvVar` in `secrets`.
    """

    type: str
    profile: dict[str, Any] = Field(default_factory=dict)
    secrets: dict[str, str] = Field({}, repr=False, json_schema_extra={"dagster__is_secret": True})

    def __init__(self, **fields: Any) -> None:
        # Dagster shows a resource's fields in its UI.
        if exposed := AdapterSettings.keys_with_secrets(fields.get("profile") or {}):
            raise UsageError(f"AdapterResource: move '{exposed[0]}' from `profile` to `secrets`.")
        super().__init__(**fields)

    def _settings(self) -> EngineSettings:
        secrets = {key: SecretStr(value) for key, value in self.secrets.items()}
        # The prefix gets the adapter even for a type that has an engine of its own.
        table = {**self.profile, **secrets, "type": f"dbt-{self.type.removeprefix('dbt-')}"}
        try:
            return AdapterSettings.model_validate(AdapterSettings.with_defaults(self.type, table))
        except UnknownType as error:
            raise UsageError(f"AdapterResource: unknown type '{self.type}'. {error}") from None


class RocksetResource(resource_base(RocksetSettings)):
    """The Rockset API at `api_server`. Queries take `:name` parameters, and writes wait until visible."""

    @property
    def client(self) -> "RocksetClient":
        """Workspaces, collections, documents, views, aliases, query lambdas and async queries."""
        return self.engine.client
