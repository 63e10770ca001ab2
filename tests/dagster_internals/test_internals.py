"""Fails when one of Dagster's private APIs that we override or call moves."""

import inspect

import dagster
from dagster._core.definitions.assets.job.asset_job import IMPLICIT_ASSET_JOB_NAME
from dagster._core.execution.plan import compute, execute_plan
from dagster._core.storage.event_log.sqlite.consolidated_sqlite_event_log import (
    ConsolidatedSqliteEventLogStorage,
)
from dagster._core.storage.runs.sqlite.sqlite_run_storage import SqliteRunStorage


def test_the_private_apis_are_where_we_expect():
    assert dagster.__version__.startswith("1.13.")
    assert IMPLICIT_ASSET_JOB_NAME == "__ASSET_JOB"
    assert "self._conn_string" in inspect.getsource(SqliteRunStorage.connect)
    assert "self._connect()" in inspect.getsource(ConsolidatedSqliteEventLogStorage.index_connection)
    assert "asset_check_selection" in inspect.signature(dagster.DagsterInstance.create_run).parameters
    assert {"asset_selection", "execution_plan_snapshot_id"} <= set(dagster.DagsterRun._fields)


def test_what_we_patch_is_still_what_dagster_calls():
    assert "execution_plan.start(" in inspect.getsource(execute_plan.inner_plan_execution_iterator)
    step = inspect.getsource(execute_plan.dagster_event_sequence_for_step)
    assert "core_dagster_event_sequence_for_step(step_context)" in step
    assert "did not yield or return" in inspect.getsource(compute.execute_core_compute)
