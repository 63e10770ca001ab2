"""Makes a probe's small tables with plain statements, on an engine that cannot load rows in bulk."""

from typing import Any

import pyarrow as pa

from pipelines.core.engine import Engine
from pipelines.core.graph import Relation
from pipelines.tools.transfer import types

# As DuckDB spells them, for sqlglot to translate.
_TYPES = {
    pa.bool_(): "BOOLEAN",
    pa.int64(): "BIGINT",
    pa.float64(): "DOUBLE",
    pa.binary(): "BLOB",
    pa.date32(): "DATE",
    types.TIMESTAMP: "TIMESTAMP(6)",
    types.TIMESTAMP_TZ: "TIMESTAMPTZ(6)",
}
_FROM_HEX = {"postgres": "DECODE('{}', 'hex')", "snowflake": "TO_BINARY('{}', 'HEX')"}


def put(engine: Engine, table: Relation, rows: pa.Table) -> None:
    """Makes a table of exactly these rows. Views that read it survive, unless its columns change."""
    names = [engine.quote(name) for name in rows.column_names]
    spelt = [_type(engine, field.type) for field in rows.schema]
    selects = (
        ", ".join(
            f"CAST({_literal(engine, value)} AS {type_}) AS {name}"
            for value, type_, name in zip(row.values(), spelt, names, strict=True)
        )
        for row in rows.to_pylist() or [dict.fromkeys(names)]
    )
    union = " UNION ALL ".join(f"SELECT {each}" for each in selects)
    select = union if len(rows) else f"SELECT * FROM ({union}) AS q WHERE 1 = 0"
    if not engine.kind(table):
        engine.create_schema(table.schema)
    elif "delete" in engine.capabilities.sql_writes and list(engine.columns(table)) == rows.column_names:
        engine.execute(f"DELETE FROM {engine.render(table)}")
        engine.execute(f"INSERT INTO {engine.render(table)} {select}")
        return
    else:
        engine.drop(table)
    engine.execute(f"CREATE TABLE {engine.render(table)} AS {select}")


def _type(engine: Engine, kind: pa.DataType) -> str:
    from sqlglot import exp  # it is slow to import

    if pa.types.is_decimal(kind):
        return f"DECIMAL({kind.precision}, {kind.scale})"
    if kind not in _TYPES:
        return engine.text_type
    dialect = engine.capabilities.dialect
    name = _TYPES[kind].removesuffix("(6)" if dialect in ("spark", "databricks") else "")
    return exp.DataType.build(name, dialect="duckdb").sql(dialect)


def _literal(engine: Engine, value: Any) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, bytes):
        return _FROM_HEX.get(engine.capabilities.dialect, "X'{}'").format(value.hex())
    return engine.literal(str(value))
