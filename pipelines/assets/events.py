"""A run's results as Dagster events."""

from collections.abc import Mapping, Sequence
from typing import Any

from dagster import (
    AssetCheckResult,
    AssetCheckSeverity,
    AssetMaterialization,
    DataVersion,
    MaterializeResult,
    MetadataValue,
    TableRecord,
)

from pipelines.assets.specs import column_schema
from pipelines.core.builder import Built
from pipelines.core.graph import Graph, Node
from pipelines.core.markdown import fenced
from pipelines.core.report import CheckResult
from pipelines.core.secrets import redact
from pipelines.dagster_internals.definitions import AssetCheckEvaluation
from pipelines.sensors.run_requests import asset_key

_LONGEST_CELL = 500


def built_event(
    graph: Graph, node: Node, built: Built, *, selected: bool
) -> MaterializeResult | AssetMaterialization:
    metadata: dict[str, Any] = {**built.metadata, "seconds": round(built.seconds, 3)}
    if "row_count" in metadata:
        metadata["dagster/row_count"] = metadata.pop("row_count")
    if built.columns:
        metadata["dagster/table_name"] = built.table
        metadata["dagster/column_schema"] = column_schema(node, built.columns.items())
    key = asset_key(graph, node.key)
    if not selected:
        return AssetMaterialization(key, "Built again, because a table that it reads was replaced.", metadata)
    return MaterializeResult(asset_key=key, metadata=metadata, data_version=DataVersion(built.version))


def check_event(graph: Graph, ran: CheckResult, *, selected: bool) -> AssetCheckResult | AssetCheckEvaluation:
    verdict = ran.verdict
    metadata: dict[str, Any] = {**verdict.metadata, "seconds": round(ran.seconds, 3)}
    if verdict.failing_rows is not None:
        metadata["failing_rows"] = verdict.failing_rows
    if verdict.sample:
        metadata["sample"] = _table(verdict.sample)
    summary, _, details = redact(verdict.message).partition("\n")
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
