"""The best stock set-up: dagster-dbt, a sensor that blocks for data, and the in-process executor."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dagster as dg
import yaml
from dagster_dbt import DbtCliResource, dbt_assets

from benchmarks.events import connect, file_stamp, spark_query

ROOT = Path(os.environ["BENCHMARK_ROOT"])
PROJECT = ROOT / "project"
DATABASE = ROOT / "db.duckdb"
TARGET = yaml.safe_load((PROJECT / "profiles.yml").read_text())["bench"]["outputs"]["t"]
_ACTIVE = dg.RunsFilter(
    statuses=[dg.DagsterRunStatus.NOT_STARTED, dg.DagsterRunStatus.STARTING, dg.DagsterRunStatus.STARTED]
)


@dbt_assets(manifest=PROJECT / "target" / "manifest.json")
def models(context: dg.AssetExecutionContext, dbt: DbtCliResource) -> Iterator[Any]:
    yield from dbt.cli(["build"], context=context).stream()


job = dg.define_asset_job("rebuild", executor_def=dg.in_process_executor)


@dg.sensor(job=job, minimum_interval_seconds=1, default_status=dg.DefaultSensorStatus.RUNNING)
def new_events(context: dg.SensorEvaluationContext) -> dg.SensorResult | None:
    deadline, seen = time.monotonic() + 50, None  # a tick may take 60 seconds
    while time.monotonic() < deadline:
        if (stamp := file_stamp(DATABASE)) != seen and not context.instance.get_runs_count(_ACTIVE):
            seen = stamp
            with connect(DATABASE, read_only=True) as database:
                newest = str(database.sql("select max(id) from raw.events").fetchall())
            if newest != context.cursor:
                return dg.SensorResult([dg.RunRequest()], cursor=newest)
        time.sleep(0.05)
    return None


@dg.sensor(job=job, minimum_interval_seconds=1, default_status=dg.DefaultSensorStatus.RUNNING)
def new_events_on_spark(context: dg.SensorEvaluationContext) -> dg.SensorResult | None:
    deadline = time.monotonic() + 50
    while time.monotonic() < deadline:
        if not context.instance.get_runs_count(_ACTIVE):
            newest = str(spark_query(TARGET["port"], "select max(id) from raw.events"))
            if newest != context.cursor:
                return dg.SensorResult([dg.RunRequest()], cursor=newest)
        time.sleep(0.5)
    return None


defs = dg.Definitions(
    assets=[models],
    sensors=[new_events_on_spark if TARGET["type"] == "spark" else new_events],
    resources={"dbt": DbtCliResource(project_dir=str(PROJECT), dbt_executable=str(ROOT / "dbt"))},
)
