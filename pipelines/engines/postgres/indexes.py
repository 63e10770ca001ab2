"""Lets a merge find its rows with no scan, which takes an index on its key and statistics."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from pipelines.core.graph import Relation
from pipelines.engines.pgwire.engine import ServerError
from pipelines.engines.postgres.replacing import savepoint

if TYPE_CHECKING:
    from pipelines.engines.postgres.engine import PostgresEngine

_LEAST_BYTES = 1_000_000
# An index serves if it starts with the key's columns, or is unique on some of them.
_HAS = f"""
SELECT EXISTS (
    SELECT FROM pg_index, LATERAL (SELECT ARRAY(
      SELECT attname::text FROM unnest(indkey[0:least(indnkeyatts, cardinality(%(key)s::text[])) - 1]) AS n
      LEFT JOIN pg_attribute ON (attrelid, attnum) = (indrelid, n))) AS leading_columns (names)
    WHERE indrelid = c.oid AND indisvalid AND indpred IS NULL AND names <@ %(key)s::text[]
      AND (indisunique OR names @> %(key)s::text[])) AS has_index,
  EXISTS (SELECT FROM pg_stats WHERE (schemaname, tablename) = (nspname, relname)) AS has_statistics
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE c.oid = to_regclass(%(table)s) AND pg_has_role(relowner, 'USAGE')
  AND (relkind = 'p' OR relkind = 'r' AND pg_relation_size(c.oid) >= {_LEAST_BYTES})
"""


def index_merge_key(engine: "PostgresEngine", relation: Relation, key: Sequence[str]) -> None:
    table = engine.render(relation)
    for found in engine.query(_HAS, {"table": table, "key": list(key)}):
        if not found["has_index"]:
            # The server would choose TABLE_KEY_idx, which a team's own statement may want later.
            name = f"pipelines_key_{uuid.uuid4().hex[:12]}"
            # Some types, and very long values, cannot be indexed.
            with engine.transaction(), suppress(ServerError), savepoint(engine):
                engine.execute(f"CREATE INDEX {name} ON {table} ({', '.join(map(engine.quote, key))})")
        if not found["has_statistics"]:
            engine.execute(f"ANALYZE {table}")
