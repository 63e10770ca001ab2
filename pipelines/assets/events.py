"""A run's results as Dagster events."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from textwrap import dedent
from typing import Any

from dagster import (
    AssetCheckResult,
    AssetCheckSeverity,
    AssetKey,
    AssetMaterialization,
    DataVersion,
    MaterializeResult,
    MetadataValue,
    TableColumnDep,
    TableColumnLineage,
    TableRecord,
)

from pipelines.core.builder import Built
from pipelines.core.config import Config
from pipelines.core.graph import Check, Graph, Node
from pipelines.core.lineage import OTHERS, ColumnId
from pipelines.core.markdown import fenced
from pipelines.core.report import CheckResult
from pipelines.core.secrets import redact
from pipelines.dagster_internals.definitions import AssetCheckEvaluation
from pipelines.dagster_internals.status import DATA_VERSION_TAG
from pipelines.lineage.store import stored_entry
from pipelines.sensors.new_data import COLUMNS, column_schema
from pipelines.sensors.run_requests import asset_key

_LONGEST_CELL = 500


def built_event(
    graph: Graph, node: Node, built: Built, tags: Mapping[str, str], *, selected: bool
) -> MaterializeResult | AssetMaterialization:
    metadata: dict[str, Any] = {**built.metadata, "seconds": round(built.seconds, 3)}
    if "row_count" in metadata:
        metadata["dagster/row_count"] = metadata.pop("row_count")
    if built.columns:
        metadata["dagster/table_name"] = built.table
        metadata[COLUMNS] = column_schema(node, built.columns)
    key = asset_key(graph, node.key)
    if not selected:
        why = "Built again, because a table that it reads was replaced."
        return AssetMaterialization(key, why, metadata, tags={DATA_VERSION_TAG: built.version})
    return MaterializeResult(
        asset_key=key, metadata=metadata, data_version=DataVersion(built.version), tags=tags
    )


def lineage_metadata(config: Config, graph: Graph, node: Node, columns: Collection[str]) -> dict[str, Any]:
    """What has been traced of a table's columns. Nothing is traced here."""
    entry = stored_entry(config, graph, node.key) if node.deps else None
    if not entry:
        return {}

    def dependency(origin: ColumnId, column: str) -> TableColumnDep:
        key = asset_key(graph, origin.key) if origin.key in graph.nodes else AssetKey(origin.key.split("/"))
        return TableColumnDep(key, column if origin.column == OTHERS else origin.column)

    origins, untraced = entry.lineage.origins, entry.lineage.untraced
    folded = {name.lower(): name for name in (*origins, *untraced)}
    traced, gaps = {}, defaultdict(list)
    for column in columns:
        name = column if column in origins else folded.get(column.lower(), OTHERS)
        if name in origins:
            traced[column] = [dependency(origin, column) for origin in origins[name]]
        else:
            gaps[untraced.get(name, "the table has columns that its query did not have when traced")].append(
                column
            )
    said = " ".join(f"{', '.join(names)}: {why}." for why, names in gaps.items())
    return ({"dagster/column_lineage": TableColumnLineage(traced)} if traced else {}) | (
        {"untraced_columns": said} if said else {}
    )


def still_passing_event(graph: Graph, check: Check) -> AssetCheckEvaluation:
    return AssetCheckEvaluation(
        asset_key=asset_key(graph, check.asset),
        check_name=check.name,
        passed=True,
        description="It passed earlier on the same code and fixed inputs, so it was not run again.",
    )


def check_event(graph: Graph, ran: CheckResult, *, selected: bool) -> AssetCheckResult | AssetCheckEvaluation:
    verdict = ran.verdict
    metadata: dict[str, Any] = {**verdict.metadata, "seconds": round(ran.seconds, 3)}
    if verdict.failing_rows is not None:
        metadata["failing_rows"] = verdict.failing_rows
    if verdict.sql.strip():
        metadata["sql"] = MetadataValue.md(fenced(redact(dedent(verdict.sql).strip()), "sql"))
    if verdict.sample:
        metadata["sample"] = _table(verdict.sample)
    summary, _, details = verdict.message.partition("\n")
    if ran.unpublished:
        summary = f"{summary} This build was not published, so readers have the earlier version.".lstrip()
    if details:
        metadata["details"] = MetadataValue.md(fenced(details))
    is_warning = not ran.is_error and (verdict.warning or ran.check.warn_only)
    return (AssetCheckResult if selected else AssetCheckEvaluation)(
        asset_key=asset_key(graph, ran.check.asset),
        check_name=ran.check.name,
        passed=verdict.passed,
        severity=AssetCheckSeverity.WARN if is_warning else AssetCheckSeverity.ERROR,
        description=summary or None,
        metadata=metadata,
    )


def _table(rows: Sequence[Mapping[str, Any]]) -> MetadataValue:
    # As text, since the browser would round large integers and cannot read NaN.
    cells = [
        {name: "NULL" if v is None else str(v)[:_LONGEST_CELL] for name, v in row.items()} for row in rows
    ]
    return MetadataValue.table([TableRecord(row) for row in cells])
