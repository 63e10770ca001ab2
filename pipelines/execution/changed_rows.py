"""Hands the keys that an incremental wrote to the transfers that copy it, or a view of it."""

from collections.abc import Sequence
from typing import NamedTuple

from pipelines.core.builder import ChangedRows, RunContext
from pipelines.core.errors import EngineError
from pipelines.core.graph import Node, reachable
from pipelines.core.naming import columns_named
from pipelines.core.observation import Observation
from pipelines.sql.tokens import Token

_MOST_KEYS = 10_000
_DBT_STAGING = "__dbt_tmp"
_MERGES = {"INSERT", "DELETE", "MERGE", "UPDATE"}
_OTHER_WRITES = {"TRUNCATE", "ALTER", "COPY"}


def dbt_staging(tokens: Sequence[Token]) -> str | None:
    """The table of an incremental's new rows, as one of dbt's statements writes it."""
    return next((t.text for t in tokens if t.is_name and _DBT_STAGING in t.parts[-1].lower()), None)


class _Key(NamedTuple):
    """The columns of a transfer's key."""

    in_table: Sequence[str]
    in_view: Sequence[str] | None  # if it copies a view of the table
    is_filtered: bool


class StagedKeys:
    """Follows one build in a quick run. If it writes to its table in any other way, nothing is handed on.

    A write that this misses, such as a function's, is copied after the next exact look.
    """

    def __init__(self, run: RunContext, observed: Observation, node: Node) -> None:
        self._engine = run.workspace.engine(node.engine)
        self._table = run.names.relation(node.key)
        self._graph = graph = observed.graph
        self._names = run.names
        self._node = node
        self._values: dict[Node, list[str]] = {}  # for each column of a transfer's key, a list as SQL
        self._staging = ""
        self._keys: dict[Node, _Key] = {}  # of the transfers that can use them
        is_merged = node.incremental and not node.windows and self._engine.capabilities.transactions
        if not (observed.is_quick and node.key in observed.hints and is_merged):
            return
        for source in reachable([node.key], graph.views_of):
            for child in map(graph.nodes.__getitem__, graph.children[source]):
                transfer = run.workspace.config.transfers.get(child.key)
                if transfer and transfer.key and observed.record(child).inputs == observed.inputs(child):
                    key = self._traced(source, transfer.key)
                    if key and self._survives_updates(key.in_table):
                        self._keys[child] = key

    def _survives_updates(self, key: Sequence[str]) -> bool:
        unique_key = self._node.unique_key
        merged_on = {found for name in unique_key for found in columns_named([name], key) or ()}
        return not unique_key or merged_on == set(key)

    def _traced(self, source: str, key: Sequence[str]) -> _Key | None:
        """Follows a key from a transfer's source down to the table, through views that go row by row."""
        engine, relation, nodes = self._engine, self._names.relation, self._graph.nodes
        if source == self._node.key:
            return _Key(key, None, False)
        from pipelines.sql.row_views import origin_of  # sqlglot is slow to import

        try:
            shown, is_filtered = columns_named(key, engine.columns(relation(source))), False
        except EngineError:  # the view is missing or broken
            return None
        while source != self._node.key:
            sql = len(nodes[source].deps) == 1 and engine.view_sql(relation(source))
            if not (sql and (origin := origin_of(sql, engine.capabilities.dialect, key))):
                return None
            [source] = nodes[source].deps
            table = relation(source)
            named = table._replace(schema=origin.schema or table.schema, name=origin.table)
            if not engine.capabilities.same_table(table, named):
                return None
            key, is_filtered = origin.columns, is_filtered or origin.is_filtered
        return _Key(key, shown, is_filtered) if shown else None

    def before_statement(self, tokens: Sequence[Token]) -> None:
        if not self._keys:
            return
        names = {token.parts[-1].lower() for token in tokens if token.is_name}
        words = {token.word for token in tokens}
        if self._table.name.lower() not in names or words.isdisjoint(_MERGES | _OTHER_WRITES):
            return
        staging = dbt_staging(tokens)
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
            columns = columns_named(key.in_table, first[0]) if first else None
            if not first:
                self._values[transfer] = []
            elif columns and (values := self._listed(staging, columns)):
                self._keys[transfer], self._values[transfer] = key._replace(in_table=columns), values

    def _listed(self, staging: str, key: Sequence[str]) -> list[str] | None:
        engine, lists = self._engine, []
        for name in map(engine.quote, key):
            rows = engine.query(
                f"SELECT DISTINCT CAST({name} AS {engine.text_type}) AS v FROM {staging} AS staged "
                f"LIMIT {_MOST_KEYS + 1}"
            )
            if len(rows) > _MOST_KEYS or any(row["v"] is None or "\0" in row["v"] for row in rows):
                return None
            lists.append(", ".join(engine.literal(row["v"]) for row in rows))
        return lists

    def _among(self, key: Sequence[str], values: Sequence[str]) -> str:
        """With several columns it may select more rows than were written, which does no harm."""
        pairs = zip(map(self._engine.quote, key), values, strict=True)
        return " AND ".join(f"{name} IN ({listed})" for name, listed in pairs) if values else "1 = 0"

    def changed_rows(self) -> dict[Node, ChangedRows]:
        """By transfer. Call this once the rows are written, and before the table's checks."""
        found = {}
        for transfer in self._keys.keys() & self._values.keys():
            key, values = self._keys[transfer], self._values[transfer]
            where, in_table = (
                self._among(names, values) for names in (key.in_view or key.in_table, key.in_table)
            )
            sums = self._graph.source_checks[transfer] and self._engine.signals.sums(self._table, in_table)
            may_leave = key.is_filtered and bool(self._node.unique_key)
            found[transfer] = ChangedRows(
                where, self._table, in_table, sums.totals if sums else None, may_leave
            )
        return found
