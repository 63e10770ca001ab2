"""Change detection from the adapter's last-modified metadata, or else from a checksum."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from pipelines.core.engine import Signals
from pipelines.core.errors import EngineError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Relation
from pipelines.core.windows import Slice, SliceQuery
from pipelines.engines.adapter.columns import columns_of, described, row_hash

if TYPE_CHECKING:
    from pipelines.engines.adapter.engine import AdapterEngine


class AdapterSignals(Signals):
    """Only a plain table's metadata follows its rows. Anything else is scanned."""

    engine: "AdapterEngine"

    def __init__(self, engine: "AdapterEngine") -> None:
        super().__init__(engine)
        self.has_slices = bool(engine.traits.unix_time)

    def unix_time(self, time: str) -> str:
        return self.engine.traits.unix_time.format(time)

    def is_instant(self, kind: str) -> bool:
        return described(self.engine, {"time": kind})[0].family == "instant"

    def microbatch_instant(self, time: str) -> str | None:
        return self.engine.traits.microbatch_instant.format(time) or None

    def row_checksum(self, columns: Mapping[str, str]) -> str:
        return f"CAST({row_hash(self.engine, described(self.engine, columns))} AS DECIMAL(38, 0))"

    def slices(self, source: Relation | str, query: SliceQuery) -> list[Slice]:
        assert isinstance(source, Relation)
        with self.engine.current_view():
            found = columns_of(self.engine, source) if query.columns else ()
            stored = {c.name: c.type for c in found if self.engine.shown(c.name) in query.columns}
            return super().slices(source, query._replace(columns=stored))

    def read(self, relation: Relation, *, subscription: str | None = None) -> str:
        engine = self.engine
        with engine.current_view():
            modified = self._last_modified(relation)
            if not (columns := columns_of(engine, relation)):
                raise EngineError(f"{relation} does not exist, or this login may not read it.")
            shape = fingerprint([column[:2] for column in columns])
            if modified:
                return f"{shape}@{modified}"
            total = f"SUM({self.row_checksum({column.name: column.type for column in columns})})"
            [row] = engine.query(f"SELECT COUNT(*) AS n, {total} AS total FROM {engine.render(relation)}")
        return f"{shape}={row['n']},{int(row['total'] or 0)}"

    def read_for_append(self, relation: Relation) -> str:
        """A table's time also moves with a statement that was rolled back, and with maintenance."""
        return str(self.engine.row_count(relation)) if self._uses_metadata else self.read(relation)

    @property
    def _uses_metadata(self) -> bool:
        is_wanted = (self.engine.settings.signal or self.engine.traits.signal) == "metadata"
        return is_wanted and self.engine.client.has_last_modified

    def _last_modified(self, relation: Relation) -> str | None:
        engine = self.engine
        if not (self._uses_metadata and engine.kind(relation) == "table"):
            return None
        moment = engine.client.last_modified(engine.stored(relation))
        # dbt gives the year 1 for NULL, and a catalog that keeps no such time may give 1970.
        return str(moment.timestamp()) if moment.year > 1970 else None
