import json
import re
from decimal import Decimal

import pyarrow as pa
import pytest
import tomlkit
from click.testing import CliRunner

from pipelines.cli import cli
from pipelines.core.errors import EngineError, UsageError
from pipelines.engines.bigquery.jobs import Jobs
from pipelines.engines.duckdb.bulk import DuckDBBulk
from pipelines.googlesql.stored import stored_type
from pipelines.tools.transfer.bulk import key_texts
from tests.support.servers import bigquery, open_engine

SOURCES = """
sources:
  - name: raw
    schema: "{{ 'live' if target.name == 'prod' else 'raw' }}"
    tables:
      - name: items
        columns:
          - name: order_id
            data_tests: [relationships: {arguments: {to: "source('raw', 'orders')", field: id}}]
      - name: orders
        columns:
          - name: customer
            data_tests: [relationships: {arguments: {to: "source('raw', 'customers')", field: id}}]
      - name: customers
        columns:
          - name: referrer
            data_tests: [relationships: {arguments: {to: "source('raw', 'customers')", field: id}}]
      - {name: events, identifier: "events_*"}
"""


def shop(project, production):
    config = {
        "engines": {"wh": {"type": "duckdb"}},
        "projects": {"shop": {"path": "shop"}},
        "env": {"prod": {"engines": {"wh": production}}},
    }
    project.write(
        {
            "pipelines.toml": tomlkit.dumps(config),
            "shop/dbt_project.yml": "name: shop\nprofile: shop",
            "shop/models/sources.yml": SOURCES,
            "shop/models/seen.sql": "select count(*) as n from {{ source('raw', 'events') }}",
            "shop/models/sold.sql": "select * from {{ source('raw', 'items') }}",
        }
    )


@pytest.fixture
def pull(project, monkeypatch):
    monkeypatch.chdir(project.root)

    def run(*arguments, status=0):
        project.close()
        done = CliRunner().invoke(
            cli, ["pull", "--from", "prod", "--json", *arguments], catch_exceptions=False
        )
        assert done.exit_code == status, done.output
        assert re.search(r"Reading wh/(lake\W)?raw/", done.stderr), done.stderr
        return json.loads(done.stdout)

    return run


def orphans(project):
    joins = [
        ("items", "order_id", "orders"),
        ("orders", "customer", "customers"),
        ("customers", "referrer", "customers"),
    ]
    return [
        row
        for child, column, parent in joins
        for row in project.sql("wh", f"FROM raw.{child} WHERE {column} NOT IN (SELECT id FROM raw.{parent})")
    ]


def test_samples_join_and_only_pulled_tables_are_replaced(project, pull):
    shop(project, {"type": "duckdb", "path": "remote.duckdb"})
    production = open_engine({"type": "duckdb", "path": project.root / "remote.duckdb"})
    production.execute(
        "CREATE SCHEMA live;"
        "CREATE TABLE live.items AS SELECT 20000 - n AS order_id, {'a': [n::HUGEINT]} AS s "
        "FROM range(12000) t(n);"
        "CREATE TABLE live.orders AS SELECT n::INT AS id, 'c''' || n % 500 AS customer "
        "FROM range(20001) t(n);"
        "CREATE TABLE live.customers AS SELECT 'c''' || n AS id, if(n = 499, 'c''250', NULL) AS referrer "
        "FROM range(500) t(n);"
        "CREATE TABLE live.events_1 AS SELECT 1 AS v; CREATE TABLE live.events_2 AS FROM range(50) t(v)"
    )
    assert "pipelines pull" in project.build("wh/main/sold").failed["wh/main/sold"]

    assert pull("--select", "sold")["pulled"] == {
        "wh/raw/customers": 500,
        "wh/raw/items": 10_000,
        "wh/raw/orders": 10_000,
    }
    assert orphans(project) == []
    assert project.sql("wh", "SELECT DISTINCT typeof(s) AS t FROM raw.items") == [
        {"t": "STRUCT(a HUGEINT[])"}
    ]
    assert project.build("wh/main/sold").ok

    counts = {"wh/raw/customers": 6, "wh/raw/events_*": 5, "wh/raw/items": 5, "wh/raw/orders": 5}
    assert pull("--rows", "5")["pulled"] == counts
    assert orphans(project) == []

    production.execute("DROP TABLE live.events_1; DROP TABLE live.customers")
    project.sql("wh", "CREATE OR REPLACE TABLE raw.items AS SELECT 'mine' AS v")
    outcome = pull("--rows", "0", status=1)
    assert outcome["pulled"] == {"wh/raw/events_*": 0, "wh/raw/orders": 0}
    assert "was not made by `pipelines pull`" in outcome["failed"]["wh/raw/items"]
    assert "does not exist in 'prod'" in outcome["failed"]["wh/raw/customers"]
    assert project.sql("wh", "FROM raw.items") == [{"v": "mine"}]
    assert set(project.workspace.engine("wh").tables("raw")) == {"customers", "events_2", "items", "orders"}
    assert production.schemas() == {"live", "main"}


def test_keys_of_different_types_join_and_a_failed_search_stops_one_source(project, pull, monkeypatch):
    shop(project, {"type": "duckdb", "path": "remote.duckdb"})
    open_engine({"type": "duckdb", "path": project.root / "remote.duckdb"}).execute(
        "CREATE SCHEMA live; CREATE TABLE live.events_1 AS SELECT 1 AS v;"
        "CREATE TABLE live.items AS SELECT unnest([0, 50])::DECIMAL(38, 9) AS order_id;"
        "CREATE TABLE live.orders AS SELECT 99 - n AS id, DATE '2024-01-01' + n::INT AS customer "
        "FROM range(100) t(n);"
        "CREATE TABLE live.customers AS SELECT TIMESTAMP '2024-01-01' + to_days(n) AS id, "
        "NULL::DATE AS referrer FROM range(100) t(n)"
    )
    for rows in ("2", "1000"):
        pull("--rows", rows)
        assert orphans(project) == []
    assert key_texts(pa.chunked_array([[1e15, 0.50, None]])).to_pylist() == [str(10**15), "0.5", None]

    def refuse(*_):
        raise EngineError("over the limit")

    monkeypatch.setattr(DuckDBBulk, "matching", refuse)
    outcome = pull("--rows", "2", status=1)
    assert outcome["failed"] == {"wh/raw/orders": "over the limit"}
    assert "wh/raw/events_*" in outcome["pulled"]


def test_a_wide_decimal_is_narrowed_at_any_depth(project, pull, monkeypatch):
    shop(project, {"type": "duckdb", "path": "remote.duckdb"})
    open_engine({"type": "duckdb", "path": project.root / "remote.duckdb"}).execute(
        "CREATE SCHEMA live; CREATE TABLE live.events_1 AS SELECT 1 AS v"
    )
    wide = pa.decimal256(76, 38)  # BigQuery's BIGNUMERIC
    values = [{"v": [{"small": Decimal("1e-20"), "large": Decimal("1e25")}, None]}, {"v": None}]
    rows = pa.Table.from_pylist(values, pa.schema({"v": pa.list_(pa.struct({"small": wide, "large": wide}))}))
    monkeypatch.setattr(DuckDBBulk, "sample_schema", lambda *_, **__: rows.schema)
    monkeypatch.setattr(DuckDBBulk, "sample", lambda *_: rows)
    for size, expected in {"0": [], "9": values}.items():
        pull("--select", "seen", "--rows", size)
        assert project.sql("wh", "FROM raw.events_1") == expected


def test_sources_whose_names_differ_only_in_case_do_not_replace_each_other(project, pull, postgres):
    shop(project, postgres)
    twin = "      - {name: loud, identifier: ITEMS, quoting: {identifier: true}}\n"
    loud = "select * from {{ source('raw', 'loud') }}"
    project.write({"shop/models/sources.yml": SOURCES + twin, "shop/models/loud.sql": loud})
    assert "only in case" in pull("--select", "loud", status=1)["failed"]["wh/raw/ITEMS"]


def test_it_writes_nothing_to_an_attached_database(project, pull):
    shop(project, {"type": "duckdb", "path": "remote.duckdb", "attach": []})
    for name in ("remote", "lake"):
        engine = open_engine({"type": "duckdb", "path": project.root / f"{name}.duckdb"})
        engine.execute("CREATE SCHEMA live; CREATE TABLE live.events_1 AS SELECT 1 AS v")
        engine.close()
    config = tomlkit.loads((project.root / "pipelines.toml").read_text())
    config["engines"]["wh"]["attach"] = [{"path": "lake.duckdb"}]
    in_lake = "    database: \"{{ 'remote' if target.name == 'prod' else 'lake' }}\"\n    tables:"
    sources = SOURCES.replace("    tables:", in_lake)
    project.write({"pipelines.toml": tomlkit.dumps(config), "shop/models/sources.yml": sources})
    [reason] = pull("--select", "seen", status=1)["failed"].values()
    assert "attached database lake" in reason
    assert project.workspace.engine("wh").schemas("lake") == {"live", "main"}


def test_it_writes_neither_to_production_nor_to_the_database_that_it_reads(project, pull, monkeypatch):
    shop(project, {"type": "duckdb"})
    with pytest.raises(UsageError, match="same database"):
        pull()
    monkeypatch.setenv("PIPELINES_ENV", "prod")
    with pytest.raises(UsageError, match="writes to the environment in use"):
        pull()


def test_bigquerys_tables_keep_their_types_and_cost_no_job(project, pull, monkeypatch):
    shop(project, settings := bigquery.settings())
    production = open_engine(settings)
    production.create_schema("live")
    wide = (
        "NUMERIC '1.5' AS n, TIMESTAMP '2024-01-01' AS t, [STRUCT('k' AS key, STRUCT(2 AS i) AS value)] AS p"
    )
    for table, query in {
        "items": "SELECT 9 AS order_id, BIGNUMERIC '0.25' AS big",
        "orders": "SELECT id, 'c' AS customer FROM UNNEST(GENERATE_ARRAY(1, 9)) AS id",
        "customers": "SELECT 'c' AS id, CAST(NULL AS STRING) AS referrer",
        "events_1": f"SELECT {wide}",
        "events_2": f"SELECT {wide}, DATETIME '2024-01-01' AS added",
    }.items():
        production.execute(f"CREATE TABLE `{settings['project']}.live.{table}` AS {query}")
    run_job = Jobs.run
    monkeypatch.setattr(Jobs, "run", lambda *_, **__: pytest.fail("a job"))

    assert pull("--rows", "2")["pulled"]["wh/raw/orders"] == 2
    assert orphans(project) == []
    assert project.sql("wh", "SELECT big FROM raw.items") == [{"big": Decimal("0.25")}]
    assert {row["column_name"]: row["column_type"] for row in project.sql("wh", "DESCRIBE raw.events_2")} == {
        "n": "DECIMAL(38,9)",
        "t": "TIMESTAMP WITH TIME ZONE",
        "p": 'STRUCT("key" VARCHAR, "value" STRUCT(i BIGINT))[]',
        "added": "TIMESTAMP",
    }
    assert project.build().ok
    assert project.sql("wh", "FROM main.seen") == [{"n": 2}]
    assert (
        stored_type(project.sql("wh", "SELECT typeof(big) AS t FROM raw.items")[0]["t"]).kind == "BIGNUMERIC"
    )

    monkeypatch.setattr(Jobs, "run", run_job)
    monkeypatch.setattr("pipelines.engines.bigquery.bulk._MOST_BYTES_TO_LIST", -1)
    items = f"`{settings['project']}.live.items`"
    production.execute(f"DROP TABLE {items}")
    production.execute(f"CREATE VIEW {items} AS SELECT 8 AS order_id")
    assert pull("--rows", "1", "--select", "sold")["pulled"]["wh/raw/orders"] == 1
    assert project.sql("wh", "SELECT id FROM raw.orders") == [{"id": 8}]


def test_postgres_is_read_with_a_login_that_cannot_write(project, pull, postgres):
    production = open_engine(postgres)
    production.execute(
        "CREATE SCHEMA live; CREATE TABLE live.items AS SELECT 9 AS order_id, ARRAY[1.5::numeric(4, 2)] AS a;"
        "CREATE TABLE live.orders AS SELECT id, md5(id::text)::uuid customer FROM generate_series(1, 9) id;"
        "CREATE TABLE live.customers AS SELECT customer AS id, NULL::uuid AS referrer FROM live.orders;"
        f"ALTER DATABASE {postgres['dbname']} SET default_transaction_read_only = on"
    )
    production.close()
    shop(project, postgres)
    assert set(pull("--rows", "2", "--select", "sold")["pulled"].values()) == {1, 2}
    assert orphans(project) == []
    assert project.sql("wh", "SELECT typeof(a) AS t FROM raw.items") == [{"t": "DECIMAL(4,2)[]"}]
