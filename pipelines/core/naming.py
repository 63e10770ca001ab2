"""Physical names, shared by dbt, SQLX, transfers and state."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pipelines.core.config import Config
from pipelines.core.graph import Graph, Relation, split_key

STATE_SCHEMA = "pipelines_state"  # build state, staging tables and other bookkeeping


class SchemaId(NamedTuple):
    """A schema as keys spell it."""

    engine: str
    schema: str
    database: str | None = None


@dataclass(frozen=True)
class Names:
    """Gives each asset its physical name: production's, or the branch's."""

    config: Config
    graph: Graph
    # The schemas that stand in for production's. Empty where names are plain.
    schemas: Mapping[SchemaId, str] = field(default_factory=dict)
    # The assets that this run reads from production and never builds, and the checks that it leaves there.
    deferred: frozenset[str] = frozenset()
    # The incrementals and snapshots that start from a copy of production's table.
    cloned: frozenset[str] = frozenset()
    # Assets that are built somewhere else for once, as `diff --rebuild` does.
    redirected: Mapping[str, Relation] = field(default_factory=dict)

    def relation(self, key: str) -> Relation:
        """Where `key` is read and written. Sources, and tables outside the graph, keep their names."""
        if key in self.redirected:
            return self.redirected[key]
        plain = self.production(key)
        node = self.graph.nodes.get(key)
        if node is None or node.external or node.keeps_name or key in self.deferred or not self.schemas:
            return plain
        schema = SchemaId(node.engine, node.relation.schema, node.relation.database)
        return plain._replace(schema=self.schemas[schema])

    def production(self, key: str) -> Relation:
        node = self.graph.nodes.get(key)
        engine, relation = (node.engine, node.relation) if node else split_key(key)
        if node and node.unquoted and self.config.engines[engine].capabilities.folds_unquoted_names:
            folded = {part: fold_case(getattr(relation, part)) for part in node.unquoted}
            relation = relation._replace(**folded)
        return production_name(self.config, engine, relation)

    def schema(self, engine: str, schema: str) -> str:
        """The physical name of one of `written_schemas`, in the engine's default database."""
        return self.schemas[SchemaId(engine, schema)] if self.schemas else schema

    def has_same_tables(self, other: "Names | None") -> bool:
        """Whether `other` is for the same branch, and defers the same assets."""
        return other is not None and (self.schemas, self.deferred) == (other.schemas, other.deferred)

    def state_schema(self, engine: str) -> str:
        return self.schema(engine, STATE_SCHEMA)


def fold_case(name: str) -> str:
    """A name in lower case, as engines make it: they fold only ASCII letters."""
    return name.encode().lower().decode()


def production_name(config: Config, engine: str, relation: Relation) -> Relation:
    """An engine with one database holds another database's tables in a schema named after both."""
    settings = config.engines[engine]
    if relation.database and not (settings.capabilities.databases or settings.is_attached(relation.database)):
        return Relation(f"{relation.database}__{relation.schema}", relation.name)
    return relation


def stored_name(config: Config, engine: str, written: Relation) -> Relation:
    """Like `production_name`, for a name that may spell out the engine's default database."""
    database = config.key_database(engine, written.database)
    return production_name(config, engine, written._replace(database=database))


def written_schemas(config: Config, graph: Graph) -> set[SchemaId]:
    """Every schema that a run may write to. A branch needs a name for each."""
    built = [node for node in graph.nodes.values() if not (node.external or node.keeps_name)]
    return {
        *(SchemaId(node.engine, node.relation.schema, node.relation.database) for node in built),
        *(SchemaId(engine, STATE_SCHEMA) for engine in config.engines),
        *(
            SchemaId(node.engine, config.projects[node.project].target_schema)
            for node in built
            if node.tool == "dbt" and node.project
        ),
    }


def columns_named(names: Iterable[str], columns: Collection[str]) -> list[str] | None:
    """The columns that a user's names stand for, or None if one is an expression or is missing."""
    folded = {column.lower(): column for column in columns}
    bare = [name.strip().strip('"`') for name in names]
    found = [name if name in columns else folded.get(name.lower(), "") for name in bare]
    return found if all(found) else None
