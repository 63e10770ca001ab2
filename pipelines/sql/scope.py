"""Which of an engine's schemas and tables a branch may write."""

from enum import Enum, auto
from functools import cached_property

from pipelines.core.graph import Relation
from pipelines.core.naming import STATE_SCHEMA, Names, production_name, written_schemas

Place = tuple[str | None, str]  # a database, or None for the default, and a schema


class Leeway(Enum):
    """What may be written besides the branch's own schemas and what `branch_may_write` lists."""

    NONE = auto()
    OUTSIDE_THE_GRAPH = auto()  # any schema of the default database with no model or source in it
    ALL_BUT_MODELS = auto()  # sources too: all but the tables that production builds, and its state
    ANYTHING = auto()  # as in production, where a guard only tells of writes


class Scope:
    """Compares names without regard to case, as branches' schemas are chosen to differ by more."""

    def __init__(self, names: Names, engine: str, leeway: Leeway) -> None:
        self.names = names
        self._engine = engine
        self._leeway = leeway
        config = names.config
        self._default = (config.engines[engine].default_database or "").lower()
        own = [
            production_name(config, engine, Relation(each.schema, "", each.database))._replace(schema=name)
            for each, name in names.schemas.items()
            if each.engine == engine
        ]
        own += [table for key, table in names.redirected.items() if names.graph.nodes[key].engine == engine]
        # A hook may name a schema after the branch's, as in `{{ target.schema }}_audit`.
        self._stems = {f"{name}_".lower(): f"{each.schema}_".lower() for each, name in names.schemas.items()}
        self._own = set(map(self._place, own))
        entries = (entry.lower().split("/") for entry in config.branch_may_write)
        self._listed = {
            tuple(part.replace("%2f", "/") for part in rest)
            for first, *rest in entries
            if first == engine.lower()
        }

    def allows(self, relation: Relation) -> bool:
        """A relation without a name stands for its whole schema."""
        return self.is_own(relation) or self.is_listed(relation) or self._is_in_leeway(relation)

    def is_own(self, relation: Relation) -> bool:
        return self._place(relation) in self._own

    def is_listed(self, relation: Relation) -> bool:
        if self._leeway is Leeway.ANYTHING:
            return True
        name = relation.name.lower()
        return any({path, (*path, name)} & self._listed for path in self._paths(relation))

    def holds_a_listed_table(self, schema: Relation) -> bool:
        return any(entry[:-1] in self._paths(schema) for entry in self._listed)

    def is_production(self, relation: Relation) -> bool:
        """Whether production builds in its schema."""
        return self._place(relation) in self._built_schemas

    def key_of(self, relation: Relation) -> str:
        """The entry of `branch_may_write` that would allow it."""
        database = relation.database if self._place(relation)[0] else None
        return "/".join(
            filter(None, (self._engine, database, self._in_production(relation.schema), relation.name))
        )

    def _is_in_leeway(self, relation: Relation) -> bool:
        place, name = self._place(relation), relation.name.lower()
        if self._leeway is Leeway.OUTSIDE_THE_GRAPH:
            is_attached = place[0] is not None  # it may be a server's
            return not (
                is_attached or place in self._built_schemas or any(place == p for p, _ in self._tables)
            )
        if self._leeway is Leeway.ALL_BUT_MODELS:
            if not name or place == (None, STATE_SCHEMA):
                return place not in self._built_schemas
            return not self._tables.get((place, name))
        return False

    def _place(self, relation: Relation) -> Place:
        database = (relation.database or self._default).lower()
        return None if database == self._default else database, relation.schema.lower()

    def _paths(self, relation: Relation) -> list[tuple[str, ...]]:
        database, written = self._place(relation)
        prefixes: list[tuple[str, ...]] = [(database,)] if database else [(), (self._default,)]
        return [
            (*prefix, schema) for prefix in prefixes for schema in (written, self._in_production(written))
        ]

    def _in_production(self, schema: str) -> str:
        """The name that a hook would give this schema in production."""
        stem = next((stem for stem in self._stems if schema.lower().startswith(stem)), None)
        return self._stems[stem] + schema[len(stem) :] if stem else schema

    @cached_property
    def _built_schemas(self) -> set[Place]:
        config, engine = self.names.config, self._engine
        written = (each for each in written_schemas(config, self.names.graph) if each.engine == engine)
        return {
            self._place(production_name(config, engine, Relation(s.schema, "", s.database))) for s in written
        }

    @cached_property
    def _tables(self) -> dict[tuple[Place, str], bool]:
        """Production's name for each of the graph's tables, with whether it builds that table."""
        nodes = (node for node in self.names.graph.nodes.values() if node.engine == self._engine)
        named = ((self.names.production(node.key), node) for node in nodes)
        return {(self._place(table), table.name.lower()): not node.external for table, node in named}
