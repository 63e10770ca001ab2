"""Copies a table with its indexes, constraints and defaults. PostgreSQL has no clone that shares storage."""

from pipelines.core.engine import Engine
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Relation

_COLUMNS = """
SELECT attname, attgenerated <> '' AS is_generated, attidentity <> '' AS is_identity,
  pg_get_expr(adbin, adrelid) LIKE 'nextval(%%' AND atttypid IN (20, 21, 23) AS is_serial
FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
WHERE attrelid = %(table)s::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum
"""


def copy_table(engine: Engine, source: Relation, copy: Relation) -> None:
    old, new = engine.render(source), engine.render(copy)
    engine.execute(f"CREATE TABLE {new} (LIKE {old} INCLUDING ALL)")
    columns = engine.query(_COLUMNS, {"table": new})
    listed = ", ".join(engine.quote(column["attname"]) for column in columns if not column["is_generated"])
    engine.execute(f"INSERT INTO {new} ({listed}) OVERRIDING SYSTEM VALUE SELECT {listed} FROM {old}")
    for column in columns:
        name = engine.quote(column["attname"])
        if column["is_serial"]:  # the copied default would draw on the source's sequence
            own = engine.render(copy._replace(name=f"pipelines_serial_{fingerprint(copy, name)}"))
            engine.execute(f"CREATE SEQUENCE {own} OWNED BY {new}.{name}")
            engine.execute(f"ALTER TABLE {new} ALTER {name} SET DEFAULT nextval({engine.literal(own)})")
        if column["is_serial"] or column["is_identity"]:
            sequence = f"pg_get_serial_sequence({engine.literal(new)}, {engine.literal(column['attname'])})"
            engine.query(f"SELECT setval({sequence}, max({name})) FROM {new} WHERE {name} > 0")
