"""Lets the worker act for a sensor: its switch in the UI, its ticks, and its reports."""

import logging
import time
from collections.abc import Mapping

from dagster import (
    AssetMaterialization,
    DagsterEvent,
    DagsterEventType,
    DagsterInstance,
    EventLogEntry,
    SensorEvaluationContext,
)
from dagster._core.definitions.assets.graph.asset_graph import AssetGraph
from dagster._core.definitions.run_request import InstigatorType
from dagster._core.events import StepMaterializationData
from dagster._core.instance.utils import RUNLESS_JOB_NAME, RUNLESS_RUN_ID
from dagster._core.remote_origin import RemoteRepositoryOrigin
from dagster._core.scheduler.instigation import InstigatorState, TickData, TickStatus
from dagster._core.storage.tags import SENSOR_NAME_TAG

__all__ = ["SENSOR_NAME_TAG", "InstigatorState"]


def running_sensors(instance: DagsterInstance, location: str) -> dict[str, InstigatorState]:
    """By name. A sensor appears once the daemon has seen it."""
    states = instance.all_instigator_state(instigator_type=InstigatorType.SENSOR)
    return {s.name: s for s in states if s.is_running and s.repository_selector.location_name == location}


def stopped_sensors(instance: DagsterInstance, location: str | None) -> set[str]:
    """The names of those that someone has switched off."""
    states = instance.all_instigator_state(instigator_type=InstigatorType.SENSOR)
    return {
        s.name for s in states if not s.is_running and location in (None, s.repository_selector.location_name)
    }


def location_of_sensor(context: SensorEvaluationContext) -> str | None:
    return context.code_location_origin.location_name if context.code_location_origin else None


def location_graph(context: SensorEvaluationContext) -> AssetGraph | None:
    """Every asset of the sensor's code location. A test's context may have none."""
    return context.repository_def.asset_graph if context.repository_def else None


def origin_of(sensor: InstigatorState) -> RemoteRepositoryOrigin:
    return sensor.origin.repository_origin


def store_value(instance: DagsterInstance, name: str, value: str) -> None:
    """Keeps a text where every process of the deployment can read it."""
    instance.daemon_cursor_storage.set_cursor_values({name: value})


def stored_value(instance: DagsterInstance, name: str) -> str | None:
    return instance.daemon_cursor_storage.get_cursor_values({name}).get(name)


def stored_values(instance: DagsterInstance, names: set[str]) -> Mapping[str, str]:
    return instance.daemon_cursor_storage.get_cursor_values(names) if names else {}


def record_tick(instance: DagsterInstance, sensor: InstigatorState, run_id: str, at: float) -> None:
    instance.create_tick(
        TickData(
            instigator_origin_id=sensor.instigator_origin_id,
            instigator_name=sensor.name,
            instigator_type=InstigatorType.SENSOR,
            status=TickStatus.SUCCESS,
            timestamp=at,
            end_timestamp=time.time(),
            run_ids=[run_id],
            selector_id=sensor.selector_id,
        )
    )


def report_materialization(instance: DagsterInstance, event: AssetMaterialization, at: float) -> None:
    """Reports it as of `at`, which is the time that freshness policies go by."""
    dagster_event = DagsterEvent(
        DagsterEventType.ASSET_MATERIALIZATION.value,
        RUNLESS_JOB_NAME,
        event_specific_data=StepMaterializationData(event),
    )
    instance.handle_new_event(
        EventLogEntry(
            error_info=None,
            level=logging.INFO,
            user_message="",
            run_id=RUNLESS_RUN_ID,
            timestamp=at,
            job_name=RUNLESS_JOB_NAME,
            dagster_event=dagster_event,
        )
    )
