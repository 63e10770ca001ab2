"""What a table has besides its rows: columns, layout, descriptions and policy tags."""

from collections.abc import Iterable, Sequence
from typing import Any

from google.cloud import bigquery

from pipelines.engines.bigquery.values import column_type

Resource = dict[str, Any]  # as the API spells it

PARTITIONING, CLUSTERING = "partitioning", "clustering"
_LAYOUT_KEYS = {PARTITIONING: ("timePartitioning", "rangePartitioning"), CLUSTERING: ("clustering",)}
INGESTION_TIME = "_PARTITIONTIME"
PSEUDO_COLUMNS = {INGESTION_TIME: "TIMESTAMP", "_PARTITIONDATE": "DATE"}
_NOTES = ("description", "policyTags", "dataPolicies")


def columns(table: bigquery.Table) -> list[tuple[str, str]]:
    return [(field.name, column_type(field)) for field in table.schema]


def layout(table: bigquery.Table, parts: Iterable[str] = (PARTITIONING, CLUSTERING)) -> Resource:
    """The partitioning and clustering, without the options that can be changed in place."""
    resource = table.to_api_repr()
    found = {key: resource[key] for part in parts for key in _LAYOUT_KEYS[part] if resource.get(key)}
    if by_time := found.get("timePartitioning"):
        found["timePartitioning"] = {key: by_time[key] for key in ("type", "field") if by_time.get(key)}
    return found


def layout_columns(given: Resource) -> set[str]:
    names = (name for part in given.values() for name in part.get("fields") or [part.get("field")])
    return {name.lower() for name in names if name}


def is_by_ingestion_time(table: bigquery.Table) -> bool:
    return bool(table.time_partitioning and not table.time_partitioning.field)


def partition_filter(table: bigquery.Table, prefix: str = "") -> str:
    """A condition that any row meets, and that satisfies `require_partition_filter`."""
    layout = table.time_partitioning or table.range_partitioning
    if not (layout and table.require_partition_filter):
        return "TRUE"
    column = prefix + (f"`{layout.field}`" if layout.field else INGESTION_TIME)
    return f"({column} IS NULL OR {column} IS NOT NULL)"


def fields(table: bigquery.Table) -> list[Resource]:
    return [field.to_api_repr() for field in table.schema]


def has_policy_tags(among: Sequence[Resource]) -> bool:
    return any(
        (field.get("policyTags") or {}).get("names")
        or field.get("dataPolicies")
        or has_policy_tags(field.get("fields", ()))
        for field in among
    )


def has_descriptions(among: Sequence[Resource]) -> bool:
    return any(field.get("description") or has_descriptions(field.get("fields", ())) for field in among)


def with_notes_of(
    new: Sequence[Resource], old: Sequence[Resource], keys: Sequence[str] = _NOTES
) -> list[Resource]:
    """The `new` fields, with the descriptions and policy tags that they lack and their namesakes had."""
    by_name, merged = {field["name"].lower(): field for field in old}, []
    for field in new:
        was = by_name.get(field["name"].lower(), {})
        kept = {key: was[key] for key in keys if was.get(key) and not field.get(key)}
        if field.get("fields"):
            kept["fields"] = with_notes_of(field["fields"], was.get("fields", ()), keys)
        merged.append({**field, **kept})
    return merged
