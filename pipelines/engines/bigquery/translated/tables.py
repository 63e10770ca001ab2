"""What dbt-bigquery does to a table through BigQuery's API, done with statements."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipelines.core.errors import PipelinesError
from pipelines.core.graph import Relation
from pipelines.engines.bigquery.translated.warehouse import Warehouse
from pipelines.googlesql.types import Type

_PARTITION_IDS = {"hour": "%Y%m%d%H", "day": "%Y%m%d", "month": "%Y%m", "year": "%Y"}
# How a load job reads a CSV file's text, where that is not as CAST does.
_FROM_CSV = {
    "STRING": "{}",
    "FLOAT": "CAST(NULLIF({}, '') AS FLOAT64)",
    # It also takes seconds since 1970, slashes in the date, and a time with no seconds.
    "TIMESTAMP": "COALESCE(TIMESTAMP_MICROS(CAST(SAFE_CAST({0} AS NUMERIC) * 1000000 AS INT64)), "
    r"CAST(REGEXP_REPLACE(REGEXP_REPLACE(NULLIF({0}, ''), r'^(\d+)/(\d+)/', r'\1-\2-'), "
    r"r'^([\d-]+[ T]\d+:\d+)($|[^:\d])', r'\1:00\2') AS TIMESTAMP))",
    "BYTES": "FROM_BASE64({})",
    "JSON": "PARSE_JSON(NULLIF({}, ''))",
    **dict.fromkeys(
        ("BOOL", "BOOLEAN"),
        "CAST(CASE WHEN LOWER(TRIM({0})) IN ('t', 'y', 'yes', '1') THEN 'true' "
        "WHEN LOWER(TRIM({0})) IN ('f', 'n', 'no', '0') THEN 'false' ELSE NULLIF(TRIM({0}), '') END AS BOOL)",
    ),
}


def quoted(name: str) -> str:
    return "`" + name.replace("\\", "\\\\").replace("`", "\\`") + "`"


def path(table: Relation) -> str:
    return ".".join(quoted(part) for part in (table.database, table.schema, table.name) if part)


def load_csv(
    warehouse: Warehouse, table: Relation, file: str, types: Mapping[str, str], delimiter: str
) -> None:
    """`types` has each of the file's columns, in order."""
    engine, stage = warehouse.engine, table._replace(name=f"{table.name}__dbt_csv")
    staged, places = engine.render(warehouse.locate(stage)), [f"c{n}" for n in range(len(types))]
    as_text = ", ".join(f"{place}: 'VARCHAR'" for place in places)
    values = (
        _FROM_CSV.get(type_.upper(), f"CAST(NULLIF({{}}, '') AS {type_})").format(place)
        + f" AS {quoted(name)}"
        for place, (name, type_) in zip(places, types.items(), strict=True)
    )
    with engine.transaction():
        warehouse.execute(
            f"CREATE TABLE {staged} AS FROM read_csv({engine.literal(file)}, columns = {{{as_text}}}, "
            f"delim = {engine.literal(delimiter)}, header = true, auto_detect = false, quote = '\"', "
            "escape = '\"', allow_quoted_nulls = false)"
        )
        warehouse.run(
            f"CREATE OR REPLACE TABLE {path(table)} AS SELECT {', '.join(values)} FROM {path(stage)}"
        )
        warehouse.execute(f"DROP TABLE {staged}")


def copy(warehouse: Warehouse, sources: Sequence[Relation], table: Relation, *, append: bool) -> None:
    names = ", ".join(map(quoted, warehouse.columns(sources[0]))) or "*"
    rows = " UNION ALL ".join(f"SELECT {names} FROM {path(source)}" for source in sources)
    if append and warehouse.columns(table):
        warehouse.run(f"INSERT INTO {path(table)} ({names}) {rows}")
    else:
        warehouse.run(f"CREATE OR REPLACE TABLE {path(table)} AS {rows}")


def copy_partition(warehouse: Warehouse, source: Relation, table: Relation, partition_by: Any) -> None:
    """Both names end in `$` and the partition's id. `partition_by` is dbt-bigquery's PartitionConfig."""
    name, _, partition = table.name.rpartition("$")
    source, table = source._replace(name=source.name.rpartition("$")[0]), table._replace(name=name)
    if not partition.lstrip("-").isdigit():
        raise PipelinesError(f"Invalid partition {partition!r} of {table}.")
    if partition_by.data_type == "int64":
        within = f"{partition_by.render_wrapped()} = {partition}"
    else:
        pattern = _PARTITION_IDS[partition_by.granularity]
        within = f"FORMAT_TIMESTAMP('{pattern}', CAST({partition_by.field} AS TIMESTAMP)) = '{partition}'"
    names = ", ".join(map(quoted, warehouse.columns(source)))
    with warehouse.engine.transaction():
        warehouse.run(
            f"DELETE FROM {path(table)} WHERE {within};"
            f"INSERT INTO {path(table)} ({names}) SELECT {names} FROM {path(source)} WHERE {within}"
        )


def add_fields(warehouse: Warehouse, source: Relation, table: Relation) -> list[str]:
    """Gives each STRUCT column the fields that it has in `source`, and returns those that changed."""
    engine, old, new = warehouse.engine, warehouse.columns(table), warehouse.columns(source)
    changed = [
        name for name in old if name in new and old[name] != new[name] and old[name].contains("STRUCT")
    ]
    natives = engine.columns(warehouse.locate(source))
    for name in changed:
        if not _extends(new[name], old[name]):
            raise PipelinesError(
                f"The column {name} of {table} cannot change from {old[name]} to {new[name]}, as a STRUCT "
                "can only gain fields. Build it with --full-refresh."
            )
        target = engine.render(warehouse.locate(table))
        warehouse.execute(f"ALTER TABLE {target} ALTER {engine.quote(name)} TYPE {natives[name]}")
        if new[name].contains("ARRAY"):  # storing it again makes a new array empty, where DuckDB has NULL
            warehouse.run(f"UPDATE {path(table)} AS t SET t.{quoted(name)} = t.{quoted(name)} WHERE TRUE")
    return changed


def _extends(new: Type, old: Type) -> bool:
    if new.kind == old.kind == "ARRAY":
        return _extends(new.element, old.element)
    if new.kind == old.kind == "STRUCT":
        fields = dict(zip(new.names, new.members, strict=True))
        return all(
            n in fields and _extends(fields[n], t) for n, t in zip(old.names, old.members, strict=True)
        )
    return new == old


def describe(warehouse: Warehouse, written: Relation, descriptions: Mapping[str, str]) -> None:
    """Stores descriptions as comments, by column, with "" for the table. A nested field can have none."""
    engine, table = warehouse.engine, warehouse.locate(written)
    subjects = {name: f"COLUMN {engine.render(table)}.{engine.quote(name)}" for name in engine.columns(table)}
    subjects[""] = f"{engine.kind(table)} {engine.render(table)}"
    for name in descriptions.keys() & subjects.keys():
        warehouse.execute(f"COMMENT ON {subjects[name]} IS {engine.literal(descriptions[name])}")
