"""Change detection from table metadata, so that watching a table costs nothing. Only windows may scan."""

import functools
import logging
import re
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from google.api_core.exceptions import BadRequest, Forbidden
from google.cloud import bigquery

from pipelines.core.engine import Signals
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Relation
from pipelines.core.windows import Listed, Slice, SliceQuery
from pipelines.engines.bigquery import table_facts
from pipelines.engines.bigquery.api import describe
from pipelines.engines.bigquery.catalog import is_system_view, is_wildcard

if TYPE_CHECKING:
    from pipelines.engines.bigquery.engine import BigQueryEngine

logger = logging.getLogger(__name__)

# Rows in the streaming buffer can be queried at once, but reach the other fields only when it is flushed.
_CHANGING_FIELDS = ("creationTime", "lastModifiedTime", "numRows", "streamingBuffer")
_REFUSED_SCAN = re.compile("Access Denied|without a filter over column")
_MOST_REFERENCED_TABLES = 50  # a dry run's list is cut off at this length


class _Reads(NamedTuple):
    """What a view's SQL depends on."""

    tables: tuple[Relation, ...]
    needs_dry_run: bool = False  # it calls routines, which may read more, or it cannot be parsed
    has_clock: bool = False


class BigQuerySignals(Signals):
    """A view's signal covers the metadata of every table that it reads, at any depth."""

    engine: "BigQueryEngine"
    has_slices = True

    def __init__(self, engine: "BigQueryEngine") -> None:
        super().__init__(engine)
        self._catalog = engine.catalog
        self._parse_view = functools.lru_cache(maxsize=1024)(_parse_view)
        self._warned: set[Relation] = set()

    def read(self, relation: Relation, *, subscription: str | None = None) -> str:
        relation = relation._replace(database=relation.database or self.engine.settings.project)
        states: dict[Relation, Any] = {}
        with self.engine.api.errors():
            if is_wildcard(relation) or is_system_view(relation):
                self._visit(relation, states)
            else:
                states[relation] = self._state(self._catalog.get(relation), states)
        return fingerprint(sorted((str(name), fingerprint(state)) for name, state in states.items()))

    def unix_time(self, time: str) -> str:
        return f"UNIX_SECONDS(CAST({time} AS TIMESTAMP))"

    def is_instant(self, kind: str) -> bool:
        return kind == "timestamp" or super().is_instant(kind)

    def row_checksum(self, columns: Mapping[str, str]) -> str:
        names = (name for name in sorted(columns) if name not in table_facts.PSEUDO_COLUMNS)
        values = ", ".join(f"t.{self.engine.quote(name)} AS c{at}" for at, name in enumerate(names))
        return f"CAST(FARM_FINGERPRINT(TO_JSON_STRING(STRUCT({values}))) AS NUMERIC)"  # INT64 sums overflow

    def _table(self, source: Relation | str) -> bigquery.Table | None:
        with self.engine.api.errors():
            return (
                self._catalog.get(source)
                if isinstance(source, Relation) and not is_system_view(source)
                else None
            )

    def columns_of(self, source: Relation | str) -> dict[str, str]:
        if not (table := self._table(source)):
            return {}
        pseudo = table_facts.PSEUDO_COLUMNS if table_facts.is_by_ingestion_time(table) else {}
        return dict(table_facts.columns(table)) | pseudo

    def can_slice(self, source: Relation | str, time: str, columns: Mapping[str, str]) -> bool:
        """A view may hide the column that its table must be filtered by, and a column may be closed to us."""
        table = self._table(source)
        assert table and isinstance(source, Relation)
        if table.table_type == "TABLE":
            field = table.time_partitioning and table.time_partitioning.field
            if time == self.engine.quote(field or "") or not table_facts.has_policy_tags(
                table_facts.fields(table)
            ):
                return True
        rows, where = self.engine.render(source), f"{time} IS NULL AND {table_facts.partition_filter(table)}"
        with self.engine.api.errors():
            try:
                self.engine.dry_run(f"SELECT {self.row_checksum(columns)} FROM {rows} AS t WHERE {where}")
            except (BadRequest, Forbidden) as error:
                if not _REFUSED_SCAN.search(why := describe(error)):
                    raise
                logger.warning(f"{source} cannot be scanned, so its late rows wait for a backfill: {why}")
                return False
        return True

    def listed_slices(self, relation: Relation, query: SliceQuery) -> Listed | None:
        from pipelines.engines.bigquery.slices import listed_slices  # it imports the engine, and sqlglot

        return listed_slices(self.engine, relation, query)

    def slices(self, source: Relation | str, query: SliceQuery) -> list[Slice]:
        table = self._table(source)
        required = table_facts.partition_filter(table) if table else "TRUE"
        return super().slices(source, query._replace(where=f"{query.where} AND {required}"))

    def _visit(self, relation: Relation, states: dict[Relation, Any]) -> None:
        if relation in states:
            return
        states[relation] = None
        try:
            if is_system_view(relation):
                states[relation] = self._current_period(relation, "is a system view")
            elif is_wildcard(relation):
                shards = self._catalog.find_all(self._catalog.shards(relation))
                states[relation] = [(t.table_id, self._state(t, states)) for t in shards if t]
            elif table := self._catalog.find(relation):
                states[relation] = self._state(table, states)
        except Forbidden:  # as behind an authorized view
            states[relation] = self._current_period(relation, "does not let us read its metadata")

    def _state(self, table: bigquery.Table, states: dict[Relation, Any]) -> list[Any]:
        relation = Relation(table.dataset_id, table.table_id, table.project)
        resource = table.to_api_repr()
        columns = [(field.name, field.field_type, field.mode) for field in table.schema]
        if table.table_type == "EXTERNAL":
            return [
                columns,
                resource.get("lastModifiedTime"),
                self._current_period(relation, "is an external table"),
            ]
        if table.table_type not in ("VIEW", "MATERIALIZED_VIEW"):
            return [columns, *(resource.get(name) for name in _CHANGING_FIELDS)]
        # A materialized view answers from its tables' newest rows, unless it is allowed to lag.
        sql = table.view_query or table.mview_query or ""
        state = [columns, sql, table.mview_last_refresh_time if resource.get("maxStaleness") else None]
        reads = self._parse_view(sql, table.project)
        if reads.has_clock:
            state.append(self._current_period(relation, "reads the clock"))
        planned = self._dry_run_tables(relation) if reads.needs_dry_run or table.view_use_legacy_sql else []
        if planned is None:
            state.append(self._current_period(relation, "does not show which tables it reads"))
        for source in (*reads.tables, *(planned or ())):
            self._visit(source, states)
        return state

    def _dry_run_tables(self, view: Relation) -> list[Relation] | None:
        try:
            tables = self.engine.dry_run(f"SELECT * FROM {self.engine.render(view)}").referenced_tables
        except (BadRequest, Forbidden):
            return None
        relations = [Relation(table.dataset_id, table.table_id, table.project) for table in tables]
        return relations if len(relations) < _MOST_REFERENCED_TABLES else None

    def _current_period(self, relation: Relation, why: str) -> int:
        """For a table whose changes only a billed scan could show: a number that changes once a period."""
        period = self.engine.settings.external_refresh_seconds
        if relation not in self._warned:
            self._warned.add(relation)
            logger.warning(
                f"{relation} {why}, so it counts as changed every {period} seconds. "
                "The engine's external_refresh_seconds sets this."
            )
        return int(time.time() // period)


def _parse_view(sql: str, project: str) -> _Reads:
    import sqlglot
    from sqlglot import exp

    try:
        tree = sqlglot.parse_one(sql, dialect="bigquery")
    except sqlglot.errors.SqlglotError:
        return _Reads((), needs_dry_run=True)
    # A view must give each table's dataset, so a bare name is a WITH clause.
    tables = [table for table in tree.find_all(exp.Table) if table.db and table.name]
    clock = tree.find(exp.CurrentDate, exp.CurrentDatetime, exp.CurrentTime, exp.CurrentTimestamp)
    return _Reads(
        tables=tuple(Relation(table.db, table.name, table.catalog or project) for table in tables),
        needs_dry_run=tree.find(exp.Anonymous) is not None,
        has_clock=clock is not None,
    )
