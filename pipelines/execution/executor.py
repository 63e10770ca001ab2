"""The phases of a run: observe, plan, claim, and then dispatch the steps."""

import time
import uuid
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial

from pipelines.core.builder import RunContext
from pipelines.core.cancellation import in_thread, interruptibly, stop_if_cancelled
from pipelines.core.engine import Claim
from pipelines.core.errors import EngineError, UsageError, redacted
from pipelines.core.graph import Node, Step
from pipelines.core.naming import Names
from pipelines.core.observation import Observation
from pipelines.core.planner import Plan, Planner
from pipelines.core.records import Record
from pipelines.core.report import Listener, Report
from pipelines.core.requests import Forecast, Request
from pipelines.core.secrets import redact
from pipelines.execution.claims import claimed
from pipelines.execution.dispatch import Dispatcher
from pipelines.execution.feeders import prime_streams
from pipelines.execution.outcomes import Outcomes
from pipelines.execution.pipeline import StepPipeline
from pipelines.execution.queue import StepQueue
from pipelines.state.estimates import Estimates
from pipelines.state.observer import Observer
from pipelines.state.upgrade import store_upgraded_records
from pipelines.workspace import Workspace

# A forecast's signals serve for this long. What is built with an outdated one must be built again.
_FORECAST_SECONDS = 1


def execute(
    workspace: Workspace, request: Request, names: Names | None = None, listener: Listener | None = None
) -> Report:
    """Runs a request to its end. KeyboardInterrupt cancels it."""
    execution = Execution(workspace, request, names, listener)
    return interruptibly(execution._run_phases, execution._cancellation)


def refuse_environment(workspace: Workspace, request: Request) -> None:
    for name in workspace.config.projects:
        workspace.project(name).refuse_environment(request)


def names_for(workspace: Workspace, request: Request) -> tuple[Names, bool]:
    """The names to run with, and whether state may be written under them."""
    refuse_environment(workspace, request)
    try:
        return workspace.names(create=True), True
    except UsageError:
        if request.assets:
            raise
        return workspace.names(create=False), False  # checks may read where builds may not write


class Execution:
    """One run of a request."""

    def __init__(
        self,
        workspace: Workspace,
        request: Request,
        names: Names | None = None,
        listener: Listener | None = None,
        run_id: str | None = None,
        *,
        is_warm: bool = False,
        forecast: Forecast | None = None,
    ) -> None:
        """`is_warm` says that the projects are loaded, so that their builders start at once."""
        self._is_warm = is_warm
        self._forecast = forecast
        self._held = ExitStack()
        self._workspace = workspace
        self._request = request
        self._listener = listener or Listener()
        names, writable = (names, True) if names else names_for(workspace, request)
        self._planner = Planner(names, request, with_python=False)
        self._run = RunContext(
            workspace,
            names,
            run_id or uuid.uuid4().hex,
            self._log,
            request.assets,
            request.full_refresh,
            writable,
            request.span,
        )
        self._cancellation = workspace.cancellation()
        self._running: Future[Report] | None = None
        self._recent: Observation | None = None  # its signals serve again, unless the run had to wait
        self.report = Report()
        # What the run goes by, from the time that its listener is told of the plan.
        self.observed, self.plan = Observation(names.graph), Plan()
        self.error: Exception | None = None  # what `run` raised

    @property
    def context(self) -> RunContext:
        return self._run

    @property
    def is_cancelled(self) -> bool:
        return self._cancellation.requested.is_set()

    def cancel(self) -> None:
        """Makes `run` stop soon and raise Cancelled. Called from another thread."""
        self._cancellation.request()

    def start(self) -> Future[Report]:
        """Calls `run` in a thread of its own."""
        self._running = in_thread(self.run)
        return self._running

    def stop(self) -> None:
        """Cancels what `start` began, if it is still running, and gives it some seconds to end."""
        if self._running:
            self._cancellation.stop(self._running)

    def _log(self, line: str) -> None:
        if not self.is_cancelled:  # the tools report each interrupted statement as an error
            self._listener.log(redact(line))

    def run(self) -> Report:
        try:
            return self._cancellation.run(self._run_phases)
        except Exception as error:
            self.error = redacted(error)
            if self.error is not error:
                raise self.error from None
            raise

    def _run_phases(self) -> Report:
        with self._held:
            if self._is_warm:
                engines = {step.engine for step in self._workspace.graph.with_needs(self._planner.scope)}
                # Keeping one engine open saves reopening it for each phase. Keeping two could deadlock.
                if len(engines) == 1:
                    self._held.enter_context(self._workspace.engine(*engines).hold())
            return self._observe_plan_and_dispatch()

    def _observe_plan_and_dispatch(self) -> Report:
        workspace, run, planner = self._workspace, self._run, self._planner
        observer = Observer(workspace, run.names)
        if self._request.assets:
            prime_streams(workspace, run.names, planner.scope)
        observe = partial(observer.observe_again, planner.scope, quick=self._request.quick, to_build=True)
        to_claim, is_first = self._follow_forecast(), True
        while True:
            with claimed(workspace, run.names, to_claim if run.writable else (), self._on_wait) as claims:
                # Another run may have finished some of the work, or made more, before the claim.
                observed = observe(self._recent)
                if is_first and run.writable:
                    store_upgraded_records(workspace, run.names, observed)
                    Estimates(workspace, run.names).store_exact_looks(observed)
                plan = planner.plan(observed)
                if plan.may_run <= to_claim:
                    if to_claim:
                        self._dispatch(observed, plan, claims)
                    break
            to_claim |= plan.may_run  # it only grows, so the loop ends however the inputs change
            self._recent, is_first = observed, False
        stop_if_cancelled()
        self._report_steps_not_run(observed, plan)
        return self.report

    def _follow_forecast(self) -> set[Step]:
        """Returns the steps to claim before the first look."""
        if not (forecast := self._forecast):
            return set()
        scope = self._planner.scope
        if forecast.signals and time.time() - forecast.seen_at < _FORECAST_SECONDS:
            records = {step: Record(forecast.versions.get(step.id, "")) for step in scope}
            self._recent = Observation(self._run.names.graph, records, signals=dict(forecast.signals))
        return {step for step in scope if step.id in forecast.steps}

    def _dispatch(self, observed: Observation, plan: Plan, claims: Mapping[str, Claim]) -> None:
        workspace, run = self._workspace, self._run
        self.observed, self.plan = observed, plan
        self._listener.planned(plan.may_run)
        self._prepare_state(claims.keys() - {step.engine for step in observed.records})
        outcomes = Outcomes(run, observed, claims, self.report, self._listener)
        pipeline = StepPipeline(run, self._planner, plan, claims, outcomes)
        queue = StepQueue(workspace.graph, plan)
        with workspace.deferred_maintenance(claims):
            Dispatcher(run, plan, queue, pipeline).run()
            pipeline.finish(queue.held)
            self._held.close()  # after the last look, which is quicker than reopening

    def _prepare_state(self, engines: Iterable[str]) -> None:
        for engine in map(self._workspace.engine, sorted(engines)):
            if engine.capabilities.transactions and engine.settings.threads > 1:
                with suppress(EngineError):  # the builds will report it
                    engine.records.prepare(self._run.names.state_schema(engine.name))

    def _on_wait(self, engine: str) -> None:
        self._recent = None
        self._held.close()
        self._run.log(f"Waiting for another run that is writing to these tables on {engine}.")

    def _report_steps_not_run(self, observed: Observation, plan: Plan) -> None:
        """They were up to date, or they need an engine that cannot be read, or a step that failed."""
        report = self.report
        done = {*report.built, *report.checks, *report.failed, *report.held}
        for step in observed.graph.in_order(step for step in self._planner.selected if step.id not in done):
            if cause := plan.waiting.get(step):
                if cause.id in observed.unreadable and cause.id not in report.failed:
                    report.failed[cause.id] = observed.unreadable[cause.id]
                    self._listener.failed(cause.id, observed.unreadable[cause.id])
                if cause is not step:
                    report.held[step.id] = cause.id
            elif isinstance(step, Node):
                report.unchanged.append(step.key)
        if deferred := sorted(self._request.assets & self._run.names.deferred):
            report.unchanged += deferred
            self._run.log(f"{len(deferred)} of the selected assets are production's, and are read there.")
