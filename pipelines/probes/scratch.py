"""Where probes work: two schemas on an engine, and a local folder."""

import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa

from pipelines.config.registry import create_engine, engine_spec
from pipelines.core.config import Config, ProjectConfig, TransferConfig
from pipelines.core.engine import Engine
from pipelines.core.errors import Cancelled
from pipelines.core.graph import Relation
from pipelines.core.naming import STATE_SCHEMA, Names, written_schemas
from pipelines.core.report import Report
from pipelines.core.requests import sync_request
from pipelines.core.settings import EngineSettings
from pipelines.execution.executor import Execution
from pipelines.probes import plain_sql
from pipelines.probes.probe import NotApplicable
from pipelines.tools.transfer.bulk import Bulk
from pipelines.workspace import CONFIG_NAME, Workspace

# The schema in the keys of the assets that probes build. Their physical names are in the scratch schema.
KEY_SCHEMA = "pipelines_debug"
Rows: TypeAlias = pa.Table | Mapping[str, Any]


def state_schema_of(schema: str) -> str:
    return f"{schema}_state"


class Scratch:
    """Writes, reads and builds tables in `schema`, in ways that every engine allows."""

    def __init__(self, engine: Engine, schema: str, folder: Path) -> None:
        self.engine = engine
        self.schema = schema
        self.state_schema = state_schema_of(schema)
        self.folder = folder
        self.signals: dict[str, str] = {}  # those that the signal probes have read, by the write before each
        self.cancelled = threading.Event()
        self._execution: Execution | None = None

    @property
    def bulk(self) -> Bulk:
        if bulk := engine_spec(self.engine.settings.type).bulk():
            return bulk(self.engine)
        raise NotApplicable("This type of engine cannot load rows in bulk.")

    def second_client(self) -> closing[Engine]:
        """The engine as another process would see it, with no connection or cache in common."""
        return closing(create_engine(self.engine.name, self.engine.settings))

    # Tables

    def put(self, name: str, rows: Rows, key: Sequence[str] = ()) -> Relation:
        """Makes a table of exactly these rows."""
        relation, table = Relation(self.schema, name), pa.table(rows)
        if not self.engine.capabilities.takes_transfers:
            plain_sql.put(self.engine, relation, table)
            return relation
        self._publish(table, lambda staging: self.bulk.replace(relation, staging, table.schema, key))
        return relation

    def change(self, relation: Relation, rows: Rows, delete_where: str | None = None) -> None:
        """Upserts on `id`, and deletes."""
        table = pa.table(rows)
        if not self.engine.capabilities.takes_transfers:
            where = delete_where or "1 = 0"
            found = self.engine.query(f"SELECT id FROM {self.engine.render(relation)} WHERE {where}")
            ids, old = {*(row["id"] for row in found), *table["id"].to_pylist()}, self.read(relation)
            kept = [row for row in old.to_pylist() if row["id"] not in ids]
            return plain_sql.put(
                self.engine, relation, pa.Table.from_pylist(kept + table.to_pylist(), old.schema)
            )
        gone = delete_where and f"SELECT id FROM {self.engine.render(relation)} WHERE {delete_where}"
        self._publish(table, lambda staging: self.bulk.merge(relation, staging, table.schema, ["id"], gone))

    def _publish(self, rows: pa.Table, publish: Callable[[Relation], None]) -> None:
        staging = Relation(self.schema, f"staging_{uuid.uuid4().hex[:8]}")
        self.bulk.definitions(rows.schema)  # a transfer's first question
        with self.engine.session():
            self.engine.create_schema(self.schema)
            try:
                self.bulk.load(staging, rows.schema, rows.to_batches())
                publish(staging)
            finally:
                self.engine.drop(staging)

    def read(self, relation: Relation) -> pa.Table:
        """Sorted by `id`, and without the columns that the engine adds to every row."""
        bulk = self.bulk
        with self.engine.session():
            schema = pa.schema(field for field in bulk.schema(relation) if field.name not in bulk.own_columns)
            sql = f"SELECT {bulk.listed(schema.names)} FROM {self.engine.render(relation)}"
            return pa.Table.from_batches(list(bulk.read(sql, schema)), schema).sort_by("id")

    def amounts(self, name: str) -> list[tuple[int, int]]:
        """The `id` and `amount` of each row of a table, in order."""
        rows = self.engine.query(f"SELECT id, amount FROM {self.engine.render(Relation(self.schema, name))}")
        return sorted((row["id"], row["amount"]) for row in rows)

    # Runs

    def key(self, name: str) -> str:
        """The key of the asset that a run builds as the table `name`."""
        return f"{self.engine.name}/{KEY_SCHEMA}/{name}"

    def sync(
        self,
        *,
        projects: Mapping[str, ProjectConfig] | None = None,
        transfers: Mapping[str, TransferConfig] | None = None,
        engines: Mapping[str, EngineSettings] | None = None,
    ) -> Report:
        """Does what `pipelines sync` would with these entries, and with this engine besides `engines`."""
        migration = engine_spec(self.engine.settings.type).migration
        config = Config(
            file=self.folder / CONFIG_NAME,
            env=None,
            engines={self.engine.name: self.engine.settings, **(engines or {})},
            projects=projects or {},
            streams={},
            transfers=transfers or {},
            schedules={},
            defer=False,
            production_targets=dict.fromkeys(projects or (), "prod"),
            protected_branches=(),
            database_aliases={},
            migrations={self.engine.name: migration} if migration else {},
            variables={},
            warnings=(),
        )
        with closing(Workspace(config)) as workspace:
            graph = workspace.graph
            schemas = {
                each: self.state_schema if each.schema == STATE_SCHEMA else self.schema
                for each in written_schemas(config, graph)
            }
            execution = Execution(workspace, sync_request(graph), Names(config, graph, schemas))
            with self._cancellable(execution):
                return execution.run()

    @contextmanager
    def _cancellable(self, execution: Execution) -> Iterator[None]:
        self._execution = execution
        try:
            if self.cancelled.is_set():
                raise Cancelled
            yield
        finally:
            self._execution = None

    def cancel(self) -> None:
        """Stops the running statement or run, and refuses further runs. Called from another thread."""
        self.cancelled.set()
        if execution := self._execution:
            execution.cancel()
        self.engine.cancel()
