"""Change detection on RisingWave: a checksum, skipped while a stream's subscription reports nothing."""

from collections.abc import Mapping
from functools import partial

from psycopg2.extensions import connection as Link

from pipelines.core.engine import Signals
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Relation, reachable
from pipelines.engines.pgwire.engine import WireEngine
from pipelines.engines.risingwave.catalog import RELATIONS, Catalog
from pipelines.engines.risingwave.rows import as_number, digest
from pipelines.engines.risingwave.subscriptions import Subscriptions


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
