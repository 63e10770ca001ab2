"""Changes to how Dagster executes a job. None affects a job that has nothing of ours in it.

Dagster takes a step as a whole: if it fails, every later step is abandoned. Our op builds many tables, so
the steps next to it are judged output by output. Dagster has a setting for half of this, but it belongs to
the executor, which a library cannot choose, and `execute_in_process` ignores it.

In one process, Dagster sets up every resource before the first step, and gives up the run if one fails.
Here that fails only the steps that use it, as it would with a process for each step.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from dagster import (
    DagsterEvent,
    DagsterEventType,
    DagsterResourceFunctionError,
    InitResourceContext,
    JobDefinition,
    ResourceDefinition,
)
from dagster._core.definitions.assets.job import asset_job
from dagster._core.execution import resources_init
from dagster._core.execution.context.system import StepExecutionContext
from dagster._core.execution.plan import execute_plan
from dagster._core.execution.plan.active import ActiveExecution
from dagster._core.execution.plan.objects import StepSuccessData
from dagster._core.execution.plan.plan import ExecutionPlan
from dagster._core.storage.tags import RESUME_RETRY_TAG

from pipelines.dagster_internals.retries import events_of_retried_runs

OP_TAG = "pipelines/op"
WRAPPER_KEY = "pipelines_steps"
WINDOWS_KEY = "time_windows"  # in the metadata of an asset whose partitions are its own windows
WITHOUT_HOOKS = StepSuccessData(
    duration_ms=0.0
)  # for a step that ends well although its code did not succeed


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


@dataclass(frozen=True)
class _BrokenResource:
    """Stands in for a resource that could not be set up."""

    error: DagsterResourceFunctionError


def _broken_among(resources: Any) -> _BrokenResource | None:
    return next((each for each in resources if isinstance(each, _BrokenResource)), None)


def _set_up_or_stand_in(context: InitResourceContext, stages: Iterator[Any]) -> Iterator[Any]:
    """`stages` yields the resource, and tears it down when it is resumed."""
    if not (broken := _broken_among(context.resources)):
        try:
            resource = next(stages)
        except DagsterResourceFunctionError as error:
            broken = _BrokenResource(error)
    if broken:
        yield resources_init.InitializedResource(broken, "0ms", False)
    else:
        yield resource
        yield from stages


def _failed_start(context: StepExecutionContext, broken: _BrokenResource) -> Iterator[DagsterEvent]:
    yield DagsterEvent.step_start_event(context)
    raise broken.error


@cache
def install_patches() -> None:
    required_resources = JobDefinition.get_required_resource_defs
    set_up, trigger_hooks = resources_init.single_resource_event_generator, execute_plan._trigger_hook
    start, execute_step = ExecutionPlan.start, execute_plan.core_dagster_event_sequence_for_step

    def start_by_output(plan: ExecutionPlan, *arguments: Any, **options: Any) -> ActiveExecution:
        has_ours = any(OP_TAG in (step.tags or ()) for step in plan.steps)
        return (_ExecutionByOutput if has_ours else start)(plan, *arguments, **options)

    def execute_wrapped(step_context: StepExecutionContext) -> Iterator[DagsterEvent]:
        wrapper, events = step_context.job_def.resource_defs.get(WRAPPER_KEY), execute_step(step_context)
        if not isinstance(wrapper, StepWrapper):
            return events
        if OP_TAG not in (step_context.step.tags or ()) and (broken := _broken_among(step_context.resources)):
            events = _failed_start(step_context, broken)
        return wrapper.wrap(step_context, events)

    def required_with_wrapper(job: JobDefinition) -> Any:
        """A resource is told only of these, so this is how it knows that the job is one of ours."""
        wrapper = job.resource_defs.get(WRAPPER_KEY)
        return {**required_resources(job), WRAPPER_KEY: wrapper} if wrapper else required_resources(job)

    def set_up_resource(context: InitResourceContext, *arguments: Any) -> Any:
        stages = set_up(context, *arguments)
        is_ours = context.run and WRAPPER_KEY in context._all_resource_defs
        return _set_up_or_stand_in(context, stages) if is_ours else stages

    def trigger_due_hooks(context: StepExecutionContext, events: Any) -> Iterator[DagsterEvent]:
        is_due = not any(event.event_specific_data is WITHOUT_HOOKS for event in events)
        return trigger_hooks(context, events) if is_due else iter(())

    def common_partitions(
        asset_graph: Any,
        asset_keys: Any,
        allow_different_partitions_defs: bool,
        required_partitions_def: Any = None,
    ) -> Any:
        """A windowed model needs no partition to run, so it may share a job with any other asset."""
        nodes = [asset_graph.get(key) for key in asset_keys]
        used = {required_partitions_def, *(node.partitions_def for node in nodes)} - {None}
        if len(used) > 1 and not allow_different_partitions_defs:
            nodes = [node for node in nodes if WINDOWS_KEY not in node.metadata]
        keys = [node.key for node in nodes]
        return infer_partitions(asset_graph, keys, allow_different_partitions_defs, required_partitions_def)

    def reads_partitions(context: StepExecutionContext, input_name: str) -> bool:
        """Our op's inputs go by their latest events, as its run need have no partition to map from."""
        return OP_TAG not in (context.step.tags or ()) and has_partitions(context, input_name)

    has_partitions = StepExecutionContext.has_asset_partitions_for_input
    StepExecutionContext.has_asset_partitions_for_input = reads_partitions  # type: ignore[method-assign, assignment]
    infer_partitions = asset_job._infer_and_validate_common_partitions_def
    asset_job._infer_and_validate_common_partitions_def = common_partitions
    execute_plan._trigger_hook = trigger_due_hooks  # type: ignore[assignment]
    JobDefinition.get_required_resource_defs = required_with_wrapper  # type: ignore[method-assign, assignment]
    ExecutionPlan.start = start_by_output  # type: ignore[method-assign, assignment]
    execute_plan.core_dagster_event_sequence_for_step = execute_wrapped
    resources_init.single_resource_event_generator = set_up_resource  # type: ignore[assignment]
