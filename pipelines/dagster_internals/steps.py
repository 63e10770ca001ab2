"""One step of a Dagster run: what it was given, what came before it, and how it reports."""

import re
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from logging import LogRecord
from typing import Any, NamedTuple

from dagster import (
    AssetCheckEvaluation,
    AssetCheckKey,
    AssetCheckResult,
    AssetKey,
    AssetMaterialization,
    AssetObservation,
    DagsterEvent,
    DagsterEventType,
    JobDefinition,
    MaterializeResult,
    Output,
    RetryRequested,
)
from dagster._core.definitions.assets.definition.asset_spec import AssetExecutionType
from dagster._core.definitions.assets.graph.asset_graph import AssetGraph
from dagster._core.definitions.data_version import DATA_VERSION_IS_USER_PROVIDED_TAG, DATA_VERSION_TAG
from dagster._core.errors import DagsterAssetCheckFailedError
from dagster._core.events import EngineEventData
from dagster._core.execution.context.system import StepExecutionContext
from dagster._core.execution.plan.execute_step import _get_output_asset_events
from dagster._core.execution.plan.instance_concurrency_context import InstanceConcurrencyContext
from dagster._core.execution.plan.objects import TypeCheckData
from dagster._core.execution.plan.outputs import StepOutputData, StepOutputHandle
from dagster._utils.error import serializable_error_info_from_exc_info
from dagster._utils.warnings import disable_dagster_warnings

from pipelines.core.graph import reachable
from pipelines.dagster_internals.patches import OP_TAG, WITHOUT_HOOKS
from pipelines.dagster_internals.retries import RETRY_TAGS, events_of, events_of_retried_runs

__all__ = ["DagsterAssetCheckFailedError", "StepExecutionContext"]

Key = AssetKey | AssetCheckKey
_POOL_POLL_SECONDS = 0.2
_FAILED_AGAIN = "This has failed an earlier run already."


class PartitionResult(NamedTuple):
    """A result that is about some of an asset's partitions."""

    result: MaterializeResult | AssetMaterialization
    partitions: Sequence[str]
    has_provenance: bool


class RunStep:
    """A step that is being executed."""

    def __init__(self, context: StepExecutionContext) -> None:
        self._context = context
        self._layer = context.job_def.asset_layer
        self.assets_def = self._layer.get_assets_def_for_node(context.node_handle)
        self.run, self.instance, self.key = context.dagster_run, context.instance, context.step.key
        self.log = context.log
        self.is_whole_asset = context.node_handle.parent is None  # as an op of a graph-backed asset is not
        # The selected assets and checks that this step is to report, by the names of its outputs.
        self.outputs: dict[str, Key] = {
            output.name: key
            for output in context.step.step_outputs
            if (key := output.properties.asset_key or output.properties.asset_check_key)
        }

    @property
    def is_graph_op(self) -> bool:
        return OP_TAG in (self._context.step.tags or ())

    @property
    def location_graph(self) -> AssetGraph:
        """Every asset of the code location, if the job was cut from one."""
        return self._layer.asset_graph.source_asset_graph

    @property
    def is_alone(self) -> bool:
        return len(self._context.job_def.nodes) == 1

    def is_built_in_location(self, key: AssetKey) -> bool:
        return self.location_graph.has(key) and self.location_graph.get(key).is_materializable

    def later_assets_below(self, key: AssetKey) -> set[AssetKey]:
        """The descendants of an asset that a team's own steps in this run were to build."""
        graph = self._layer.asset_graph
        if self.is_alone or not graph.has(key):
            return set()
        below = reachable([key], lambda each: graph.get(each).child_keys) & graph.materializable_asset_keys
        return {each for each in below - {key} if OP_TAG not in graph.get(each).assets_def.node_def.tags}

    def checks_of_later_steps(self, assets: Collection[AssetKey]) -> set[AssetCheckKey]:
        return {key for key in self.checks_of_other_steps() if key.asset_key in assets} if assets else set()

    def keys_fed(self) -> set[Key]:
        """The selected assets and checks that an op of a graph-backed asset leads to."""
        if not self.assets_def:
            return set()
        handle, outputs = self._context.node_handle, self._context.step.step_outputs
        fed = (self._layer.downstream_dep_assets_and_checks(handle, output.name) for output in outputs)
        return set().union(*fed) & self.assets_def.asset_and_check_keys

    def graph_op_configs(self) -> list[dict[str, Any]]:
        """The config of each of our ops in the run, and any given for one that the selection left out."""
        job, resolved = self._context.job_def, self._context.resolved_run_config.ops
        configs: list[Any] = [
            resolved[node.name].config for node in job.nodes if OP_TAG in node.definition.tags
        ]
        whole = job.asset_selection_data.parent_job_def if job.asset_selection_data else job
        for name, given in (self.run.run_config.get("ops") or {}).items():  # type: ignore[attr-defined]
            if whole.has_node_named(name) and OP_TAG in whole.get_node_named(name).definition.tags:
                configs.append((given or {}).get("config") or {})
        return configs

    def checks_of_other_steps(self) -> Collection[AssetCheckKey]:
        assert self.assets_def
        return self._layer.asset_graph.asset_check_keys - self.assets_def.check_keys

    def unmet_inputs(self, *, unchanged_too: bool) -> tuple[set[AssetKey], set[AssetKey]]:
        """The inputs that failed earlier in the run, and those that were skipped.

        `unchanged_too` counts as skipped those that a team's step ran for, and chose not to materialize.
        """
        context, failed, skipped = self._context, set[AssetKey](), set[AssetKey]()
        if not context.step.get_execution_dependency_keys():
            return failed, skipped
        types = {DagsterEventType.STEP_SUCCESS, DagsterEventType.STEP_SKIPPED, DagsterEventType.STEP_OUTPUT}
        events = events_of(self.instance, self.run.run_id, {*types, DagsterEventType.ENGINE_EVENT})
        failed_again = {event.step_key for event in events if is_failure(event)}
        events = [event for event in events if not event.is_engine_event]
        events += events_of_retried_runs(self.instance, self.run, types, *RETRY_TAGS)
        made = {event.step_output_data.step_output_handle for event in events if event.is_successful_output}
        ended_well = {event.step_key for event in events if not event.is_successful_output}
        succeeded = {event.step_key for event in events if event.is_step_success} - failed_again
        in_run = self.run.step_keys_to_execute
        for each in context.step.step_inputs:
            key = self._layer.get_asset_key_for_node_input(context.node_handle, each.name)
            for handle in each.get_step_output_handle_dependencies():
                if key is None or (in_run and handle.step_key not in in_run):
                    continue
                by_output = OP_TAG in (context.execution_plan.get_step_by_key(handle.step_key).tags or ())
                is_check = context.execution_plan.get_step_output(handle).properties.asset_check_key
                if handle.step_key not in ended_well and not (by_output and handle in made):
                    failed.add(key)
                elif handle.step_key in succeeded and not by_output and (is_check or not unchanged_too):
                    continue
                elif handle not in made:
                    skipped.add(key)
        return failed, skipped - failed

    def earlier_successes(self) -> set[Key]:
        """If this is a retry, of the step or of the run: what has been materialized, or has passed."""
        types = {DagsterEventType.ASSET_MATERIALIZATION, DagsterEventType.ASSET_CHECK_EVALUATION}
        is_step_retry = self._context.previous_attempt_count > 0
        events = events_of(self.instance, self.run.run_id, types)[::-1] if is_step_retry else []
        events += events_of_retried_runs(self.instance, self.run, types, *RETRY_TAGS)
        latest: dict[Key, bool] = {}
        for result in map(result_of, events):
            if isinstance(result, AssetCheckEvaluation):
                latest.setdefault(result.asset_check_key, result.passed)
            elif result:
                latest[result.asset_key] = True
        return {key for key, passed in latest.items() if passed}

    @contextmanager
    def in_pools(self, pools: Iterable[str], on_wait: Callable[[str], None]) -> Iterator[None]:
        """Holds a slot in each pool that has a limit. Dagster itself gives an op only one pool."""
        slots = {f"{self.key}/{pool}": pool for pool in sorted(pools) if pool != self._context.step.pool}
        with InstanceConcurrencyContext(self.instance, self.run) as claims:
            try:
                for slot, pool in slots.items():
                    if not claims.claim(pool, slot):
                        on_wait(pool)
                        while not claims.claim(pool, slot):
                            time.sleep(_POOL_POLL_SECONDS)
                yield
            finally:
                for slot in slots:
                    claims.free_step(slot)

    def report(self, results: Iterable[Any], *, may_fail_step: bool = True) -> Iterator[Any]:
        """Turns an op's results into events, with no outputs. Dagster would walk every output for each.

        With `may_fail_step`, Dagster fails the step at its end if a blocking check has failed.
        """
        context = self._context
        assert self.assets_def
        context.log.addFilter(_is_not_about_missing_outputs)
        for result in results:
            if isinstance(result, PartitionResult):
                [whole] = self.report([result.result])
                tags = (
                    whole.tags if result.has_provenance else {DATA_VERSION_TAG: whole.tags[DATA_VERSION_TAG]}
                )
                for partition in result.partitions:
                    yield AssetMaterialization(
                        whole.asset_key, whole.description, whole.metadata, partition, tags
                    )
            elif isinstance(result, MaterializeResult):
                assert result.asset_key
                name = self.assets_def.get_output_name_for_asset_key(result.asset_key)
                with disable_dagster_warnings():
                    output = Output(None, name, result.metadata, result.data_version, tags=result.tags)
                definition, kind = context.op_def.output_def_named(name), AssetExecutionType.MATERIALIZATION
                yield from _get_output_asset_events(
                    result.asset_key, [], output, definition, {}, context, kind
                )
            elif isinstance(result, AssetCheckResult):
                assert result.asset_key and result.check_name
                key = AssetCheckKey(result.asset_key, result.check_name)
                yield AssetCheckEvaluation(
                    asset_key=key.asset_key,
                    check_name=key.name,
                    passed=result.passed,
                    metadata=result.metadata,
                    target_materialization_data=result._get_target_materialization_data(context, key),
                    severity=result.severity,
                    description=result.description,
                    blocking=may_fail_step and self.assets_def.get_spec_for_check_key(key).blocking,
                )
            else:
                yield result

    def release(self, is_ready: Callable[[Key], bool]) -> Iterator[DagsterEvent]:
        """Lets the steps that wait for these assets and checks go on."""
        structure = self._context.job_def.graph.dependency_structure
        for output in structure.output_to_downstream_inputs_for_node(self._context.node_handle.name):
            if output.output_name in self.outputs and is_ready(self.outputs[output.output_name]):
                yield self._output(output.output_name)

    def succeed_without_running(self, why: str, *, with_outputs: bool) -> Iterator[DagsterEvent]:
        """Without outputs, the later steps are skipped."""
        yield DagsterEvent.step_start_event(self._context)
        self._context.log.info(why)
        yield from map(self._output, self.outputs if with_outputs else ())
        yield DagsterEvent.step_success_event(self._context, WITHOUT_HOOKS)

    def will_be_retried(self, error: Exception) -> bool:
        context = self._context
        has_tries = isinstance(error, RetryRequested) and context.previous_attempt_count < error.max_retries
        return has_tries and not context.retry_mode.disabled

    def end_without_failing(self) -> Iterator[DagsterEvent]:
        """Logs the exception being handled, and ends the step with no more outputs and no hooks."""
        data = EngineEventData(error=serializable_error_info_from_exc_info(sys.exc_info()))
        yield DagsterEvent.engine_event(self._context, _FAILED_AGAIN, data)
        yield DagsterEvent.step_success_event(self._context, WITHOUT_HOOKS)

    def observation(self, observed: AssetObservation) -> DagsterEvent:
        return DagsterEvent.asset_observation(self._context, observed)

    def _output(self, name: str) -> DagsterEvent:
        data = StepOutputData(StepOutputHandle(self.key, name), TypeCheckData(success=True, label=name))
        return DagsterEvent.step_output_event(self._context, data)


def result_of(event: DagsterEvent) -> AssetMaterialization | AssetCheckEvaluation | None:
    if event.is_step_materialization:
        return event.step_materialization_data.materialization
    data = event.event_specific_data
    return data if isinstance(data, AssetCheckEvaluation) else None


def declared_version(materialization: AssetMaterialization) -> str | None:
    """Its data version, if the asset's own code gave one."""
    tags = materialization.tags or {}
    return tags.get(DATA_VERSION_TAG) if DATA_VERSION_IS_USER_PROVIDED_TAG in tags else None


def keys_of_step(job: JobDefinition, event: DagsterEvent) -> Collection[Key]:
    assets = event.node_handle and job.asset_layer.get_assets_def_for_node(event.node_handle)
    return assets.asset_and_check_keys if assets else ()


def is_failure(event: DagsterEvent) -> bool:
    """Whether a step failed, even if `end_without_failing` kept that from failing the run."""
    return event.is_step_failure or (event.is_engine_event and event.message == _FAILED_AGAIN)


def failure_of(event: DagsterEvent) -> tuple[str, list[tuple[str, str]]]:
    """What a step's own code raised, and the file and line of each call that led there."""
    data = event.step_failure_data if event.is_step_failure else None
    error = (data or event.engine_event_data).error
    while error and error.cause and (error.cls_name or "").startswith(("Dagster", "RetryRequested")):
        error = error.cause
    calls = re.findall(r'File "(.*?)", line (\d+)', "".join(error.stack)) if error else []
    given = data and data.user_failure_data and data.user_failure_data.description
    message = re.sub(r"^[\w.]+\.(?=\w+: )", "", error.message.strip()) if error else "It failed."
    return given or message, calls


def _is_not_about_missing_outputs(record: LogRecord) -> bool:
    return "did not yield or return expected outputs" not in str(record.msg)
