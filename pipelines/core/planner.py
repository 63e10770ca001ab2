"""Decides which steps run. Sensors, the worker, `sync`, `plan` and a run under way all ask this planner."""

from collections.abc import Collection
from dataclasses import dataclass, field
from graphlib import TopologicalSorter

from pipelines.core.graph import (
    PYTHON,
    Check,
    CheckKind,
    Node,
    Refresh,
    Step,
    adds_again,
    asset_of,
    reachable,
)
from pipelines.core.naming import Names
from pipelines.core.observation import Cause, Observation, Reason
from pipelines.core.requests import Request

_NEW_CODE = (Cause.NEVER_BUILT, Cause.CODE_CHANGED)
_SAME_ROWS = (Cause.COMMENTS, Cause.UNADOPTED)
_NO_NEW_DATA = (
    Cause.NEW_WINDOW,
    Cause.UNADOPTED,
    Cause.CLOCK,
    Cause.COMMENTS,
    Cause.COMMENTED,
    Cause.INPUT_PLANNED,
)  # of their own


@dataclass
class Plan:
    """What to run, as far as can be told beforehand."""

    steps: dict[Step, Reason] = field(default_factory=dict)  # in order
    # Views and gates that run too if they turn out to be out of date when their turn comes.
    standby: set[Step] = field(default_factory=set)
    # Transfers that only a run can compare with their sources, and the steps that would follow a difference.
    unverified: set[Step] = field(default_factory=set)
    waiting: dict[Step, Step] = field(default_factory=dict)  # steps held back, with what each waits for
    retry_at: float | None = None  # the earliest time at which a waiting step may be tried
    # For an asset with a version to keep: the checks that its new version must pass to be published,
    publish_checks: dict[Node, list[Check]] = field(default_factory=dict)
    # and the other steps that those checks need, or that a step was seen to read, which go before it.
    after: dict[Step, list[Step]] = field(default_factory=dict)

    @property
    def may_run(self) -> set[Step]:
        return {*self.steps, *self.standby, *self.unverified}


class Planner:
    """Plans one request. Observe `scope`, call `plan`, and then ask `reason_to_run` at each step's turn."""

    def __init__(self, names: Names, request: Request, *, with_python: bool = True) -> None:
        """The executor plans without a team's Python steps, which Dagster runs before or after it."""
        self._with_python = with_python
        self._names = names
        self._request = request
        self._graph = graph = names.graph
        assets = request.assets - names.deferred
        self.selected = graph.steps(request.ids - names.deferred)
        self._prerequisites: set[Step] = set()
        if request.with_prerequisites:
            before = {
                s for s in graph.with_needs(self.selected) if s.id not in names.deferred
            } - self.selected
            self._prerequisites = {step for step in before if isinstance(step, Check) or not step.external}
        views = graph.steps(bound_views(names, assets))
        gates = self._checks_before({*graph.steps(assets), *views, *self._prerequisites})
        # The executor runs a build's gates unasked, but a run has to name those to do with Python.
        python = [step for step in self.selected if isinstance(step, Node) and step.tool == PYTHON]
        named = {gate for gate in gates if gate.tool == PYTHON} | self._checks_before(python)
        self._named_gates = named if request.only_outdated and with_python else set()
        steps = self.selected | views | gates
        nodes = (step for step in steps | self._prerequisites if isinstance(step, Node))
        self.scope = steps.union(*map(self._publish_checks, nodes))
        # Their records tell whether an asset's unit tests still hold for a new build.
        self.scope |= {c for key in assets for c in graph.checks_on[key] if c.kind is CheckKind.UNIT}

    def plan(self, observed: Observation, *, now: float | None = None, busy: Collection[Step] = ()) -> Plan:
        """Given `now`, a step that failed waits out its backoff. Steps that are `busy` wait too."""
        wanted = self.selected | {step for step in self._prerequisites if _is_broken(observed, step)}
        wanted = frozenset(s for s in wanted | self._named_gates if self._with_python or s.tool != PYTHON)
        plan = Plan()
        changing: dict[str, str] = {}  # assets whose data the plan changes, with the asset that is built
        by_data: set[str] = set()  # those of them that change for more than the clock
        blocked: dict[Step, Step] = {}
        for step in self._in_order(observed, wanted, plan):
            reads = [
                key for key in (*step.reads, *observed.also_reads.get(step, {}).values()) if key in changing
            ]
            has_new_data = not by_data.isdisjoint(reads)
            changed_by = changing[reads[0]] if has_new_data or (reads and not adds_again(step)) else None
            if changed_by and isinstance(step, Node) and step.refresh is Refresh.LIVE:
                changing[step.key] = changed_by
                by_data.update([step.key] * has_new_data)
            reason = self._reason(observed, step, changed_by, reads) if step in wanted else None
            if now is not None and not reason and step in wanted and observed.is_unadopted(step):
                reason = Reason(Cause.UNADOPTED)  # a sensor does not wait, or it would miss the next late row
            # A check judges the table that is there, so it waits only for steps that were to run.
            waits = blocked if isinstance(step, Node) or not self._request.only_outdated else plan.waiting
            blocker = next((waits[need] for need in self._graph.needs[step] if need in waits), None)
            if asset_of(step) in observed.unreadable:
                blocker = blocker or self._graph.nodes[asset_of(step)]
            elif step in busy:
                blocker = blocker or step
            elif self._is_stopped(observed, step):
                blocker = plan.waiting[step] = step
            elif now is not None and (step in wanted or isinstance(step, Check)):
                retry_at = _backoff_end(observed, step, bool(changed_by))
                if retry_at > now:
                    blocker, plan.retry_at = blocker or step, min(retry_at, plan.retry_at or retry_at)
            if blocker:
                blocked[step] = blocker
                if reason or (step in wanted and blocker.id in observed.unreadable):
                    plan.waiting[step] = blocker
            elif reason:
                plan.steps[step] = reason
                if changed_by or reason.cause not in _SAME_ROWS:
                    changing[step.id] = step.id
                if has_new_data or reason.cause not in _NO_NEW_DATA:
                    by_data.add(step.id)
        if below := self._graph.downstream(observed.unverified):
            follow = (step for step in wanted if step.id in below or not below.isdisjoint(step.reads))
            plan.unverified = {step for step in follow if step not in blocked}
        plan.standby = self._standby(observed, [step for step in plan.may_run if isinstance(step, Node)])
        for step in self._graph.in_order(plan.may_run):
            if isinstance(step, Node) and (step.windows or step.key not in observed.missing):
                self._plan_publish_checks(plan, step)
        return plan

    def _in_order(self, observed: Observation, wanted: frozenset[Step], plan: Plan) -> list[Step]:
        """Also puts each step after the assets that it turned out to read when it last ran."""
        graph, steps = self._graph, self._graph.with_needs(wanted)
        for step, keys in observed.also_reads.items():
            if step in wanted and (others := graph.steps(keys.values()) & wanted):
                plan.after[step] = graph.in_order(others)
        if not plan.after:
            return steps
        needs = {step: (*graph.needs[step], *plan.after.get(step, ())) for step in steps}
        return list(TopologicalSorter(needs).static_order())

    def reason_to_run(self, observed: Observation, step: Step) -> Reason | None:
        """Whether one of a plan's steps must run, now that all before it are done."""
        if step.id in observed.invalidated:
            return Reason(Cause.INVALIDATED)
        reason = self._reason(observed, step, None)
        if not reason and step.id in observed.unverified:
            return Reason(Cause.UNVERIFIED)
        # A view that nobody selected is kept working, but its own edits wait until someone selects it.
        is_bystander = isinstance(step, Node) and step not in self.selected
        return None if reason and is_bystander and reason.cause in _NEW_CODE else reason

    def _reason(
        self, observed: Observation, step: Step, changed_by: str | None, changing: Collection[str] = ()
    ) -> Reason | None:
        if step.id in self._request.done and not _is_left_undone(observed, step, changed_by):
            return None
        is_asked = not self._request.only_outdated and (
            not self._request.span or (isinstance(step, Node) and step.windows)
        )
        if is_asked and step in self.selected and step.id not in self._request.done:
            return Reason(Cause.REQUESTED)
        ignores_data = step.refresh is Refresh.LIVE if isinstance(step, Node) else step.kind is CheckKind.UNIT
        if ignores_data and isinstance(step, Node) and changed_by:
            ignores_data = not any(key in changing for key in observed.rendered_from(step))
        planned = Reason(Cause.INPUT_PLANNED, (changed_by,)) if changed_by and not ignores_data else None
        return observed.why_outdated(step) or planned

    def _is_stopped(self, observed: Observation, step: Step) -> bool:
        """Whether a step has failed that this part of the run cannot try again."""
        is_python_gate = step.tool == PYTHON and step in self.scope and isinstance(step, Check)
        cannot_retry = is_python_gate and not self._with_python and step.id not in self._request.excluded
        return step.id in self._request.stopped or (cannot_retry and bool(observed.record(step).failures))

    def _standby(self, observed: Observation, nodes: Collection[Node]) -> set[Step]:
        # A failing gate gets another try. With `only_outdated`, so does one that has not seen the data.
        gates = {
            gate
            for gate in self._checks_before(nodes)
            if observed.record(gate).failures or (self._request.only_outdated and observed.why_outdated(gate))
        }
        gates |= {
            self._graph.checks[gate] for node in nodes if node.tool == "transfer" for gate in node.gates
        }
        # A view that was never built is left for a run that selects it.
        views = bound_views(self._names, [node.key for node in nodes]) - observed.missing
        return {
            *self._graph.steps(views),
            *(gate for gate in gates if gate.id not in self._names.deferred and gate.tool != PYTHON),
        }

    def _plan_publish_checks(self, plan: Plan, node: Node) -> None:
        """Leaves out a check that needs a step which must follow `node`. It runs after the publish."""
        needs, chosen = self._graph.needs, list[Check]()
        dbt_projects = {node.project} if node.tool == "dbt" else set()  # a process can have only one open
        for check in self._publish_checks(node):
            if check.id in self._request.elsewhere:
                continue
            first = (*needs[check], *plan.after.get(check, ()))
            others = [need for need in first if need is not node and need not in chosen]
            projects = dbt_projects | ({check.project} if check.tool == "dbt" else set())
            before = reachable(others, lambda step: (*needs[step], *plan.after.get(step, ())))
            if node not in before and len(projects) < 2:
                dbt_projects = projects
                chosen.append(check)
                plan.after.setdefault(node, []).extend(others)
        plan.publish_checks[node] = chosen
        plan.standby.update(chosen)

    def _publish_checks(self, node: Node) -> list[Check]:
        return [c for c in self._graph.publish_checks.get(node, ()) if c.id not in self._request.excluded]

    def _checks_before(self, steps: Collection[Step]) -> set[Check]:
        before = reachable(steps, self._graph.needs.__getitem__)
        left_out = self._request.excluded | self._names.deferred
        return {step for step in before if isinstance(step, Check) and step.id not in left_out}


def _is_broken(observed: Observation, step: Step) -> bool:
    """Whether a prerequisite must run. New data in its own inputs is not reason enough for an asset."""
    record, reason = observed.record(step), observed.why_outdated(step)
    is_absent = reason is not None and reason.cause in (Cause.MISSING, *_NEW_CODE)
    return isinstance(step, Check) or is_absent or bool(record.failures) or record.building


def _is_left_undone(observed: Observation, step: Step, changed_by: str | None) -> bool:
    """Whether a retry must take up a step that reported success, as when a hook failed after the write."""
    if isinstance(step, Check):
        return bool(changed_by or observed.why_outdated(step))
    record = observed.record(step)
    return bool(record.failures or record.hooks or record.building) or step.key in observed.missing


def _backoff_end(observed: Observation, step: Step, inputs_will_change: bool) -> float:
    """When a failed step may be tried again. An edit ends the wait, as does new data for a check."""
    record = observed.record(step)
    if not record.retry_at or record.failed_code != step.code_hash:
        return 0
    if isinstance(step, Check):
        has_new_data = inputs_will_change or observed.inputs(step) != record.inputs
    elif step.windows:  # one failed window does not keep the others waiting
        has_new_data = inputs_will_change or observed.failure_hash(step) != record.failed_inputs
        has_new_data |= bool(record.rejected) and observed.rejection_hash(step) != record.rejected
    else:
        has_new_data = bool(record.rejected) and (
            inputs_will_change or observed.rejection_hash(step) != record.rejected
        )
    return 0 if has_new_data else record.retry_at


def bound_views(names: Names, keys: Collection[str]) -> set[str]:
    """The views that building `keys` may drop, leave on the old table, or leave short of a column."""
    graph, engines = names.graph, names.config.engines

    def is_bound(node: Node) -> bool:
        return node.fixes_columns or engines[node.engine].capabilities.bound_views

    def views_of(key: str) -> list[str]:
        children = [graph.nodes[child] for child in graph.children[key]]
        return [
            node.key
            for node in children
            if node.refresh is Refresh.LIVE or (node.kind == "materialized_view" and is_bound(node))
        ]

    return {
        key for key in reachable(keys, views_of) - set(keys) - names.deferred if is_bound(graph.nodes[key])
    }
