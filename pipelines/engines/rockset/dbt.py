"""dbt projects on Rockset. The adapter itself is in the top-level `dbt/` folder."""

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from pipelines.core.builder import Attempt, Built
from pipelines.core.errors import EngineError, UsageError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Node, Refresh
from pipelines.tools.dbt.backend import DbtBackend, Kind
from pipelines.tools.dbt.internals.guarding import arguments
from pipelines.tools.dbt.internals.invocation import AdapterOverrides

if TYPE_CHECKING:  # it needs the optional SDK
    from pipelines.engines.rockset.engine import RocksetEngine

_API_WRITES = (
    "add_incremental_docs",
    "create_or_update_query_lambda",
    "create_table",
    "create_view",
    "load_seed",
)


class RocksetDbt(DbtBackend):
    """Stages a table or seed that has checks. Adds query lambdas, which are stored queries with no table."""

    engine: "RocksetEngine"
    materializations = {"query_lambda": Kind("query_lambda", Refresh.LIVE, has_table=False)}
    adapter_overrides = AdapterOverrides(api_writes=dict.fromkeys(_API_WRITES, arguments("relation")))

    @classmethod
    def adjust_nodes(cls, nodes: list[Node]) -> list[Node]:
        for node in nodes:
            if node.in_batches:
                raise UsageError(
                    f"{node.file}: {node.relation.name} is a microbatch model, and Rockset cannot delete a "
                    "batch's old rows, so they would be doubled. Make it an incremental with "
                    "unique_key='_id', or a table."
                )
            if node.windows:
                raise UsageError(
                    f"{node.file}: {node.relation.name} has pipelines_window in its meta, and Rockset cannot "
                    "delete a window's old rows. Remove the setting."
                )
        return nodes

    def build(self, node: Node, attempt: Attempt) -> Built:
        if node.appends:
            return self._append(node, attempt)
        if not attempt.has_checks:
            return super().build(node, attempt)
        engine, table = self.engine, self.run.names.relation(node.key)
        staged = table._replace(name=f"pipelines_next_{fingerprint(table)[:8]}")
        # The hooks name the table itself, so they run before and after the staging.
        self.session.runner.run_hooks(node.native_id, "pre_hooks", [False, True], attempt.full_refresh)
        try:
            result = self.session.run(node, alias=staged.name, config={"pre_hook": [], "post_hook": []})
            attempt.check(staged)
            select = f"SELECT * FROM {engine.render(staged)}"
            engine.replace_table(table, lambda new: engine.insert(new, select))
        finally:
            with suppress(EngineError):  # the next build replaces it
                engine.drop(staged)
        return Built(metadata=self.statistics(result), hooks_follow=bool(self.session.config(node).post_hook))

    def _append(self, node: Node, attempt: Attempt) -> Built:
        """The post-hooks run apart, so that the rows are recorded even if one fails."""
        table = self.run.names.relation(node.key)._replace(database=None)
        self.session.runner.adapter.before_write[table] = attempt.before_append
        try:
            built = self._run_model(node, attempt, {"post_hook": []})
        finally:
            del self.session.runner.adapter.before_write[table]
        return replace(built, hooks_follow=bool(self.session.config(node).post_hook))
