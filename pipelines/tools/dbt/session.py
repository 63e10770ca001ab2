"""A dbt project during one run, with that run's physical names."""

from dataclasses import replace
from typing import Any

from pipelines.core.builder import RunContext
from pipelines.core.engine import Engine
from pipelines.core.errors import EngineError
from pipelines.core.graph import Check, Node
from pipelines.core.naming import Names
from pipelines.sql.guard import Guard
from pipelines.tools.dbt.internals.guarding import guard_adapter
from pipelines.tools.dbt.internals.invocation import AdapterOverrides, Invocation
from pipelines.tools.dbt.internals.runner import NodeRunner, Placement, RunResult
from pipelines.tools.dbt.project import DbtProject


def _runner(project: DbtProject, names: Names, engine: Engine, overrides: AdapterOverrides) -> NodeRunner:
    """The project's last runner, if its names are the same, and otherwise a new one."""
    if project.last_runner:
        known, runner = project.last_runner
        if known.graph is names.graph and known == names:
            return runner
    built_as = {n.native_id: n.kind for n in project.fragment.nodes if n.native_id.startswith("model.")}
    placements = {id_: Placement(names.relation(key), built_as.get(id_)) for id_, key in project.keys.items()}
    schema = names.schema(engine.name, project.settings.schema)
    settings = replace(project.settings, schema=schema)
    invocation = Invocation(
        settings, overrides, saves_sql=not project.reads_secret, footprint=project.footprint()
    )
    # On a branch, whatever else dbt might write goes to a schema that the branch owns.
    runner = NodeRunner(invocation, project.encoded_manifest, placements, schema if names.schemas else None)
    if overrides.connect:
        overrides.connect(runner.adapter, engine, names.config)
    if names.schemas:
        runner.guard = Guard(engine, names)
        guard_adapter(runner.adapter, runner.guard, overrides)
    project.last_runner = names, runner
    return runner


class DbtSession:
    """Has dbt compile and run one project's nodes and checks. It does so only within `runner.session`."""

    def __init__(self, run: RunContext, project: DbtProject, overrides: AdapterOverrides) -> None:
        self.engine = run.workspace.engine(run.workspace.config.projects[project.name].engine)
        self.runner = _runner(project, run.names, self.engine, overrides)
        self.runner.results = project.results

    def config(self, node: Node) -> Any:
        """The model's dbt config, with `.get(name)`."""
        return self.runner.config_of(node.native_id)

    def compile(self, node: Node) -> str:
        """The model's SQL, as `run` would render it."""
        with self.engine.session():
            return self.runner.compile(node.native_id)

    def run(self, step: Node | Check, **options: Any) -> RunResult:
        """Has dbt run one node or check, with the options of `NodeRunner.run`. Failures are raised."""
        with self.engine.session():  # waits for an engine that admits one process at a time
            result = self.runner.run(step.native_id, **options)
        if result.status in ("error", "partial success", "runtime error"):
            raise EngineError(result.message or "dbt gave no reason.")
        return result
