"""Decides which groups of a run's steps may run at the same time."""

from collections import defaultdict
from collections.abc import Collection, Hashable
from contextlib import suppress
from functools import cache, cached_property

from pipelines.core.builder import RunContext
from pipelines.core.errors import EngineError
from pipelines.core.footprint import PROCESS, WORKING_DIRECTORY, Footprint
from pipelines.core.graph import Check, CheckKind, Node, Refresh, Step
from pipelines.core.planner import Plan
from pipelines.execution.builders import StepGroup


class Overlap:
    """Two groups may overlap if neither comes after the other, and their footprints do not conflict.

    So a project's closing hooks still run before anything that reads the project.
    """

    def __init__(self, run: RunContext, plan: Plan, missing: Collection[str]) -> None:
        self._run = run
        self._graph = run.workspace.graph
        self._plan = plan
        self._missing = set(missing)
        self._steps: dict[StepGroup, list[Step]] = defaultdict(list)
        for step in plan.may_run:
            self._steps[StepGroup.of(step)].append(step)
        self._footprint = cache(self._find_footprint)

    def allows(self, one: StepGroup, other: StepGroup) -> bool:
        if (one, other) in self._ordered or (other, one) in self._ordered:
            return False
        return not self._footprint(one).conflicts_with(self._footprint(other))

    def engines(self, group: StepGroup) -> set[str]:
        """Those that the group's steps read or write."""
        steps = self._steps[group] if group.tool == "transfer" else ()
        return {group.engine, *(self._graph.nodes[key].engine for step in steps for key in step.reads)}

    @cached_property
    def _ordered(self) -> set[tuple[StepGroup, StepGroup]]:
        """Each pair of groups in which a step of the first comes before a step of the second."""
        graph, after, planned = self._graph, self._plan.after, self._plan.may_run
        before: dict[Step, set[StepGroup]] = {}
        pairs = set()
        for step in graph.with_needs(planned):
            before[step] = groups = set().union(*(before[need] for need in graph.needs[step]))
            if step in planned:
                groups |= {StepGroup.of(step), *map(StepGroup.of, after.get(step, ()))}
                pairs |= {(group, StepGroup.of(step)) for group in groups}
        return pairs

    def _find_footprint(self, group: StepGroup) -> Footprint:
        workspace, steps = self._run.workspace, self._steps[group]
        nodes = [step for step in steps if isinstance(step, Node)]
        # A build also runs the checks of its table and of a transfer's source, whichever project has them.
        guards = (self._plan.publish_checks, self._graph.source_checks)
        steps = [*steps, *(check for node in nodes for each in guards for check in each.get(node, ()))]
        uses = [PROCESS, *[WORKING_DIRECTORY] * self._may_read_files(steps)]
        footprint = Footprint(frozenset(self._new_schemas(group, nodes)), frozenset(uses))
        for name in self.engines(group):
            footprint |= workspace.engine(name).footprint()
        # A drift check has no project, but builds with that of its asset.
        drifting = (
            self._graph.nodes[s.asset] for s in steps if isinstance(s, Check) and s.kind is CheckKind.DRIFT
        )
        for project in filter(None, {step.project for step in (*steps, *drifting)}):
            footprint |= workspace.project(project).footprint()
        return footprint

    def _new_schemas(self, group: StepGroup, nodes: Collection[Node]) -> set[Hashable]:
        """An engine may fail one of two connections that create the same schema at once."""
        engine = self._run.workspace.engine(group.engine)
        schemas = {self._run.names.relation(node.key).schema for node in nodes if node.key in self._missing}
        if schemas and engine.capabilities.shared:
            with suppress(EngineError):
                schemas -= engine.schemas()
        return {(engine.settings.type, engine.settings.default_database, schema) for schema in schemas}

    def _may_read_files(self, steps: Collection[Step]) -> bool:
        """Whether they read, on an embedded engine, a view that may name a file by a relative path."""
        graph = self._graph
        read = [
            graph.nodes[key] for key in graph.through_views({key for step in steps for key in step.reads})
        ]
        for name in {node.engine for node in read}:
            engine = self._run.workspace.engine(name)
            if engine.capabilities.shared:
                continue
            # SQLX cannot name a file, so its own views are safe.
            others = [
                node for node in read if node.engine == name and (node.external or node.tool != "dataform")
            ]
            if any(not node.has_table or node.refresh is Refresh.LIVE for node in others):
                return True
            try:
                kinds = engine.kinds([self._run.names.relation(node.key) for node in others])
            except EngineError:
                return True
            if "view" in kinds.values():
                return True
        return False
