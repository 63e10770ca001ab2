"""The one place where nodes and checks become what Dagster shows."""

import os
import re
import warnings
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from dagster import (
    AssetCheckSpec,
    AssetSpec,
    AutoMaterializePolicy,
    AutomationCondition,
    BetaWarning,
    CodeReferencesMetadataValue,
    FreshnessPolicy,
    LocalFileCodeReference,
    MetadataValue,
)

from pipelines.assets.partitions import check_partitions, partitions_of
from pipelines.core.config import Config
from pipelines.core.graph import Check, CheckKind, Freshness, Graph, Node, Refresh
from pipelines.core.markdown import backticks, fenced
from pipelines.core.secrets import redact
from pipelines.dagster_internals.patches import WINDOWS_KEY
from pipelines.sensors.new_data import COLUMNS, column_schema
from pipelines.sensors.run_requests import asset_key

_SHORTEST_POLICY_SECONDS = 60  # Dagster accepts nothing shorter; the freshness check is exact

_CONDITIONS = {  # by their names in `meta.dagster`
    "eager": AutomationCondition.eager,
    "on_missing": AutomationCondition.on_missing,
    "eager_policy": lambda: AutoMaterializePolicy.eager().to_automation_condition(),
    "lazy_policy": lambda: AutoMaterializePolicy.lazy().to_automation_condition(),
}


def _description(node: Node) -> str:
    """Lists show it as plain text, on one line."""
    if node.docs.description:
        return node.docs.description
    if node.external:
        return f"A source, declared in {node.file}."
    return f"The {node.kind.replace('_', ' ')} that {node.file} defines."


def asset_spec(config: Config, graph: Graph, node: Node) -> AssetSpec:
    metadata: dict[str, object] = {"file": node.file, "type": node.kind, "engine": node.engine}
    if node.sql:
        language = "python" if node.file.endswith(".py") else "sql"
        metadata["sql"] = MetadataValue.md(fenced(redact(node.sql), language))
    if node.windows:
        metadata[WINDOWS_KEY] = (
            f"One {node.windows.size} each, by {node.windows.column}, in {node.windows.zone}"
        )
    if node.dagster_fields.get("partitions_def") and not node.external:
        check_partitions(node, node.dagster_fields["partitions_def"])
    if node.docs.columns:
        metadata[COLUMNS] = column_schema(node, {c.name: c.type or "?" for c in node.docs.columns})
    group = node.docs.group or ("streams" if node.key in config.streams else node.project or "sources")
    metadata["dagster/code_references"] = _code_reference(config.root / node.file)
    return _quiet_spec(
        node.dagster_fields,
        key=asset_key(graph, node.key),
        deps=list(dict.fromkeys(asset_key(graph, dep) for dep in node.deps)),
        description=_description(node),
        metadata=metadata,
        group_name=re.sub(r"[^A-Za-z0-9_]", "_", group),
        code_version=node.code_hash or None,
        owners=[
            owner
            for owner in node.docs.owners
            if re.fullmatch(r"team:\w+|[\w.+-]+@[\w-]+(\.[\w-]+)+", owner, re.A)
        ],
        tags={re.sub(r"[^A-Za-z0-9_.-]", "_", tag)[:63]: "" for tag in node.docs.tags if tag},
        kinds={config.engines[node.engine].type, *([node.tool] if node.tool and not node.external else [])},
        freshness_policy=_policy(graph.freshness[node.key]) if node.key in graph.freshness else None,
        is_virtual=node.refresh is Refresh.LIVE,  # or new data upstream would show it as unsynced
        partitions_def=node.windows and partitions_of(node.windows),
        skippable=not node.external,
    )


def _code_reference(path: Path) -> CodeReferencesMetadataValue:
    with warnings.catch_warnings(action="ignore", category=BetaWarning):
        file = LocalFileCodeReference(file_path=os.path.normpath(path), line_number=1)
        return CodeReferencesMetadataValue(code_references=[file])


def _quiet_spec(chosen: Mapping[str, Any], **fields: Any) -> AssetSpec:
    """`chosen` are the team's values for some of the fields."""
    fields |= {**chosen, "metadata": {**fields["metadata"], **chosen.get("metadata", {})}}
    if isinstance(condition := fields.get("automation_condition"), str):
        fields["automation_condition"] = _CONDITIONS[condition]()
    with warnings.catch_warnings():  # users can do nothing about our use of `is_virtual`
        warnings.filterwarnings("ignore", "Virtual assets is currently in preview")
        return AssetSpec(**fields)


def _policy(promise: Freshness) -> FreshnessPolicy:
    # Dagster needs a limit at which it fails, so a promise that only warns gets one out of reach.
    fail = max(_SHORTEST_POLICY_SECONDS, promise.error_after or timedelta(days=36500).total_seconds())
    warn = promise.warn_after and max(_SHORTEST_POLICY_SECONDS, promise.warn_after)
    return FreshnessPolicy.time_window(
        fail_window=timedelta(seconds=fail),
        warn_window=timedelta(seconds=warn) if warn and warn < fail else None,
    )


def check_spec(graph: Graph, check: Check) -> AssetCheckSpec:
    asset = asset_key(graph, check.asset)
    # A unit test comes before its model, and needs no more than the model does.
    others = {asset_key(graph, key) for key in check.reads} - {asset} if check.kind is CheckKind.DATA else ()
    quote = backticks(check.file, 1)
    about = [
        check.docs.description,
        f"Defined in {quote}{check.file}{quote}.",
        check.sql and fenced(redact(check.sql), "sql"),
    ]
    return AssetCheckSpec(
        name=check.name,
        asset=asset,
        additional_deps=sorted(others),
        description="\n\n".join(filter(None, about)),
        blocking=check.blocking,
        metadata={"file": check.file},
    )
