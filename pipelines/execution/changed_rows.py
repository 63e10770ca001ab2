"""Hands the keys that an incremental wrote to the transfers that copy it, so that they need not search."""

from collections.abc import Sequence

from pipelines.core.builder import ChangedRows, RunContext
from pipelines.core.graph import Node
from pipelines.core.naming import columns_named
from pipelines.core.observation import Observation
from pipelines.sql.tokens import Token

_MOST_KEYS = 10_000
_DBT_STAGING = "__dbt_tmp"
_MERGES = {"INSERT", "DELETE", "MERGE", "UPDATE"}
_OTHER_WRITES = {"TRUNCATE", "ALTER", "COPY"}


class StagedKeys:
    """Follows one build in a quick run. If it writes to its table in any other way, nothing is handed on.

    A write that this misses, such as a function's, is copied after the next exact look.
    """

    def __init__(self, run: RunContext, observed: Observation, node: Node) -> None:
        self._engine = run.workspace.engine(node.engine)
        self._table = run.names.relation(node.key)
        self._graph = graph = observed.graph
        self._where: dict[Node, str] = {}
        self._staging = ""
        # The transfers that can use the keys, with their own. An update must leave such a key as it is.
        self._keys: dict[Node, Sequence[str]] = {}
        if observed.is_quick and node.key in observed.hints and node.incremental and not node.windows:
            for child in map(graph.nodes.__getitem__, graph.children[node.key]):
                transfer = run.workspace.config.transfers.get(child.key)
                key = transfer.key if transfer else ()
                is_level = observed.record(child).inputs == observed.inputs(child)
                merged_on = {found for name in node.unique_key for found in columns_named([name], key) or ()}
                if key and is_level and (not node.unique_key or merged_on == set(key)):
                    self._keys[child] = key

    def before_statement(self, tokens: Sequence[Token]) -> None:
        if not self._keys:
            return
        names = {token.parts[-1].lower(): token.text for token in tokens if token.is_name}
        words = {token.word for token in tokens}
        if self._table.name.lower() not in names or words.isdisjoint(_MERGES | _OTHER_WRITES):
            return
        staging = next((text for name, text in names.items() if _DBT_STAGING in name), None)
        deletes_others = {"MERGE", "BY", "SOURCE"} <= words  # as `insert_overwrite` does
        if staging and not deletes_others and tokens[0].word in _MERGES and self._staging in ("", staging):
            self.before_merging(staging)
        else:
            self._keys.clear()

    def before_merging(self, staging: str) -> None:
        if not self._keys or self._staging:
            return
        self._staging, engine = staging, self._engine
        first = engine.query(f"SELECT * FROM {staging} AS staged LIMIT 1")
        for transfer, key in self._keys.items():
            if not first:
                self._where[transfer] = "1 = 0"
            elif (columns := columns_named(key, first[0])) and (where := self._among(staging, columns)):
                self._where[transfer] = where

    def _among(self, staging: str, key: Sequence[str]) -> str | None:
        """With several columns it may select more rows than were written, which does no harm."""
        engine, conditions = self._engine, []
        for name in map(engine.quote, key):
            rows = engine.query(
                f"SELECT DISTINCT CAST({name} AS {engine.text_type}) AS v FROM {staging} AS staged "
                f"LIMIT {_MOST_KEYS + 1}"
            )
            if len(rows) > _MOST_KEYS or any(row["v"] is None or "\0" in row["v"] for row in rows):
                return None
            conditions.append(f"{name} IN ({', '.join(engine.literal(row['v']) for row in rows)})")
        return " AND ".join(conditions)

    def changed_rows(self) -> dict[Node, ChangedRows]:
        """By transfer. Call this once the rows are written, and before the table's checks."""
        found = {}
        for transfer in self._keys.keys() & self._where.keys():
            where = self._where[transfer]
            sums = self._graph.source_checks[transfer] and self._engine.signals.sums(self._table, where)
            found[transfer] = ChangedRows(where, sums.totals if sums else None)
        return found
