"""Takes a run's claimed steps through their builders. Independent groups of steps run at the same time."""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import nullcontext, suppress
from functools import partial

from pipelines.core.builder import Builder, RunContext
from pipelines.core.cancellation import in_thread, is_cancelled, on_cancel, stop_if_cancelled
from pipelines.core.errors import EngineError, PipelinesError
from pipelines.core.graph import Check, Node, Step
from pipelines.core.planner import Plan
from pipelines.execution.builders import StepGroup
from pipelines.execution.overlap import Overlap
from pipelines.execution.pipeline import StepPipeline
from pipelines.execution.queue import StepQueue


class Dispatcher:
    """Starts a builder for each group that can run, and keeps it until none of its steps is ready.

    A project's group uses only its own engine, so it never holds one while it waits for another.
    """

    def __init__(self, run: RunContext, plan: Plan, queue: StepQueue, pipeline: StepPipeline) -> None:
        self._run = run
        self._queue = queue
        self._pipeline = pipeline
        self._overlap = Overlap(run, plan, pipeline.outcomes.observed.missing)
        self._is_stopping = False

    def run(self) -> None:
        running: dict[Future[None], StepGroup] = {}
        try:
            while True:
                stop_if_cancelled()
                if group := self._next_group(list(running.values())):
                    running[in_thread(partial(self._run_group, group))] = group
                    continue
                if not running:
                    return
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    del running[future]
                    future.result()
        finally:
            self._is_stopping = True
            wait(running)

    def _next_group(self, running: list[StepGroup]) -> StepGroup | None:
        """The first group with work to do that may overlap those that run, and those that wait before it."""
        while True:
            ready, ahead, startable = self._queue.ready, list(running), []
            for group in dict.fromkeys(map(StepGroup.of, ready)):
                if group not in running and all(self._overlap.allows(group, other) for other in ahead):
                    startable.append(group)
                ahead.append(group)
            # Steps with nothing to do go first, so that no builder is started for them.
            steps = (step for step in ready if not running or StepGroup.of(step) in startable)
            idle = [step for step in steps if not self._pipeline.reason_to_run(step)]
            if not idle:
                return next(iter(startable), None)
            stop_if_cancelled()
            for step in idle:
                self._queue.take(step)
                self._queue.finish(step, ok=True)

    def _run_group(self, group: StepGroup) -> None:
        engine = self._run.workspace.engine(group.engine)
        steps = sorted(self._queue.pending_in(group), key=lambda step: step.id)
        nodes = [step for step in steps if isinstance(step, Node)]
        checks = [step for step in steps if isinstance(step, Check)]
        try:
            builder = group.builder(self._run)
            # A transfer uses two engines in turn, and holding one while waiting for the other could deadlock.
            holding = engine.hold() if group.project else nullcontext()
            session = self._pipeline.session(builder, nodes, checks, self._overlap.engines(group))
            with holding, on_cancel(builder.cancel), session:
                self._run_ready_steps(group, builder, engine.settings.threads)
                builder.note_held_back(list(self._queue.held))
        except PipelinesError as error:
            if is_cancelled():
                raise
            self._fail_group(group, str(error))

    def _fail_group(self, group: StepGroup, problem: str) -> None:
        stopped = []
        while step := self._queue.take_next(group):
            stopped.append(step)
        for step in stopped:
            self._pipeline.outcomes.fail(step, problem)
            self._queue.finish(step, ok=False)
        if not stopped:
            self._pipeline.outcomes.report_failure(group.project or group.engine, problem)
        with suppress(EngineError):
            self._pipeline.outcomes.recorder.flush(self._overlap.engines(group))

    def _run_ready_steps(self, group: StepGroup, builder: Builder, threads: int) -> None:
        queue, running = self._queue, dict[Future[bool], Step]()
        billed = self._run.workspace.config.engines[group.engine].capabilities.billed
        try:
            while True:
                stop_if_cancelled()
                if len(running) < threads and not self._is_stopping and (step := queue.take_next(group)):
                    running[in_thread(partial(self._run_step, builder, step))] = step
                    continue
                if not running:
                    return
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    queue.finish(running.pop(future), ok=future.result())
                with suppress(EngineError):  # the flush at the end of the group reports it
                    self._pipeline.outcomes.recorder.flush_if_due(group.engine, billed)
        finally:
            wait(running)

    def _run_step(self, builder: Builder, step: Step) -> bool:
        with self._pipeline.threads[step.engine]:
            stop_if_cancelled()
            return self._pipeline.run(builder, step)
