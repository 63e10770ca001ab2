import time

import dagster as dg
import pytest
from dagster import AssetKey

from pipelines import load_definitions
from pipelines.assets.instance import open_instance
from pipelines.dagster_internals.storage import trim_reports
from pipelines.sensors.freshness import FreshnessReporter
from pipelines.sensors.run_requests import step_ids
from pipelines.sensors.watch import StreamWatch
from pipelines.worker.history import prune
from tests.support.samples import ORDERS, STREAM, TABLE, column_tests, names, shop

MODELS = {
    "stg": "select * from " + ORDERS,
    "rates": TABLE + "select 2 as rate",
    "mart": TABLE + "select * from {{ ref('stg') }}, {{ ref('rates') }}",
    "other": TABLE + "select * from {{ source('raw', 'refunds') }}",
    "s.yml": column_tests(stg=("id", ["unique"])),
}
ORDERS_KEY = dg.AssetKey(["db", "raw", "orders"])


class Daemon:
    """Ticks the stream's sensor, and executes what it requests."""

    def __init__(self, project, sensor="db_raw_orders"):
        self.graph = project.workspace.graph
        self.instance = open_instance(project.workspace.config)
        self.repository = load_definitions(project.root).get_repository_def()
        self.sensor = self.repository.get_sensor_def(sensor)

    def tick(self):
        context = dg.build_sensor_context(instance=self.instance, repository_def=self.repository)
        return self.sensor.evaluate_tick(context)

    def job(self, request):
        return self.repository.get_job("__ASSET_JOB").get_subset(
            asset_selection=set(request.asset_selection), asset_check_selection=set(request.asset_check_keys)
        )

    def run(self):
        [request] = self.tick().run_requests
        options = {"instance": self.instance, "tags": request.tags, "raise_on_error": False}
        self.last = self.job(request).execute_in_process(request.run_config, **options)
        return names(step_ids(self.graph, request.asset_selection, request.asset_check_keys))


def test_it_builds_what_the_stream_needs_then_only_what_it_affects(project):
    daemon = Daemon(shop(project, MODELS, STREAM))
    assert daemon.sensor.default_status == dg.DefaultSensorStatus.RUNNING
    assert daemon.run() == ["mart", "rates", "stg", "stg:unique_stg_id"]
    assert "up to date" in daemon.tick().skip_message
    project.sql("db", "insert into raw.orders values (3, 3); insert into raw.refunds values (1)")
    assert daemon.run() == ["mart", "stg:unique_stg_id"]
    assert project.sql("db", "select count(*) as n from mart") == [{"n": 3}]


def test_a_table_that_no_stream_feeds_is_rebuilt_for_the_clock(project, monkeypatch):
    models = {
        "recent": TABLE + "from " + ORDERS + " where to_timestamp(id) < {{ dbt.current_timestamp() }}",
        "mart": TABLE + "from {{ ref('recent') }}",
        "stamped": TABLE + "select now() as at",
    }
    shop(project, models, 'clock_interval = "10m"').sync()
    daemon = Daemon(project, "clock")
    assert "No table is due" in daemon.tick().skip_message
    later = type("Clock", (), {"time": lambda: time.time() + 700})
    monkeypatch.setattr("pipelines.state.implicit.time", later)
    assert daemon.run() == ["mart", "recent"]
    assert "No table is due" in daemon.tick().skip_message


def test_changes_wait_for_a_queued_run(project):
    daemon = Daemon(shop(project, MODELS, STREAM))
    [request] = daemon.tick().run_requests
    job = daemon.repository.get_job("__ASSET_JOB")
    run = daemon.instance.create_run_for_job(job, asset_selection=set(request.asset_selection))
    project.sql("db", "insert into raw.orders values (3, 3)")
    assert not daemon.tick().run_requests
    daemon.instance.report_run_failed(run)
    assert daemon.tick().run_requests


def test_a_failure_is_retried_after_its_backoff_with_no_new_data(project, monkeypatch):
    monkeypatch.setattr("pipelines.core.records._FIRST_RETRY_SECONDS", 200)
    daemon = Daemon(shop(project, {"mart": TABLE + f"select * from {ORDERS}, helper"}, STREAM))
    daemon.run()
    assert not daemon.last.success
    project.sql("db", "create table helper as select 1 as x")
    assert "db/main/mart failed" in daemon.tick().skip_message
    later = time.time() + 201
    monkeypatch.setattr("pipelines.sensors.watch.time.time", lambda: later)
    daemon.run()
    assert daemon.last.success


def test_a_failing_check_alone_is_run_again_when_the_data_changes(project):
    daemon = Daemon(shop(project, {"stg": MODELS["stg"], "s.yml": MODELS["s.yml"]}, STREAM))
    project.sql("db", "insert into raw.orders values (1, 1)")
    daemon.run()
    project.sql("db", "delete from raw.orders where amount = 1")
    assert (daemon.run(), daemon.last.success) == (["stg:unique_stg_id"], True)


def test_silent_and_unreachable_streams_read_differently(project):
    shop(project, {}, STREAM + 'cursor = "seen_at"\nstale_after = "10m"')
    project.sql("db", "alter table raw.orders add seen_at timestamptz default now() - interval 1 hour")
    daemon = Daemon(project)

    def status():
        [record] = daemon.instance.fetch_observations(ORDERS_KEY, limit=1).records
        return {name: value.value for name, value in record.asset_observation.metadata.items()}

    daemon.tick()
    assert status() == {"status": "silent", "lag_seconds": pytest.approx(3600, abs=300)}
    arrived = daemon.instance.get_latest_materialization_event(ORDERS_KEY).timestamp
    assert time.time() - arrived == pytest.approx(3600, abs=300)  # what the freshness policy judges
    project.sql("db", "insert into raw.orders values (3, 3, now())")
    daemon.tick()
    assert status()["status"] == "fresh"
    (project.root / ".pipelines/db.duckdb").write_text("no database" * 1000)
    with pytest.raises(dg.Failure, match="Cannot open"):
        daemon.tick()
    assert status() == {"status": "unreachable"}


def test_the_default_pace_is_a_minute_where_anything_downstream_is_billed(project):
    billed = '[engines.bq]\ntype = "bigquery"\nproject = "p"\n[transfers."bq/a/b"]\nfrom = "db/raw/orders"\n'
    shop(project, {}, billed + '[streams."db/raw/orders"]\n[streams."db/raw/refunds"]')
    paces = [StreamWatch(project.workspace, f"db/raw/{name}").min_interval for name in ("orders", "refunds")]
    assert paces == [60, 1]


def test_pruning_keeps_failures_and_latest_results(project):
    daemon, runs = Daemon(shop(project, MODELS, STREAM)), []
    for change in [
        "select 1",  # the only run that builds `rates`
        "insert into raw.orders values (3, 3)",
        "insert into raw.orders values (3, 4)",  # fails its check
        "delete from raw.orders where amount = 4",
        "insert into raw.orders values (5, 5)",
    ]:
        project.sql("db", change)
        daemon.run()
        runs.append(daemon.last.run_id)
    prune(daemon.instance, project.workspace.graph, keep=1)
    assert set(daemon.instance.get_run_ids()) == {runs[0], runs[2], runs[4]}
    assert daemon.instance.all_logs(runs[1]) == []
    stream = AssetKey(["db", "raw", "orders"])
    reports = daemon.instance.fetch_materializations(stream, 9).records
    trim_reports(daemon.instance, [stream], keep=2)
    assert reports[2:] and daemon.instance.fetch_materializations(stream, 9).records == reports[:2]


def test_checks_that_reach_across_branches_run_with_the_stream(project):
    related = {"relationships": {"arguments": {"to": "ref('ids')", "field": "id"}}}
    models = {
        "ids": TABLE + "from range(9) t(id)",
        "limits": TABLE + "select 99 as most",
        "stg": MODELS["stg"],
        "s.yml": column_tests(stg=("id", [related])),
    }
    small = "select 1 from {{ ref('limits') }}, {{ ref('stg') }} where amount > most"
    daemon = Daemon(shop(project, models, STREAM, **{"shop/tests/small.sql": small}))
    assert {"ids", "limits", "limits:small"} <= set(daemon.run())
    assert daemon.last.success
    project.sql("db", "insert into raw.orders values (3, 100)")
    assert "limits:small" in daemon.run()
    assert not daemon.last.success


def test_a_model_that_dagster_has_not_loaded_starts_no_empty_runs(project):
    daemon = Daemon(shop(project, {"mart": TABLE + "from " + ORDERS}, STREAM))
    edits = {"between": TABLE + "from " + ORDERS, "mart": TABLE + "from {{ ref('between') }}"}
    project.write({f"shop/models/{name}.sql": text for name, text in edits.items()}).sync()
    project.sql("db", "insert into raw.orders values (3, 3)")
    assert "db/main/between is new" in daemon.tick().skip_message


def test_a_freshness_query_that_fails_does_not_stop_rebuilds(project):
    daemon = Daemon(shop(project, {"stg": MODELS["stg"]}, STREAM + 'cursor = "misspelt"\nstale_after = "1h"'))
    assert daemon.run() == ["stg"]
    with pytest.raises(dg.Failure, match="misspelt"):
        daemon.tick()


def test_a_check_that_could_not_start_backs_off(project, monkeypatch):
    monkeypatch.setattr("pipelines.core.records._FIRST_RETRY_SECONDS", 200)
    hooked = {"shop/dbt_project.yml": "name: shop\nprofile: unused\non-run-start: from raw.refunds"}
    shop(project, {"stg": MODELS["stg"], "s.yml": MODELS["s.yml"]}, STREAM, **hooked).sync()
    project.sql("db", "insert into raw.orders values (3, 3); drop table raw.refunds")
    assert not project.sync().ok
    assert StreamWatch(project.workspace, "db/raw/orders").decide(lambda *_: ()).request is None


def test_a_parent_whose_build_was_killed_is_built_again(project):
    shop(project, MODELS, STREAM).sync()
    marked = 'body = replace(body, \'{"format"\', \'{"building": true, "format"\')'
    project.sql("db", f"update pipelines_state.records set {marked} where name = 'asset:db/main/rates'")
    request = StreamWatch(project.workspace, "db/raw/orders").decide(lambda *_: ()).request
    assert names(request.assets) == ["mart", "rates"]


def test_new_rows_in_a_source_of_files_are_reported(project):
    location = f"{{external_location: {project.root}/a.csv}}"
    sources = f"sources: [{{name: raw, tables: [{{name: orders, meta: {location}}}]}}]"
    shop(project, {"sources.yml": sources}, STREAM, **{"a.csv": "x\n1\n"})
    instance, reporter = dg.DagsterInstance.ephemeral(), FreshnessReporter("db/raw/orders")
    for rows in ("x\n1\n", "x\n1\n", "x\n2\n"):
        time.sleep(0.05)  # for the database file's time to settle
        reporter.report(instance, project.write({"a.csv": rows}).workspace)
    assert len(instance.fetch_materializations(ORDERS_KEY, limit=9).records) == 2
