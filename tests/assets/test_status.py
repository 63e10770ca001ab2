"""What Dagster concludes from the events of runs and sensors, with no browser."""

import dagster as dg
import pytest
from dagster._core.definitions.data_version import CachingStaleStatusResolver
from dagster._core.loader import LoadingContextForTest

from pipelines import load_definitions
from pipelines.core.errors import UsageError
from tests.sensors.test_sensors import Daemon
from tests.support.samples import DUCKDB, ORDERS, SQLX_SETTINGS, STREAM, TABLE, column_tests, shop


def key(name):
    return dg.AssetKey(["db", "main", name])


def shown_as_failed(instance, asset):
    planned = instance.get_latest_planned_materialization_info(asset)
    run = planned and instance.get_run_by_id(planned.run_id)
    return bool(run and run.is_failure)


def is_unsynced(daemon, name):
    graph, context = daemon.repository.asset_graph, LoadingContextForTest(daemon.instance)
    return bool(CachingStaleStatusResolver(daemon.instance, graph, context).get_stale_causes(key(name)))


def test_a_rejected_build_alerts_once_and_again_for_another_check_or_incident(project):
    tests = column_tests(mart=("amount", ["not_null", "unique"]))
    models = {"mart": TABLE + "from " + ORDERS, "top": TABLE + "from {{ ref('mart') }}", "s.yml": tests}
    daemon = Daemon(shop(project, models, STREAM))
    daemon.run()

    def succeeds_after(change):
        project.sql("db", change)
        daemon.run()
        return daemon.last.success

    assert not succeeds_after("insert into raw.orders values (3, null)")
    assert succeeds_after("insert into raw.orders values (4, 4)")
    assert [shown_as_failed(daemon.instance, key(name)) for name in ("mart", "top")] == [True, False]
    assert [each.passed for each in daemon.last.get_asset_check_evaluations()].count(False) == 1
    assert not succeeds_after("insert into raw.orders values (5, 4)")
    assert succeeds_after("delete from raw.orders where id in (3, 5)")
    assert not shown_as_failed(daemon.instance, key("mart"))
    assert not succeeds_after("insert into raw.orders values (3, null)")


def test_what_no_stream_feeds_is_built_after_a_fix_and_not_before(project):
    models = {
        "mart": TABLE + "select if(amount < 0, error('negative'), amount) as amount from " + ORDERS,
        "top": TABLE + "from {{ ref('mart') }}",
        "unasked": TABLE + "from {{ ref('mart') }}",
    }
    daemon = Daemon(shop(project, models), "after_a_fix")

    def fail_by_hand():
        project.sql("db", "insert into raw.orders values (3, -1)")
        job = daemon.repository.get_job("__ASSET_JOB").get_subset(asset_selection={key("mart"), key("top")})
        assert not job.execute_in_process(instance=daemon.instance, raise_on_error=False).success
        assert "waits for a change" in daemon.tick().skip_message

    assert daemon.tick().skip_message == "Nothing shows as failed."
    fail_by_hand()
    project.sql("db", "insert into raw.orders values (4, 4)")
    assert (daemon.run(), daemon.last.success) == (["mart", "top"], True)  # it fails again, with no alert
    assert "waits for a change" in daemon.tick().skip_message
    project.sql("db", "delete from raw.orders where amount < 0")
    assert (daemon.run(), daemon.tick().skip_message) == (["mart", "top"], "Nothing shows as failed.")
    fail_by_hand()
    project.write({"shop/models/mart.sql": TABLE + "from " + ORDERS})
    assert (daemon.run(), daemon.tick().skip_message) == (["mart", "top"], "Nothing shows as failed.")
    assert len(project.sql("db", "from top")) == 4


def test_a_table_behind_a_view_is_unsynced_only_while_the_data_differs(project, monkeypatch):
    models = {"stg": "from " + ORDERS, "mart": TABLE + "from {{ ref('stg') }}"}
    daemon = Daemon(shop(project, models, STREAM))
    daemon.run()
    monkeypatch.setattr("pipelines.sensors.staleness.stopped_sensors", lambda *_: {"db_raw_orders"})
    monkeypatch.setattr("pipelines.sensors.staleness.StreamWatch.pause_after_look", lambda *_: 0)
    daemon.sensor = daemon.repository.get_sensor_def("source_freshness")
    seen = []
    for change in ("select 1", "insert into raw.orders values (3, 3)", "delete from raw.orders where id = 3"):
        project.sql("db", change)
        assert not daemon.tick().run_requests
        seen.append(is_unsynced(daemon, "mart"))
    assert seen == [False, True, False]
    [said] = daemon.instance.fetch_observations(key("mart"), limit=9).records
    assert said.asset_observation.description.startswith("Out of date, because db/main/stg changed.")


def test_a_teams_asset_below_a_failure_waits_and_has_not_failed(project, tmp_path):
    shop(project, {"mart": TABLE + "select nothing from " + ORDERS})
    report = dg.asset(name="report", deps=[key("mart")])(lambda: None)
    job = dg.Definitions.merge(load_definitions(project.root), dg.Definitions([report]))
    stock = {"telemetry": {"enabled": False}}  # Dagster's own storage, with a file for each run
    instance = dg.DagsterInstance.local_temp(str(tmp_path), stock)
    job.resolve_implicit_global_asset_job_def().execute_in_process(instance=instance, raise_on_error=False)
    assert [shown_as_failed(instance, each) for each in (key("mart"), report.key)] == [True, False]
    [said] = instance.fetch_observations(report.key, limit=9).records
    assert said.asset_observation.metadata["waits_for"].value == "db/main/mart"


def test_a_full_refresh_is_made_or_else_refused_aloud_and_builds_carry_lineage(project):
    query = "select id as Id, amount * 2 as twice from " + ORDERS
    models = {
        "log": "{{ config(materialized='incremental') }}" + query,
        "kept": "{{ config(materialized='incremental', full_refresh=false) }}" + query,
    }
    shop(project, models).build()
    project.build()
    instance, config = dg.DagsterInstance.ephemeral(), {"full_refresh": True, "only_outdated": True}
    job = load_definitions(project.root).resolve_implicit_global_asset_job_def()
    result = job.execute_in_process({"ops": {"pipelines": {"config": config}}}, instance=instance)
    assert [len(project.sql("db", f"from {name}")) for name in models] == [2, 6]
    log = [entry.user_message for entry in instance.all_logs(result.run_id)]
    assert "db/main/kept has `full_refresh: false`, so the full refresh does not apply to it." in log
    metadata = instance.get_latest_materialization_event(key("log")).asset_materialization.metadata
    orders = dg.AssetKey(["db", "raw", "orders"])
    assert metadata["dagster/column_lineage"].value.deps_by_column == {
        "Id": [dg.TableColumnDep(orders, "id")],
        "twice": [dg.TableColumnDep(orders, "amount")],
    }


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("shop/models/bad.sql", "select 1\n\nfrom {{ ref('absent') }}"),
        ("sqlx/definitions/bad.sqlx", 'select 1\n\nfrom ${ref("absent")}'),
        ("sqlx/definitions/bad.sqlx", 'config {\n type: "table"\n tags: []\n}\nselect 1'),
        ("sqlx/definitions/bad.sqlx", "select 1,\n\n${absent}"),
    ],
)
def test_an_error_in_a_project_names_the_line(project, file, text):
    config = DUCKDB + f'[projects.only]\npath = "{file[:4]}"\nengine = "db"'
    settings = {
        "shop/dbt_project.yml": "name: shop\nprofile: unused",
        "sqlx/workflow_settings.yaml": SQLX_SETTINGS,
    }
    project.write({"pipelines.toml": config, file: text, **settings})
    with pytest.raises(UsageError, match=r"bad\.sql.* \(line 3\)"):
        load_definitions(project.root)
