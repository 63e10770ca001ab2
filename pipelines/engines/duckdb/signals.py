"""Change detection on DuckDB: a checksum of each table, skipped while the file is unchanged."""

import re
import time
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pipelines.core.engine import Signals, extend_signal
from pipelines.core.errors import EngineError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Relation
from pipelines.core.hints import Hint, Sums, is_large
from pipelines.engines.duckdb.file import SharedFile

if TYPE_CHECKING:
    from pipelines.engines.duckdb.engine import DuckDBEngine

# File times are coarse. If the last write is this recent, the next could get the same time.
_CLOCK_TICK_NS = 12_000_000
# DuckDB hashes some unequal values alike: [] and NULL, 128-bit 0 and -1, a month and 30 days.
_HASHED_AS_TEXT = r"\]$|^(STRUCT|MAP|UNION|U?HUGEINT|UUID|INTERVAL|DECIMAL\((19|[23]\d),)"
# The types whose hash, or text, tells all their values apart.
_HASHED_EXACTLY = (
    r"(BOOLEAN|U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|DECIMAL\([\d, ]*\)|DATE|TIMESTAMP[A-Z_ ]*|UUID|BLOB)"
)
_LAYOUT = """
SELECT sum(hash(s)) AS segments, bool_or(has_updates OR NOT persistent) AS is_pending,
  list_sort(list_distinct(flatten(list(additional_block_ids || [block_id]) FILTER (block_id >= 0))))
    AS blocks,
  (SELECT block_size FROM pragma_database_size() WHERE database_name = current_database()) AS block_size
FROM pragma_storage_info({table}) AS s
"""


class DuckDBSignals(Signals):
    """A signal covers a table's columns, its row count and sums of its rows' hashes."""

    engine: "DuckDBEngine"
    is_extended = knows_outside_writes = has_slices = True

    def __init__(self, engine: "DuckDBEngine", file: SharedFile) -> None:
        super().__init__(engine)
        self._file = file
        self._last: dict[Relation, tuple[int, str]] = {}  # the count of outside writes, and the signal then
        self._large: dict[Relation, tuple[Hashable, str]] = {}  # the file's stamp, and the signal then

    def read(self, relation: Relation, *, subscription: str | None = None) -> str:
        with self.engine.session():
            if (shards := self.engine.shards(relation)) and relation not in shards:
                # Release 0.1.0 had no signal for a wildcard.
                return extend_signal("", fingerprint([(shard.name, self.read(shard)) for shard in shards]))
            stamp = None if self.engine.is_in_transaction else self.stamp()
            then, signal = self._large.get(relation, (None, ""))
            if stamp is None or stamp != then:
                signal = self._checksum(f"SELECT * FROM {self.engine.render(relation)}").signal
                if relation in self._large:  # so it is no view, whose rows can change by themselves
                    self._large[relation] = stamp, signal
            self._last[relation] = self.engine.file_version.outside_writes, signal
            return signal

    def reread(self, relation: Relation) -> str:
        with self.engine.session():
            writes, signal = self._last.get(relation, (None, ""))
            # Writes to attached databases are not counted, and any view may read one.
            is_same = writes == self.engine.file_version.outside_writes and not self.engine.settings.attach
            return signal if is_same else self.read(relation)

    def read_files(self, sql: str, folder: Path) -> str:
        with self.engine.reading_files(sql, folder):
            try:
                return self._checksum(sql).signal
            except EngineError as error:
                if "No files found" not in str(error):
                    raise
                return "missing"  # as with a missing table, its readers report it

    def sums(self, relation: Relation, where: str) -> Sums:
        return self._checksum(f"SELECT * FROM {self.engine.render(relation)} AS t WHERE {where}")

    def unix_time(self, time: str) -> str:
        return f"epoch({time})"

    def row_checksum(self, columns: Mapping[str, str]) -> str:
        kinds = {self.engine.quote(name): kind for name, kind in columns.items()}
        plain = [f"{c}::VARCHAR" if re.search(_HASHED_AS_TEXT, kinds[c]) else c for c in kinds]
        return _hash(
            [*plain, *(_exact(c, kinds[c]) for c in kinds if not re.fullmatch(_HASHED_EXACTLY, kinds[c]))]
        )

    def columns_of(self, source: Relation | str) -> dict[str, str]:
        if isinstance(source, Relation):
            return super().columns_of(source)
        return {row["column_name"]: row["column_type"] for row in self.engine.query(f"DESCRIBE {source}")}

    def _checksum(self, sql: str) -> Sums:
        with self.engine.session() as cursor:
            columns = [(name, kind) for name, kind, *_ in cursor.execute(f"DESCRIBE {sql}").fetchall()]
            kinds = {f"#{place}": kind for place, (_, kind) in enumerate(columns, 1)}
            row = _hash(f"{c}::VARCHAR" if re.search(_HASHED_AS_TEXT, kinds[c]) else c for c in kinds)
            exact = [_exact(c, kinds[c]) for c in kinds if not re.fullmatch(_HASHED_EXACTLY, kinds[c])]
            more = [f"sum({_hash([row, *exact])})"] if exact else []
            # A collation changes what readers' comparisons give, and shows in the hash of any text.
            more += [
                f"hash(coalesce(first({c}) FILTER (false), 'Àa'))" for c in kinds if kinds[c] == "VARCHAR"
            ]
            named = "".join(f", {each} AS more_{place}" for place, each in enumerate(more))
            totals = self.engine.query(f"SELECT count(*), sum({row}){named} FROM ({sql})")[0]
        added = [totals.pop(f"more_{place}") for place in range(len(more))]
        sums, collations = [*totals.values(), *added[: bool(exact)]], added[bool(exact) :]

        def describe(figures: Sequence[int]) -> str:
            named = dict(zip(totals, (figures[0], figures[1] if figures[0] else None), strict=True))
            return extend_signal(fingerprint(columns, [named]), fingerprint(collations))

        return Sums([total or 0 for total in sums], describe)

    def hints(self, cursors: Mapping[Relation, str | None]) -> dict[Relation, Hint]:
        """DuckDB counts a table's rows, and finds a column's highest value, mostly from its metadata."""
        if not cursors:
            return {}
        engine, found = self.engine, {}
        with engine.session():
            for table, cursor in cursors.items():
                if not is_large(rows := engine.row_count(table) or 0):
                    continue
                columns = engine.columns(table)
                top = cursor and cursor.lower() in map(str.lower, columns) and self._highest(table, cursor)
                found[table] = Hint(fingerprint(list(columns.items()), rows, top), rows)
                self._large.setdefault(table, (None, ""))
        return found

    def _highest(self, table: Relation, cursor: str) -> str | None:
        sql = f"SELECT max({self.engine.quote(cursor)})::VARCHAR AS top FROM {self.engine.render(table)}"
        return self.engine.query(sql)[0]["top"]

    def sweep(self, cursors: Mapping[Relation, str | None]) -> dict[Relation, Hint]:
        with self.engine.hold():
            tables = {t: cursors[t] for t, kind in self.engine.kinds(cursors).items() if kind == "table"}
            large = self.hints(tables)
            return {t: large.get(t) or Hint(self.read(t), 0, sees_every_row=True) for t in tables}

    def layout(self, relation: Relation) -> str | None:
        """Blocks are reused, so their checksums count too. None while a change is only in the log."""
        engine = self.engine
        if relation.database or engine.settings.attach:
            return None
        with engine.session():
            if engine.kind(relation) != "table" or engine.shards(relation):
                return None
            found = engine.query(_LAYOUT.format(table=engine.literal(engine.render(relation))))[0]
            if found["is_pending"]:
                return None
            checksums = self._file.checksums(found["blocks"] or (), found["block_size"])
            return fingerprint(found["segments"], checksums.hex(), engine.row_count(relation))

    def stamp(self) -> Hashable | None:
        if (attached := self.engine.settings.attached_files) is None:
            return None
        stats = []
        for file in (self._file.path, self._file.log_path, *attached):
            with suppress(FileNotFoundError):
                stats.append(file.stat())
        if any(abs(time.time_ns() - stat.st_mtime_ns) < _CLOCK_TICK_NS for stat in stats):
            return None
        return tuple((stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in stats)


def _hash(values: Iterable[str]) -> str:
    # Hashing twice, with the column's place, keeps values that swap columns from cancelling out.
    hashed = ", ".join(f"hash(hash({value}, {place}))" for place, value in enumerate(values))
    return f"hash(hash({hashed}))"


def _exact(column: str, kind: str) -> str:
    """What a column's own hash leaves out, which is alike for values that compare equal."""
    if kind in ("FLOAT", "DOUBLE"):
        return f"signbit({column})"
    if re.search(r"UNION\(|VARIANT", kind):  # their text does not say which type a value has
        return f"encode(to_json({column})::VARCHAR || {column}::VARCHAR)"
    return f"encode({column}::VARCHAR)"  # as bytes, so that no collation applies
