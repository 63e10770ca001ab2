"""What dagster-dbt's settings say of a node: its `meta.dagster`, or a team's translator."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from graphlib import TopologicalSorter
from typing import Any

from dagster_dbt import DagsterDbtTranslator
from dagster_dbt.asset_utils import get_upstream_unique_ids

from pipelines.core.errors import UsageError, suggest
from pipelines.core.graph import Fragment, Node

_SETTINGS = ("asset_key", "group", "owners", "auto_materialize_policy", "automation_condition")
_CONDITIONS = {"auto_materialize_policy": ("eager", "lazy"), "automation_condition": ("eager", "on_missing")}
_SHOWN = ("description", "metadata", "owners", "tags", "automation_condition", "freshness_policy")


def with_meta(node: Node, props: Mapping[str, Any]) -> Node:
    """Applies `meta.dagster`. A problem is only noted, as a translator may know what the setting means."""
    settings = (props["config"].get("meta") or props.get("meta") or {}).get("dagster")
    if not settings:
        return node
    if not isinstance(settings, dict):
        return replace(node, dagster_problem="meta.dagster must be a mapping of settings.")
    try:
        return replace(node, dagster_key=_key(settings.get("asset_key")), dagster_fields=_fields(settings))
    except UsageError as error:
        return replace(node, dagster_problem=str(error))


def _key(given: object) -> tuple[str, ...]:
    parts = [given] if isinstance(given, str) else given or []
    if not (isinstance(parts, list) and all(part and isinstance(part, str) for part in parts)):
        raise UsageError("meta.dagster.asset_key must be a list of names, such as [sales, orders].")
    return tuple(parts)


def _fields(settings: Mapping[str, Any]) -> dict[str, str]:
    """Conditions go by name, so that a cached graph loads without Dagster."""
    fields = {}
    for name, value in settings.items():
        if name not in _SETTINGS:
            raise UsageError(
                f"meta.dagster.{name} cannot be honoured.{suggest(name, _SETTINGS)} Remove it, or if a "
                "translator of yours reads it, export that as `translator` from the `definitions` module."
            )
        if name in _CONDITIONS:
            kind = value.get("type") if isinstance(value, dict) and len(value) == 1 else value
            if kind not in _CONDITIONS[name]:
                choices = " or ".join(f"{{type: {each}}}" for each in _CONDITIONS[name])
                raise UsageError(
                    f"meta.dagster.{name} cannot be {value}. Write {choices}, or use a translator."
                )
            fields["automation_condition"] = f"{kind}_policy" if name == "auto_materialize_policy" else kind
    return fields


def translated(fragment: Fragment, manifest: Mapping[str, Any], translator: Any) -> Fragment:
    """`fragment`, with its nodes as `translator` would have Dagster show them. Their tables are the same."""
    name = type(translator).__name__
    if not isinstance(translator, DagsterDbtTranslator):
        raise UsageError(
            f"The translator is a {name}. Pass an instance of dagster-dbt's DagsterDbtTranslator."
        )
    if not translator.settings.enable_asset_checks or _overrides(translator, "get_asset_check_spec"):
        raise UsageError(
            f"{name} turns off or alters asset checks, which decide here what is published. Leave "
            "enable_asset_checks and get_asset_check_spec as they are, and set a test's severity in dbt."
        )
    translator = copy(translator)
    # It remembers specs by the manifest's address, which a later manifest may reuse.
    for cached in ("_resolved_specs", "_colliding_source_keys_cache"):
        vars(translator).pop(cached, None)
    translator._settings = replace(translator.settings, enable_code_references=False)  # every asset has one
    listed = {*manifest["nodes"], *manifest["sources"]}
    nodes = {node.native_id: node for node in fragment.nodes if node.native_id in listed}
    # Parents go first, as a translator recurses into those that it has not seen.
    order = [id_ for id_ in TopologicalSorter(manifest["parent_map"]).static_order() if id_ in nodes]
    changed = {nodes[id_]: _translated(translator, manifest, nodes[id_]) for id_ in order}
    return replace(fragment, nodes=tuple(changed.get(node, node) for node in fragment.nodes))


def _overrides(translator: DagsterDbtTranslator, method: str) -> bool:
    return getattr(type(translator), method) is not getattr(DagsterDbtTranslator, method)


def _translated(translator: DagsterDbtTranslator, manifest: Mapping[str, Any], node: Node) -> Node:
    name = type(translator).__name__
    try:
        spec = translator.get_asset_spec(manifest, node.native_id, None)
    except Exception as error:
        raise UsageError(f"{node.file}: {name} failed on it. Fix this error: {error!r}") from None
    if spec.partitions_def and not (node.external or node.windows):
        raise UsageError(
            f"{node.file}: {name} gives it partitions, but it can only be built as a whole. "
            "Return no partitions_def for it, or give it time windows."
        )
    props = translator.get_resource_props(manifest, node.native_id)
    parents = {
        translator.get_asset_spec(manifest, parent, None).key
        for parent in get_upstream_unique_ids(manifest, props)
    }
    if added := {dep.asset_key for dep in spec.deps} - parents - {spec.key}:
        raise UsageError(
            f"{node.file}: {name} makes it depend on {min(added).to_user_string()}, and builds are "
            "ordered by the project alone. Declare that as a source with meta.dagster.asset_key, and add "
            "`-- depends_on: {{ source(...) }}` to the model."
        )
    fields = {field: value for field in _SHOWN if (value := getattr(spec, field))}
    if spec.code_version != DagsterDbtTranslator().get_code_version(props):
        fields["code_version"] = spec.code_version
    if spec.description == DagsterDbtTranslator().get_description(props):
        del fields["description"]  # it is mostly raw SQL
    docs = node.docs._replace(group=spec.group_name or node.docs.group)
    return replace(
        node, dagster_key=tuple(spec.key.path), dagster_fields=fields, dagster_problem="", docs=docs
    )
