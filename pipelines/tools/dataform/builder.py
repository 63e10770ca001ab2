"""Builds a Dataform project's actions, and runs its assertions and unit tests."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from pipelines.config.registry import engine_spec
from pipelines.core.builder import SAMPLE_ROWS, Attempt, Builder, Built, RunContext, Verdict
from pipelines.core.errors import PipelinesError, UsageError
from pipelines.core.graph import Check, Node, Relation
from pipelines.core.naming import Names
from pipelines.core.windows import Batch
from pipelines.sql.guard import Guard
from pipelines.sql.scripts import script_of, split_query, terminated
from pipelines.tools.dataform.actions import Action, Actions
from pipelines.tools.dataform.backend import Backend
from pipelines.tools.dataform.resolver import Resolver
from pipelines.tools.dataform.tables import TableBuild
from pipelines.tools.dataform.unit_tests import run_unit_test
from pipelines.tools.dataform.windows import for_dry_run, in_window

if TYPE_CHECKING:
    from pipelines.tools.dataform.notebooks import NotebookRun

_HOSTED_ONLY = {"data_preparation": "a data preparation", "property_graph": "a property graph"}


class SqlxBuilder(Builder):
    """Decides how each action is built, and leaves running the SQL to the engine's backend."""

    def __init__(self, run: RunContext, actions: Actions) -> None:
        super().__init__(run, actions.project)
        self._actions = actions
        self._engine = run.workspace.engine(actions.engine)
        self._resolver = Resolver(actions, run.names)
        self._guard = Guard(self._engine, run.names) if run.names.schemas else None
        self._backend = self._make_backend(run.names)
        self._schemas: set[tuple[str, str | None]] = set()
        self._kinds: dict[Relation, str | None] = {}
        self._schemas_lock = threading.Lock()
        self._notebooks: set[NotebookRun] = set()

    def _make_backend(self, names: Names) -> Backend:
        backend = engine_spec(self._engine.settings.type).dataform()
        if backend is None:
            from pipelines.tools.dataform.translated import TranslatedBackend

            backend = TranslatedBackend
        return backend(self._engine, self._actions, Resolver(self._actions, names), names)

    def session(self, nodes: Sequence[Node], checks: Sequence[Check]) -> AbstractContextManager[object]:
        # Ask for every table's kind at once, because each query of a large catalog is slow.
        relations = [self.run.names.relation(node.key) for node in nodes if node.has_table]
        found = self._engine.kinds(relations)
        self._kinds = {relation: found.get(relation) for relation in relations}
        return nullcontext()

    def build(self, node: Node, attempt: Attempt) -> Built:
        action, built = self._runnable(node.native_id), None
        for read in node.implicit:
            attempt.inputs.add(read)
        try:
            built = self._build(action, node, attempt)
            return built
        finally:
            if not built or built.invalidated or action.kind == "notebook" or action.operations:
                self._kinds = {}  # other tables may have come or gone

    def _build(self, action: Action, node: Node, attempt: Attempt) -> Built:
        relation = self.run.names.relation(node.key)
        if action.kind == "notebook":
            return self._run_notebook(action)
        if action.kind == "operation":
            scripts = [script for script in action.spec.get("queries", ()) if terminated(script)]
            for script in scripts:
                self._resolver.guard(self._guard, action, script)
            self._ensure_schema(relation)
            return self._backend.run_operation(action, relation if node.has_table else None, scripts, attempt)
        kinds = self._kinds
        existing = kinds.pop(relation) if relation in kinds else self._engine.kind(relation)
        # As in Dataform, what an operation made earlier in this run does not count as history.
        build = TableBuild.plan(action, relation, existing, attempt.full_refresh or not attempt.exists)
        if node.windows and attempt.batch:
            build = in_window(build, node.windows, attempt.batch.windows[0])
        self._resolver.guard(self._guard, action, script_of(build.before, build.query, build.after))
        if build.incremental and attempt.full_refresh:
            self.run.log(f"{node.key} is protected, so it keeps its rows through a full refresh.")
        if not existing:
            self._ensure_schema(relation)
        return self._backend.write(build, attempt)

    def finish(self, node: Node, detail: Mapping[str, Any], *, with_hooks: bool) -> None:
        action, relation = self._actions.by_id[node.native_id], self.run.names.relation(node.key)
        if with_hooks and action.kind in ("table", "incremental"):
            build = TableBuild.plan(action, relation, "table", bool(detail.get("whole")))
            self._resolver.guard(self._guard, action, script_of(build.before, build.after))
            self._backend.finish(build)

    def is_atomic(self, node: Node) -> bool:
        return node.kind != "notebook" and super().is_atomic(node)

    def check(self, check: Check) -> Verdict:
        return self._check(check, self._backend)

    def check_staged(self, check: Check, staged: Mapping[str, Relation]) -> Verdict:
        names = self.run.names
        return self._check(
            check, self._make_backend(replace(names, redirected={**names.redirected, **staged}))
        )

    def _check(self, check: Check, backend: Backend) -> Verdict:
        action = self._runnable(check.native_id)
        if action.kind == "test":
            return run_unit_test(backend, action)
        query = split_query(action.spec.get("query", ""))[0]
        self._resolver.guard(self._guard, action, query)
        with self._engine.session():
            failing = backend.count(query)
            sample = backend.rows(query, limit=SAMPLE_ROWS) if failing else []
        return Verdict(not failing, failing, sample, inputs=check.implicit)

    def windows_at_once(self, node: Node) -> int:
        return self._engine.settings.threads if self._engine.capabilities.shared else 1

    def estimate_bytes(self, node: Node, batch: Batch | None = None) -> int | None:
        action, relation = self._actions.by_id[node.native_id], self.run.names.relation(node.key)
        if not self._engine.capabilities.billed or action.spec.get("jitCode"):
            return None
        if action.kind == "operation":
            sizes = [self._backend.estimate_bytes(script) for script in action.spec.get("queries", ())]
            return None if None in sizes else sum(filter(None, sizes))
        if action.kind not in ("table", "incremental", "materialized_view"):
            return None
        build = TableBuild.plan(action, relation, self._engine.kind(relation), self.run.full_refresh)
        if node.windows and batch:
            build = in_window(build, node.windows, batch.windows[0])
        return self._backend.estimate_bytes(for_dry_run(build))

    def cancel(self) -> None:
        for notebook in list(self._notebooks):
            notebook.cancel()

    def _runnable(self, native_id: str) -> Action:
        action = self._actions.by_id[native_id]
        what = "just-in-time code" if action.spec.get("jitCode") else _HOSTED_ONLY.get(action.kind)
        if what:
            raise PipelinesError(
                f"{action.file}: {action.id} is {what}, which is not supported here. Rewrite it as SQLX, "
                "or disable it and run it in Google's Dataform service."
            )
        warehouse = self._actions.settings.get("warehouse", "bigquery")
        if warehouse != "bigquery":
            raise PipelinesError(
                f"{action.file}: the project's warehouse is '{warehouse}', but only BigQuery SQL runs here."
            )
        return action

    def _ensure_schema(self, relation: Relation) -> None:
        with self._schemas_lock:
            if (relation.schema, relation.database) not in self._schemas:
                self._engine.create_schema(relation.schema, relation.database)
                self._schemas.add((relation.schema, relation.database))

    def _run_notebook(self, action: Action) -> Built:
        config = self.run.workspace.config
        if self.run.names.schemas and self._engine.capabilities.shared:
            raise UsageError(
                f"{action.file}: refused on a branch, because a notebook may write to production. "
                "Leave it out with --select, or run it with --env prod."
            )
        try:
            from pipelines.tools.dataform.notebooks import NotebookRun
        except ModuleNotFoundError as error:
            raise PipelinesError(
                f"Notebooks need {error.name}. Install dagster-sql-pipelines with its [notebooks] extra."
            ) from None
        file = config.root / action.file
        notebook = NotebookRun(action.spec["notebookContents"], file.parent)
        copy = config.local_dir / "notebooks" / f"{quote(action.key.replace('/', '.'))}.ipynb"
        self._engine.close()  # the notebook may open an embedded engine's file itself
        self._notebooks.add(notebook)
        try:
            notebook.run(copy)
        finally:
            self._notebooks.discard(notebook)
        return Built(metadata={"executed_notebook": copy})
