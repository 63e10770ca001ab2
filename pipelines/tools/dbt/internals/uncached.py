"""An adapter that asks its engine for each relation."""

from typing import Any


class UncachedRelations:
    """A mixin. dbt's cache lists every table first, scans the list at each call, and outlives a rollback."""

    def find_relations(self, database: str, schema: str, identifier: str) -> tuple[str, Any]:
        """A query, with its parameters, for the schema, name and type of the relations that may match."""
        raise NotImplementedError

    def get_relation(self: Any, database: str, schema: str, identifier: str) -> Any:
        sql, parameters = self.find_relations(database, schema, identifier)
        _, cursor = self.connections.add_query(sql, auto_begin=False, bindings=parameters)
        found = [self._listed(database, *row) for row in cursor.fetchall()]
        return next(iter(self._make_match(found, database, schema, identifier)), None)

    def _listed(self: Any, database: str, schema: str, identifier: str, kind: str) -> Any:
        quoted = dict.fromkeys(("database", "schema", "identifier"), True)
        return self.Relation.create(database, schema, identifier, kind, quote_policy=quoted)

    def list_relations(self: Any, database: str | None, schema: str) -> Any:
        return self.list_relations_without_caching(self.Relation.create(database=database, schema=schema))

    def _skip(self, *arguments: Any, **options: Any) -> Any:
        return ""

    set_relations_cache = cache_added = cache_dropped = cache_renamed = _skip
