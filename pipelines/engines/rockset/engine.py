"""Rockset: a schema is a workspace, and a table is a collection or an alias of one."""

from collections.abc import Callable, Collection, Mapping

from pipelines.core.engine import Engine, Parameters, Row, Signals, Stats
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Relation
from pipelines.core.record_table import RecordTable
from pipelines.engines.rockset import replacing
from pipelines.engines.rockset.api import NotFoundError
from pipelines.engines.rockset.client import RocksetClient
from pipelines.engines.rockset.settings import RocksetSettings
from pipelines.engines.rockset.values import type_name
from pipelines.state.leases import Leases

SYSTEM_FIELDS = ("_id", "_event_time", "_meta")  # Rockset adds them to every document that lacks them
_LEASE_SECONDS = 60
_VIEW_SAMPLE_ROWS = 1000


class RocksetEngine(Engine[RocksetSettings]):
    """Rockset has no DDL, so tables are made through its API. Parameters are written as `:name`."""

    text_type = "string"

    def __init__(self, name: str, settings: RocksetSettings) -> None:
        super().__init__(name, settings)
        self.client = RocksetClient(settings)
        self.records = RocksetRecords(self)
        self.claims = Leases(self, _LEASE_SECONDS)
        self.signals = RocksetSignals(self)

    def query(self, sql: str, parameters: Parameters = None) -> list[Row]:
        return self.client.query(sql, parameters)

    def execute(self, sql: str, parameters: Parameters = None, *, job_key: str | None = None) -> Stats:
        inserted = self.client.run(sql, parameters).inserted
        return {} if inserted is None else {"rows_affected": inserted}

    def insert(self, relation: Relation, select: str, *, repeatable: bool = False) -> int | None:
        """Upserts a query's rows on `_id`. Returns how many, if Rockset says."""
        collection = self.client.collection(relation.schema, relation.name)
        target = self.render(Relation(collection["workspace"], collection["name"]))
        return self.client.run(f"INSERT INTO {target}\n{select}", repeatable=repeatable).inserted

    def replace_table(self, relation: Relation, fill: Callable[[Relation], int | None]) -> int | None:
        """Switches `relation` to the new collection that `fill` writes, at once and only on success."""
        return replacing.replace_table(
            self.client, relation.schema, relation.name, lambda name: fill(relation._replace(name=name))
        )

    def clone(self, source: Relation, copy: Relation) -> None:
        self.replace_table(copy, lambda new: self.insert(new, f"SELECT * FROM {self.render(source)}"))

    def replace_view(self, relation: Relation, sql: str) -> None:
        replacing.replace_view(self.client, relation.schema, relation.name, sql)

    def cancel(self) -> None:
        self.client.api.cancellations += 1

    def close(self) -> None:
        self.client.api.close()

    def today(self) -> str:
        return str(self.query("SELECT CURRENT_DATE() AS today")[0]["today"])

    def tables(self, schema: str, database: str | None = None) -> dict[str, str]:
        return {
            entity["name"]: "view" if kind == "view" else "table"
            for kind in ("collection", "alias", "view")
            for entity in self.client.entities(kind, schema)
            if not replacing.GENERATION.fullmatch(entity["name"])
        }

    def fields(self, relation: Relation, *, every_row: bool = False) -> dict[str, str]:
        """The top-level fields, Rockset's own too. One that holds several types has them all: "float|int"."""
        if self.client.lookup(relation.schema, relation.name)[0] == "view":  # DESCRIBE takes no views
            limit = "" if every_row else f" LIMIT {_VIEW_SAMPLE_ROWS}"
            sample = self.client.run(f"SELECT * FROM {self.render(relation)}{limit}").rows()
            pairs = ((name, type_name(value)) for row in sample for name, value in row.items())
        else:
            collection = self.client.collection(relation.schema, relation.name)
            rows = self.query(
                f"DESCRIBE {self.render(Relation(collection['workspace'], collection['name']))}"
            )
            pairs = ((row["field"][0], row["type"]) for row in rows if len(row["field"]) == 1)
        types: dict[str, set[str]] = {}
        for name, found in pairs:
            types.setdefault(name, set()).add(found)
        return {
            name: "|".join(sorted(found - {"null", "null_type"})) or "null" for name, found in types.items()
        }

    def columns(self, relation: Relation) -> dict[str, str]:
        return {name: kind for name, kind in self.fields(relation).items() if name not in SYSTEM_FIELDS}

    def schemas(self, database: str | None = None) -> set[str]:
        return self.client.workspaces()

    def create_schema(self, schema: str, database: str | None = None) -> None:
        self.client.create_workspace(schema)

    def _dependants_outside(self, schemas: Collection[str]) -> list[str]:
        return [path for path in self.client.views_over(schemas) if path.rsplit(".", 1)[0] not in schemas]

    def drop_schema(self, schema: str, database: str | None = None) -> None:
        self.client.delete_workspace(schema)

    def drop(self, relation: Relation) -> None:
        if kind := self.client.lookup(relation.schema, relation.name)[0]:
            self.client.delete(kind, relation.schema, relation.name)
        replacing.drop_generations(self.client, relation.schema, relation.name)


class RocksetSignals(Signals):
    """Follows the commit offsets of collections, so it runs no query."""

    engine: RocksetEngine

    def read(self, relation: Relation, *, subscription: str | None = None) -> str:
        kind, entity = self.engine.client.lookup(relation.schema, relation.name)
        if kind is None:
            raise NotFoundError(f"Rockset has no collection, alias or view {relation}.")
        if kind != "collection":
            read = sorted(entity.get("entities") or entity.get("collections") or ())
            signals = [self.read(Relation(*path.rsplit(".", 1))) for path in read]
            return fingerprint(entity.get("query_sql"), read, signals)
        stats = entity.get("stats") or {}
        commit = (self.engine.client.commit_state(entity).get("offsets") or {}).get("commit")
        # Retention and bulk loads are not writes to the log that offsets count.
        counters = [
            "purged_doc_count",
            "bulk_bytes_inserted",
            *([] if commit else ["last_updated_ms", "doc_count"]),
        ]
        return fingerprint(
            entity.get("rrn"), entity.get("created_at"), commit, [stats.get(c) for c in counters]
        )


class RocksetRecords(RecordTable):
    """Each record is a document whose `_id` is its name."""

    engine: RocksetEngine
    name_column = "_id"

    def _status(self, table: Relation) -> str | None:
        return (self.engine.client.get("collection", table.schema, table.name) or {}).get("status")

    def _select(self, table: Relation, where: str) -> dict[str, str]:
        if self._status(table) in (None, "INITIALIZED", "CREATED"):
            return {}
        rows = self.engine.query(f"SELECT * FROM {self.engine.render(table)} WHERE {where}")
        return {row["_id"]: row["body"] for row in rows}

    def _write(self, table: Relation, bodies: Mapping[str, str], deleted: list[str]) -> None:
        client = self.engine.client
        if self._status(table) != "READY":
            client.create_collection(table.schema, table.name)
        if documents := [{"_id": name, "body": body} for name, body in bodies.items()]:
            client.add_documents(table.schema, table.name, documents)
        if deleted:
            client.delete_documents(table.schema, table.name, deleted)
