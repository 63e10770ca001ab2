"""Two changes to how Dagster executes a job. Neither affects a job that has nothing of ours in it.

Dagster takes a step as a whole: if it fails, every later step is abandoned. Our op builds many tables, so
the steps next to it are judged output by output. Dagster has a setting for half of this, but it belongs to
the executor, which a library cannot choose, and `execute_in_process` ignores it.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from dagster import DagsterEvent, DagsterEventType, ResourceDefinition
from dagster._core.execution.context.system import StepExecutionContext
from dagster._core.execution.plan import execute_plan
from dagster._core.execution.plan.active import ActiveExecution
from dagster._core.execution.plan.plan import ExecutionPlan
from dagster._core.storage.tags import RESUME_RETRY_TAG

from pipelines.dagster_internals.retries import events_of_retried_runs

OP_TAG = "pipelines/op"
WRAPPER_KEY = "pipelines_steps"


class StepWrapper(ResourceDefinition):
    """As a job's resource named WRAPPER_KEY, it surrounds the execution of each of the job's steps."""

    def __init__(
        self, wrap: Callable[[StepExecutionContext, Iterator[DagsterEvent]], Iterator[DagsterEvent]]
    ) -> None:
        super().__init__(lambda _: None, description="Records the builds of your own assets, for pipelines.")
        self.wrap = wrap
        install_patches()


class _ExecutionByOutput(ActiveExecution):
    """Our op runs whatever became of the steps before it. Those after it need only the outputs they read."""

    def __init__(self, plan: ExecutionPlan, *arguments: Any, **options: Any) -> None:
        self._ours = {step.key for step in plan.steps if OP_TAG in (step.tags or ())}
        self._has_begun = False
        super().__init__(plan, *arguments, **options)

    def _update(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._keep_earlier_successes()
        ended = self._success | self._skipped | self._failed | self._abandoned
        waiting = {key: self._pending.pop(key) for key in self._ours & self._pending.keys()}
        if failed := self._ours & self._failed:
            for key, needs in self._pending.items():
                if needs & failed:
                    self._pending[key] = needs - (failed - self._steps_with_missing_outputs(key))
        super()._update()
        for key, needs in sorted(waiting.items()):
            if needs <= ended:
                self._executable.append(key)
            else:
                self._pending[key] = needs

    def _steps_with_missing_outputs(self, key: str) -> set[str]:
        inputs = self.get_step_by_key(key).step_inputs
        read = (handle for each in inputs for handle in each.get_step_output_handle_dependencies())
        return {handle.step_key for handle in read if handle not in self._step_outputs}

    def _keep_earlier_successes(self) -> None:
        """A retry from failure takes every step after our op, even one that succeeded the first time."""
        context = self._instance_concurrency_context  # only the process that leads the run has one
        if not (context and self._plan.known_state.parent_state):
            return
        run = context._instance.get_run_by_id(context._run_id)
        if not run or RESUME_RETRY_TAG not in run.tags:
            return
        types = {DagsterEventType.STEP_SUCCESS, DagsterEventType.STEP_OUTPUT}
        events = list(events_of_retried_runs(context._instance, run, types, RESUME_RETRY_TAG))
        succeeded = {event.step_key for event in events if event.is_step_success}
        kept = {
            key for key in self._pending.keys() - self._ours if key in succeeded and not self._fans_out(key)
        }
        for key in kept:
            del self._pending[key]
            self._success.add(key)
        outputs = (event for event in events if event.is_successful_output and event.step_key in kept)
        self._step_outputs.update(event.step_output_data.step_output_handle for event in outputs)

    def _fans_out(self, key: str) -> bool:
        return any(output.is_dynamic for output in self.get_step_by_key(key).step_outputs)


@cache
def install_patches() -> None:
    start, execute_step = ExecutionPlan.start, execute_plan.core_dagster_event_sequence_for_step

    def start_by_output(plan: ExecutionPlan, *arguments: Any, **options: Any) -> ActiveExecution:
        has_ours = any(OP_TAG in (step.tags or ()) for step in plan.steps)
        return (_ExecutionByOutput if has_ours else start)(plan, *arguments, **options)

    def execute_wrapped(step_context: StepExecutionContext) -> Iterator[DagsterEvent]:
        wrapper, events = step_context.job_def.resource_defs.get(WRAPPER_KEY), execute_step(step_context)
        return wrapper.wrap(step_context, events) if isinstance(wrapper, StepWrapper) else events

    ExecutionPlan.start = start_by_output  # type: ignore[method-assign, assignment]
    execute_plan.core_dagster_event_sequence_for_step = execute_wrapped
