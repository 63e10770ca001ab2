"""A sensor for each stream, and one each for other sources, for the clock and for failures that are fixed."""

import math
import os
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import lru_cache, partial

from dagster import (
    AssetSelection,
    DefaultSensorStatus,
    Failure,
    RepositoryDefinition,
    RunRequest,
    SensorDefinition,
    SensorEvaluationContext,
    SkipReason,
    in_process_executor,
    sensor,
)

from pipelines.core.errors import EngineError, PipelinesError, UnreachableError, redacted
from pipelines.core.graph import Node, Step
from pipelines.core.naming import Names
from pipelines.dagster_internals.definitions import is_standard
from pipelines.dagster_internals.sensors import location_graph, location_of_sensor
from pipelines.sensors.clock import clocked_assets, decide_by_clock
from pipelines.sensors.freshness import FreshnessReporter
from pipelines.sensors.heartbeat import ALWAYS_WITH_WORKER, live_worker, offer_to_worker, worker_problem
from pipelines.sensors.in_flight import busy_steps
from pipelines.sensors.merged import MergedAssets, is_owned_by_team
from pipelines.sensors.recovery import decide_after_fix, unfed_assets
from pipelines.sensors.resting import RESTING, Rest, RestingAssets
from pipelines.sensors.run_requests import asset_key
from pipelines.sensors.staleness import PausedStreams
from pipelines.sensors.watch import Decision, StreamWatch, sensor_names
from pipelines.workspace import LiveWorkspace, Workspace

_STATUS_SECONDS = 10
_SECONDS_PER_STREAM = 4
_OTHER_SOURCES_SECONDS = 60
_RECOVERY_SECONDS, _BILLED_RECOVERY_SECONDS = 15, 300


def build_sensors(live: LiveWorkspace) -> list[SensorDefinition]:
    workspace = live.loaded
    sensors = [_stream_sensor(live, key, name) for key, name in sensor_names(workspace.config).items()]
    others = sorted(workspace.graph.freshness.keys() - workspace.config.streams.keys())
    if others or sensors:
        sensors.append(_freshness_sensor(live, others))
    if clocked := clocked_assets(workspace.config, workspace.graph):
        sensors.append(_clock_sensor(live, clocked))
    if unfed := unfed_assets(workspace.config, workspace.graph):
        sensors.append(_recovery_sensor(live, unfed))
    return sensors


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(shown := redacted(error), PipelinesError):
            raise Failure(str(shown)) from None
        raise


def _reporting_interval(workspace: Workspace) -> int:
    """Beside a worker, a tick only reports freshness. Each costs Dagster about a tenth of a second."""
    executor = workspace.team and workspace.team.defs.executor
    has_worker = os.environ.get(ALWAYS_WITH_WORKER) and (not executor or executor is in_process_executor)
    others = len(workspace.config.streams) - 1
    return _SECONDS_PER_STREAM * others if has_worker else 0


def _report(reporter: FreshnessReporter, context: SensorEvaluationContext, workspace: Workspace) -> None:
    if not is_owned_by_team(location_graph(context), asset_key(workspace.graph, reporter.key)):
        reporter.report(context.instance, workspace)


def _stored(rest: Rest, context: SensorEvaluationContext, sensor: str) -> AbstractContextManager[None]:
    return rest.stored_in(context.instance, f"{location_of_sensor(context) or ''}/{sensor}")


def _busy(
    context: SensorEvaluationContext,
    workspace: Workspace,
    held: Collection[str],
    names: Names,
    wanted: Collection[Step],
) -> set[Step]:
    """The steps that other runs have, and those that build or read a `held` asset."""
    waiting = {step for step in wanted if any(key in held for key in (step.id, *step.reads))}
    return waiting | busy_steps(context.instance, workspace, names, wanted)


def _result(
    context: SensorEvaluationContext, merged: MergedAssets, plan: Callable[[Collection[str]], Decision]
) -> RunRequest | SkipReason:
    request, reason = merged.decide(context.instance, plan)
    if request:
        context.log.info(reason)
    return request or SkipReason(reason)


def _stream_sensor(live: LiveWorkspace, key: str, name: str) -> SensorDefinition:
    defined = live.loaded.graph
    watch, reporter = StreamWatch(live.loaded, key), FreshnessReporter(key)
    roots = [asset_key(defined, each) for each in sorted(watch.assets)]

    @lru_cache(1)
    def learn(repository: RepositoryDefinition | None) -> tuple[MergedAssets, set[str], bool]:
        """The team's assets on the way, the steps that may be asked for, and whether a worker could ask."""
        nonlocal watch
        merged = MergedAssets(defined, repository.asset_graph if repository else None, [key])
        watch = StreamWatch(live.loaded, key, merged.sources) if merged else watch
        # Dagster refuses a request for anything else until the code location is reloaded.
        targets = defined.upstream(watch.assets & defined.nodes.keys())
        known = {*targets, *(check.id for asset in targets for check in defined.checks_on[asset])}
        return merged, known, not merged and (not repository or is_standard(repository))

    def plan(context: SensorEvaluationContext, workspace: Workspace, held: Collection[str]) -> Decision:
        nonlocal watch
        merged, known, _ = learn(context.repository_def)
        if watch.workspace is not workspace:
            watch = StreamWatch(workspace, key, merged.sources)
        new: list[Step] = []

        def unavailable(names: Names, wanted: Collection[Step]) -> set[Step]:
            new.extend(step for step in wanted if step.id not in known)
            # A run adds the checks that it needs by itself, so only a new asset makes others wait.
            waiting: set[Step] = {step for step in new if isinstance(step, Node)}
            return waiting | _busy(context, workspace, held, names, wanted)

        with _stored(watch.rest, context, name):
            decision = watch.decide(unavailable)
        reload = f"{new[0].id} is new. Reload the code location to have it built." if new else ""
        request = decision.request and replace(decision.request, checks=decision.request.checks & known)
        if not (request and request.ids):
            return Decision(None, reload or decision.reason)
        if reload:
            context.log.warning(reload)
        return Decision(request, decision.reason)

    def decide(context: SensorEvaluationContext, workspace: Workspace) -> RunRequest | SkipReason:
        return _result(context, learn(context.repository_def)[0], partial(plan, context, workspace))

    stream = AssetSelection.assets(asset_key(defined, key))

    @sensor(
        name=name,
        description=f"Rebuilds what is out of date downstream of {key}.",
        asset_selection=(stream.downstream() | AssetSelection.assets(*roots)).upstream(),
        minimum_interval_seconds=max(1, math.ceil(watch.min_interval), _reporting_interval(live.loaded)),
        default_status=DefaultSensorStatus.RUNNING,
    )
    def stream_sensor(context: SensorEvaluationContext) -> RunRequest | SkipReason:
        with _plain_errors():
            is_offered = learn(context.repository_def)[2]
            offer_to_worker(context.instance, location_of_sensor(context), name, is_offered)
            if is_offered and live_worker(context.instance, location_of_sensor(context)):
                if not live.loaded.team:  # whose sensors could send any statement
                    live.loaded.engine(watch.engine).keep_warm(only_watches=True)
                _report(reporter, context, live.loaded)
                return SkipReason(
                    worker_problem(context.instance, location_of_sensor(context))
                    or "The warm worker is watching this stream, and starts this sensor's runs."
                )
            workspace = live.current()
            if key not in workspace.config.streams:
                return SkipReason("This stream is no longer in pipelines.toml. Reload the code location.")
            try:
                _report(reporter, context, workspace)
            except UnreachableError:
                raise
            except EngineError:  # such as a misspelt cursor, which must not hold back the tables
                if isinstance(result := decide(context, workspace), RunRequest):
                    return result
                raise
            return decide(context, workspace)

    return stream_sensor


def _clock_sensor(live: LiveWorkspace, keys: Collection[str]) -> SensorDefinition:
    defined = live.loaded.graph
    resting = lru_cache(1)(partial(RestingAssets, keys=keys, after=1))  # an edit ends a rest

    @sensor(
        name="clock",
        description="Rebuilds the tables that depend on the date or the time, and that no stream feeds.",
        asset_selection=AssetSelection.assets(*(asset_key(defined, key) for key in sorted(keys)))
        .downstream()
        .upstream(),
        minimum_interval_seconds=30,
        default_status=DefaultSensorStatus.RUNNING,
    )
    def clock(context: SensorEvaluationContext) -> RunRequest | SkipReason:
        with _plain_errors(), _stored(rest := resting(live.current()), context, "clock"):
            if not (due := rest.due):
                return SkipReason(RESTING)
            workspace = rest.workspace

            def plan(held: Collection[str]) -> Decision:
                decision = decide_by_clock(workspace, due, partial(_busy, context, workspace, held))
                rest.note_assets(due, decision.request.assets if decision.request else ())
                if request := decision.request:
                    request = replace(request, checks=request.checks & defined.checks.keys())
                return Decision(request, decision.reason)

            return _result(context, MergedAssets(defined, location_graph(context), keys), plan)

    return clock


def _recovery_sensor(live: LiveWorkspace, keys: Collection[str]) -> SensorDefinition:
    defined, engines = live.loaded.graph, live.loaded.config.engines
    is_billed = any(engines[defined.nodes[key].engine].capabilities.billed for key in keys)
    resting = lru_cache(1)(partial(RestingAssets, keys=keys))

    @sensor(
        name="after_a_fix",
        description="Builds a failed asset that no stream feeds, once its code or its inputs have changed.",
        asset_selection=AssetSelection.all(include_sources=True),
        minimum_interval_seconds=_BILLED_RECOVERY_SECONDS if is_billed else _RECOVERY_SECONDS,
        default_status=DefaultSensorStatus.RUNNING,
    )
    def after_a_fix(context: SensorEvaluationContext) -> RunRequest | SkipReason:
        with _plain_errors(), _stored(rest := resting(live.current()), context, "after_a_fix"):
            if not (due := rest.due):
                return SkipReason(RESTING)
            workspace = rest.workspace

            def plan(held: Collection[str]) -> Decision:
                busy = partial(_busy, context, workspace, held)
                decision = decide_after_fix(context.instance, workspace, due, busy)
                rest.note_assets(due, decision.request.assets if decision.request else ())
                if not (request := decision.request):
                    return decision
                if new := request.assets - defined.nodes.keys():
                    return Decision(None, f"{min(new)} is new. Reload the code location to have it built.")
                request = replace(request, checks=request.checks & defined.checks.keys())
                return Decision(request if request.ids else None, decision.reason)

            if not (first := plan(())).request:
                return SkipReason(first.reason)
            merged = MergedAssets(defined, location_graph(context), first.request.assets)
            return _result(context, merged, lambda held: plan(held) if held else first)

    return after_a_fix


def _freshness_sensor(live: LiveWorkspace, keys: Collection[str]) -> SensorDefinition:
    reporters, paused, looked_at = [FreshnessReporter(key) for key in keys], PausedStreams(), -math.inf
    # Where there is always a worker, it looks at the streams, and frequent ticks would be wasted.
    is_quick = bool(live.loaded.config.streams) and not os.environ.get(ALWAYS_WITH_WORKER)

    @sensor(
        name="source_freshness",
        description="Judges the sources that are not streams, and the streams whose sensors are off.",
        minimum_interval_seconds=_STATUS_SECONDS if is_quick else _OTHER_SOURCES_SECONDS,
        default_status=DefaultSensorStatus.RUNNING,
    )
    def source_freshness(context: SensorEvaluationContext) -> SkipReason:
        nonlocal looked_at
        problems, location = list[str](), location_of_sensor(context)
        if not live_worker(context.instance, location):
            problems += paused.look(context.instance, location, live.loaded)
        if not is_quick or time.monotonic() - looked_at >= _OTHER_SOURCES_SECONDS:
            looked_at = time.monotonic()
            for reporter in reporters:
                try:
                    _report(reporter, context, live.loaded)
                except PipelinesError as error:
                    problems.append(str(error))
        if problems:
            raise Failure("\n".join(dict.fromkeys(problems)))
        return SkipReason("This sensor only reports. It starts no runs.")

    return source_freshness
