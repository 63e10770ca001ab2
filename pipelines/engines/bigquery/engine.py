"""Statements and the catalog on BigQuery."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from google.api_core.exceptions import BadRequest, NotFound
from google.cloud import bigquery

from pipelines.core.engine import Engine, Parameters, Row, Stats
from pipelines.core.graph import Relation
from pipelines.engines.bigquery.api import Api
from pipelines.engines.bigquery.builds import Builds
from pipelines.engines.bigquery.catalog import Catalog, is_system_view, is_wildcard
from pipelines.engines.bigquery.jobs import Jobs, job_stats, prefix_for
from pipelines.engines.bigquery.records import BigQueryRecords
from pipelines.engines.bigquery.settings import BigQuerySettings
from pipelines.engines.bigquery.signals import BigQuerySignals
from pipelines.engines.bigquery.values import column_type, parameter, quoted
from pipelines.state.leases import Leases

_LEASE_SECONDS = 240  # it outlasts an outage for which requests are still being retried
# A script is never retried, as its first statements may have committed. A false match is harmless.
_MAYBE_A_SCRIPT = re.compile(r";\s*\S|\bCALL\b|\bEXECUTE\b", re.IGNORECASE)


class BigQueryEngine(Engine[BigQuerySettings]):
    """A schema is a dataset, and a database is a project. A statement is a job, with `@name` parameters."""

    text_type = "STRING"

    def __init__(self, name: str, settings: BigQuerySettings) -> None:
        super().__init__(name, settings)
        self.api = Api(name, settings)
        self.catalog = Catalog(self.api, lambda: self.graph_tables())
        self.jobs = Jobs(self.api)
        self.builds = Builds(self.api, self.catalog, self.jobs)
        self.records = BigQueryRecords(self)
        self.claims = Leases(self, _LEASE_SECONDS)
        self.signals = BigQuerySignals(self)

    # Statements

    def job_options(self) -> dict[str, Any]:
        """The part of a job's configuration that queries and loads share."""
        labels = {"tool": "dagster-sql-pipelines", **self.settings.labels, **self.builds.labels}
        options: dict[str, Any] = {"labels": labels}
        if seconds := self.settings.job_execution_timeout_seconds:
            options["job_timeout_ms"] = seconds * 1000
        if self.settings.reservation:
            options["reservation"] = self.settings.reservation
        return options

    def run_job(
        self,
        sql: str,
        parameters: Parameters = None,
        job_key: str | None = None,
        *,
        repeatable: bool = False,
        **options: Any,
    ) -> bigquery.QueryJob:
        """`options` are those of the client's QueryJobConfig. A `repeatable` script may be retried."""
        config = bigquery.QueryJobConfig(
            query_parameters=[parameter(name, value) for name, value in (parameters or {}).items()],
            **self.job_options(),
            **{"priority": self.settings.priority.upper(), **options},
        )
        if self.settings.maximum_bytes_billed:
            config.maximum_bytes_billed = self.settings.maximum_bytes_billed

        def submit(job_id: str) -> bigquery.QueryJob:
            return self.api.call(self.api.client.query, sql, config, job_id, retry=None, job_retry=None)

        prefix = prefix_for(job_key) if job_key else self.builds.next_prefix()
        return self.jobs.run(submit, prefix=prefix, atomic=repeatable or not _MAYBE_A_SCRIPT.search(sql))

    def query(self, sql: str, parameters: Parameters = None) -> list[Row]:
        job = self.run_job(sql, parameters)
        # The results of CREATE TABLE AS and of DML would be the whole table that was written.
        if job.ddl_operation_performed or job.num_dml_affected_rows is not None:
            return []
        with self.api.errors():
            return [dict(row) for row in self.api.call(job.result, job_retry=None)]

    def execute(self, sql: str, parameters: Parameters = None, *, job_key: str | None = None) -> Stats:
        return job_stats(self.run_job(sql, parameters, job_key))

    def dry_run(self, sql: str) -> bigquery.QueryJob:
        config = bigquery.QueryJobConfig(dry_run=True, use_query_cache=False)
        return self.api.call(self.api.client.query, sql, config, job_retry=None)

    def estimate_bytes(self, sql: str) -> int | None:
        # A query cannot be planned while a table or column that it reads is still to be built.
        with self.api.errors(), suppress(BadRequest, NotFound):
            return self.dry_run(sql).total_bytes_processed
        return None

    def note_build(self, relation: Relation) -> str:
        return self.builds.new_token(relation)

    def settle_build(self, relation: Relation, note: str) -> bool:
        with self.api.errors():
            return self.builds.settle(relation, note)

    def cancel(self) -> None:
        self.jobs.cancel()

    def close(self) -> None:
        self.api.close()

    # SQL text

    def quote(self, identifier: str) -> str:
        return quoted(identifier, "`")

    def literal(self, text: str) -> str:
        return quoted(text, "'")

    def render(self, relation: Relation) -> str:
        # Always name the project: views require it, and jobs may run in another project.
        return super().render(relation._replace(database=relation.database or self.settings.project))

    # Catalog

    def kinds(self, relations: Collection[Relation]) -> dict[Relation, str]:
        with self.api.errors():
            return self.catalog.kinds(relations)

    def columns(self, relation: Relation) -> dict[str, str]:
        with self.api.errors():
            return {field.name: column_type(field) for field in self.catalog.get(relation).schema}

    def schemas(self, database: str | None = None) -> set[str]:
        with self.api.errors():
            # Datasets whose names start with an underscore are listed only on request.
            project = database or self.settings.project
            listed = self.api.call(self.api.client.list_datasets, project, include_all=True)
            return {dataset.dataset_id for dataset in listed}

    def tables(self, schema: str, database: str | None = None) -> dict[str, str]:
        with self.api.errors():
            return self.catalog.tables(schema, database)

    def create_schema(self, schema: str, database: str | None = None) -> None:
        with self.api.errors():
            self.catalog.create_dataset(schema, database)

    def drop_schema(self, schema: str, database: str | None = None) -> None:
        dataset = self.catalog.dataset(schema, database)
        with self.api.errors():
            self.api.call(self.api.client.delete_dataset, dataset, delete_contents=True, not_found_ok=True)

    def drop(self, relation: Relation) -> None:
        with self.api.errors():
            self.catalog.delete(relation)

    def clone(self, source: Relation, copy: Relation) -> None:
        with self.api.errors():
            table = self.catalog.get(source)
            if table.to_api_repr().get("biglakeConfiguration"):  # an Iceberg table cannot be cloned
                super().clone(source, copy)
            else:
                self.drop(copy)
                self.copy(table, copy, operation_type="CLONE", write_disposition="WRITE_EMPTY")

    def copy(self, source: bigquery.Table, destination: Relation, **options: str) -> None:
        """Runs a copy job. `options` are those of the client's CopyJobConfig."""
        config = bigquery.CopyJobConfig(**options, **self.job_options())
        if source.encryption_configuration:
            config.destination_encryption_configuration = source.encryption_configuration
        table = self.catalog.reference(destination)

        def submit(job_id: str) -> bigquery.CopyJob:
            return self.api.call(
                self.api.client.copy_table, source, table, job_id, job_config=config, retry=None
            )

        self.jobs.run(submit, prefix=self.builds.next_prefix(), atomic=True)

    def row_count(self, relation: Relation) -> int | None:
        if is_wildcard(relation) or is_system_view(relation):
            return None
        with self.api.errors():
            table = self.catalog.get(relation)
        # Rows in the streaming buffer are not counted, only estimated.
        return table.num_rows if table.table_type == "TABLE" and not table.streaming_buffer else None
