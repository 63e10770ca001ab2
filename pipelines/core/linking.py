"""Joins projects, streams and transfers into one graph, and refuses those that cannot work."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from pipelines.core.config import Config
from pipelines.core.errors import UsageError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import (
    PYTHON,
    AStep,
    Check,
    CheckKind,
    Docs,
    Fragment,
    Freshness,
    Graph,
    Node,
    Refresh,
    Relation,
)
from pipelines.core.loose_links import complete_dependencies
from pipelines.core.naming import fold_case, production_name
from pipelines.core.secrets import redact_within

_DBT_SUFFIXES = ("__dbt_tmp", "__dbt_backup")


def link(config: Config, fragments: Sequence[Fragment]) -> Graph:
    nodes = _merge(config, (_on_engine(config, node) for node in declared_nodes(config, fragments)))
    _check_dagster_keys(nodes.values())
    for key in config.streams:
        if not (nodes[key].external or nodes[key].self_changing):
            raise UsageError(
                f'{config.file}: streams."{key}": {nodes[key].file} builds this table, and a stream is one '
                "that something else writes. Name the source that it reads."
            )
    freshness = _promises(config, fragments, nodes)
    checks = _unique(
        [
            *(check for fragment in fragments for check in fragment.checks),
            *_own_checks(config, nodes, freshness),
        ]
    )
    nodes, checks = complete_dependencies(config, nodes, checks)
    parents = {node: [nodes[dep] for dep in node.deps] for node in nodes.values()}
    ordered = {node.key: node for node in _in_order(parents)}
    graph = _with_gates(Graph(ordered, checks, freshness))
    _in_order(graph.needs)  # gates can close a cycle too
    return graph


def declared_nodes(config: Config, fragments: Sequence[Fragment]) -> list[Node]:
    """Several may have one key, as when a project's source is another's model."""
    nodes = [*(node for fragment in fragments for node in fragment.nodes), *_configured_nodes(config)]
    # The first declaration of a source counts, so one that says something to Dagster goes first.
    return sorted(nodes, key=lambda node: not (node.external and (node.dagster_key or node.dagster_problem)))


def _check_dagster_keys(nodes: Iterable[Node]) -> None:
    """Only tables that the executor does not build may share a key, as those of one loader do."""
    by_key: dict[tuple[str, ...], Node] = {}
    for node in nodes:
        if node.dagster_problem:
            raise UsageError(f"{node.file}: {node.native_id.split('.', 2)[-1]}: {node.dagster_problem}")
        other = by_key.setdefault(key := node.dagster_key or tuple(node.key.split("/")), node)
        if other is not node and not all(each.external or each.tool == PYTHON for each in (node, other)):
            raise UsageError(
                f"{other.file} and {node.file} give the Dagster key {'/'.join(key)} to two tables, "
                f"{other.key} and {node.key}. Change one of the keys."
            )


def _configured_nodes(config: Config) -> Iterable[Node]:
    file = config.file.name
    for key, transfer in config.transfers.items():
        yield Node(
            key=key,
            kind="transfer",
            refresh=Refresh.STORED,
            file=file,
            tool="transfer",
            publish=transfer.publish,
            deps=(transfer.source,),
            code_hash=fingerprint(transfer.source, transfer.key, transfer.cursor, transfer.append_only),
            docs=Docs(description=f"Kept equal to `{transfer.source}`.", group="transfers"),
        )
    for key in (*config.streams, *(transfer.source for transfer in config.transfers.values())):
        yield Node(key=key, kind="source", refresh=Refresh.EXTERNAL, file=file)


def _on_engine(config: Config, node: Node) -> Node:
    capabilities = config.engines[node.engine].capabilities
    translated = node.tool == "dataform" and capabilities.dialect != "bigquery"
    # Not on a streaming engine, where rebuilding a view would drop the materialized views that read it.
    bound = capabilities.bound_views and not capabilities.self_updating_views
    fixes_columns = node.fixes_columns or (node.kind == "view" and (translated or bound))
    publish = node.publish or (config.projects[node.project].publish if node.project else "checked")
    # Where a materialized view is built as a plain view, it has no rows to hold back.
    has_rows = node.refresh is Refresh.STORED or capabilities.self_updating_views
    checked = publish == "checked" and node.kind in capabilities.holds_back and has_rows
    if not node.external and config.engines[node.engine].is_attached(node.relation.database):
        if node.tool in ("dataform", "transfer"):
            raise UsageError(
                f"{node.file}: {node.key} is in an attached database, where only dbt models can be built. "
                "Give that database an engine of its own."
            )
        checked = False
    return replace(node, fixes_columns=fixes_columns, checked=checked, docs=redact_within(node.docs))


def _merge(config: Config, declared: Iterable[Node]) -> dict[str, Node]:
    """One node per key: its writer's if it has one, or else the first that declares it."""
    by_key: dict[str, Node] = {}
    by_table: dict[tuple[str, Relation], list[Node]] = defaultdict(list)
    for node in declared:
        table = _stored_name(config, node)
        for other in (by_key.setdefault(node.key, node), *by_table[node.engine, table]):
            if other is node:
                continue
            both = f"{other.file} and {node.file}"
            why = f" Engine '{node.engine}' stores {other.key} and {node.key} as one table, {table}."
            if not (node.external or other.external):
                raise UsageError(
                    f"{node.key} has two writers: {both}.{why * (other.key != node.key)} "
                    "Rename one, or give it another schema."
                )
            # Two sources may spell one table differently. Each is watched, and nothing has to link them.
            if other.key != node.key and not all(each.external and each.tool for each in (node, other)):
                raise UsageError(
                    f"{both} name one table in two ways.{why} Use one spelling in both, or rename one."
                )
        by_table[node.engine, table].append(node)
        if not node.external:
            by_key[node.key] = node
    for node in by_key.values():
        for suffix in _DBT_SUFFIXES if node.tool == "dbt" and not node.external else ():
            named = by_table.get((node.engine, _stored_name(config, node, suffix)), ())
            for other in (each for each in named if each.key != node.key):
                raise UsageError(
                    f"{other.file}: dbt drops a table named like {other.key} whenever it builds "
                    f"{node.file}. Rename one of them."
                )
    return by_key


def _stored_name(config: Config, node: Node, suffix: str = "") -> Relation:
    """A table's name once its engine has folded and cut it. dbt cuts a name to make room for a `suffix`."""
    capabilities = config.engines[node.engine].capabilities
    table = production_name(config, node.engine, node.relation)

    def stored(part: str, suffix: str = "") -> str:
        text = getattr(table, part)
        if not capabilities.case_sensitive or (capabilities.folds_unquoted_names and part in node.unquoted):
            text = fold_case(text)
        if not capabilities.cuts_long_names:
            return text + suffix
        limit = capabilities.max_name_length
        return (text[: limit - len(suffix)] + suffix).encode()[:limit].decode(errors="ignore")

    return Relation(stored("schema"), stored("name", suffix), table.database and stored("database"))


def _promises(
    config: Config, fragments: Sequence[Fragment], nodes: Mapping[str, Node]
) -> dict[str, Freshness]:
    promises = {key: promise for fragment in fragments for key, promise in fragment.freshness.items()}
    for key, stream in config.streams.items():
        if stream.stale_after is not None:
            promises[key] = replace(promises.get(key, Freshness()), error_after=stream.stale_after)
    return {key: promise for key, promise in promises.items() if key in nodes}


def _own_checks(
    config: Config, nodes: Mapping[str, Node], freshness: Mapping[str, Freshness]
) -> Iterable[Check]:
    for key, promise in freshness.items():
        yield Check(
            asset=key,
            name="freshness",
            file=nodes[key].file,
            kind=CheckKind.FRESHNESS,
            reads=(key,),
            warn_only=promise.error_after is None,
            docs=Docs(description="New rows keep arriving as often as promised."),
        )
    if any(schedule.drift for schedule in config.schedules.values()):
        for key, node in nodes.items():
            if node.incremental:
                about = "The table equals a build from scratch."
                yield Check(
                    key,
                    "matches_rebuild",
                    node.file,
                    CheckKind.DRIFT,
                    reads=(key,),
                    docs=Docs(description=about),
                )


def _unique(checks: Iterable[Check]) -> dict[str, Check]:
    by_id: dict[str, Check] = {}
    for check in checks:
        if check.id in by_id:  # two projects may test the table that they share in the same way
            check = replace(check, name=f"{check.name}_{fingerprint(check.project, check.native_id)[:6]}")
        docs = redact_within(check.docs)
        by_id[check.id] = check if docs == check.docs else replace(check, docs=docs)
    return by_id


def _in_order(needs: Mapping[AStep, Iterable[AStep]]) -> list[AStep]:
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        steps = "\n  -> ".join(f"{step.id} ({step.file})" for step in error.args[1])
        raise UsageError(f"These form a cycle. Remove one of the references:\n     {steps}") from None


def _with_gates(graph: Graph) -> Graph:
    """Gives each asset the checks that must pass before it is built.

    As in dbt, a blocking check gates the assets that descend from every table it reads. A transfer is
    also gated by each error-level check of its source. As in Dagster, a Python check gates what reads
    its asset, if it is blocking.
    """
    gates: dict[str, list[str]] = defaultdict(list)
    keys = list(graph.nodes)
    bit = {key: 1 << place for place, key in enumerate(keys)}
    descendants: dict[str, int] = dict.fromkeys(keys, 0)  # as bit sets, to stay quick on large graphs
    for key in reversed(keys):
        for dep in graph.nodes[key].deps:
            descendants[dep] |= descendants[key] | bit[key]

    for check in graph.checks.values():
        if (
            check.kind is not CheckKind.DATA
            or check.warn_only
            or (check.tool == PYTHON and not check.blocking)
        ):
            continue
        guarded = []
        if check.blocking and len(check.reads) == 1:
            guarded = list(graph.children[check.reads[0]])
        elif check.blocking and check.reads and check.tool != PYTHON:
            common = -1
            for key in check.reads:
                common &= descendants[key]
            while common:  # gating an asset holds back its descendants too, so they need no gate
                first = keys[(common & -common).bit_length() - 1]
                guarded.append(first)
                common &= ~(descendants[first] | bit[first])
        for child in graph.children[check.asset]:
            needed_by_check = any((descendants[child] | bit[child]) & bit[key] for key in check.reads)
            if (graph.nodes[child].tool == "transfer" or check.tool == PYTHON) and not needed_by_check:
                guarded.append(child)
        for key in guarded:
            gates[key].append(check.id)

    nodes = {
        key: replace(node, gates=tuple(dict.fromkeys((*node.gates, *gates[key])))) if key in gates else node
        for key, node in graph.nodes.items()
    }
    return Graph(nodes, graph.checks, graph.freshness)
