"""What a sensor must know of the assets that a team has merged with ours by hand.

They have no records, so Dagster's own history says whether they are out of date.
"""

import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from dagster import AssetCheckKey, AssetKey, DagsterInstance, RunRequest

from pipelines.core.graph import Graph, reachable
from pipelines.core.requests import Request, sync_request
from pipelines.dagster_internals.definitions import AssetGraph, is_graph_op
from pipelines.dagster_internals.history import inputs_as_read, latest_materializations, unfulfilled_runs
from pipelines.sensors.run_requests import AUTOMATIC_TAG, REASON_TAG, asset_key, dagster_request, step_ids
from pipelines.sensors.watch import Decision

_RETRY_SECONDS = 30


class MergedAssets:
    """The team's assets that lie between a sensor's `roots` and the tables that the graph builds."""

    def __init__(self, graph: Graph, located: AssetGraph | None, roots: Collection[str]) -> None:
        """`located` has every asset of the code location, if there is one."""
        self._graph = graph
        self._located = located = located or AssetGraph.from_assets([])
        streams = {asset_key(graph, key) for key in roots if graph.nodes[key].external}
        below = self._downstream(asset_key(graph, key) for key in roots) - streams
        self._built = {key for key in below if self._is_built_here(key)}
        above = reachable(self._built, lambda key: located.get(key).parent_keys)
        self.between = {
            key
            for key in (below & above) - self._built
            if located.get(key).is_materializable and not located.get(key).is_partitioned
        }
        # The sources that they write, whose readers the roots therefore feed too.
        self.sources = step_ids(graph, (below & above) - self._built, ()) & graph.nodes.keys()
        self._checks = {
            check
            for key in (*self._built, *self.between)
            for check in located.get(key).check_keys
            if not step_ids(graph, (), [check]) <= graph.checks.keys()
            and located.assets_def_for_key(check).partitions_def is None
        }

    def __bool__(self) -> bool:
        """Whether the sensor's runs need anything that pipelines.toml does not define."""
        return bool(self.sources or self.between or self._checks)

    def decide(
        self, instance: DagsterInstance, decide: Callable[[Collection[str]], Decision]
    ) -> tuple[RunRequest | None, str]:
        """Adds the team's assets to the planner's decision, which is told the ids of the assets that wait."""
        stale, waiting = self._look(instance) if self.between else (set(), set())
        decision = decide(step_ids(self._graph, waiting, ()))
        if not (decision.request or stale):
            blocked = sorted(self.between & waiting)
            return None, f"Waiting for {blocked[0].to_user_string()} to run." if blocked else decision.reason
        reason = decision.reason if decision.request else f"{min(stale).to_user_string()} is out of date."
        tags = {AUTOMATIC_TAG: "true", REASON_TAG: reason}
        request = decision.request or Request(only_outdated=True)
        if not self:
            return dagster_request(self._graph, request, tags), reason
        return self._run_request(request, stale, waiting, tags), reason

    def _look(self, instance: DagsterInstance) -> tuple[set[AssetKey], set[AssetKey]]:
        """Those that are out of date; and those that are running or have just failed, with their readers."""
        runs, now = unfulfilled_runs(instance, self.between), time.time()
        waiting = self._downstream(
            key
            for key, run in runs.items()
            if not run.had_nothing_new and now - (run.ended_at or now) < _RETRY_SECONDS
        )
        inputs = {key: self._tables_under(key) for key in self.between.difference(waiting)}
        latest = latest_materializations(
            instance, {*inputs, *(each for key in inputs for each in inputs[key])}
        )

        def is_stale(key: AssetKey) -> bool:
            if key in runs and runs[key].had_nothing_new:
                return any(
                    latest[each].timestamp > (runs[key].ended_at or 0)
                    for each in inputs[key]
                    if each in latest
                )
            if key not in latest:
                return True
            read = inputs_as_read(latest[key], inputs[key])
            return any(latest[each].storage_id > read[each] for each in inputs[key] if each in latest)

        return set(filter(is_stale, inputs)), waiting

    def _run_request(
        self, request: Request, stale: set[AssetKey], waiting: Collection[AssetKey], tags: dict[str, str]
    ) -> RunRequest:
        """`request`, with the team's assets that it or `stale` leads to, and their readers."""
        graph, located = self._graph, self._located
        planned = {asset_key(graph, key) for key in request.assets}
        theirs = (self._downstream(planned | stale) & self.between).difference(waiting)
        after = (self._downstream(theirs) & self._built).difference(waiting)
        follow = sync_request(graph, step_ids(graph, after | theirs, ()) & graph.nodes.keys())
        # A check that is failing must stop them, as it stops a model.
        inputs = step_ids(graph, {each for key in theirs for each in located.get(key).parent_keys}, ())
        gates = sync_request(graph, inputs & graph.nodes.keys()).checks
        whole = replace(
            request, assets=request.assets | follow.assets, checks=request.checks | follow.checks | gates
        )
        checks = {check for check in self._checks if check.asset_key in planned | after | theirs}
        wanted: list[AssetKey | AssetCheckKey] = [*theirs, *checks]
        together = {each for key in wanted for each in located.get_execution_set_asset_and_check_keys(key)}
        ours = dagster_request(graph, whole, tags)
        return ours.with_replaced_attrs(
            asset_selection=sorted(
                {*(ours.asset_selection or ()), *(k for k in together if isinstance(k, AssetKey))}
            ),
            asset_check_keys=sorted(
                {*(ours.asset_check_keys or ()), *(k for k in together if isinstance(k, AssetCheckKey))}
            ),
        )

    def _is_built_here(self, key: AssetKey) -> bool:
        nodes = self._graph.nodes
        return any(each in nodes and not nodes[each].external for each in step_ids(self._graph, [key], ()))

    def _downstream(self, keys: Iterable[AssetKey]) -> set[AssetKey]:
        return reachable(filter(self._located.has, keys), lambda key: self._located.get(key).child_keys)

    def _tables_under(self, key: AssetKey) -> set[AssetKey]:
        return tables_under(self._located, self._located.get(key).parent_keys)


def tables_under(located: AssetGraph, keys: Iterable[AssetKey]) -> set[AssetKey]:
    """`keys`, and for each view among them, all that its rows come from."""
    return reachable(keys, lambda key: located.get(key).parent_keys if located.get(key).is_virtual else ())


def is_owned_by_team(located: AssetGraph | None, key: AssetKey) -> bool:
    """Whether one of the team's own assets writes or observes a source, and so reports on it."""
    assets = located.get(key).assets_def if located and located.has(key) else None
    return assets is not None and assets.is_executable and not is_graph_op(assets)
