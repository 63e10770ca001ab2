"""Builds a dbt project's nodes and runs its tests, for the executor."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from pipelines.core.builder import SAMPLE_ROWS, Attempt, Builder, Built, RunContext, Verdict
from pipelines.core.engine import Row
from pipelines.core.errors import PipelinesError, UsageError
from pipelines.core.graph import Check, CheckKind, Node, Relation, Step
from pipelines.core.implicit import Input, InputList
from pipelines.core.windows import Batch
from pipelines.tools.dbt.backend import backend_of, profile_inputs
from pipelines.tools.dbt.dialect import DIALECT
from pipelines.tools.dbt.internals.tracing import tracing
from pipelines.tools.dbt.passed_tests import note_pass, passes_again
from pipelines.tools.dbt.project import DbtProject
from pipelines.tools.dbt.session import DbtSession
from pipelines.tools.dbt.trace import Trace, TraceScope


class DbtBuilder(Builder):
    """Runs tests itself, and leaves models, seeds and snapshots to the engine's `DbtBackend`."""

    def __init__(self, run: RunContext, project: DbtProject) -> None:
        super().__init__(run, project.name)
        backend = backend_of(project.settings)
        self._session = DbtSession(run, project, backend.adapter_overrides)
        self._backend = backend(run, self._session)
        self._keys = project.keys
        self._reads_secret = project.reads_secret
        self._scope = TraceScope(
            run.workspace.config,
            self._session.engine.name,
            project.definitions.code,
            project.settings.adapter,
        )
        self._rewritten: dict[Step, list[Input]] = {}
        self._settings = project.settings
        self._dialect = project.settings.dialect
        self.has_closing_hooks = self._session.runner.has_end_hooks

    def session(self, nodes: Sequence[Node], checks: Sequence[Check]) -> AbstractContextManager[object]:
        if self._dialect.refusal:
            raise UsageError(self._dialect.refusal)
        if self._dialect.warning:
            self.run.log(f"Warning: {self._dialect.warning}")
        unique_ids = [node.native_id for node in nodes] + [check.native_id for check in checks]
        for setting in self._session.runner.unheeded_settings(unique_ids):
            self.run.log(
                f"Warning: the project '{self.project}' sets a value that does not apply here: {setting}."
            )
        closing = partial(self._backend.after_commits, nodes)
        return self._session.runner.session(unique_ids, self.run, self._session.engine, closing)

    def build(self, node: Node, attempt: Attempt) -> Built:
        is_refused = self._session.config(node).get("full_refresh") is False
        if is_refused and self.run.refreshes(node) and attempt.exists:
            self.run.log(f"{node.key} has `full_refresh: false`, so the full refresh does not apply to it.")
        if self._dialect.can_be_translated:
            attempt.inputs.add(DIALECT)
        for read in profile_inputs(self._settings, node):
            attempt.inputs.add(read)
        trace = Trace(self._scope, node.native_id, attempt.inputs)
        with tracing(trace), self._session.runner.in_batch(node, attempt.batch):
            built = self._backend.build(node, attempt)
        self._rewritten[node] = trace.rewritten()
        return built

    def rewritten_inputs(self, step: Step) -> Collection[Input]:
        return self._rewritten.get(step, ())

    def complete_write(self, node: Node) -> bool:
        return self._backend.complete_write(node)

    def update_comments(self, node: Node) -> None:
        with self._backend.after_commits([node]):
            self._session.runner.persist_docs(node.native_id)

    def hooks_wrote(self, table: Relation, *, is_asset: bool) -> bool:
        runner = self._session.runner
        sent = [*runner.closing_statements, *(() if is_asset else runner.node_statements)]
        return Trace(self._scope, "", InputList()).is_written_by(sent, table)

    def note_held_back(self, steps: Collection[Step]) -> None:
        if self.has_closing_hooks:
            self._session.runner.count_as_skipped([s.native_id for s in steps if s.project == self.project])

    def one_connection(self) -> AbstractContextManager[object]:
        return self._session.engine.session()

    def finish(self, node: Node, detail: Mapping[str, Any], *, with_hooks: bool) -> None:
        if with_hooks:
            self._backend.run_post_hooks(node, detail)
        self._session.runner.count_as_built(node.native_id)

    def check(self, check: Check) -> Verdict:
        return self.check_staged(check, {})

    def check_staged(self, check: Check, staged: Mapping[str, Relation]) -> Verdict:
        moved = {id_: staged[key] for id_, key in self._keys.items() if key in staged} if staged else None
        runner = self._session.runner
        # Rendering a source that has no table may be what loads its rows.
        reads_tables = all(self.run.names.graph.nodes[key].has_table for key in check.reads)
        may_repeat = self._backend.repeats_tests and reads_tables and not staged
        if may_repeat and check.native_id in runner.passed_tests:
            with self._backend.checking():
                if verdict := passes_again(runner, check.native_id):
                    return verdict
        inputs = InputList()
        if self._dialect.can_be_translated:
            inputs.add(DIALECT)
        with self._backend.checking(), tracing(Trace(self._scope, check.native_id, inputs)):
            config = self._backend.staged_test_config(check) if staged else None
            if self._would_bind_to_production(check):
                config = {**(config or {}), "store_failures_as": "table"}
            result = self._session.run(check, moved=moved, config=config)
        sql = "" if self._reads_secret else getattr(result.node, "compiled_code", None) or ""
        if result.status == "pass":
            metadata = self._backend.statistics(result)
            verdict = Verdict(passed=True, failing_rows=0, sql=sql, metadata=metadata, inputs=[*inputs])
            if may_repeat:
                note_pass(runner, result.node, verdict)
            return verdict
        if check.kind is CheckKind.UNIT:
            return Verdict(passed=False, message=result.message or "")
        return Verdict(
            passed=False,
            failing_rows=result.failures,
            sample=self._sample(getattr(result.node, "compiled_code", "")),
            message=result.message or "",
            warning=result.status == "warn",
            sql=sql,
            inputs=[*inputs],
        )

    def _would_bind_to_production(self, check: Check) -> bool:
        """A view of failing rows could keep production from replacing a table that the branch defers."""
        if (
            self.run.names.deferred.isdisjoint(check.reads)
            or not self._session.engine.capabilities.bound_views
        ):
            return False
        return "view" in (self._session.runner.nodes[check.native_id].config.get("store_failures_as") or "")

    @contextmanager
    def keeping_failures(self, checks: Sequence[Check]) -> Iterator[None]:
        engine, runner = self._session.engine, self._session.runner
        tables = [table for check in checks if (table := runner.failures_table(check.native_id))]
        with ExitStack() as stack:
            for table in tables if engine.capabilities.transactions else ():
                from pipelines.tools.transfer.spool import kept_through_rollback  # Arrow is slow to import

                stack.enter_context(kept_through_rollback(engine, table))
            yield

    def _sample(self, sql: str) -> list[Row]:
        with suppress(PipelinesError):  # the verdict does not need a sample
            return self._backend.rows(f"select * from (\n{sql}\n) as failing limit {SAMPLE_ROWS}")
        return []

    def windows_at_once(self, node: Node) -> int:
        is_sql = not node.file.endswith(".py")
        return self._session.engine.settings.threads if is_sql and self._backend.builds_windows_at_once else 1

    def estimate_bytes(self, node: Node, batch: Batch | None = None) -> int | None:
        with self._session.runner.in_batch(node, batch):
            return self._backend.estimate_bytes(node)

    def cancel(self) -> None:
        self._backend.cancel()
