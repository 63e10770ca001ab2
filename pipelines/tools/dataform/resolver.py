"""Where a run reads and writes the tables that a project's SQL names."""

from collections.abc import Callable
from functools import lru_cache

from pipelines.core.graph import Relation
from pipelines.core.naming import Names
from pipelines.sql.effects import writes
from pipelines.sql.guard import Guard, Refused
from pipelines.sql.tokens import Token, replace, tokenize
from pipelines.tools.dataform.actions import Action, Actions, relation_of

_BEFORE_A_TABLE = ("DELETE", "EXISTS", "FROM", "INSERT", "INTO", "JOIN", "MERGE", "TABLE", "UPDATE", "USING")


class Resolver:
    """Maps the table names written in a project's SQL to the physical names of one run."""

    def __init__(self, actions: Actions, names: Names) -> None:
        self._actions = actions
        self._names = names
        self._default = names.config.engines[actions.engine].default_database

    def resolve(self, written: Relation) -> Relation:
        key = self._actions.key(written)
        if not self._actions.translated and key not in self._names.graph.nodes:
            return self._normalized(written)
        return self._names.relation(key)

    def rewrite(self, sql: str, render: Callable[[Relation], str]) -> str:
        """`sql` with each asset under the name that it has in this run. Nothing else is touched."""
        names = ((token, self._normalized(table), self.resolve(table)) for token, table in _mentions(sql))
        return replace(sql, ((token, render(new)) for token, old, new in names if new != old))

    def tables_in(self, sql: str) -> list[Relation]:
        """The physical name of each path in `sql` that may be a table."""
        return list(dict.fromkeys(self.resolve(written) for _, written in _mentions(sql)))

    def guard(self, guard: Guard | None, action: Action, script: str) -> None:
        """On a branch, refuses a script that could write outside the branch."""
        try:
            if guard:
                guard.check(self.rewrite(script, lambda table: f"`{table}`"), dialect="bigquery")
        except Refused as error:
            raise Refused(f"{action.file}: {error}") from None

    def _normalized(self, written: Relation) -> Relation:
        return written._replace(database=None) if written.database == self._default else written


@lru_cache(4096)
def _mentions(sql: str) -> tuple[tuple[Token, Relation], ...]:
    """The paths that may name a table."""
    tokens = tokenize(sql)
    aliases = {token.parts[-1].lower() for token in tokens if token.is_name}
    targets = {write.name_start for write in writes(sql)}
    found = []
    for index, token in enumerate(tokens):
        parts = token.parts if token.is_name else []
        is_surely_a_table = token.start in targets or token.text == f"`{'.'.join(parts)}`"
        if len(parts) == 2 and parts[0].lower() in aliases and not is_surely_a_table:
            # If something is called `orders`, then `orders.items` is its column, unless a table is due here.
            before = [earlier.word for earlier in tokens[max(index - 4, 0) : index]] or [""]
            if before[-1] not in _BEFORE_A_TABLE or before[0] == "EXTRACT" or before[-2:-1] == ["DISTINCT"]:
                continue
        if len(parts) in (2, 3) and all(parts):
            found.append((token, relation_of(parts)))
    return tuple(found)
