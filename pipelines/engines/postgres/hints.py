"""Quick looks on PostgreSQL: a table's files and statistics, and the top of its cursor's index."""

import re
from collections.abc import Mapping

from pipelines.core import hints
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Relation
from pipelines.core.hints import Hint
from pipelines.engines.pgwire.engine import WireEngine

BYTES_PER_ROW = 128  # a scan's cost follows a table's size, which is always known, unlike its row count
_SCANNED_BYTES = 256 * 1024
_MOST_TIES = 100
# query_to_xml runs a query that is given as text, so that one statement can look into every table.
_TOP_OF_CURSOR = f"""
SELECT max(c::text) AS top, count(*) AS ties FROM (SELECT %%2$I AS c FROM %%1$s WHERE %%2$I = (
  SELECT %%2$I FROM %%1$s WHERE %%2$I IS NOT NULL ORDER BY 1 DESC LIMIT 1) LIMIT {_MOST_TIES}) highest
"""
_EVERY_ROW = "SELECT count(*), sum(hashtextextended(xmin::text, 0)) FROM %%s"
_LOOK = f"""
WITH RECURSIVE asked AS (
  SELECT place, to_regclass(name) AS root, cursor_name
  FROM unnest(%(tables)s::text[], %(cursors)s::name[]) WITH ORDINALITY AS asked (name, cursor_name, place)),
parts AS (
  SELECT place, root::oid AS part FROM asked
  UNION SELECT place, inhrelid FROM parts JOIN pg_inherits ON inhparent = part),
stored AS (
  SELECT place, sum(pg_relation_size(part))::bigint AS bytes, sum(relfilenode::bigint) AS files,
    sum(pg_stat_get_tuples_inserted(part) + pg_stat_get_tuples_updated(part)
      + pg_stat_get_tuples_deleted(part))::text AS writes
  FROM parts JOIN pg_class ON oid = part
  GROUP BY place HAVING bool_and(relkind IN ('r', 'p', 'm') AND NOT relrowsecurity))
SELECT place, bytes, files, writes,
  (SELECT string_agg(concat_ws(' ', attnum, attname, atttypid, atttypmod), ',' ORDER BY attnum)
    FROM pg_attribute WHERE attrelid = root AND attnum > 0) AS columns,
  CASE WHEN bytes < %(scanned)s AND has_table_privilege(root, 'SELECT')
    THEN query_to_xml(format('{_EVERY_ROW}', root), false, true, '')::text END AS every_row,
  CASE WHEN bytes >= %(scanned)s AND EXISTS (
      SELECT FROM pg_index JOIN pg_class i ON i.oid = indexrelid JOIN pg_am ON pg_am.oid = i.relam
        JOIN pg_attribute ON (attrelid, attnum) = (indrelid, indkey[0])
      WHERE indrelid = root AND attname = cursor_name AND amname = 'btree' AND indisvalid AND indpred IS NULL
        AND indoption[0] IN (0, 3) AND has_column_privilege(attrelid, attnum, 'SELECT'))
    THEN query_to_xml(format('{_TOP_OF_CURSOR}', root, cursor_name), false, true, '')::text END AS top
FROM asked JOIN stored USING (place) WHERE bytes >= %(least)s
"""
# One stream that a loader has locked must not keep a sweep from the others for long.
_IMPATIENT = "SET LOCAL lock_timeout = 200; "


def look(engine: WireEngine, cursors: Mapping[Relation, str | None], *, sweep: bool) -> dict[Relation, Hint]:
    """Without `sweep`, only large tables are looked at."""
    tables, large = list(cursors), hints.LARGE_ROWS * BYTES_PER_ROW
    parameters = {
        "tables": list(map(engine.render, tables)),
        "cursors": list(cursors.values()),
        "least": 0 if sweep else large,
        "scanned": min(_SCANNED_BYTES, large),
    }
    found = {}
    for row in engine.query(_IMPATIENT * sweep + _LOOK, parameters) if tables else ():
        # Statistics come up to 10 s late, so they would report again what the cursor has shown. They are
        # used if there is no cursor, or if so many rows share its highest value that more would not show.
        ties = re.search(r"<ties>(\d+)", row["top"] or "")
        rows = row["every_row"] or (row["top"], None if ties and int(ties[1]) < _MOST_TIES else row["writes"])
        found[tables[row["place"] - 1]] = Hint(
            fingerprint(row["files"], row["columns"], rows),
            row["bytes"] // BYTES_PER_ROW,
            "" if row["every_row"] else row["writes"],
            sees_every_row=bool(row["every_row"]),
        )
    return found
