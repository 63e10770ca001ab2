"""BigQuery, through Google's client. Whatever the free metadata API can tell starts no job."""

from collections.abc import Mapping

from pipelines.core.errors import UsageError
from pipelines.core.settings import EngineSettings
from pipelines.core.spec import EngineSpec
from pipelines.engines.bigquery.settings import BigQuerySettings


class BigQuerySpec(EngineSpec):
    """Registers the type `bigquery`."""

    settings = BigQuerySettings

    def engine(self) -> type:
        from pipelines.engines.bigquery.engine import BigQueryEngine

        return BigQueryEngine

    def bulk(self) -> type:
        from pipelines.engines.bigquery.bulk import BigQueryBulk

        return BigQueryBulk

    def dbt(self) -> type:
        from pipelines.engines.bigquery.dbt import BigQueryDbt

        return BigQueryDbt

    def dbt_stand_in(self, engine: EngineSettings, production: Mapping[str, str]) -> EngineSettings | None:
        if engine.capabilities.dialect != "duckdb":
            return None
        # A file's name need not be a valid project id, so this is not validated.
        return BigQuerySettings.model_construct(
            project=production.get("database") or str(engine.default_database),
            location=production.get("location"),
            api_endpoint="http://127.0.0.1",  # so that no search for credentials starts
            threads=engine.threads,
        )

    def translated_dbt(self) -> type:
        try:
            from pipelines.engines.bigquery.translated.backend import TranslatedDbt
        except ModuleNotFoundError as error:
            raise UsageError(
                f"A dbt project in BigQuery's SQL needs the package dbt-bigquery, even on DuckDB ({error}). "
                "Install dagster-sql-pipelines with its [bigquery] extra. If the project is written for "
                'DuckDB too, set dialect = "duckdb" on it in pipelines.toml.'
            ) from None
        return TranslatedDbt

    def dataform(self) -> type:
        from pipelines.engines.bigquery.dataform import BigQueryBackend

        return BigQueryBackend
