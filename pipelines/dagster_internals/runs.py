"""Creates and executes runs in this process that the UI can cancel and re-execute like any other."""

import signal
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from dagster import (
    AssetCheckKey,
    AssetKey,
    DagsterEvent,
    DagsterInstance,
    DagsterRun,
    DagsterRunStatus,
    JobDefinition,
    OpExecutionContext,
    RunsFilter,
)
from dagster._core.definitions.assets.job.asset_job import IMPLICIT_ASSET_JOB_NAME
from dagster._core.definitions.job_base import InMemoryJob
from dagster._core.definitions.reconstruct import ReconstructableJob, ReconstructableRepository
from dagster._core.execution.api import create_execution_plan, execute_run_iterator
from dagster._core.execution.plan.objects import ErrorSource
from dagster._core.launcher import LaunchRunContext
from dagster._core.remote_origin import (
    ManagedGrpcPythonEnvCodeLocationOrigin,
    RemoteJobOrigin,
    RemoteRepositoryOrigin,
)
from dagster._core.snap import snapshot_from_execution_plan
from dagster._core.storage.tags import REPOSITORY_LABEL_TAG
from dagster._core.types.loadable_target_origin import LoadableTargetOrigin
from dagster._utils.interrupts import capture_interrupts, check_captured_interrupt

from pipelines.dagster_internals.definitions import STANDARD, USUAL_EXECUTORS
from pipelines.dagster_internals.patches import OP_TAG
from pipelines.dagster_internals.retries import RETRY_TAGS

__all__ = ["LaunchRunContext", "ReconstructableJob", "RemoteRepositoryOrigin"]

# The run's log is stored either way. This stops Dagster from also printing it, stack traces and all.
_QUIET = {"console": {"config": {"log_level": "CRITICAL"}}}


def module_origin(module: str, location: str) -> RemoteRepositoryOrigin:
    target = LoadableTargetOrigin(executable_path=sys.executable, module_name=module)
    return RemoteRepositoryOrigin(ManagedGrpcPythonEnvCodeLocationOrigin(target, location), "__repository__")


def create_run(
    instance: DagsterInstance,
    job: JobDefinition,
    origin: RemoteRepositoryOrigin,
    run_config: Mapping[str, Any],
    tags: Mapping[str, str],
    run_id: str | None = None,
) -> DagsterRun:
    """A run of all of `job`, recorded as a subset of the job of that name at `origin`."""
    graph = job.asset_layer.asset_graph
    plan = create_execution_plan(job, run_config)
    return instance.create_run(
        job_name=job.name,
        run_id=run_id,
        run_config=run_config,
        status=None,
        tags={**tags, REPOSITORY_LABEL_TAG: origin.get_label()},
        root_run_id=None,
        parent_run_id=None,
        step_keys_to_execute=None,
        execution_plan_snapshot=snapshot_from_execution_plan(plan, job.get_job_snapshot_id()),
        job_snapshot=job.get_job_snapshot(),
        parent_job_snapshot=job.get_parent_job_snapshot(),
        asset_selection=frozenset(graph.executable_asset_keys),
        asset_check_selection=frozenset(graph.asset_check_keys),
        resolved_op_selection=None,
        op_selection=None,
        remote_job_origin=RemoteJobOrigin(origin, job.name),
        job_code_origin=None,
        asset_graph=graph,
    )


def module_job(
    module: str, assets: Collection[AssetKey], checks: Collection[AssetCheckKey]
) -> ReconstructableJob:
    """A part of a code location's assets, which its own executor can load again in other processes."""
    whole = ReconstructableRepository.for_module(module, "defs").get_reconstructable_job(
        IMPLICIT_ASSET_JOB_NAME
    )
    return whole.get_subset(asset_selection=frozenset(assets), asset_check_selection=frozenset(checks))


def was_interrupted(failure: str | None) -> bool:
    """Given what `execute_run` returned."""
    return "Interrupt" in (failure or "").partition(":")[0]


def execute_run(
    instance: DagsterInstance,
    job: JobDefinition | ReconstructableJob,
    run: DagsterRun,
    on_event: Callable[[DagsterEvent], None] = lambda event: None,
) -> str | None:
    """Executes all of `job` as `run`, and returns its error. SIGINT and SIGTERM cancel it."""
    config = {"ops": run.run_config.get("ops", {}), "loggers": _QUIET}
    whole = run._replace(execution_plan_snapshot_id=None, run_config=config)
    if isinstance(job, JobDefinition):
        whole = whole._replace(asset_selection=None, asset_check_selection=None)
    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))  # Dagster replaces it
        stack.enter_context(capture_interrupts())
        events, runnable = [], InMemoryJob(job) if isinstance(job, JobDefinition) else job
        for event in execute_run_iterator(runnable, whole, instance):
            events.append(event)
            on_event(event)
            source = event.is_step_failure and event.step_failure_data.error_source
            if source is ErrorSource.INTERRUPT or check_captured_interrupt():
                current = instance.get_run_by_id(run.run_id)
                if current and current.status is DagsterRunStatus.STARTED:  # or it would end as a failure
                    ask_to_cancel(instance, current, "Its process was told to stop.")
    for event in events:
        if (event.is_step_failure or event.is_run_failure) and (error := event.event_specific_data.error):  # type: ignore[union-attr]
            return error.to_string()
    return None if any(event.is_job_success for event in events) else "Interrupted."


def step_has_failed(context: OpExecutionContext) -> bool:
    return context.get_step_execution_context().step_exception is not None


class PlannedWork(NamedTuple):
    """What a run's execution plan holds."""

    is_standard: bool  # it has only our ops, and they would run the same in a warm process
    assets: set[AssetKey]
    checks: set[AssetCheckKey]


def planned_work(instance: DagsterInstance, run: DagsterRun) -> PlannedWork:
    if not run.execution_plan_snapshot_id:
        return PlannedWork(False, set(), set())
    plan = instance.get_execution_plan_snapshot(run.execution_plan_snapshot_id)
    outputs = [output.properties for step in plan.steps for output in step.outputs if output.properties]
    return PlannedWork(
        plan.executor_name in USUAL_EXECUTORS
        and len(plan.step_keys_to_execute) == len(plan.steps)
        and all((step.tags or {}).get(OP_TAG) == STANDARD for step in plan.steps),
        {output.asset_key for output in outputs if output.asset_key},
        {output.asset_check_key for output in outputs if output.asset_check_key},
    )


def selection_of(run: DagsterRun) -> tuple[Collection[AssetKey] | None, Collection[AssetCheckKey] | None]:
    return run.asset_selection, run.asset_check_selection


def is_manual_reexecution(run: DagsterRun) -> bool:
    return run.parent_run_id is not None and not any(tag in run.tags for tag in RETRY_TAGS)


def runs_with_status(instance: DagsterInstance, statuses: Sequence[DagsterRunStatus]) -> Sequence[DagsterRun]:
    """Oldest first."""
    return instance.get_runs(RunsFilter(statuses=statuses), ascending=True)


def tag_run(instance: DagsterInstance, run: DagsterRun, name: str, value: str) -> None:
    instance.add_run_tags(run.run_id, {name: value})


def ask_to_cancel(instance: DagsterInstance, run: DagsterRun, why: str | None = None) -> None:
    instance.report_run_canceling(run, why)


def end_run(instance: DagsterInstance, run: DagsterRun | None, why: str) -> None:
    """Gives a final status to a run that no process is executing."""
    if run and run.status is DagsterRunStatus.CANCELING:
        instance.report_run_canceled(run)
    elif run and not run.is_finished:
        instance.report_run_failed(run, why)


def storage_folder(instance: DagsterInstance) -> str:
    """Where the default IO manager keeps values."""
    return instance.storage_directory()


def location_of(run: DagsterRun) -> str | None:
    return run.remote_job_origin.location_name if run.remote_job_origin else None
