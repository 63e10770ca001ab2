"""Decides what a branch builds itself, and what it reads from production.

`--defer` learns what has changed from production's records, and `ci --changed-since` from git.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from pipelines.core.errors import UsageError
from pipelines.core.graph import PYTHON, Check, CheckKind, Graph, Node, Refresh, Step, asset_of, by_engine
from pipelines.core.naming import STATE_SCHEMA, Names
from pipelines.core.records import Record
from pipelines.core.workspace import WorkspaceView
from pipelines.state.implicit import has_edited_definition
from pipelines.state.records import production_records


@dataclass(frozen=True)
class Deferral:
    """The fields of `Names` that say what a branch takes from production."""

    deferred: frozenset[str] = frozenset()
    cloned: frozenset[str] = frozenset()

    def apply(self, names: Names) -> Names:
        return replace(names, deferred=self.deferred, cloned=self.cloned)


def differing_from_production(workspace: WorkspaceView) -> set[str]:
    """The assets and checks whose code production has not run, and the assets whose tables it lacks."""
    graph, changed = workspace.graph, set()
    for engine, steps in by_engine(_deferrable(graph)).items():
        records = production_records(workspace.engine(engine), steps)
        if records is None:
            raise UsageError(
                f"Engine '{engine}': this login may not read the tables in {STATE_SCHEMA}, which say what "
                "code production holds. Grant it that, or do not defer."
            )
        changed |= {step.id for step in steps if _differs(graph, step, records.get(step, Record()))}
        changed |= {
            step.id for step, record in records.items() if has_edited_definition(workspace, step, record)
        }
    return changed | _absent(workspace, graph.nodes.keys() - changed)


def deferral_for(workspace: WorkspaceView, changed: Collection[str]) -> Deferral:
    """Defers all but the `changed` assets and checks, their descendants, and what those cannot do without."""
    graph = workspace.graph
    steps = _deferrable(graph)
    built = {step.id for step in steps if isinstance(step, Node)}
    affected = graph.downstream(key for key in changed if key in graph.nodes) & built
    own, added = set[str](), affected | {step for step in changed if step in graph.checks}
    while added:
        added |= {s.id for s in steps if isinstance(s, Check) and not added.isdisjoint((s.asset, *s.reads))}
        own |= added
        running = graph.steps(added)
        # A unit test needs no rows, but dbt takes column types from the tables that its model reads.
        read = {key for step in running for key in (*step.reads, *graph.nodes[asset_of(step)].deps)}
        bound = {key for step in running if _binds_to_inputs(workspace, step) for key in step.reads}
        # A Python asset with no table hands its value on through storage that production does not share.
        bound |= {
            key
            for step in running
            if step.tool == PYTHON
            for key in step.reads
            if graph.nodes[key].state_engine
        }
        bound |= {key for step in running for key in step.also_writes}  # it may not write production's
        added = (bound & built) - own | _absent(workspace, read - own)
    with_history = [graph.nodes[key] for key in own & built if graph.nodes[key].keeps_history]
    return Deferral(
        deferred=frozenset(step.id for step in steps if step.id not in own),
        # Production would not run an unaffected append again, and on a copy that might double its rows.
        cloned=frozenset(node.key for node in with_history if node.key in affected or not node.appends),
    )


def _deferrable(graph: Graph) -> list[Step]:
    """Freshness concerns a source, which is the same for production and for a branch."""
    checks = (check for check in graph.checks.values() if check.kind is not CheckKind.FRESHNESS)
    return [*(node for node in graph.nodes.values() if not node.external), *checks]


def _differs(graph: Graph, step: Step, record: Record) -> bool:
    if isinstance(step, Check) and step.kind is CheckKind.DRIFT:  # it has no code and no record
        return False
    if not record.version or not record.code or record.code not in (step.code_hash, step.production_hash):
        return True
    # The same code reads another table if a source was pointed elsewhere, or a parent was renamed.
    moved = record.source_code not in ("", graph.source_code(step))
    reads = step.declared if isinstance(step, Node) else step.reads
    return moved or (bool(record.inputs) and not record.inputs.keys() >= set(reads))


def _absent(workspace: WorkspaceView, keys: Iterable[str]) -> set[str]:
    """Those of `keys` that production should have a table for, and does not."""
    plain = Names(workspace.config, workspace.graph)
    nodes = [node for key in keys if (node := workspace.graph.nodes[key]).has_table and not node.external]
    absent = set()
    for engine, group in by_engine(nodes).items():
        tables = {plain.relation(node.id): node.id for node in group}
        absent |= {tables[table] for table in tables.keys() - workspace.engine(engine).kinds(tables)}
    return absent


def _binds_to_inputs(workspace: WorkspaceView, step: Step) -> bool:
    """Whether production could not replace a table while this asset of the branch's was reading it."""
    capabilities = workspace.config.engines[step.engine].capabilities
    if not isinstance(step, Node):
        return False
    if step.has_foreign_keys and capabilities.transactions:  # the other engines enforce none
        return True
    if step.kind == "view":
        return capabilities.bound_views and not capabilities.unbinds_views
    return capabilities.bound_views and (step.refresh is Refresh.LIVE or step.kind == "materialized_view")
