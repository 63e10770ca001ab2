"""dbt-bigquery and SQLX, run by the executor on the emulator."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from pipelines.cli.plan import command as plan
from pipelines.core.errors import Cancelled
from pipelines.core.requests import sync_request
from pipelines.execution.executor import Execution
from pipelines.sensors.watch import StreamWatch
from pipelines.workspace import Workspace
from tests.engines.bigquery.proxy import ANY_JOB
from tests.support.servers import engines_toml

DBT = {
    "shop/dbt_project.yml": "name: shop\nprofile: shop\n",
    "shop/seeds/rates.csv": "currency,rate\nEUR,2\nUSD,1\n",
    "shop/models/orders.sql": """
        {{ config(materialized='view') }}
        select id, amount * rate as dollars, version
        from {{ source('raw', 'orders') }} join {{ ref('rates') }} using (currency)
    """,
    "shop/models/history.sql": """
        {{ config(materialized='incremental', unique_key='id') }}
        select * from {{ ref('orders') }}
        {% if is_incremental() %} where version > (select max(version) from {{ this }}) {% endif %}
    """,
    "shop/models/total.sql": """
        {{ config(materialized='table') }}
        select sum(dollars) as dollars from {{ ref('history') }}
    """,
    "shop/models/schema.yml": """
        sources: [{name: raw, tables: [{name: orders}]}]
        models:
          - name: history
            columns: [{name: dollars, data_tests: [not_null]}]
    """,
}
SQLX = {
    "shop/workflow_settings.yaml": """
        defaultProject: acme
        defaultDataset: main
        dataformCoreVersion: 3.0.62
    """,
    "shop/definitions/orders.sqlx": 'config { type: "declaration", schema: "raw" }',
    "shop/definitions/log.sqlx": 'config { type: "incremental" }\nSELECT id FROM ${ref("orders")}',
}


@pytest.fixture
def shop(project, settings):
    rest = '[projects.shop]\npath = "shop"\n[streams."cloud/raw/orders"]\n'
    project.env = "prod"
    project.write(
        {"pipelines.toml": engines_toml(cloud={**settings, "job_retry_deadline_seconds": 1}) + rest}
    )
    project.sql(
        "cloud",
        """CREATE SCHEMA raw;
        CREATE TABLE raw.orders AS SELECT 1 AS id, 10 AS amount, 'EUR' AS currency, 1 AS version""",
    )
    return project


def stream(project, **row):
    client = project.workspace.engine("cloud").api.client
    assert client.insert_rows_json("raw.orders", [{"currency": "USD", **row}]) == []


def assert_idle(project, proxy):
    """As a new process would see it."""
    project.close()
    project._workspace = Workspace.load(project.root, project.env)
    proxy.requests.clear()
    report = project.sync()
    assert not (report.built or report.checks or report.failed)
    assert StreamWatch(project.workspace, "cloud/raw/orders").decide(lambda *_: ()).request is None
    assert proxy.requests and not proxy.seen(ANY_JOB)


def test_dbt_follows_a_stream_and_bills_nothing_while_it_is_idle(shop, proxy):
    report = shop.write(DBT).sync()
    assert not report.failed and len(report.built) == 4
    assert [ran.verdict.passed for ran in report.checks.values()] == [True]
    assert shop.sql("cloud", "SELECT * FROM main.total") == [{"dollars": 20}]
    assert all(job["configuration"]["labels"]["tool"] == "dagster-sql-pipelines" for job in proxy.jobs())
    assert_idle(shop, proxy)

    stream(shop, id=1, amount=5, version=2)
    stream(shop, id=2, amount=7, version=2)
    report = shop.sync()
    assert list(report.built) == ["cloud/main/history", "cloud/main/total"]
    assert shop.sql("cloud", "SELECT * FROM main.total") == [{"dollars": 12}]
    for built in report.built.values():
        assert built.metadata["bytes_billed"] > 0 and built.metadata["slot_ms"] > 0

    stream(shop, id=3, amount=None, version=3)
    report = shop.sync()
    [failed] = report.checks.values()
    assert (failed.verdict.failing_rows, len(failed.verdict.sample)) == (1, 1)
    assert "cloud/main/total" in report.held


def test_a_branch_is_idle_without_a_job_too(shop, proxy, monkeypatch):
    monkeypatch.setenv("PIPELINES_BRANCH", "feat/x")
    shop.env = None
    assert list(shop.write(SQLX).sync().built) == ["cloud/main/log"]
    assert shop.sql("cloud", "SELECT * FROM feat_x_main.log") == [{"id": 1}]
    assert_idle(shop, proxy)


def test_a_branch_cannot_write_through_the_adapters_api(shop, monkeypatch):
    monkeypatch.setenv("PIPELINES_BRANCH", "feat/x")
    shop.env, source = None, "source('raw', 'orders')"
    calls = {
        "drop_relation": source,
        "drop_schema": source,
        "create_schema": source,
        "copy_table": f"this, {source}, 'table'",
        "update_table_description": "this.database, 'raw', 'orders', 'changed'",
        "grant_access_to": "this, 'view', none, {'project': this.database, 'dataset': 'raw'}",
    }
    models = {
        f"shop/models/{name}.sql": f"{{% do adapter.{name}({given}) if execute else none %}}"
        f"select 1 from {{{{ {source} }}}}"
        for name, given in calls.items()
    }
    models["shop/models/schema.yml"] = "sources: [{name: raw, tables: [{name: orders}]}]"
    models["shop/models/remote.py"] = (
        "def model(dbt, session):\n    dbt.config(materialized='table')\n    return 1\n"
    )
    failed = shop.write({**models, "shop/dbt_project.yml": DBT["shop/dbt_project.yml"]}).build().failed
    for name in calls:
        assert f'because "adapter.{name}(raw' in failed[f"cloud/main/{name}"]
    assert 'add "cloud/main/remote" to branch_may_write' in failed["cloud/main/remote"]
    assert shop.sql("cloud", "SELECT id FROM raw.orders") == [{"id": 1}]


def test_an_append_whose_outcome_was_lost_is_not_repeated(shop, proxy):
    shop.write(SQLX).sync()
    stream(shop, id=2)
    proxy.drop_reply("INSERT INTO", times=10**6)
    assert "kept failing" in shop.sync().failed["cloud/main/log"]
    proxy.rules.clear()
    assert list(shop.sync().built) == ["cloud/main/log"]
    assert [row["id"] for row in shop.sql("cloud", "SELECT id FROM main.log ORDER BY id")] == [1, 1, 2]


def test_plan_prices_dbt_models_and_runs_nothing(shop, proxy, monkeypatch):
    shop.write(
        {
            "shop/dbt_project.yml": """
                name: shop
                profile: shop
                on-run-start: create table raw.hooked as select 1 as n
                models: {+materialized: table}
            """,
            "shop/models/schema.yml": "sources: [{name: raw, tables: [{name: orders}]}]",
            "shop/models/inline.sql": """
                {{ config(materialized='ephemeral') }}
                select * from {{ source('raw', 'orders') }}
            """,
            "shop/models/priced.sql": "select * from {{ ref('inline') }}",
            "shop/models/writes.sql": "{% do run_query('delete from raw.orders where true') %} select 1 as n",
        }
    )
    monkeypatch.chdir(shop.root)
    monkeypatch.setenv("PIPELINES_ENV", "prod")
    proxy.requests.clear()
    planned = json.loads(CliRunner().invoke(plan, ["--json"], catch_exceptions=False).stdout)["build"]
    assert {entry["key"]: entry.get("bytes") for entry in planned} == {
        "cloud/main/priced": 8,
        "cloud/main/writes": None,
    }
    assert [job["configuration"].get("dryRun") for job in proxy.jobs()] == [True]


def test_cancelling_a_run_cancels_dbts_job(shop, proxy):
    endless = "unnest(generate_array(1, 5000))"
    shop.write(
        {
            "shop/dbt_project.yml": DBT["shop/dbt_project.yml"],
            "shop/models/endless.sql": "{{ config(materialized='table') }} select count(*) as n "
            f"from {endless} a, {endless} b, {endless} c where a + b + c < 0 * a * b * c",
        }
    )
    client = shop.workspace.engine("cloud").api.client

    def is_running():
        return proxy.seen("generate_array") and list(client.list_jobs(state_filter="running"))

    execution = Execution(shop.workspace, sync_request(shop.workspace.graph))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(execution.run)
        while not (running.done() or is_running()):
            time.sleep(0.2)
        execution.cancel()
        with pytest.raises(Cancelled):
            running.result(60)
    [job] = [job for job in client.list_jobs() if "generate_array" in getattr(job, "query", "")]
    assert job.error_result["reason"] == "stopped"
    assert not any(
        name.startswith("lease/") for name in shop.workspace.engine("cloud").records.read("pipelines_state")
    )
