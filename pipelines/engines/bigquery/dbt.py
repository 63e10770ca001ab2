"""dbt on BigQuery. A model that has checks is built in a staging table, and published if they pass."""

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pipelines.core.builder import Attempt, Built, RunContext
from pipelines.core.errors import EngineError, UsageError
from pipelines.core.graph import Node, Refresh, Relation
from pipelines.core.naming import columns_named
from pipelines.core.windows import Batch
from pipelines.engines.bigquery import dbt_internals as internals
from pipelines.tools.dbt.backend import DbtBackend
from pipelines.tools.dbt.internals.runner import RunResult
from pipelines.tools.dbt.session import DbtSession

if TYPE_CHECKING:  # this module is imported even where Google's client is not installed
    from pipelines.engines.bigquery.engine import BigQueryEngine
    from pipelines.engines.bigquery.target import Target

_LAYOUT_KEYS = {"partitioning": "partition_by", "clustering": "cluster_by"}
_NO_HOOKS: dict[str, Any] = {"pre_hook": [], "post_hook": []}
_PLAIN_TABLE = {
    "materialized": "table",
    "catalog_name": None,
    **dict.fromkeys((*_LAYOUT_KEYS.values(), "require_partition_filter", "partition_expiration_days")),
}
# In a hook or a macro that it calls, the table may be `this`, or an argument of any name.
_TABLE = r"\s+\{\{-?\s*(this\b[^}]*|\w+\s*-?)\}\}(?!\.)"
_CHANGES_DATA = re.compile(
    rf"\b(update|delete(\s+from)?|(merge|insert)(\s+into)?|(truncate|replace)\s+table){_TABLE}"
    rf"|\balter\s+table{_TABLE}\s+(add|drop|rename)\s+column\b",
    re.IGNORECASE,
)


class BigQueryDbt(DbtBackend):
    """Also labels dbt's jobs, reports their cost, and prices a model with a dry run."""

    engine: "BigQueryEngine"
    adapter_overrides = internals.OVERRIDES
    replaces_windows = builds_windows_at_once = True
    reported = (*DbtBackend.reported, "bytes_processed", "bytes_billed", "slot_ms", "job_id")

    @classmethod
    def adjust_nodes(cls, nodes: list[Node]) -> list[Node]:
        return [node if _can_be_staged(node) else replace(node, publish="always") for node in nodes]

    def __init__(self, run: RunContext, session: DbtSession) -> None:
        super().__init__(run, session)
        self._runner = session.runner
        internals.track_jobs(session.runner, self.engine)
        internals.forget_finished_jobs(session.runner)

    def build(self, node: Node, attempt: Attempt) -> Built:
        with self.engine.builds.building(self.run.names.relation(node.key)):
            built = self._build(node, attempt) if node.has_table else super().build(node, attempt)
            if attempt.batch and built.hooks_follow:  # they may use the window, which is safe to write again
                self.run_post_hooks(node, built.detail)
                return replace(built, hooks_follow=False)
            return built

    def run_post_hooks(self, node: Node, detail: Mapping[str, Any]) -> None:
        # dbt-bigquery never runs a hook that has `transaction: false`.
        self._runner.run_hooks(node.native_id, "post_hooks", [True], self.run.full_refresh)

    def _build(self, node: Node, attempt: Attempt) -> Built:
        from pipelines.engines.bigquery.target import ROW_POLICY, Target

        config, hooks = self.session.config(node), internals.hooks_source(self._runner, node.native_id)
        target = Target(
            self.engine, self.run.names.relation(node.key), own_policies=bool(ROW_POLICY.search(hooks))
        )
        batch, setting = attempt.batch, config.get("full_refresh")
        refreshes = attempt.full_refresh if batch or setting is None else setting
        adds_rows = node.incremental and target.is_table and not refreshes
        declared = [part for part, key in _LAYOUT_KEYS.items() if config.get(key)]
        # Checks must see what hooks make of the data, and a hook's change to the table cannot be held back.
        checks = attempt.has_checks and not _CHANGES_DATA.search(hooks)
        if attempt.has_checks and not checks and (not batch or batch.is_first):
            self.run.log(f"{node.key} has hooks that change its data, so it is checked after it is written.")
        stages = node.kind in self.engine.capabilities.holds_back and _can_be_staged(node)
        stages = stages and not (config.get("catalog_name") or _is_in_parts(attempt))
        stages = stages and (target.can_be_staged or bool(batch and checks and not target.old))
        if adds_rows and ((batch and _can_be_staged(node)) or (stages and checks)):
            built = self._add_staged_rows(node, attempt, target, checks=stages and checks)
        elif stages and not adds_rows and (checks or self._dbt_would_lose_settings(node, target)):
            kept = target.outside_layout(declared, attempt)
            built = self._replace_by_staging(node, attempt, target, kept, checks=checks)
        else:
            built = self._write_directly(node, attempt)
            if not adds_rows:
                target.restore_descriptions()
        layout = attempt.detail.get("layout") if adds_rows else declared
        return replace(built, detail={**built.detail, "layout": layout}) if layout is not None else built

    def _dbt_would_lose_settings(self, node: Node, target: "Target") -> bool:
        """It drops a seed, and a table whose layout changes, before it builds them."""
        if node.kind == "seed" or target.is_protected:
            return True
        return not (target.is_table and internals.can_be_replaced(self._runner, node.native_id, target.old))

    def _write_directly(self, node: Node, attempt: Attempt) -> Built:
        if not node.incremental or _is_in_parts(attempt):
            return self._run_model(node, attempt, {})
        # The post-hooks run apart, so that they can be retried without adding the rows again.
        with internals.marking_the_write(self._runner, node.native_id):
            built = self._run_model(node, attempt, {"post_hook": []})
        return replace(built, hooks_follow=bool(self.session.config(node).post_hook))

    def _replace_by_staging(
        self, node: Node, attempt: Attempt, target: "Target", kept: list[str], *, checks: bool
    ) -> Built:
        sql = self._prepare(node, full_refresh=attempt.full_refresh)
        with target.staging("stage", self.run.names.state_schema(node.engine)) as stage:
            result = self._run_at(node, stage, sql, {})
            target.expire_soon(stage)
            if checks or not attempt.has_checks:  # with none, it still verifies the claim
                attempt.check(stage)
            target.publish(stage, kept)
        internals.count_as_published(self._runner, result, target.relation)
        return Built(metadata=self.statistics(result), hooks_follow=bool(self.session.config(node).post_hook))

    def _add_staged_rows(self, node: Node, attempt: Attempt, target: "Target", *, checks: bool) -> Built:
        """The query runs once. With `checks`, its rows first go into a clone, which is checked."""
        from pipelines.engines.bigquery.jobs import total_cost

        config, state = self.session.config(node), self.run.names.state_schema(node.engine)
        sql, implied = self._prepare(node, full_refresh=False), self.implied_config(node)
        header = config.get("sql_header") or ""
        if "_dbt_max_partition" in sql and (partitions := config.get("partition_by")):
            column, table = partitions["field"], self.engine.render(target.relation)
            newest = f"SELECT MAX({column}) FROM {table} WHERE {column} IS NOT NULL"
            header = f"DECLARE _dbt_max_partition DEFAULT ({newest});\n{header}"
        with ExitStack() as staging:
            purpose = f"rows_{attempt.batch.windows[0].start:%Y%m%d%H}" if attempt.batch else "rows"
            rows = staging.enter_context(target.staging(purpose, state))
            results = [self._run_at(node, rows, sql, {**_PLAIN_TABLE, "sql_header": header})]
            target.expire_soon(rows)
            new_rows = f"select * from {self.engine.render(rows)}"
            if old_rows := attempt.batch and self._rows_to_clear(node, attempt.batch, target, rows):
                implied = {**implied, **as_merge(config)}

            def clearing(table: Relation) -> AbstractContextManager[None]:
                rendered = self.engine.render(table)
                return internals.deleting_unmatched(rendered, old_rows) if old_rows else nullcontext()

            if checks:
                if attempt.batch:  # windows are written in turn, so the clone has all that came before
                    attempt.before_merging(self.engine.render(rows))
                clone = staging.enter_context(target.staging("stage", state))
                target.clone_to(clone)
                with clearing(clone):
                    results.append(self._run_at(node, clone, new_rows, implied, exists=True))
                attempt.check(clone)
            else:
                attempt.before_append()
            with internals.marking_the_write(self._runner, node.native_id), clearing(target.relation):
                results.append(self.session.run(node, code=new_rows, config={**implied, **_NO_HOOKS}))
        cost = total_cost([self.statistics(result) for result in results])
        return Built(from_scratch=False, metadata=cost, hooks_follow=bool(config.post_hook))

    def _rows_to_clear(self, node: Node, batch: Batch, target: "Target", rows: Relation) -> str | None:
        """A condition for a window's old rows. None where dbt's own strategy replaces them."""
        from pipelines.engines.bigquery import table_facts as facts

        assert node.windows and target.old
        # dbt overwrites the partitions that have new rows.
        if node.in_batches and (not batch.replaces or self.engine.row_count(rows)):
            return None
        columns, written = dict(facts.columns(target.old)), node.windows.column
        if found := columns_named([written], columns):
            column, kind = self.engine.quote(found[0]), columns[found[0]]
        elif facts.is_by_ingestion_time(target.old):
            column, kind = facts.INGESTION_TIME, "TIMESTAMP"
        elif node.in_batches:  # dbt does not need its event_time to be among its columns
            return None
        else:
            raise UsageError(f"Its event_time is {written}, and its table has no such column.")
        in_window = batch.windows[0].condition(f"DBT_INTERNAL_DEST.{column}", "bigquery", kind)
        return f"{in_window} and {facts.partition_filter(target.old, 'DBT_INTERNAL_DEST.')}"

    def _prepare(self, node: Node, *, full_refresh: bool) -> str:
        """Compiles the model and then runs its pre-hooks, as dbt does. Returns its SQL."""
        sql = (
            "" if node.kind == "seed" else internals.compile_model(self._runner, node.native_id, full_refresh)
        )
        if self.session.config(node).pre_hook:
            self._runner.run_hooks(node.native_id, "pre_hooks", [True], full_refresh)
        return sql

    def _run_at(
        self, node: Node, stage: Relation, sql: str, config: Mapping[str, Any], *, exists: bool = False
    ) -> RunResult:
        """Grants and the columns' policy tags are left for the published table."""
        docs = {**self.session.config(node).persist_docs, "columns": False}
        config = {**config, **_NO_HOOKS, "grants": {}, "persist_docs": docs}
        code = sql and "{% raw %}" + sql.replace("{%", "{% endraw %}{{ '{%' }}{% raw %}") + "{% endraw %}"
        result = internals.run_at(
            self._runner, node.native_id, stage, exists=exists, config=config, code=code
        )
        if result.status != "success":
            raise EngineError(result.message or "dbt gave no reason.")
        return result

    def cancel(self) -> None:
        internals.forget_finished_jobs(self.session.runner)
        super().cancel()

    def estimate_bytes(self, node: Node) -> int | None:
        if node.refresh is not Refresh.STORED or node.kind == "seed":
            return None
        sql = internals.compile_without_jobs(self.session.runner, node.native_id)
        return self.engine.estimate_bytes(sql) if sql else None


def _can_be_staged(node: Node) -> bool:
    """Another service writes a Python model's table."""
    return not node.file.endswith(".py")


def _is_in_parts(attempt: Attempt) -> bool:
    """Whether it is the full refresh of a microbatch model, whose batches commit one by one."""
    return bool(attempt.batch and attempt.batch.windows[1:])


def as_merge(config: Any) -> dict[str, Any]:
    """The settings with which dbt writes one MERGE, where the model would overwrite whole partitions."""
    if config.get("incremental_strategy") not in ("insert_overwrite", "microbatch"):
        return {}
    partitions = config.get("partition_by") and {**config.get("partition_by"), "copy_partitions": False}
    return {"incremental_strategy": "merge", "unique_key": None, "partition_by": partitions}
