import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipelines.branches.names import Owner
from pipelines.branches.ownership import Ownership, Schema
from pipelines.core.errors import UsageError
from pipelines.sql.guard import Guard
from tests.support import servers
from tests.support.shop import command, open_shop, schemas, total

PRODUCTION = {"raw", "sales", "reports", "pipelines_state"}
AWKWARD = ["feat/x-1", "feat/x-12", "Feat-X/1", "機能/追加", "long/" + "x" * 195, 'it\'s-"quoted";--%', "1st"]


@pytest.fixture(params=["duckdb", "postgres"])
def shop(request, project):
    return open_shop(project, request.getfixturevalue("postgres") if request.param == "postgres" else None)


def build(project, env=None):
    project.env = env
    report = project.build()
    assert report.ok, report.failed
    names = project.workspace.names(create=False)
    project.env = None
    return names


def own(prefix):
    return {f"{prefix}_{schema}" for schema in PRODUCTION - {"raw"}}


def test_each_branch_is_isolated_and_cleaning_one_leaves_the_others_whole(shop, monkeypatch):
    build(shop, "prod")
    build(shop, "prod")  # on PostgreSQL, replacing the table drops its view
    totals, owned = {"reports": 50}, {}
    for number, branch in enumerate(AWKWARD, 1):
        monkeypatch.setenv("PIPELINES_BRANCH", branch)
        shop.sql("db", f"INSERT INTO raw.orders VALUES ({10 + number}, 100)")
        before = schemas(shop)
        reports = build(shop).relation("db/reports/revenue").schema
        totals[reports], owned[branch] = 50 + 100 * number, schemas(shop) - before
        assert len(owned[branch]) == 3
    assert owned["feat/x-1"] == own("feat_x_1")

    for branch in AWKWARD:
        assert {schema: total(shop, schema) for schema in totals} == totals
        monkeypatch.setenv("PIPELINES_BRANCH", branch)
        before = schemas(shop)
        assert {row["schema"] for row in json.loads(command(shop, "clean", "--json").stdout)} == owned[branch]
        assert schemas(shop) == before
        command(shop, "clean", "--yes")
        assert schemas(shop) == before - owned[branch]
        totals = {schema: value for schema, value in totals.items() if schema not in owned[branch]}
    assert (schemas(shop), total(shop)) == (PRODUCTION, 50)


def test_a_schema_that_nobody_recorded_is_neither_taken_nor_dropped(shop, monkeypatch):
    monkeypatch.setenv("PIPELINES_BRANCH", "eu")
    shop.sql("db", "CREATE SCHEMA eu_sales; CREATE TABLE eu_sales.orders AS SELECT 7 AS kept")
    assert build(shop).relation("db/sales/orders").schema != "eu_sales"
    command(shop, "clean", "--yes")
    assert schemas(shop) == {"raw", "eu_sales"}
    assert shop.sql("db", "SELECT * FROM eu_sales.orders") == [{"kept": 7}]


def test_a_branch_gives_up_a_name_that_becomes_productions(project, monkeypatch):
    monkeypatch.setenv("PIPELINES_BRANCH", "eu")
    shop = open_shop(project)
    build(shop)
    shop.write({"sqlx/definitions/eu.sqlx": 'config { type: "table", schema: "eu_sales" }\nSELECT 1 AS kept'})
    build(shop, "prod")
    assert build(shop).relation("db/sales/orders").schema != "eu_sales"
    command(shop, "clean", "--yes")
    assert schemas(shop) == {*PRODUCTION, "eu_sales"}


def test_a_projects_own_naming_cannot_reach_production(project, monkeypatch):
    shop = open_shop(project).write(
        {
            "dbt/macros/schema.sql": """
                {% macro generate_schema_name(name, node) %}{{ name or 'sales' }}{% endmacro %}
            """,
            "dbt/models/fixed.sql": "{{ config(schema='finance') }} select * from {{ ref('orders') }}",
            "dbt/tests/kept.sql": """
                {{ config(store_failures=true, schema='audit') }}
                select * from {{ ref('orders') }} where id < 0
            """,
        }
    )
    monkeypatch.setenv("PIPELINES_BRANCH", "feat/a")
    build(shop)
    assert {schema for schema in schemas(shop) if not schema.startswith("feat_a_")} == {"raw"}
    command(shop, "clean", "--yes")
    assert schemas(shop) == {"raw"}


def test_a_hook_with_a_hard_coded_schema_is_refused(project, monkeypatch):
    shop = open_shop(project)
    build(shop)
    monkeypatch.setenv("PIPELINES_BRANCH", "feat/a")
    shop.write({"dbt/models/tidy.sql": "{{ config(post_hook='delete from sales.orders') }} select 1 as id"})
    assert "would write to production" in shop.build().failed["db/sales/tidy"]
    shop.write({"dbt/dbt_project.yml": "name: shop\nprofile: shop\non-run-start: drop schema sales cascade"})
    assert "would write to production" in str(shop.build().failed)
    assert len(shop.sql("db", "FROM sales.orders")) == 3

    guard = Guard(shop.workspace.engine("db"), shop.workspace.names(create=False))
    for sql in [
        'select 1; INSERT OR REPLACE INTO "db"."Sales"."log" VALUES (1)',
        'do $body$ begin delete from "sales"."orders"; end $body$',
        "select e'it\\'s'; drop table if exists sales.orders",
        "/* it's */ create or replace materialized view\nsales . more as select 'a'",
        "with gone as (update only sales.orders set id = 1 returning id) select 1",
        "truncate table sales.orders",
    ]:
        with pytest.raises(UsageError):
            guard.check(sql)
    with pytest.raises(UsageError):
        guard.check(
            "# it's\nmerge `my-project.reports.revenue` t using x on true when matched then delete",
            dialect="bigquery",
        )
    guard.check("insert into feat_a_sales.orders select * from sales.orders -- delete from sales.orders")
    guard.check(
        "create schema if not exists sales; insert into feat_a_sales.log values ('drop table sales.a')"
    )


def test_a_running_process_follows_a_checkout_and_a_clean(project, git, monkeypatch):
    shop = open_shop(project)
    assert shop.sync().ok
    git("checkout", "-b", "FEATURE/DATA-100/update-widget")
    assert shop.workspace.names(create=False).schemas and schemas(shop) == PRODUCTION
    assert len(shop.sync().built) == 3
    assert schemas(shop) == PRODUCTION | own("feature_data_100_update_widget")

    shop.cli("clean", "--yes")
    assert len(shop.sync().built) == 3
    monkeypatch.setenv("CI", "true")
    assert len(shop.sync().built) == 3
    command(shop, "clean", "--yes")
    assert schemas(shop) == PRODUCTION | own("feature_data_100_update_widget")


def test_a_shared_engine_refuses_writes_without_a_branch_of_ones_own(project, postgres, monkeypatch):
    shop = open_shop(project, postgres)
    with pytest.raises(UsageError, match="with no git branch"):
        shop.build()
    monkeypatch.setenv("PIPELINES_BRANCH", "master")
    with pytest.raises(UsageError, match="protected branch 'master'"):
        shop.sync()
    assert schemas(shop) == {"raw"}

    build(shop, "prod")
    assert "No schemas" in command(shop, "clean", "--yes").stdout
    shop.env = "prod"
    with pytest.raises(UsageError, match="never drops production"):
        command(shop, "clean", "--yes")
    assert schemas(shop) == PRODUCTION


def test_clean_does_not_take_someone_elses_view_with_it(project, postgres, monkeypatch):
    monkeypatch.setenv("PIPELINES_BRANCH", "a")
    shop = open_shop(project, postgres)
    build(shop)
    shop.sql("db", "CREATE VIEW raw.theirs AS SELECT * FROM a_sales.orders")
    with pytest.raises(UsageError, match=r"raw\.theirs"):
        command(shop, "clean", "--yes")
    assert len(shop.sql("db", "SELECT * FROM raw.theirs")) == 3


def test_gone_branches_are_collected_but_a_colleagues_only_on_request(project, git, tmp_path, monkeypatch):
    shop = open_shop(project)
    git("init", "--bare", str(tmp_path / "remote"))
    git("remote", "add", "origin", str(tmp_path / "remote"))
    git("push", str(tmp_path / "remote"), "main:pushed")  # by path, so this clone keeps no ref for it
    git("branch", "local")
    for user, branch in [("bo", "unpushed"), ("al", "local"), ("al", "pushed"), ("al", "merged")]:
        monkeypatch.setenv("LOGNAME", user)
        monkeypatch.setenv("PIPELINES_BRANCH", branch)
        shop.workspace.names(create=True)
    monkeypatch.delenv("PIPELINES_BRANCH")

    command(shop, "clean", "--gone", "--yes")
    assert schemas(shop) == {"raw"} | own("local") | own("pushed") | own("unpushed")
    command(shop, "clean", "--gone", "--anyone", "--yes")
    assert schemas(shop) == {"raw"} | own("local") | own("pushed")


@pytest.mark.parametrize("engine_type", ["duckdb", "postgres", "risingwave"])
def test_racing_branches_never_share_a_schema(engine_type, tmp_path):
    # All want race_x_1_sales, and the last two are one branch in two processes.
    wishes = [
        ("race/x-1", "sales"),
        ("Race-X/1", "sales"),
        ("race/x", "1_sales"),
        *[("race", "x_1_sales")] * 2,
    ]
    start = threading.Barrier(len(wishes))
    with servers.database(engine_type, tmp_path) as table:
        engines = [servers.open_engine(table) for _ in wishes]

        def take(engine, wish):
            start.wait()
            return Ownership(engine, ()).take(Owner(wish[0]), [Schema(wish[1])])

        with ThreadPoolExecutor(len(wishes)) as pool:
            held = list(pool.map(take, engines, wishes))
        assert held[-1] == held[-2]
        names = [schema.name for holding in held[:-1] for schema in holding.schemas]
        assert len(set(names)) == 8
        assert {name for name in engines[0].schemas() if name.startswith("race")} == set(names)
        for engine in engines:
            engine.close()
