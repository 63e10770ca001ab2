"""Runs one dbt node at a time, through dbt's own runners, on a manifest that stays loaded."""

import pickle
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, chdir, contextmanager, nullcontext
from contextvars import Context, copy_context
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from dbt.artifacts.schemas.batch_results import BatchResults
from dbt.artifacts.schemas.results import RunStatus
from dbt.artifacts.schemas.run import RunResult
from dbt.context.providers import generate_runtime_model_context
from dbt.context.query_header import generate_query_header_context
from dbt.node_types import RunHookType
from dbt.selected_resources import set_selected_resources
from dbt.task.build import BuildTask
from dbt.task.run import ModelRunner
from dbt_common.exceptions import DbtBaseException, DbtRuntimeError

from pipelines.core.builder import RunContext, Verdict
from pipelines.core.cancellation import stop_if_cancelled
from pipelines.core.engine import Engine
from pipelines.core.errors import EngineError
from pipelines.core.graph import Node, Relation
from pipelines.core.turns import stepping_aside, turn
from pipelines.core.windows import Batch, Windowing
from pipelines.sql.guard import Guard
from pipelines.tools.dbt.internals.batches import keep_to_window, set_window, with_batch_hooks
from pipelines.tools.dbt.internals.invocation import (
    ALONE,
    Invocation,
    decode_manifest,
    set_flag,
    without_colours,
)
from pipelines.tools.dbt.internals.tracing import Watched
from pipelines.tools.dbt.lent_connection import LentConnection
from pipelines.tools.dbt.seeds import tidy_seed


class Placement(NamedTuple):
    """Where a node lives, and what it is built as if that is not what the project says."""

    relation: Relation
    materialized: str | None = None


@contextmanager
def _tidied(seed: Any) -> Iterator[None]:
    """Points a seed at a tidied copy of its file, if it needs one."""
    with TemporaryDirectory() as folder:
        file = Path(seed.root_path, seed.original_file_path)
        copy = Path(".tidied", file.name)  # dbt looks in `root_path` for what the project lacks
        if tidy_seed(file, seed.config.delimiter, folder / copy):
            seed.root_path, seed.original_file_path = folder, str(copy)
        yield


class NodeRunner:
    """Runs the nodes of one project under their physical names. It is kept from one run to the next."""

    def __init__(
        self,
        invocation: Invocation,
        encoded: bytes,
        places: Mapping[str, Placement],
        audit_schema: str | None,
    ) -> None:
        """`encoded` is the manifest. Tests store their failures in `audit_schema`, if one is given."""
        self.invocation = invocation
        self._context = Context()
        self._task: Any = None
        # What the last session sent before its on-run-end hooks, and for them.
        self.node_statements: list[str] = []
        self.closing_statements: list[str] = []
        self._sent: list[str] = []
        self._thread = threading.local()
        self.passed_tests: dict[str, tuple[str, Verdict]] = {}  # see `passed_tests.py`
        self.results: list[list[RunResult]] | None = None  # if set, it gets those of each session
        with invocation.active():
            self.manifest = manifest = decode_manifest(encoded)
            self.adapter = invocation.adapter
            # dbt's own description of each node, to be read and not changed.
            self.nodes: dict[str, Any] = {**manifest.nodes, **manifest.sources}
            self.nodes |= {**manifest.functions, **manifest.unit_tests}
            for unique_id, placement in places.items():
                self._place(self.nodes[unique_id], placement)
            for node in manifest.nodes.values():
                if audit_schema and node.unique_id not in places:
                    self._place(node, Placement(Relation(audit_schema, node.alias)))
            manifest.build_flat_graph()
            projects = invocation.config.load_dependencies().values()
            self.adapter.set_macro_resolver(manifest)
        # Macros keep state by changing `graph` and vars, and expect each invocation to begin without it.
        shared = [invocation.config.cli_vars, *(project.vars.vars for project in projects)]
        self._graph = manifest.flat_graph
        self._pristine = [(values, pickle.dumps(values)) for values in shared]
        self._ephemeral = {id_: node for id_, node in manifest.nodes.items() if node.is_ephemeral_model}
        self._hooks = {id_: node for id_, node in manifest.nodes.items() if node.resource_type == "operation"}
        self.has_end_hooks = any(RunHookType.End in node.tags for node in self._hooks.values())
        self.lent = self.adapter.lent = threading.local()  # `connection`, while this thread has one of ours
        self._open_own_connection = self.adapter.connections.open
        self.adapter.connections.open = self._open_connection
        self.on_connect: Callable[[Any], None] = lambda driver: None  # given each connection that dbt opens
        self._stop_statements_on_cancel()
        self.guard: Guard | None = None  # set on a branch

    @contextmanager
    def in_batch(self, node: Node, batch: Batch | None) -> Iterator[None]:
        """Has whatever this thread compiles or runs of a model be about these windows."""
        self._thread.batches = {node.native_id: (node.windows, batch)} if batch else {}
        try:
            yield
        finally:
            self._thread.batches = {}

    def _batch_of(self, unique_id: str) -> tuple[Windowing, Batch] | None:
        return getattr(self._thread, "batches", {}).get(unique_id)

    def config_of(self, unique_id: str) -> Any:
        config, batched = self.nodes[unique_id].config, self._batch_of(unique_id)
        return with_batch_hooks(config, batched[1]) if batched else config

    @contextmanager
    def using(self, connection: Any) -> Iterator[None]:
        """Has dbt use `connection` in this thread, in place of opening its own."""
        self.lent.connection = connection
        try:
            yield
        finally:
            self.lent.connection = None

    def _open_connection(self, connection: Any) -> Any:
        if not (lent := getattr(self.lent, "connection", None)):
            connection = self._open_own_connection(connection)
            self.on_connect(connection.handle)
            return connection
        connection.handle, connection.state = lent, "open"
        return connection

    def _stop_statements_on_cancel(self) -> None:
        execute = self.adapter.execute

        def unless_cancelled(sql: str, *arguments: Any, **options: Any) -> Any:
            stop_if_cancelled()
            self._sent.append(str(sql))
            self._thread.last_statement = str(sql)
            return execute(sql, *arguments, **options)

        self.adapter.execute = unless_cancelled

    def _place(self, node: Any, placement: Placement) -> None:
        relation = placement.relation
        node.database = relation.database or self.invocation.config.credentials.database
        node.schema = relation.schema
        setattr(node, "identifier" if node.resource_type == "source" else "alias", relation.name)
        if placement.materialized:
            node.config.materialized = placement.materialized
        if node.resource_type == "snapshot" and node.config.target_schema:
            node.config.target_schema, node.config.target_database = node.schema, node.database
        if getattr(node, "relation_name", None):
            node.relation_name = str(self.adapter.Relation.create_from(self.invocation.config, node))

    def activate(self, full_refresh: bool, log: Callable[[str], None] | None) -> AbstractContextManager[None]:
        """Starts a dbt invocation that runs no hooks."""
        set_flag(self.invocation.flags, "full_refresh", full_refresh)
        # dbt stores compiled SQL on these nodes, and each invocation must compile them anew.
        self.manifest.nodes.update(deepcopy({**self._ephemeral, **self._hooks}))
        self.manifest.flat_graph = Watched(self._graph)
        for values, saved in self._pristine:
            values.clear()
            values.update(pickle.loads(saved))
        return self.invocation.active(log)

    @contextmanager
    def session(
        self,
        unique_ids: Collection[str],
        run: RunContext,
        engine: Engine,
        closing: Callable[[], AbstractContextManager[object]],
    ) -> Iterator[None]:
        """One dbt invocation, from its on-run-start hooks to its on-run-end hooks, run in `closing`."""
        invocation, manifest, folder = self.invocation, self.manifest, self.invocation.settings.folder
        # An embedded engine opens relative paths from within this process: in SQL that writes a file, and in
        # Python models. No setting redirects those, so the working directory has to be the project's folder.
        in_folder = chdir(folder) if invocation.overrides.needs_project_folder else nullcontext()
        aside = nullcontext if ALONE.takes <= invocation.footprint.takes else stepping_aside
        with self.activate(run.full_refresh, run.log), in_folder:
            set_selected_resources(set(unique_ids))  # for macros that ask what else this run builds
            self._context = copy_context()
            self._task = BuildTask(invocation.flags, invocation.config, manifest)
            if self.results is not None:
                self.results.append(self._task.node_results)
            self._sent = self.node_statements = []
            with ExitStack() as starting:
                with aside():
                    starting.enter_context(engine.session())
                invocation.overrides.start(self.adapter)
                header = generate_query_header_context(invocation.config, manifest)
                self.adapter.connections.set_query_header(header)
                self._prepare_schemas(unique_ids, engine)
                self._run_hooks(RunHookType.Start, {})
            with aside():
                yield
            self._sent = self.closing_statements = []
            if self.has_end_hooks:
                with aside(), closing(), turn(invocation.state):
                    self._run_hooks(RunHookType.End, self._results_for_hooks())

    def unheeded_settings(self, unique_ids: Collection[str]) -> Iterator[str]:
        """What the project asks for by name and will not get, with what happens instead."""
        flags = self.invocation.config.flags
        if self._hooks and flags.get("skip_nodes_if_on_run_start_fails") is False:
            yield "`skip_nodes_if_on_run_start_fails: false`. A failed on-run-start hook stops the build"
        if self._hooks and flags.get("source_freshness_run_project_hooks"):
            yield "`source_freshness_run_project_hooks`. Only `pipelines dbt source freshness` runs hooks"
        for node in (self.nodes[unique_id] for unique_id in unique_ids):
            choice = node.config.get("on_configuration_change")
            if node.config.get("materialized") == "materialized_view" and choice in ("continue", "fail"):
                yield f"`on_configuration_change` of {node.name}. A changed materialized view is created anew"

    def _results_for_hooks(self) -> dict[str, Any]:
        """As in dbt, each node has one result, although we may have had dbt run it in several steps."""
        ran = [result for result in self._task.node_results if result.thread_id != "main"]
        failed_windows = (r for r in ran if r.status == "error" and getattr(r.node, "batch", None))
        results = list({result.node.unique_id: result for result in (*ran, *failed_windows)}.values())
        passed = (r.node for r in results if r.status not in ("error", "fail", "skipped"))
        schemas = sorted({(node.database, node.schema) for node in passed if node.is_relational}, key=str)
        names = list(dict.fromkeys(name for _, name in schemas))
        return {"results": results, "schemas": names, "database_schemas": schemas}

    @contextmanager
    def _connection(self, name: str = "master", node: Any = None) -> Iterator[None]:
        try:
            with self.adapter.connection_named(name, node):
                yield
        except DbtBaseException as error:
            raise EngineError(without_colours(error)) from None

    def _prepare_schemas(self, unique_ids: Collection[str], engine: Engine) -> None:
        nodes = [self.nodes[unique_id] for unique_id in unique_ids]
        stored = [node for node in nodes if node.is_relational or node.resource_type == "function"]
        per_schema = {(node.database, node.schema): node for node in stored}.values()
        relations = (self.adapter.Relation.create_from(self._task.config, node) for node in per_schema)
        schemas = {relation.without_identifier() for relation in relations}
        # Where dbt borrows our connection, this spares it opening one of its own.
        existing = engine.schemas() if engine.capabilities.transactions else ()
        database = self.invocation.config.credentials.database
        with self._connection():
            # An adapter may learn from the nodes which views are dropped when a table is replaced.
            self.adapter.set_relations_cache(per_schema, clear=True, required_schemas=schemas)
        unlisted = (each for each in schemas if each.database != database or each.schema not in existing)
        if new := {s for s in unlisted if not self.adapter.cache.get_relations(s.database, s.schema)}:
            with self._connection():
                self._task.create_schemas(self.adapter, new)

    def _run_hooks(self, when: RunHookType, extras: dict[str, Any]) -> None:
        if not self._hooks:
            return
        with self._connection():
            status = self._task.safe_run_hooks(self.adapter, when, extras)
        if status != RunStatus.Success:
            failed = [r for r in self._task.node_results if r.thread_id == "main" and r.status == "error"]
            raise EngineError(f"dbt_project.yml: {without_colours(failed[-1].message)}")

    def run(
        self,
        unique_id: str,
        *,
        full_refresh: bool = False,
        alias: str | None = None,
        config: Mapping[str, Any] | None = None,
        code: str | None = None,
        moved: Mapping[str, Relation] | None = None,
        at: Relation | None = None,
        is_reported: bool = True,
    ) -> RunResult:
        """Runs a model, seed, snapshot or test, from any thread. An error is in the result, not raised.

        `alias`, `config` and `code` replace the node's own name, settings and SQL for this call.
        `moved` gives other tables to read in place of some nodes'. `at` is like `alias`, with a schema.
        Unless it `is_reported`, on-run-end hooks do not get the result.
        """
        node = self._copy_of(unique_id, full_refresh)
        for name, value in (config or {}).items():
            node.config[name] = value
        if code:
            node.raw_code = code
        if at := Relation(node.schema, alias, node.database) if alias else at:
            self._place(node, Placement(at))
        with _tidied(node) if node.resource_type == "seed" else nullcontext():
            manifest = self._manifest_with(moved) if moved else self.manifest
            return self._in_turn(self._run, node, manifest, is_reported)

    def _in_turn(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Runs dbt's code from any thread, with this project's globals and its session's context."""
        with turn(self.invocation.state):
            return self._context.copy().run(work, *arguments)

    def _copy_of(self, unique_id: str, full_refresh: bool) -> Any:
        node = pickle.loads(pickle.dumps(self.nodes[unique_id]))  # far quicker than `deepcopy`
        if hasattr(node.config, "full_refresh") and node.config.full_refresh is None:
            node.config.full_refresh = full_refresh
        if batched := self._batch_of(unique_id):
            windowing, batch = batched
            node.config = with_batch_hooks(node.config, batch)
            node.config.full_refresh = full_refresh  # or `full_refresh: true` would apply to each window
            set_window(node, windowing, batch.windows[0])
            if not windowing.is_microbatch:
                keep_to_window(node, windowing, batch.windows[0], self.adapter.type())
        return node

    def _manifest_with(self, moved: Mapping[str, Relation]) -> Any:
        """A copy for one call, as other threads are using the manifest."""
        manifest = object.__new__(type(self.manifest))  # `copy` would copy every node
        vars(manifest).update(vars(self.manifest))
        manifest.nodes = {**manifest.nodes, **deepcopy(self._ephemeral)}
        manifest.sources = dict(manifest.sources)
        for unique_id, relation in moved.items():
            node = deepcopy(self.nodes[unique_id])
            self._place(node, Placement(relation))
            (manifest.sources if unique_id in manifest.sources else manifest.nodes)[unique_id] = node
        return manifest

    def run_hooks(
        self,
        unique_id: str,
        which: str,
        transaction: Sequence[bool],
        full_refresh: bool,
        *,
        only: Collection[int] | None = None,
        alias: str | None = None,
    ) -> None:
        """Runs a model's "pre_hooks" or "post_hooks" alone: those whose `transaction` is in the list.

        `only` picks hooks by their positions, and `alias` replaces the name in `this`.
        """

        def run(node: Any) -> None:
            if alias:
                self._place(node, Placement(Relation(node.schema, alias, node.database)))
            with self._connection(node.unique_id, node):
                context = generate_runtime_model_context(node, self.invocation.config, self.manifest)
                hooks = [hook for at, hook in enumerate(context[which]) if only is None or at in only]
                for inside in transaction:
                    context["run_hooks"](hooks, inside_transaction=inside)
                    if self.adapter.connections.get_thread_connection().transaction_open:
                        self.adapter.commit_if_has_connection()

        self._in_turn(run, self._copy_of(unique_id, full_refresh))

    def count_as_built(self, unique_id: str) -> None:
        """Puts a node that an earlier run built among the `results` that on-run-end hooks get."""
        if all(result.node.unique_id != unique_id for result in self._task.node_results):
            result = RunResult(RunStatus.Success, [], "retry", 0, {}, "OK", None, self.nodes[unique_id])
            self._task.node_results.append(result)

    def count_as_skipped(self, unique_ids: Collection[str]) -> None:
        """Puts the nodes that a failure held back among the `results` that on-run-end hooks get."""
        ran = {result.node.unique_id for result in self._task.node_results}
        for unique_id in (each for each in unique_ids if each not in ran):
            self._task.node_results.append(
                RunResult.from_node(self.nodes[unique_id], RunStatus.Skipped, None)
            )

    def persist_docs(self, unique_id: str) -> None:
        """Stores a node's descriptions in its existing table, as its materialization would."""

        def run(node: Any) -> None:
            with self._connection(node.unique_id, node):
                context = generate_runtime_model_context(node, self.invocation.config, self.manifest)
                context["persist_docs"](context["load_relation"](context["this"]), context["model"])
                if self.adapter.connections.get_thread_connection().transaction_open:
                    self.adapter.commit_if_has_connection()

        self._in_turn(run, self._copy_of(unique_id, False))

    def failures_table(self, unique_id: str) -> Relation | None:
        """The table or view in which a test stores its failing rows, if it does."""
        node = self.nodes[unique_id]
        is_stored = self._in_turn(lambda: node.should_store_failures)
        return Relation(node.schema, node.alias) if is_stored else None

    def holds_failures(self, view: Relation) -> bool:
        """Whether a view was made by a test, which may since have been renamed or removed."""
        tests = (node for node in self.nodes.values() if node.resource_type == "test")
        return view.schema.endswith("dbt_test__audit") or any(
            (test.schema, test.alias, test.config.store_failures_as) == (*view[:2], "view") for test in tests
        )

    def _runner_for(self, node: Any) -> Any:
        if getattr(node, "batch", None):  # dbt's own choice would work out the batches for itself
            return ModelRunner(self.invocation.config, self.adapter, node, 1, 1)
        return self._task.get_runner(node)

    def _run(self, node: Any, manifest: Any, is_reported: bool) -> RunResult:
        batched = self._batch_of(node.unique_id)
        result = (
            self._run_windows(node, manifest, *batched)
            if batched
            else self._runner_for(node).safe_run(manifest)
        )
        result.message = result.message and without_colours(result.message)
        if is_reported:
            self.report(result)
        return result

    def report(self, result: RunResult) -> None:
        """One result stands for a model's windows so far, as thousands would fill the memory."""
        results, unique_id = self._task.node_results, result.node.unique_id
        if result.batch_results:
            for earlier in [r for r in results if r.batch_results and r.node.unique_id == unique_id]:
                results[:] = [r for r in results if r is not earlier]
                result.batch_results.successful[:0] = earlier.batch_results.successful
        results.append(result)

    def _run_windows(self, node: Any, manifest: Any, windowing: Windowing, batch: Batch) -> RunResult:
        """Stops at the first that fails."""
        encoded, done = pickle.dumps(node), list[Any]()
        for place, window in enumerate(batch.windows):
            each = pickle.loads(encoded)
            each.config = with_batch_hooks(each.config, Batch((), not place, place == len(batch.windows) - 1))
            each.config.full_refresh = each.config.full_refresh and not place
            set_window(each, windowing, window)
            result = self._runner_for(each).safe_run(manifest)
            if result.status != RunStatus.Success:
                if batch.windows[1:]:
                    result.message = f"The batch from {window.start:%Y-%m-%d %H:%M} failed: {result.message}"
                return result
            done.append(tuple(window))
        result.node.config.full_refresh = node.config.full_refresh
        result.batch_results = BatchResults(successful=done)
        return result

    def compile(self, unique_id: str) -> str:
        """A model's SQL, as `run` would render it."""
        return self._in_turn(self._compile, self._copy_of(unique_id, False))

    def _compile(self, node: Any) -> str:
        with self._connection(node.unique_id, node):
            return self._runner_for(node).compile(self.manifest).compiled_code

    @property
    def last_statement(self) -> str:
        """The last that dbt sent from this thread."""
        return self._thread.last_statement

    def query(self, unique_id: str, sql: str) -> list[Any]:
        """Sends a query as a node's materialization would, and returns its rows."""

        def run(node: Any) -> list[Any]:
            with self._connection(node.unique_id, node):
                try:
                    return list(self.adapter.execute(sql, auto_begin=True, fetch=True)[1].rows)
                except DbtRuntimeError as error:
                    error.add_node(node)
                    raise

        return self._in_turn(run, self.nodes[unique_id])

    def own_connections(self) -> list[Any]:
        """The driver's connections that dbt has open, besides those lent to it. Safe from any thread."""
        # `handle` would open a connection that its own thread has not yet opened.
        known = list(self.adapter.connections.thread_connections.values())
        handles = [connection._handle for connection in known if connection.state == "open"]
        return [handle for handle in handles if not isinstance(handle, LentConnection)]

    def cancel(self) -> None:
        """Has the adapter cancel the statements that are running. Called from another thread."""
        if self.adapter.is_cancelable():
            self._context.copy().run(self._cancel)

    def _cancel(self) -> None:
        with self._connection():
            self.adapter.cancel_open_connections()
