"""Passes a run's progress to Dagster."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from dagster import DagsterLogManager

from pipelines.assets.events import built_event, check_event, lineage_metadata, still_passing_event
from pipelines.assets.partitions import catching_up, flag_events, partition_key
from pipelines.core.builder import Built
from pipelines.core.graph import CheckKind, Graph, Node, Step
from pipelines.core.report import CheckResult, Listener
from pipelines.core.requests import Request
from pipelines.core.window_plan import Flag, WindowState
from pipelines.dagster_internals.partitions import asked_partitions, plan_partition
from pipelines.dagster_internals.status import get_input_data_version_tag
from pipelines.dagster_internals.steps import PartitionResult, RunStep
from pipelines.execution.executor import Execution
from pipelines.lineage.tracer import trace_new_code
from pipelines.sensors.heartbeat import WORKER_TAG
from pipelines.sensors.new_data import last_reported, report_new_data, version_of
from pipelines.sensors.run_requests import AUTOMATIC_TAG, asset_key

# A step is logged as running after this long, and again each time that it has taken four times as long.
_SLOW_SECONDS = 0.5
_SLOWEST_SHOWN = 5


class Relay(Listener):
    """Queues what the run's threads report, since only the op's own thread may give it to Dagster."""

    execution: Execution  # set before it starts

    def __init__(self, step: RunStep, log: DagsterLogManager, graph: Graph, request: Request) -> None:
        self._step = step
        self._log = log
        self._graph = graph
        self._request = request
        self._queued: deque[Callable[[], Iterable[Any] | None]] = deque()
        self._running: dict[str, float] = {}  # when each step began
        self._logged_after: dict[str, float] = {}
        self._seconds: dict[str, float] = {}
        self._source_versions: dict[str, str | None] = {}
        self._began_at = time.time()
        self._reported: dict[Node, set[str]] = defaultdict(set)  # the partitions that this run materialized
        self._failed_windows: list[tuple[Node, int]] = []
        self.failing_before: set[str] = set()  # steps whose present code had failed before this run

    def log(self, line: str) -> None:
        self._queued.append(partial(self._log.info, line))

    def planned(self, steps: Collection[Step]) -> None:
        run, records = self.execution.context, self.execution.observed.records
        self.failing_before = {
            step.id
            for step, record in records.items()
            if record.failures and record.failed_code == step.code_hash
        }
        if not {AUTOMATIC_TAG, WORKER_TAG} <= self._step.run.tags.keys():  # the worker traces on the side
            trace_new_code(run.workspace, run.names, [s.key for s in steps if isinstance(s, Node)])

    def started(self, step: Step) -> None:
        self._running[step.id] = time.monotonic()

    def built(self, node: Node, built: Built) -> None:
        self._ended(node.key)
        self._queued.append(partial(self._built_events, node, built))

    def checked(self, result: CheckResult) -> None:
        self._ended(result.check.id)
        self._queued.append(partial(self._check_events, result))

    def failed(self, name: str, problem: str) -> None:
        self._ended(name)
        self._queued.append(partial(self._log.error, f"{name} failed: {problem}"))

    def windows_built(self, node: Node, built: Built) -> None:
        self._queued.append(partial(self._materializations, node, built))

    def window_failed(self, node: Node, number: int) -> None:
        self._failed_windows.append((node, number))

    def windows_surveyed(
        self, node: Node, before: WindowState, after: WindowState, built: Collection[int]
    ) -> None:
        self._ended(node.key)
        known = {number for number, flag in before.flagged.items() if flag is Flag.FAILED}
        if any(each is node and number not in known for each, number in self._failed_windows):
            self.failing_before.discard(node.key)  # another window's failure is another incident
        self._queued.append(partial(self._window_events, node, before, after, built))

    def show_failed_windows(self) -> None:
        """Call this if the run is going to fail."""
        step = self._step
        for node, number in () if asked_partitions(step.run) else self._failed_windows:
            assert node.windows
            plan_partition(
                step.instance,
                step.run,
                step.key,
                asset_key(self._graph, node.key),
                partition_key(node.windows, number),
            )

    def _window_events(
        self, node: Node, before: WindowState, after: WindowState, built: Collection[int]
    ) -> Iterator[Any]:
        assert node.windows
        step, key = self._step, asset_key(self._graph, node.key)
        if asked_partitions(step.run):  # a backfill waits to hear of each partition that it asked for
            yield from catching_up(key, node.windows, built, self._reported[node])
        elif AUTOMATIC_TAG not in step.run.tags or before.due or not before.through:
            yield from catching_up(key, node.windows, built, step.instance.get_materialized_partitions(key))
        yield from flag_events(key, node, before, after)

    def _ended(self, name: str) -> None:
        if began := self._running.pop(name, None):
            self._seconds[name] = time.monotonic() - began

    def events(self) -> Iterator[Any]:
        while self._queued:
            yield from self._queued.popleft()() or ()

    def log_running_steps(self) -> None:
        for name, began in list(self._running.items()):
            seconds = time.monotonic() - began
            if seconds > max(_SLOW_SECONDS, 4 * self._logged_after.get(name, 0)):
                self._logged_after[name] = seconds
                self._log.info(f"{name} is running, for {seconds:.1f} s so far.")

    def log_slowest_steps(self) -> None:
        if sum(self._seconds.values()) > _SLOW_SECONDS:
            slowest = sorted(self._seconds.items(), key=lambda item: -item[1])[:_SLOWEST_SHOWN]
            self._log.info("Slowest: " + ", ".join(f"{name} {seconds:.2f} s" for name, seconds in slowest))

    def _materializations(self, node: Node, built: Built) -> Iterator[Any]:
        execution = self.execution
        graph = execution.observed.graph
        versions = self._report_sources(node)
        tags = {
            get_input_data_version_tag(asset_key(graph, key)): versions[key]
            for key in node.deps
            if key in versions
        }
        config = execution.context.workspace.config
        lineage = lineage_metadata(config, graph, node, built.columns) if built.columns else {}
        built = replace(built, metadata={**built.metadata, **lineage})
        event = built_event(self._graph, node, built, tags, selected=node.key in self._request.assets)
        if not node.windows:
            yield event
        elif keys := [partition_key(node.windows, number) for number in built.windows]:
            self._reported[node].update(keys)
            # Otherwise Dagster would call every window unsynced as soon as a source had new rows for one.
            yield PartitionResult(
                event, keys, has_provenance=not any(graph.nodes[key].external for key in node.deps)
            )

    def _built_events(self, node: Node, built: Built) -> Iterator[Any]:
        execution = self.execution
        graph, observed = execution.observed.graph, execution.observed
        yield from self._materializations(node, built)
        # The UI shows a result only beside the materialization that it came with.
        for check in graph.checks_on[node.key]:
            is_run_here = check in execution.plan.steps or check.id in execution.report.checks
            if check.kind is CheckKind.UNIT and not (is_run_here or observed.why_outdated(check)):
                yield still_passing_event(self._graph, check)

    def _check_events(self, result: CheckResult) -> Iterator[Any]:
        self._report_sources(result.check)
        yield check_event(self._graph, result, selected=result.check.id in self._request.checks)

    def _report_sources(self, step: Step) -> dict[str, str]:
        """Reports streams' data before what was made from it. Returns the data versions that were read."""
        graph, known = self.execution.observed.graph, self._source_versions
        read = graph.through_views(step.reads) & self._graph.nodes.keys()
        for key in read - known.keys():
            is_reported = key in self.execution.context.workspace.config.streams or key in graph.freshness
            known[key] = self._report_source(graph.nodes[key]) if is_reported else None
        return {key: version for key in read if (version := known[key])}

    def _report_source(self, node: Node) -> str | None:
        instance, key = self._step.instance, asset_key(self._graph, node.key)
        signal = self.execution.observed.arrival(node.key)
        if not signal or (node.external and self._step.is_built_in_location(key)):
            return None
        last = last_reported(instance, key)
        if last and node.external and not last.is_ours:
            return None
        if last and last.shows(signal):
            return last.version
        if not node.external:  # the sensor reports its new rows, after its own build
            return None
        if not last or last.seen_at < self._began_at:
            # New rows may be old by their own clock, so a promise of freshness waits for the sensor's look.
            at = last.record.timestamp if last and node.key in self._graph.freshness else self._began_at
            metadata = last.metadata if last else {}
            report_new_data(
                instance,
                self._graph,
                node.key,
                signal,
                metadata,
                seen_at=self._began_at,
                arrived_at=at,
                provisional=True,
            )
        return version_of(signal)
