"""A process that keeps the projects loaded, and executes one run after another."""

import gc
import os
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path

from dagster import DagsterInstance, DagsterRun, DagsterRunStatus, JobDefinition

from pipelines.assets.instance import open_instance
from pipelines.assets.jobs import invalid_definitions_as_usage_error, job_for
from pipelines.assets.run_report import RunReport
from pipelines.core.builder import RunContext
from pipelines.core.cancellation import has_abandoned_work
from pipelines.core.errors import PipelinesError
from pipelines.core.graph import PYTHON, Graph, Step
from pipelines.core.report import Listener
from pipelines.core.requests import Forecast, Request
from pipelines.core.secrets import RedactedStream
from pipelines.dagster_internals.definitions import IMPLICIT_ASSET_JOB_NAME
from pipelines.dagster_internals.runs import create_run, end_run, execute_run, planned_work, was_interrupted
from pipelines.dagster_internals.sensors import SENSOR_NAME_TAG, InstigatorState, origin_of, record_tick
from pipelines.dagster_internals.status import withdraw_plans
from pipelines.execution.builders import StepGroup
from pipelines.execution.executor import Execution
from pipelines.execution.progress import problems
from pipelines.sensors.heartbeat import WORKER_TAG
from pipelines.sensors.run_requests import AUTOMATIC_TAG, REASON_TAG, run_config, run_tags, step_ids
from pipelines.workspace import LiveWorkspace, Workspace

_JOBS_KEPT = 32
_OBJECTS_PER_COLLECTION = 100_000  # more than a small run makes, so its garbage waits for its end
_RUNS_PER_FULL_COLLECTION = 25  # Python starts none while runs stay under that threshold
_IDLE_SECONDS = 5  # after these, it gives its connections back


@dataclass(frozen=True)
class Trigger:
    """Why the worker wants a new run."""

    request: Request
    sensor: InstigatorState
    graph_hash: str  # of the graph that the request was planned on
    worker: str
    reason: str
    forecast: Forecast | None = None


@dataclass(frozen=True)
class Task:
    """A run for a warm process to execute."""

    run_id: str
    trigger: Trigger | None = None  # None if the run exists already, and came from the launcher


@dataclass(frozen=True)
class Outcome:
    """How a task ended."""

    summary: str
    ok: bool = True
    recorded: bool = True  # whether the build state shows how it ended, which paces any retry
    stale: bool = False  # the files had changed since the request was planned, so nothing ran
    replace_process: bool = False  # a cancelled run left a thread that would not stop


def serve(pipe: Connection, config_file: Path, env: str | None) -> None:
    """Sends None when warm, then an Outcome for each Task, until the pipe closes."""
    os.setsid()  # Ctrl-C in the terminal is for the supervisor, which stops its runs in order
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it cancels a run, and between runs there is none
    sys.stdout, sys.stderr = RedactedStream(sys.stdout), RedactedStream(sys.stderr)
    live = LiveWorkspace(Workspace.load(config_file, env))
    with open_instance(live.loaded.config) as instance, suppress(EOFError, BrokenPipeError):
        runner = _Runner(instance, live)
        runner.warm_up()
        pipe.send(None)
        for done in count(1):
            if not pipe.poll(_IDLE_SECONDS):
                live.loaded.close()
            outcome = runner.run(pipe.recv())
            pipe.send(replace(outcome, replace_process=has_abandoned_work()))
            gc.collect(1 if done % _RUNS_PER_FULL_COLLECTION else 2)


class _Runner:
    def __init__(self, instance: DagsterInstance, live: LiveWorkspace) -> None:
        self._instance = instance
        self._live = live
        self._workspace: Workspace | None = None
        self._result = RunReport(Graph({}, {}, {}))  # of the run under way
        self._forecast: Forecast | None = None  # for the run under way
        self._job = lru_cache(_JOBS_KEPT)(self._make_job)

    def warm_up(self) -> None:
        with suppress(PipelinesError):  # the first run will report it
            workspace = self._live.current()
            run = RunContext(workspace, workspace.names(create=False), "warm-up", print)
            for group in {StepGroup.of(step) for step in workspace.graph.needs if step.tool != PYTHON}:
                group.builder(run)
        gc.collect()
        gc.freeze()  # or each full collection would walk every library and manifest
        gc.set_threshold(_OBJECTS_PER_COLLECTION)

    def run(self, task: Task) -> Outcome:
        started, trigger = time.time(), task.trigger
        run = None if trigger else self._instance.get_run_by_id(task.run_id)
        try:
            workspace = self._live.current()
        except PipelinesError as error:
            return self._refuse(run, str(error))
        if workspace is not self._workspace:
            self._job.cache_clear()
            self._workspace = workspace
        if trigger:
            if trigger.graph_hash != workspace.graph.hash:
                return Outcome("", stale=True)
            steps = workspace.graph.steps(trigger.request.ids)
            tags = {
                **run_tags(workspace.graph, trigger.request),
                SENSOR_NAME_TAG: trigger.sensor.name,
                AUTOMATIC_TAG: "true",
                REASON_TAG: trigger.reason,
                WORKER_TAG: f"{trigger.worker}/{task.run_id}",
            }
            origin = origin_of(trigger.sensor)
            try:
                job, config = (
                    self._job(IMPLICIT_ASSET_JOB_NAME, steps),
                    run_config(workspace.graph, trigger.request),
                )
                with invalid_definitions_as_usage_error(workspace.config.file.name):
                    run = create_run(self._instance, job, origin, config, tags, task.run_id)
            except PipelinesError as error:
                return Outcome(str(error), ok=False, recorded=False)
        elif run and run.status is not DagsterRunStatus.STARTING:
            end_run(self._instance, run, "It was stopped before it started.")
            return Outcome("Cancelled.")
        elif run:
            planned = planned_work(self._instance, run)
            try:
                steps = workspace.graph.steps(step_ids(workspace.graph, planned.assets, planned.checks))
            except PipelinesError as error:
                return self._refuse(run, str(error))
            job = self._job(run.job_name, steps)
        else:
            return Outcome("It was deleted before it started.")
        self._result = result = RunReport(workspace.graph)
        self._forecast = trigger.forecast if trigger else None
        for engine in {step.engine for step in steps} & workspace.config.engines.keys():
            workspace.engine(engine).keep_warm(only_watches=False)
        # Upkeep waits until the run's events are stored, so readers get to the new data first.
        with workspace.deferred_maintenance(workspace.config.engines):
            failure = execute_run(self._instance, job, run, partial(result.read, job))
            for execution in result.executions:
                execution.stop()
        if trigger:
            record_tick(self._instance, trigger.sensor, run.run_id, started)
        return self._outcome(steps, failure, time.time() - started)

    def _make_job(self, name: str, steps: frozenset[Step]) -> JobDefinition:
        workspace = self._workspace
        assert workspace

        def start(request: Request, listener: Listener, run_id: str) -> Execution:
            forecast, self._forecast = self._forecast, None
            self._result.executions.append(
                Execution(workspace, request, None, listener, run_id, is_warm=True, forecast=forecast)
            )
            return self._result.executions[-1]

        return job_for(workspace, steps, start, name)

    def _refuse(self, run: DagsterRun | None, problem: str) -> Outcome:
        if run:
            planned = planned_work(self._instance, run)
            withdraw_plans(self._instance, run, {*planned.assets, *planned.checks})
        end_run(self._instance, run, problem)
        return Outcome(problem, ok=False, stale=run is None)

    def _outcome(self, steps: frozenset[Step], failure: str | None, seconds: float) -> Outcome:
        report = self._result.whole(steps)
        if self._result.is_cancelled or was_interrupted(failure):
            return Outcome("Cancelled.", recorded=False)
        if report.ok and not failure:
            return Outcome(f"{len(report.built)} built, {len(report.checks)} checked, {seconds:.2f} s")
        if not report.ok:
            return Outcome("\n".join(problems(report)), ok=False)
        return Outcome(str(failure).splitlines()[0], ok=False, recorded=False)
