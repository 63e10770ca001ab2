"""The extension point through which an engine changes how dbt projects are read and built."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple

from pipelines.config.registry import engine_spec, engine_types, migrations
from pipelines.core.builder import Attempt, Built, RunContext
from pipelines.core.engine import Row
from pipelines.core.graph import Check, Node, Refresh
from pipelines.core.implicit import Input, InputKind
from pipelines.core.naming import Names
from pipelines.core.settings import EngineSettings
from pipelines.core.workspace import WorkspaceView
from pipelines.tools.dbt.code_hashes import Props
from pipelines.tools.dbt.internals.invocation import AdapterOverrides
from pipelines.tools.dbt.internals.runner import RunResult
from pipelines.tools.dbt.project import PROFILE, DbtProject
from pipelines.tools.dbt.session import DbtSession
from pipelines.tools.dbt.settings import DbtSettings

# Without a full refresh, dbt keeps the old definition of these. They hold no history, so one is safe.
_REDEFINED_BY_FULL_REFRESH = ("seed", "materialized_view")


class Kind(NamedTuple):
    """What a materialization means in the graph. The fields are those of `Node`."""

    name: str  # also the materialization that dbt is asked to run
    refresh: Refresh
    has_table: bool = True
    self_changing: bool = False


_BUILTIN_KINDS = {
    **{
        name: Kind(name, Refresh.STORED)
        for name in ("table", "incremental", "seed", "snapshot", "materialized_view")
    },
    "view": Kind("view", Refresh.LIVE),
    "function": Kind("function", Refresh.LIVE, has_table=False),
}


class DbtBackend:
    """An engine's part in dbt. `EngineSpec.dbt()` returns a subclass, and this class is the default.

    The class attributes and class methods apply when a project is parsed, and their results are cached.
    An instance builds one project's models during one run.

    Every installed engine's subclass may be imported for its `materializations`, so its module must
    not import an optional package.
    """

    # The materializations that the engine's adapter adds to dbt's. They apply on every engine, so that a
    # project written for this one also loads on another. `adjust_kind` says how they differ on this one.
    materializations: ClassVar[Mapping[str, Kind]] = {}
    adapter_overrides: ClassVar[AdapterOverrides] = AdapterOverrides()
    # Whether it uses dbt only through `NodeRunner`, on a lent connection, so that other projects can overlap.
    steps_aside: ClassVar[bool] = False
    # Whether the adapter does nothing for one of dbt's own tests but send its query, so it can be sent again.
    repeats_tests: ClassVar[bool] = False
    # Whether it honours `Batch.replaces`, and whether several windows of one model can be under way.
    replaces_windows: ClassVar[bool] = False
    builds_windows_at_once = False
    # The fields of the adapter's response that are shown with a build.
    reported: ClassVar[tuple[str, ...]] = ("rows_affected",)

    @classmethod
    def adjust_kind(cls, kind: Kind) -> Kind:
        """What a kind of model is on this engine."""
        return kind

    @classmethod
    def adjust_nodes(cls, nodes: list[Node]) -> list[Node]:
        """Makes the changes that depend on how the project's nodes read each other."""
        return nodes

    @classmethod
    def source_files(cls, source: Props) -> str | None:
        """SQL for the files that the adapter reads in place of a source's table, if it does."""
        return None

    @classmethod
    def settings_used(cls, node: Node, connection: EngineSettings) -> list[str]:
        """The engine's keys whose change calls for building `node` again."""
        return []

    def __init__(self, run: RunContext, session: DbtSession) -> None:
        self.run = run
        self.session = session
        self.engine = session.engine

    def cancel(self) -> None:
        """Stops the statements that dbt is running. Called from another thread."""
        self.session.runner.cancel()

    def estimate_bytes(self, node: Node) -> int | None:
        """What building `node` would be billed for, where that is known. Writes nothing."""
        return None

    def build(self, node: Node, attempt: Attempt) -> Built:
        """Builds a model, seed, snapshot or function. Called from any thread."""
        attempt.before_append()
        return self._run_model(node, attempt, {})

    def complete_write(self, node: Node) -> bool:
        """As in `Builder`, for an engine that writes a window in several statements with no transaction."""
        return False

    def run_post_hooks(self, node: Node, detail: Mapping[str, Any]) -> None:
        """Runs the hooks that may not have followed a write that has landed."""
        self.session.runner.run_hooks(node.native_id, "post_hooks", [True, False], self.run.full_refresh)

    def after_commits(self, nodes: Sequence[Node]) -> AbstractContextManager[object]:
        """Surrounds hooks that run once these nodes are published."""
        return self.engine.session()

    def rows(self, sql: str) -> list[Row]:
        """Runs a query that is in the project's dialect."""
        return self.engine.query(sql)

    def checking(self) -> AbstractContextManager[object]:
        """Surrounds a test."""
        return nullcontext()

    def staged_test_config(self, check: Check) -> Mapping[str, Any]:
        """The settings that replace a test's own while it reads a staged version."""
        return {}

    def _run_model(self, node: Node, attempt: Attempt, config: Mapping[str, Any]) -> Built:
        redefine = attempt.code_changed and node.kind in _REDEFINED_BY_FULL_REFRESH
        # Refreshing a bound view would keep readers waiting, and would not add new columns to its `*`.
        redefine |= node.kind == "materialized_view" and self.engine.capabilities.bound_views
        if node.incremental and attempt.exists:
            config = {**config, **self.implied_config(node)}
        if redefine and node.kind == "materialized_view":
            config = {**config, "full_refresh": True}  # `full_refresh: false` would keep the old SQL
        result = self.session.run(node, full_refresh=attempt.full_refresh or redefine, config=config)
        refreshed = node.kind == "incremental" and result.node.config.get("full_refresh")
        keeps_rows = node.kind in ("incremental", "snapshot") and attempt.exists and not refreshed
        return Built(from_scratch=not keeps_rows, metadata=self.statistics(result))

    def implied_config(self, node: Node) -> dict[str, str]:
        """What an existing incremental relies on, if it was written for another type of engine."""
        implied = (each.implied_config(self.run, node, self.session.config(node)) for each in migrations())
        return next(filter(None, implied), {})

    def statistics(self, result: RunResult) -> dict[str, int | float | str]:
        response = result.adapter_response
        return {name: response[name] for name in self.reported if response.get(name) not in (None, -1)}


def backend_for(engine_type: str) -> type[DbtBackend]:
    return engine_spec(engine_type).dbt() or DbtBackend


def backend_of(settings: DbtSettings) -> type[DbtBackend]:
    """That of a project's engine, unless its SQL is translated."""
    stand_in = settings.dialect.stand_in
    return engine_spec(stand_in.type).translated_dbt() if stand_in else backend_for(settings.connection.type)


def profile_inputs(settings: DbtSettings, node: Node) -> list[Input]:
    used = backend_of(settings).settings_used(node, settings.connection)
    return [Input(InputKind.DEFINITION, (PROFILE, name)) for name in used]


def session_outside_a_run(workspace: WorkspaceView, project: DbtProject, names: Names) -> DbtSession:
    """For its manifest, which has these names."""
    overrides = backend_of(project.settings).adapter_overrides
    return DbtSession(RunContext(workspace, names, "", lambda line: None), project, overrides)


def kind_of(materialized: str, connection: EngineSettings) -> Kind:
    """Looks in dbt's materializations, then the engine's, then other engines'. Any other stores a table."""
    added = (
        backend_for(each).materializations.get(materialized) for each in (connection.type, *engine_types())
    )
    kind = _BUILTIN_KINDS.get(materialized) or next(filter(None, added), Kind(materialized, Refresh.STORED))
    follows_inputs = kind.name == "materialized_view" and connection.capabilities.self_updating_views
    return kind._replace(refresh=Refresh.LIVE) if follows_inputs else kind
