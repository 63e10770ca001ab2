"""Change detection on RisingWave: a checksum, skipped while a stream's subscription reports nothing.

A quick look at a large table reads the storage's statistics.
"""

from collections.abc import Collection, Mapping
from functools import partial

from psycopg2.extensions import connection as Link

from pipelines.core.engine import Row, Signals
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Relation, reachable
from pipelines.core.hints import Hint, is_large
from pipelines.engines.pgwire.engine import WireEngine
from pipelines.engines.risingwave.catalog import RELATIONS, Catalog
from pipelines.engines.risingwave.rows import as_number, digest
from pipelines.engines.risingwave.subscriptions import Subscriptions

# Each write adds to these figures at the next checkpoint, as a delete is stored too. Compaction lowers them.
_STATISTICS = f"""
SELECT s.name AS schema_name, r.name, r.id, r.relation_type,
  t.total_key_count, t.total_key_size, t.total_value_size
FROM {RELATIONS} LEFT JOIN rw_catalog.rw_table_stats t ON t.id = r.id
WHERE s.name IN %(schemas)s AND r.name IN %(names)s
"""


class RisingWaveSignals(Signals):
    """A signal covers a table's columns, its row count and a sum of its rows' digests."""

    engine: WireEngine
    has_slices = True

    def __init__(self, engine: WireEngine) -> None:
        super().__init__(engine)
        self.subscriptions = Subscriptions(engine)

    def read(self, relation: Relation, *, subscription: str | None = None) -> str:
        with self.engine.session() as link:
            columns = self.engine.columns(relation)
            listed = self.engine.query(
                f"SELECT r.id, r.relation_type FROM {RELATIONS} "
                "WHERE s.name = %(schema)s AND r.name = %(name)s",
                relation._asdict(),
            )
            if [row["relation_type"] for row in listed] == ["source"]:
                return fingerprint(
                    list(columns.items()), [self.read(view) for view in self._fed_by(relation)]
                )
            checksum = partial(self._checksum, relation, columns)
            # A cursor reports neither a new column nor another table taking this name.
            shape = (subscription, frozenset(row["id"] for row in listed), *columns.items())
            watched = subscription and self.subscriptions.signal(relation, subscription, shape, checksum)
            return watched or checksum(link)

    def unix_time(self, time: str) -> str:
        return f"extract(epoch FROM {time})"

    def row_checksum(self, columns: Mapping[str, str]) -> str:
        return as_number(digest(self.engine, columns))

    def hints(self, cursors: Mapping[Relation, str | None]) -> dict[Relation, Hint]:
        found = {}
        for table, own in self._statistics(cursors).items():
            parts = (
                self._statistics(self._fed_by(table)).values() if own["relation_type"] == "source" else [own]
            )
            counts = [part["total_key_count"] for part in parts if part["total_key_count"] is not None]
            if counts and is_large(sum(counts)):
                token = fingerprint(list(self.engine.columns(table).items()), list(parts))
                found[table] = Hint(token, sum(counts), activity=token)
        return found

    def _statistics(self, tables: Collection[Relation]) -> dict[Relation, Row]:
        if not tables:
            return {}
        names = {"schemas": tuple({t.schema for t in tables}), "names": tuple({t.name for t in tables})}
        # A table's connector is listed too, as a source of the same name.
        rows = sorted(self.engine.query(_STATISTICS, names), key=lambda row: row["relation_type"] != "source")
        listed = {(row["schema_name"], row["name"]): row for row in rows}
        return {table: listed[table[:2]] for table in tables if table[:2] in listed}

    def _checksum(self, relation: Relation, columns: Mapping[str, str], link: Link) -> str:
        digests = f"SELECT {digest(self.engine, columns)} AS d FROM {self.engine.render(relation)}"
        totals = self.engine.fetch(
            link, f"SELECT count(*), sum({as_number('d')}) FROM ({digests}) AS digests"
        )
        return fingerprint(list(columns.items()), totals)

    def _fed_by(self, source: Relation) -> list[Relation]:
        """A source stores nothing. Its rows show in the first materialized views that they reach."""
        catalog = Catalog(self.engine)
        items = {item.id: item for item in catalog.all()}

        def onward(item_id: int) -> list[int]:
            passes_on = item_id in items and items[item_id].kind in ("source", "view")
            return [reader.id for reader in catalog.readers(items[item_id])] if passes_on else []

        start = catalog.get(source)
        reached = reachable([start.id] if start else [], onward)
        return sorted(
            item.relation
            for item in items.values()
            if item.id in reached and item.kind == "materialized_view" and item.relation
        )
