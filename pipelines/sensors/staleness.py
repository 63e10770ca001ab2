"""Says why assets are not up to date, and goes on judging a stream while its sensor is off."""

import time
from collections.abc import Collection

from dagster import AssetKey, AssetObservation, DagsterInstance

from pipelines.core.errors import PipelinesError
from pipelines.core.graph import Graph, Node
from pipelines.core.observation import Cause, Reason
from pipelines.core.planner import Planner
from pipelines.core.requests import stream_request
from pipelines.dagster_internals.sensors import stopped_sensors
from pipelines.sensors.freshness import FreshnessReporter
from pipelines.sensors.new_data import last_reported
from pipelines.sensors.run_requests import asset_key
from pipelines.sensors.watch import StreamWatch, sensor_names
from pipelines.state.observer import Observer
from pipelines.workspace import Workspace

LOOK_SECONDS = 5


def held_back(graph: Graph, key: AssetKey, cause: str) -> AssetObservation:
    what = f"the check {cause} to pass" if cause in graph.checks else f"{cause} to be built"
    return AssetObservation(
        key, f"Held back. It waits for {what}.", {"status": "held back", "waits_for": cause}
    )


class _PausedStream:
    def __init__(self, workspace: Workspace, key: str, sensor: str) -> None:
        self.workspace = workspace
        self._key = key
        self._sensor = sensor
        self._watch = StreamWatch(workspace, key)
        self._reporter = FreshnessReporter(key)
        self._judged: object = ()  # the stream's signal when its descendants were last judged
        self._said: dict[Node, tuple[str | None, str]] = {}  # the reason given for each, and its version then
        self._next_look = 0.0

    def look(self, instance: DagsterInstance) -> None:
        if (started := time.monotonic()) < self._next_look:
            return
        try:
            graph = self.workspace.graph
            last = last_reported(instance, asset_key(graph, self._key))
            if last and graph.nodes[self._key].external and not last.is_ours:
                return  # an asset of the team's writes it, and reports that itself
            if self._reporter.report(instance, self.workspace) and self._judged != self._reporter.signal:
                self._say_what_is_outdated(instance)
                self._judged = self._reporter.signal
        finally:
            pause = self._watch.pause_after_look(time.monotonic() - started)
            self._next_look = started + max(pause, self._watch.min_interval)

    def _say_what_is_outdated(self, instance: DagsterInstance) -> None:
        graph, names = self.workspace.graph, self.workspace.names(create=False)
        planner = Planner(names, stream_request(graph, self._key))
        observed = Observer(self.workspace, names).observe(planner.scope, quick=True)
        plan = planner.plan(observed, now=0)  # a time at which all that has failed is still in its backoff
        for node in (step for step in (*plan.steps, *plan.waiting) if isinstance(step, Node)):
            if (blocker := plan.waiting.get(node)) is node:
                continue  # it shows as failed
            key = asset_key(graph, node.key)
            event = held_back(graph, key, blocker.id) if blocker else self._out_of_date(key, plan.steps[node])
            if self._said.get(node) != (said := (event.description, observed.record(node).version)):
                self._said[node] = said
                instance.report_runless_asset_event(event)

    def _out_of_date(self, key: AssetKey, reason: Reason) -> AssetObservation:
        why = f"{reason.keys[0]} is out of date" if reason.cause is Cause.INPUT_PLANNED else str(reason)
        text = f"Out of date, because {why}. The sensor {self._sensor} is off."
        return AssetObservation(key, text, {"status": "out of date", "reason": why})


class PausedStreams:
    """The streams whose sensors are switched off. The worker looks at them, or else a sensor does."""

    def __init__(self) -> None:
        self._streams: dict[str, _PausedStream] = {}

    def look(self, instance: DagsterInstance, location: str | None, workspace: Workspace) -> Collection[str]:
        """Returns the problems with those that could not be read."""
        stopped, problems = stopped_sensors(instance, location), []
        names = {key: name for key, name in sensor_names(workspace.config).items() if name in stopped}
        kept = {key: each for key, each in self._streams.items() if each.workspace is workspace}
        self._streams = {key: kept.get(key) or _PausedStream(workspace, key, names[key]) for key in names}
        for stream in self._streams.values():
            try:
                stream.look(instance)
            except PipelinesError as error:
                problems.append(str(error))
        return problems
