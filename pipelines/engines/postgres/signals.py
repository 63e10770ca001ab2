"""Change detection on PostgreSQL, which needs no trigger, cursor or replication slot."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pipelines.core.engine import Row, Signals, extend_signal
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Relation
from pipelines.core.hints import Hint, Sums
from pipelines.engines.pgwire.engine import WireEngine
from pipelines.engines.postgres.hints import look

_MOST_TRANSACTIONS = 10_000  # to look through for someone else's commit
# On a standby the snapshot misses some commits, so the replay position is added.
_SERVER = "concat(extract(epoch FROM pg_postmaster_start_time()), ' ', pg_last_wal_replay_lsn())"
# `parts` has each readable column's type, and all the types within that.
_DESCRIBE = f"""
WITH RECURSIVE readable AS (
  SELECT * FROM pg_attribute WHERE attrelid = %(table)s::regclass AND attnum > 0 AND NOT attisdropped
    AND has_column_privilege(attrelid, attnum, 'SELECT')),
parts (attnum, type, about) AS (
  SELECT attnum, atttypid, attcollation::text COLLATE "C" FROM readable
  UNION SELECT parts.attnum, part.* FROM parts JOIN pg_type t ON t.oid = parts.type, LATERAL (
    SELECT greatest(typelem, typbasetype), '' COLLATE "C" WHERE typelem <> 0 OR typbasetype <> 0
    UNION ALL SELECT rngsubtype, '' FROM pg_range
      WHERE t.typtype IN ('r', 'm') AND t.oid IN (rngtypid, (to_jsonb(pg_range) ->> 'rngmultitypid')::oid)
    UNION ALL SELECT atttypid, concat_ws(' ', a.attnum, attname, atttypmod, attcollation)
      FROM pg_attribute a WHERE attrelid = t.typrelid AND a.attnum > 0 AND NOT attisdropped) part)
SELECT {_SERVER} AS server, pg_current_snapshot()::text AS snapshot,
  pg_current_xact_id_if_assigned() IS NULL AS is_committed,
  c.relkind IN ('r', 'p', 'm') AND NOT c.relrowsecurity AND NOT (c.relhassubclass AND EXISTS (
    SELECT FROM pg_inherits JOIN pg_foreign_table ON ftrelid = inhrelid)) AS is_stored,
  has_table_privilege(c.oid, 'SELECT') AS is_granted,
  ARRAY(SELECT concat_ws(' ', attnum, attname, atttypid, atttypmod) FROM readable ORDER BY attnum) AS columns,
  ARRAY(SELECT attname::text FROM readable ORDER BY attnum) AS names,
  ARRAY(SELECT concat_ws(' ', attnum, type, about) FROM parts ORDER BY attnum, type, about) AS types,
  ARRAY(SELECT attname::text FROM readable WHERE attnum IN (
    SELECT attnum FROM parts JOIN pg_type t ON t.oid = type WHERE typtype = 'e'
      OR typnamespace = 'pg_catalog'::regnamespace AND typname LIKE 'reg%%') ORDER BY attnum) AS labelled
FROM pg_class c WHERE c.oid = %(table)s::regclass
"""
# Whether a transaction that the earlier snapshot did not see has committed, other than our own.
_OTHERS_COMMITTED = f"""
SELECT CASE WHEN {_SERVER} <> %(server)s OR last - first > {_MOST_TRANSACTIONS} THEN true ELSE EXISTS (
  SELECT FROM (
    SELECT generate_series(first, last - 1) UNION ALL SELECT pg_snapshot_xip(before)::text::bigint) ids (id)
  WHERE id %% 4294967296 <> ALL (%(own)s::bigint[]) AND pg_xact_status(id::text::xid8) = 'committed')
  END AS committed
FROM (SELECT %(snapshot)s::pg_snapshot) earlier (before), LATERAL (
  SELECT pg_snapshot_xmax(before)::text::bigint, pg_snapshot_xmax(pg_current_snapshot())::text::bigint
) bounds (first, last)
"""
_INSTANT = re.compile(r"timestamp(\(\d\))? with time zone")
_OWN_IDS = """
SELECT transactionid::text::bigint AS id FROM pg_locks
WHERE pid = pg_backend_pid() AND locktype = 'transactionid' AND pg_current_xact_id_if_assigned() IS NOT NULL
"""
_FILES = """
WITH RECURSIVE parts (part) AS (
  SELECT %(table)s::regclass::oid UNION SELECT inhrelid FROM parts JOIN pg_inherits ON inhparent = part)
SELECT part, pg_relation_filenode(part) AS file FROM parts ORDER BY 1
"""


class Bookmark(NamedTuple):
    """A moment in a table's life. While the first part stays the same, later rows have later versions."""

    table_hash: str
    transaction: int  # the oldest that was still running


class _Reading(NamedTuple):
    """A signal, and where the server was just before it was read."""

    server: str
    snapshot: str
    signal: str
    is_committed: bool  # it was not read by a transaction that also saw writes of its own


class PostgresSignals(Signals):
    """Scans a table's row versions, or a view's values. A table is not scanned again until a commit."""

    engine: WireEngine
    is_extended = knows_outside_writes = has_slices = True

    def __init__(self, engine: WireEngine) -> None:
        super().__init__(engine)
        self._last: dict[Relation, _Reading] = {}
        self._own: deque[int] = deque(maxlen=_MOST_TRANSACTIONS)

    def read(self, relation: Relation, *, subscription: str | None = None) -> str:
        table = self.engine.render(relation)
        with self.engine.session():
            about = self.engine.query(_DESCRIBE, {"table": table})[0]
            now = _Reading(about["server"], about["snapshot"], "", about["is_committed"])
            last = self._last.get(relation)
            # A view may change with no commit at all.
            if last and about["is_stored"] and now.is_committed and last._replace(signal="") == now:
                return last.signal
            signal = self._scan(table, about, "true").signal
        self._last[relation] = now._replace(signal=signal)
        return signal

    def sums(self, relation: Relation, where: str) -> Sums:
        table = self.engine.render(relation)
        return self._scan(table, self.engine.query(_DESCRIBE, {"table": table})[0], where)

    def unix_time(self, time: str) -> str:
        return f"date_part('epoch', {time})"

    def row_checksum(self, columns: Mapping[str, str]) -> str:
        """Of values, and not of row versions, so that a table which is loaded again touches no window."""
        values = (
            self.engine.quote(name) + " AT TIME ZONE 'UTC'" * bool(_INSTANT.fullmatch(kind))
            for name, kind in columns.items()  # a time's text would depend on the session
        )
        return f"hashtextextended(ROW({', '.join(values)})::text, 0)"

    def commits(self) -> str:
        return self.engine.query(f"SELECT concat({_SERVER}, ' ', pg_current_snapshot()) AS at")[0]["at"]

    def hints(self, cursors: Mapping[Relation, str | None]) -> dict[Relation, Hint]:
        return look(self.engine, cursors, sweep=False)

    def sweep(self, cursors: Mapping[Relation, str | None]) -> dict[Relation, Hint]:
        return look(self.engine, cursors, sweep=True)

    def bookmark(self, relation: Relation) -> Bookmark | None:
        """None if the table's rows can change while their versions stay."""
        table = self.engine.render(relation)
        about = self.engine.query(_DESCRIBE, {"table": table})[0]
        if not (about["is_stored"] and about["is_granted"]) or about["labelled"]:
            return None
        files = self.engine.query(_FILES, {"table": table})
        started = about["server"].split()[0]  # a restored server gives out the same transaction ids again
        table_hash = fingerprint(started, about["columns"], about["types"], files)
        return Bookmark(table_hash, int(about["snapshot"].partition(":")[0]))

    def reread(self, relation: Relation) -> str:
        if last := self._last.get(relation):
            since = {"server": last.server, "snapshot": last.snapshot, "own": list(self._own)}
            if not self.engine.query(_OTHERS_COMMITTED, since)[0]["committed"]:
                return last.signal
        return self.read(relation)

    def lock_for_reading(self, relation: Relation) -> None:
        """A query that has waited, as for a loader's TRUNCATE, goes on to read what the loader committed."""
        self.engine.execute(f"SELECT FROM {self.engine.render(relation)} LIMIT 0")

    def note_own_transaction(self) -> None:
        """Call this before a commit, or before a savepoint's release, as each has an id of its own."""
        if self._last:
            self._own.extend(row["id"] for row in self.engine.query(_OWN_IDS))

    def _scan(self, table: str, about: Row, where: str) -> Sums:
        def text_of(names: list[str]) -> str:
            return f"ROW({', '.join(f't.{self.engine.quote(name)}' for name in names)})::text"

        # Each write gives its rows a new xmin, so values need not be read. Column grants do not cover xmin.
        versioned = about["is_stored"] and about["is_granted"]
        row = "t.xmin::text, t.tableoid::bigint" if versioned else f"{text_of(about['names'])}, 0"
        # Renaming an enum's label changes what rows show, and writes none of them.
        labelled = versioned and about["labelled"]
        labels = f"sum(hashtextextended({text_of(labelled)}, 0))" if labelled else "0"
        totals = self.engine.query(
            f"SELECT count(*), sum(hashtextextended({row})), {labels} AS labels FROM {table} t WHERE {where}"
        )[0]

        def describe(figures: Sequence[int]) -> str:
            named = {"count": figures[0], "sum": str(figures[1]) if figures[0] else None}
            return extend_signal(fingerprint(about["columns"], [named]), fingerprint(about["types"]))

        return Sums([int(total or 0) for total in totals.values()], describe)
