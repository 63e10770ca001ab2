"""Builds dbt models on RisingWave.

Left to itself, the adapter skips whatever exists, and under a full refresh drops it with CASCADE. So dbt
builds each new version under a staging name, and it is swapped in only once it is complete and checked.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pipelines.core.builder import Attempt, Built, RunContext
from pipelines.core.errors import EngineError, UsageError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Check, Node, Refresh
from pipelines.engines.risingwave.catalog import NOT_RELATIONS, Item, sink_target
from pipelines.engines.risingwave.dbt import code
from pipelines.engines.risingwave.dbt.adapter import AdapterMixin, macros
from pipelines.engines.risingwave.dbt.dbt_internals import cancel_statements, replace_macros
from pipelines.engines.risingwave.dbt.dependants import (
    VIEWS,
    Dependants,
    full_refresh_command,
    has_zero_downtime,
    only_appends,
    unmovable_sink,
)
from pipelines.engines.risingwave.dbt.deployment import Deployment
from pipelines.engines.risingwave.dbt.increments import Increment
from pipelines.engines.risingwave.dbt.kinds import CONNECTORS, mark_self_changing
from pipelines.engines.risingwave.dbt.tables import EARLY_HOOKS, publish_table
from pipelines.tools.dbt.backend import DbtBackend, Kind
from pipelines.tools.dbt.internals.invocation import AdapterOverrides
from pipelines.tools.dbt.session import DbtSession

_TABLES = ("table", "seed", "incremental")
_CATALOG_KINDS = {"table_with_connector": ("table", "connector_table")}


class RisingWaveDbt(DbtBackend):
    """Chooses how to deploy each model, from its materialization and what is on the server."""

    materializations = {**CONNECTORS, "materializedview": Kind("materialized_view", Refresh.STORED)}
    adapter_overrides = AdapterOverrides(AdapterMixin)
    replaces_windows = True

    @classmethod
    def adjust_kind(cls, kind: Kind) -> Kind:
        if kind.name not in CONNECTORS:
            return kind
        return kind._replace(refresh=Refresh.LIVE, self_changing=kind.name == "table_with_connector")

    @classmethod
    def adjust_nodes(cls, nodes: list[Node]) -> list[Node]:
        return mark_self_changing(nodes)

    def __init__(self, run: RunContext, session: DbtSession) -> None:
        super().__init__(run, session)
        self._dependants = Dependants(run, session)
        replace_macros(session.runner, macros())

    def cancel(self) -> None:
        cancel_statements(self.session.runner)

    def build(self, node: Node, attempt: Attempt) -> Built:
        setting = self.session.config(node).get("full_refresh")
        if not attempt.batch and (setting is False or (setting and node.kind not in CONNECTORS)):
            attempt = replace(attempt, full_refresh=setting)
        job = Deployment(self.run, self.session, self._dependants, node)
        job.drop_leftovers()
        old = job.old
        if old and not attempt.full_refresh and not _is_safe_to_replace(old, node, attempt):
            raise UsageError(
                f"Building {node.key} would drop the {old}. To allow that, run {full_refresh_command(node)}."
            )
        if node.kind in CONNECTORS:
            built = self._connector(job, attempt)
        elif node.kind in VIEWS:
            built = replace(self._view(job, attempt), hooks_follow=True)
        elif node.incremental and attempt.exists and not attempt.full_refresh and old and old.kind == "table":
            increment = Increment(job, self.implied_config(node))
            increment.resume(appends=False)
            built = replace(increment.build(attempt), hooks_follow=True)
        elif node.kind in _TABLES:
            built = replace(self._table(job, attempt), hooks_follow=True)
        else:
            built = self._custom(job, attempt)
        return replace(
            built,
            invalidated=built.invalidated | job.readers_of_old_versions(),
            hooks_follow=built.hooks_follow and bool(self._late_hooks(node, built.detail)),
        )

    def _late_hooks(self, node: Node, detail: Mapping[str, Any]) -> set[int]:
        return set(range(len(self.session.config(node).post_hook))) - set(detail.get(EARLY_HOOKS, ()))

    def complete_write(self, node: Node) -> bool:
        job = Deployment(self.run, self.session, self._dependants, node)
        job.drop_leftovers()
        is_begun = bool(job.old and job.ready_tables())
        if is_begun:
            Increment(job, self.implied_config(node)).resume(appends=False)
        return is_begun

    def run_post_hooks(self, node: Node, detail: Mapping[str, Any]) -> None:
        job = Deployment(self.run, self.session, self._dependants, node)
        if node.incremental:  # a run that was cut off may have begun its write
            job.drop_leftovers()
            Increment(job, self.implied_config(node)).resume(appends=True)
        if late := self._late_hooks(node, detail):
            job.run_post_hooks(late)

    def staged_test_config(self, check: Check) -> Mapping[str, Any]:
        # A view of failures would keep the staged version from being dropped.
        stores_view = self.session.runner.nodes[check.native_id].config.get("store_failures_as") in VIEWS
        return {"store_failures_as": "table"} if stores_view else {}

    def _table(self, job: Deployment, attempt: Attempt) -> Built:
        begun = job.ready_tables()
        if begun and job.old:  # this build may be rejected, and leave the table as it is
            with suppress(EngineError):
                Increment(job, {}).resume(appends=False)
        # Even a first build is staged: CREATE TABLE AS leaves an empty table behind if its query fails.
        with job.staged() as (staging, result):
            built = publish_table(job, attempt, staging)
        for ready in begun:
            self.engine.drop(ready)
        return replace(built, metadata={**self.statistics(result), **built.metadata})

    def _view(self, job: Deployment, attempt: Attempt) -> Built:
        node, old, known = job.node, job.old, attempt.detail
        ours = old is not None and known.get("id") == old.id
        sql = self.session.compile(node) if attempt.code_changed or not ours else None
        detail = {
            "view": known["view"] if sql is None else code.view_hash(sql, job.config),
            "inputs": self._input_columns(node),
        }
        if old is None:
            job.run_dbt()
            return Built(detail={**detail, "id": job.current_id()})
        if not job.reads_old_version():  # if it does, the build of its input checked the dependants
            if old.kind == node.kind and not attempt.full_refresh:
                kept = {**detail, "id": old.id}
                if kept == known if ours else job.is_defined_by(sql or ""):
                    job.run_dbt()  # for its pre-hooks, grants and descriptions
                    return Built(changed=False, skipped=True, detail=kept)
            job.check_dependants(by_swap=True)
        with job.staged() as (staging, _):
            attempt.check(staging)
            job.swap_in(staging)
        return Built(detail={**detail, "id": job.current_id()})

    def _input_columns(self, node: Node) -> str:
        """A hash of the columns that `*` stands for, which a view fixes when it is made."""
        names, deps = self.run.names, node.deps if code.selects_everything(node.sql) else ()
        read = [key for key in deps if names.graph.nodes[key].has_table]
        return fingerprint([list(self.engine.columns(names.relation(key)).items()) for key in read])

    def _connector(self, job: Deployment, attempt: Attempt) -> Built:
        """A connector's offsets, data or deliveries cannot be redone, so only a full refresh drops it."""
        node, old, known = job.node, job.old, attempt.detail
        sql = self.session.compile(node)
        if node.kind == "sink" and self._writes_outside_branch(sql):
            self.run.log(
                f"{node.key}: not created, as a branch's sink may write only to the branch's tables."
            )
            return Built(changed=False, skipped=True)
        current = code.connector_hash(sql, job.config)
        edited = known.get("connector", current) != current
        built = Built()
        if old is None or attempt.full_refresh:
            if old:
                job.check_dependants(by_swap=False)
                built = Built(invalidated=self._dependants.dependant_keys(job.catalog, old))
            job.run_dbt(full_refresh=attempt.full_refresh)
        elif node.kind == "sink" and (job.reads_old_version() or (edited and has_zero_downtime(job.config))):
            # An append-only sink would duplicate its rows if it sent them again.
            appends = only_appends(job.engine, old)
            if appends and code.sink_has_query(code.sink_statement(sql, job.config)):
                raise unmovable_sink(node)
            changes = code.without_backfill(node, job.config) if appends else {}
            with job.staged(**changes) as (staging, _):
                job.swap_in(staging)
        else:
            altered = job.run_dbt().adapter_response.get("code") == "ALTER_TABLE"
            if edited and node.kind in NOT_RELATIONS:  # the server does not show how these are defined
                self.run.log(f"{node.key}: its SQL has changed, and is not deployed. Apply it with ALTER.")
            # The server rewrites a definition when it is altered, but also when its input is renamed.
            elif edited and (job.reads_old_version() or known["definition"] == fingerprint(job.definition())):
                raise UsageError(
                    f"The SQL of {node.key} has changed, and deploying it would drop the {old}. "
                    f"To allow that, run {full_refresh_command(node)}. "
                    "Or make the same change with ALTER, and run again."
                )
            built = Built(changed=altered, from_scratch=False, skipped=not altered)
        detail = {"connector": current, "definition": fingerprint(job.definition())}
        job.drop_leftovers()
        return replace(built, detail=detail, hooks_follow=True)

    def _writes_outside_branch(self, sql: str) -> bool:
        branch_schemas, target = self.run.names.schemas.values(), sink_target(code.without_comments(sql))
        return bool(branch_schemas) and not (target and target.schema in branch_schemas)

    def _custom(self, job: Deployment, attempt: Attempt) -> Built:
        """A snapshot, a function or a project's own materialization, which may well drop with CASCADE."""
        invalidated: frozenset[str] = frozenset()
        replaceable = job.old and (attempt.full_refresh or job.old.kind in (*VIEWS, "table"))
        if job.old and replaceable and job.node.kind != "snapshot":
            job.check_dependants(by_swap=False)
            invalidated = self._dependants.dependant_keys(job.catalog, job.old)
        # A project's own materialization decides when its post-hooks run.
        hooks = {} if job.node.kind == "snapshot" else {"post_hook": job.config.post_hook}
        with job.cleaning_up():
            result = job.run_dbt(full_refresh=attempt.full_refresh, config=hooks)
        skipped = result.adapter_response.get("code") == "skip"
        return Built(
            changed=not skipped,
            from_scratch=not (skipped or (job.old and job.node.kind == "snapshot")),
            skipped=skipped,
            metadata=self.statistics(result),
            invalidated=invalidated,
            hooks_follow=not hooks,
        )


def _is_safe_to_replace(old: Item, node: Node, attempt: Attempt) -> bool:
    """False where a model has changed its materialization from or to a connector."""
    if node.kind in CONNECTORS:
        return old.kind in _CATALOG_KINDS.get(node.kind, (node.kind,))
    is_custom = node.kind not in (*VIEWS, *_TABLES)  # and may make a connector of its own
    return (is_custom or old.kind in (*VIEWS, "table")) and "connector" not in attempt.detail
