"""dbt projects and transfers on Rockset, and the same projects off it."""

import runpy
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest

from pipelines.core.errors import EngineError, UsageError
from pipelines.core.requests import Request
from pipelines.engines.rockset.engine import RocksetEngine
from pipelines.execution.executor import execute
from tests.support.servers import database, engines_toml
from tests.support.servers.rockset import API_KEY

EXAMPLE = Path(__file__).parents[3] / "examples" / "rockset"
SOURCES = "sources: [{name: raw, database: N/A, tables: [{name: events}]}]"
FROM_EVENTS = "from {{ source('raw', 'events') }}"


def shop(project, engine, models, more=""):
    files = {f"shop/models/{name}.sql": sql for name, sql in models.items()}
    toml = engines_toml(rs=engine) + f'[projects.shop]\npath = "shop"\nengine = "rs"\n{more}'
    base = {"shop/dbt_project.yml": "name: shop\nprofile: shop", "shop/models/sources.yml": SOURCES}
    return project.write({"pipelines.toml": toml, **base, **files})


def model(materialized, sql, more=""):
    return f"{{{{ config(materialized='{materialized}'{more}) }}}}\n{sql}"


def built(report):
    assert report.ok, (report.failed, report.held)
    return {key.rsplit("/", 1)[1] for key in report.built}


@pytest.fixture(autouse=True)
def in_production(project, monkeypatch):
    project.env = "prod"
    monkeypatch.setenv("PIPELINES_ENV", "prod")


@pytest.fixture
def table(server, engine):
    """The engine's table in pipelines.toml. Its server has two documents in `raw.events`."""
    engine.client.create_collection("raw", "events")
    engine.client.add_documents("raw", "events", [{"_id": "a", "n": 1}, {"_id": "b", "n": 2}])
    return {**server.table, "workspace": "shop"}


def test_the_example_runs_from_the_command_line(project, server, monkeypatch):
    shutil.copytree(EXAMPLE, project.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".pipelines"))
    monkeypatch.setenv("ROCKSET_API_SERVER", server.url)
    monkeypatch.setenv("ROCKSET_API_KEY", API_KEY)
    load = str(project.root / "load_events.py")
    for _ in range(2):
        runpy.run_path(load)
    first = project.cli("sync")
    runpy.run_path(load)
    assert set(project.sync().built) == {"live/shop/orders", "live/shop/revenue", "archive/shop/orders"}
    assert not project.sync().built

    assert project.sql("live", "select sum(revenue) as total from shop.revenue") == [
        {"total": 7 * 40 + 7 * 25 + 6 * 8}
    ]
    assert project.sql("live", "select count(*) as n from shop.open_orders") == [{"n": 10}]
    assert project.sql("archive", "select count(*) as n from shop.orders") == [{"n": 30}]
    assert API_KEY not in first.stdout + first.stderr
    assert not [
        file for file in project.root.rglob("*") if file.is_file() and API_KEY.encode() in file.read_bytes()
    ]


def test_a_unique_key_other_than_id_is_refused_when_the_graph_loads(project, server):
    shop(project, server.table, {"orders": model("incremental", "select 1 as n", ", unique_key='n'")})
    assert "orders.sql" in project.cli("ls", status=2).stderr
    assert not server.requests


def test_a_microbatch_model_is_refused_when_the_graph_loads(project, server):
    batches = ", incremental_strategy='microbatch', event_time='at', batch_size='day', begin='2024-01-01'"
    shop(project, server.table, {"daily": model("incremental", "select 1 as at", batches)})
    with pytest.raises(UsageError, match=r"daily\.sql: daily is a microbatch model"):
        project.sync()


def test_a_model_that_opts_in_to_windows_is_refused_when_the_graph_loads(project, server):
    opted = ", unique_key='_id', event_time='at', begin='2024-01-01', meta={'pipelines_window': 'day'}"
    query = "select * from {{ ref('timed') }} {% if model.batch %} where true {% endif %}"
    timed = model("table", "select 1 as at", ", event_time='at'")
    shop(project, server.table, {"daily": model("incremental", query, opted), "timed": timed})
    with pytest.raises(UsageError, match=r"daily\.sql: .* Rockset cannot delete a window's"):
        project.sync()


def test_a_table_a_seed_and_a_transfer_that_fail_their_checks_are_held_back(project, table, engine):
    log = ', post_hook="insert into raw.log select count(*) as n from {{ this }}"'
    more = '[engines.db]\ntype = "duckdb"\n[transfers."rs/shop/lines"]\nfrom = "db/main/lines"\nkey = "id"\n'
    shop(project, table, {"orders": model("table", f"select n {FROM_EVENTS}", log)}, more)
    tested = {"orders": "ref('orders')", "rates": "ref('rates')", "lines": "source('shop', 'lines')"}
    project.write(
        {f"shop/tests/{n}_ok.sql": f"select n from {{{{ {t} }}}} where n < 0" for n, t in tested.items()}
    )
    project.write({"shop/models/more.yml": "sources: [{name: shop, tables: [{name: lines}]}]"})
    engine.client.create_collection("raw", "log")
    project.sql("db", "create table lines as select 1 as id, 2 as n")
    for n, shown in [(3, 3), (-1, 3), (4, 4)]:
        engine.client.add_documents("raw", "events", [{"_id": "c", "n": n}])
        project.write({"shop/seeds/rates.csv": f"n\n1\n2\n{n}\n"})
        project.sql("db", f"delete from lines where id > 1; insert into lines values (2, 1), (3, {n})")
        assert len(project.sync().failed) == (3 if n < 0 else 0)
        for name in tested:
            assert sorted(row["n"] for row in project.sql("rs", f"select n from shop.{name}")) == [
                1,
                2,
                shown,
            ]
        assert set(engine.tables("shop")) == set(tested)
    assert project.sql("rs", "select n from raw.log") == [{"n": 3}] * 2


def test_api_server_is_required(project):
    project.write({"pipelines.toml": engines_toml(rs={"type": "rockset", "api_key": API_KEY})})
    with pytest.raises(UsageError, match="'api_server' is required"):
        project.sync()


def test_rebuilds_lose_no_data_and_no_view(project, table, engine):
    # As dbt-rockset left it: a plain collection, read by a view that is no part of the project.
    engine.client.create_collection("shop", "totals")
    engine.client.add_documents("shop", "totals", [{"n": 0, "stale": True}])
    engine.client.put_view("reports", "theirs", "SELECT n FROM shop.totals")

    def after(materialized, sql):
        shop(
            project, table, {"totals": model(materialized, sql), "ours": "select n from {{ ref('totals') }}"}
        )
        report = project.sync()
        theirs = project.sql("rs", "select n from reports.theirs")
        assert not report.ok or project.sql("rs", "select n from shop.ours") == theirs
        return list(report.failed), [row["n"] for row in theirs]

    assert after("table", "select n from raw.missing") == (["rs/shop/totals"], [0])
    assert after("table", f"select sum(n) as n {FROM_EVENTS}") == ([], [3])
    assert after("table", f"select cast(_id as int) as n {FROM_EVENTS}") == (["rs/shop/totals"], [3])
    assert after("table", f"select max(n) as n {FROM_EVENTS}") == ([], [2])
    assert len(engine.client.entities("collection", "shop")) == 1
    assert after("view", "select n from raw.missing") == (["rs/shop/totals"], [2])
    assert after("view", f"select min(n) as n {FROM_EVENTS}") == ([], [1])
    assert not engine.client.entities("collection", "shop")
    assert after("table", f"select sum(n) as n {FROM_EVENTS}") == ([], [3])


def test_seeds_hooks_lambdas_and_failing_tests(project, table, engine):
    hook = ", post_hook=after_commit('insert into raw.log select count(*) as n from {{ this }}')"
    lambda_config = ", tags=['stable'], parameters=[{'name': 'least', 'type': 'int', 'value': '2'}]"
    models = {
        "copied": model("incremental", f"select _id, n {FROM_EVENTS}", hook),
        "large": model("query_lambda", "select n from {{ ref('copied') }} where n >= :least", lambda_config),
    }
    shop(project, table, models).write(
        {
            "shop/seeds/rates.csv": "\ufeff_id,rate,whole,day,code,on\r\n"
            "1,0.5,3,2024-01-31,007,true\r\n2,2,,,,\r\n",
            "shop/seeds/rates.yml": "seeds: [{name: rates, config: {column_types: {code: varchar(3)}}}]",
            "shop/tests/small.sql": "{{ config(store_failures=true) }} select rate from {{ ref('rates') }}",
        }
    )
    engine.client.create_collection("raw", "log")
    assert not project.build().failed
    report = project.build()
    assert list(report.failed) == ["rs/shop/rates"] and "was not published" in report.failed["rs/shop/rates"]
    assert [ran.verdict.failing_rows for ran in report.checks.values()] == [2]
    assert project.sql("rs", 'select _id, rate, whole, day, code, "on" from shop.rates order by _id') == [
        {"_id": "1", "rate": 0.5, "whole": 3, "day": "2024-01-31", "code": "007", "on": True},
        {"_id": "2", "rate": 2.0, "whole": None, "day": None, "code": None, "on": None},
    ]
    assert project.sql("rs", "select n from raw.log") == [{"n": 2}] * 2
    assert engine.client.execute_query_lambda("shop", "large", tag="stable") == [{"n": 2}]
    assert not project.sync().built


@pytest.mark.parametrize("lands", [False, True])
def test_a_pre_hooks_write_is_not_taken_for_the_append(project, table, server, monkeypatch, lands):
    marker = "{% if is_incremental() %} insert into {{ this }} select 'm' as _id, 0 as n {% endif %}"
    hook = f', pre_hook="{marker}"'
    shop(project, table, {"kept": model("incremental", f"select n {FROM_EVENTS}", hook)})
    built(project.sync())
    project.sql("rs", "insert into raw.events select 3 as n")
    insert = RocksetEngine.insert

    def cut_off(*arguments, **options):
        if lands:
            insert(*arguments, **options)
        raise EngineError("No answer.")

    with monkeypatch.context() as patch:
        patch.setattr(RocksetEngine, "insert", cut_off)
        assert "No answer" in project.sync().failed["rs/shop/kept"]
    built(project.sync())
    assert [row["n"] for row in project.sql("rs", "select n from shop.kept order by n")] == [0, 1, 1, 2, 2, 3]


def test_a_failed_post_hook_is_retried_without_appending_again(project, table, engine):
    hook = ", post_hook='insert into raw.log select count(*) as n from {{ this }}'"
    shop(project, table, {"kept": model("incremental", f"select n {FROM_EVENTS}", hook)})
    for _ in range(2):
        assert project.sync().failed
    project.sql("rs", "insert into raw.events select 3 as n")
    assert project.sync().failed
    engine.client.create_collection("raw", "log")
    built(project.sync())
    assert project.sql("rs", "select n from raw.log") == [{"n": 5}]


def test_a_branch_builds_in_its_own_workspace(project, table, engine, monkeypatch):
    project.env = None
    monkeypatch.delenv("PIPELINES_ENV")
    monkeypatch.setenv("PIPELINES_BRANCH", "feat/x-1")
    shop(project, table, {"copied": model("table", f"select n {FROM_EVENTS}")})
    assert list(project.build().built) == ["rs/shop/copied"]
    [workspace] = [name for name in engine.schemas() if "copied" in engine.tables(name)]
    assert "feat_x_1" in workspace
    assert "shop" not in engine.schemas()


def test_a_transfer_in_maps_its_key_to_id(project, server):
    transfer = '[transfers."rs/shop/lines"]\nfrom = "db/main/lines"\nkey = ["sale", "item"]\n'
    project.write({"pipelines.toml": engines_toml(rs=server.table, db={"type": "duckdb"}) + transfer})
    project.sql("db", "create table lines as from (values ('1', 'a|b', 1), ('1|a', 'b', 2)) t(sale, item, n)")
    for change, expected in [
        ("select 1", {"1|a%7Cb": 1, "1%7Ca|b": 2}),
        ("update lines set n = null where n = 1", {"1|a%7Cb": None, "1%7Ca|b": 2}),
        ("delete from lines where n = 2", {"1|a%7Cb": None}),
    ]:
        project.sql("db", change)
        assert built(project.sync()) == {"lines"}
        assert {row["_id"]: row["n"] for row in project.sql("rs", "select * from shop.lines")} == expected


def test_a_transfer_out_follows_a_collection(project, table, engine):
    transfer = '[transfers."db/main/events"]\nfrom = "rs/raw/events"\nkey = "_id"\ncursor = "_event_time"\n'
    project.write({"pipelines.toml": engines_toml(rs=table, db={"type": "duckdb"}) + transfer})
    assert built(project.sync()) == {"events"}
    engine.client.add_documents("raw", "events", [{"_id": "a", "n": 1.5, "tags": ["x"]}])
    engine.client.delete_documents("raw", "events", ["b"])
    assert built(project.sync()) == {"events"}
    assert project.sql("db", "select _id, n, tags from events") == [{"_id": "a", "n": 1.5, "tags": '["x"]'}]
    engine.client.delete_documents("raw", "events", ["a"])
    assert built(project.sync()) == {"events"}
    assert project.sql("db", "select n from events") == []


@pytest.mark.parametrize("engine_type", ["duckdb", "risingwave"])
def test_changing_the_type_runs_what_is_portable(project, engine_type, tmp_path, caplog):
    models = {
        "keyed": model("incremental", f"select _id, n {FROM_EVENTS}", ", unique_key='_id'"),
        "implied": model("incremental", f"select _id, n {FROM_EVENTS}"),
        "total": model("table", "select sum(n) as n from {{ ref('implied') }}"),
        "parsed": model("view", f"select parse_timestamp_iso8601(_id) as n {FROM_EVENTS}"),
        "timed": model("table", f"select _event_time {FROM_EVENTS}"),
        "served": model("query_lambda", "select 1 as n"),
    }
    left = {"api_server": "example.test", "api_key": {"env": "LONG_UNSET"}, "workspace": "shop"}
    with database(engine_type, tmp_path) as settings:
        shop(project, {**settings, **left}, models)
        project.sql("rs", "create schema raw")
        project.sql("rs", "create table raw.events as select 'a'::varchar as _id, 1 as n")
        project.sync()
        project.sql("rs", "update raw.events set n = 5")
        failed = project.sync().failed
        for name in ("keyed", "implied", "total"):
            assert project.sql("rs", f"select n from shop.{name}") == [{"n": 5}]
    causes = {"parsed": "parse_timestamp_iso8601", "timed": "_event_time", "served": "query_lambda"}
    assert {key: causes[key.removeprefix("rs/shop/")] in text for key, text in failed.items()} == {
        f"rs/shop/{name}": True for name in causes
    }
    assert engine_type != "duckdb" or "still has Rockset's keys" in caplog.text


def test_other_projects_keep_appending_rows_that_have_an_id(project):
    shop(project, {"type": "duckdb"}, {"history": model("incremental", "select 'a' as _id")})
    for _ in range(2):
        built(project.build())
    assert len(project.sql("rs", "select * from main.history")) == 2
    project.write({"shop/profiles.yml": "shop:\n  outputs:\n    dev:\n      type: rockset\n"}).build()
    assert len(project.sql("rs", "select * from main.history")) == 1


def test_freshness_and_drift_are_checked(project, table, engine):
    newer = "{% if is_incremental() %} where n > (select max(n) from {{ this }}) {% endif %}"
    settings = '[streams."rs/raw/events"]\ncursor = "_event_time"\nstale_after = "1h"\n'
    settings += '[schedules.nightly]\ncron = "0 3 * * *"\ndrift = true\n'
    shop(project, table, {"copied": model("incremental", f"select n {FROM_EVENTS} {newer}")}, settings)

    def passes(check):
        report = execute(project.workspace, Request(checks=frozenset([check])))
        return report.checks[check].verdict.passed

    built(project.sync())
    assert passes("rs/raw/events:freshness")
    assert passes("rs/shop/copied:matches_rebuild")
    engine.client.add_documents("raw", "events", [{"n": 0}])
    built(project.sync())
    assert not passes("rs/shop/copied:matches_rebuild")
    old = [
        {**row, "_event_time": datetime(2024, 1, 1, tzinfo=UTC)}
        for row in engine.query("select _id from raw.events")
    ]
    engine.client.add_documents("raw", "events", old)
    assert not passes("rs/raw/events:freshness")
