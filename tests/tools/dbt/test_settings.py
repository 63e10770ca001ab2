"""dbt's flags, quoting and per-invocation state mean what they mean to the `dbt` command."""

from datetime import UTC, datetime

import pytest
import yaml

from pipelines.core.errors import UsageError
from tests.support.checked import Mart, dbt_model
from tests.support.samples import ORDERS, TABLE, column_tests, names, shop
from tests.support.shop import command

WARNS = {
    "orders": TABLE + "select null::int as id from " + ORDERS,
    "report": TABLE + "select count(*) as n from {{ ref('orders') }}",
    "schema.yml": column_tests(orders=("id", [{"not_null": {"config": {"severity": "warn"}}}])),
}


@pytest.mark.parametrize("flag", ["warn_error: true", "warn_error_options: {error: [LogTestResult]}"])
def test_warn_error_makes_a_warning_hold_back_descendants(project, flag):
    shop(project, WARNS, **{"shop/dbt_project.yml": f"name: shop\nprofile: unused\nflags:\n  {flag}\n"})
    report = project.sync()
    assert (report.ok, names(report.built)) == (False, ["orders"])


def test_warn_error_in_the_environment_applies_to_a_cached_project(project, monkeypatch):
    assert shop(project, WARNS).sync().ok
    project.close()
    project.cli("sync", status=1, DBT_WARN_ERROR="true")
    project.cli("sync")


def test_a_variable_that_a_run_cannot_obey_is_refused(project, monkeypatch):
    shop(project, {"orders": TABLE + "select * from " + ORDERS})
    for variable, value in {
        "DBT_EMPTY": "true",
        "DBT_ENGINE_SAMPLE": "3 days",
        "DBT_EVENT_TIME_START": "2024-01-01",
        "DBT_FULL_REFRESH": "1",
        "DBT_DEFER": "yes",
        "DBT_TARGET": "prod",
    }.items():
        assert project.workspace.graph  # so that the command finds the project cached
        with monkeypatch.context() as patched, pytest.raises(UsageError, match=variable):
            patched.setenv(variable, value)
            command(project, "sync")
    monkeypatch.setenv("DBT_EMPTY", "false")
    monkeypatch.setenv("DBT_TARGET", "dev")
    assert names(project.sync().built) == ["orders"]
    assert project.sql("db", "select count(*) as n from orders") == [{"n": 2}]
    monkeypatch.setenv("DBT_STORE_FAILURES", "perhaps")
    with pytest.raises(UsageError, match=r"DBT_ variables.*store-failures"):
        command(project, "build", "--select", "orders")


def test_build_takes_full_refresh_from_the_environment(project, monkeypatch):
    shop(project, {"log": "{{ config(materialized='incremental') }} from " + ORDERS}).build()
    project.build()
    monkeypatch.setenv("DBT_FULL_REFRESH", "true")
    assert command(project, "build").exit_code == 0
    assert len(project.sql("db", "from log")) == 2


def test_fail_fast_and_version_check_are_obeyed(project):
    settings = "name: shop\nprofile: unused\nrequire-dbt-version: <1.0.0\n"
    flags = {"shop/dbt_project.yml": settings + "flags: {fail_fast: true, version_check: false}"}
    report = shop(project, {"a": "select nothing", "b": "select neither"}, **flags).build()
    assert (len(report.failed), list(report.held.values())) == (1, list(report.failed))


def test_catalogs_yml_reaches_the_adapter(project):
    catalogs = "catalogs: [{name: lake, write_integrations: [{name: rest, catalog_type: no_such_type}]}]"
    with pytest.raises(UsageError, match=r"(?s)catalogs\.yml.*no_such_type"):
        shop(project, {"a": "select 1"}, **{"shop/catalogs.yml": catalogs}).build()


def test_what_macros_keep_in_graph_and_vars_lasts_for_one_run(project):
    counts = """
        {% set node = graph.nodes[model.unique_id] if execute else {} %}
        {% set lists = [graph.setdefault('seen', []), node.setdefault('seen', []), var('seen')] %}
        {% for each in lists if execute %}{% do each.append(1) %}{% endfor %}
        select {{ lists | map('length') | list }} as lengths
    """
    settings = "name: shop\nprofile: unused\nvars: {seen: []}\n"
    shop(project, {"counts": TABLE + counts}, **{"shop/dbt_project.yml": settings})
    for _ in range(2):
        assert project.build().ok
        assert project.sql("db", "from counts") == [{"lengths": [1, 1, 1]}]


def test_unquoted_names_are_folded_as_the_engine_folds_them(project, postgres, git):
    sources = "sources: [{name: RAW, quoting: {schema: false, identifier: false}, tables: [{name: ORDERS}]}]"
    mart = Mart(project, postgres).dbt(
        {
            "dbt_project.yml": "name: shop\nprofile: unused\nquoting: {schema: false, identifier: false}\n",
            "models/upper.yml": sources,  # beside raw.orders, which is the same table
            "models/Sales.sql": dbt_model(
                "select * from {{ source('RAW', 'ORDERS') }} union select * from " + ORDERS,
                materialized="table",
                schema="EU",
            ),
        }
    )
    assert project.sync().ok
    assert not project.sync().built
    mart.sql("insert into raw.orders values (3, 30)")
    assert names(project.sync().built) == ["Sales"]
    assert mart.sql("select count(*) from mart_eu.sales") == [(3,)]
    project.env = None
    git("switch", "--create", "idea")
    assert names(project.sync().built) == ["Sales"]
    assert not project.sync().built
    assert mart.sql("select count(*) from idea_mart_eu.sales") == [(3,)]


def test_names_that_differ_in_the_case_of_an_accent_are_two_tables(project):
    models = {name: f"{{{{ config(alias='{alias}') }}}} select '{name}' as n" for name, alias in ("aÉ", "bé")}
    assert shop(project, models).sync().ok
    assert project.sql("db", 'from "É" union all from "é"') == [{"n": "a"}, {"n": "b"}]


def freshness_source(**config):
    config["freshness"] = {"error_after": {"count": 2, "period": "day"}}
    return yaml.safe_dump(
        {"sources": [{"name": "feed", "schema": "raw", "tables": [{"name": "loads", "config": config}]}]}
    )


def test_freshness_follows_loaded_at_query(project):
    query = "select {{ newest() }} from {{ this }} where id in (select id from {{ source('raw', 'orders') }})"
    macro = {"shop/macros/newest.sql": "{% macro newest() %}max({{ var('column', 'seen') }}){% endmacro %}"}
    shop(project, {"feed.yml": freshness_source(loaded_at_query=query)}, **macro)
    project.sql(
        "db", "create table raw.loads as from (values (1, now() - interval 9 day), (7, now())) t(id, seen)"
    )
    assert not project.check().ok
    project.sql("db", "insert into raw.loads values (2, now())")
    assert project.check().ok


def test_a_loaded_at_query_that_does_not_render_fails_only_its_check(project):
    shop(
        project,
        {"feed.yml": freshness_source(loaded_at_query="select {{ newst() }}"), "one": "select 1 as id"},
    )
    project.sql("db", "create table raw.loads as select now() as seen")
    assert project.sync().ok
    project.close()
    said = project.cli("check", status=1).stderr
    assert "feed.yml" in said and "newst" in said


def test_freshness_reads_a_source_that_is_a_file(project):
    source = freshness_source(loaded_at_field="seen", meta={"external_location": "loads.csv"})
    shop(project, {"feed.yml": source}, **{"shop/loads.csv": "seen\n2020-01-01 00:00:00\n"})
    assert not project.check().ok
    project.write({"shop/loads.csv": f"seen\n{datetime.now(UTC):%Y-%m-%d %H:%M:%S}\n"})
    assert project.check().ok


def test_folders_outside_the_project_are_read_and_not_written(project):
    outside = {"data/cities.csv": "id,city\n1,Paris\n\n", "sql/big.sql": "select * from {{ ref('cities') }}"}
    paths = f"seed-paths: ['{project.root}/data']\nmodel-paths: [models, '{project.root}/sql']\n"
    shop(
        project,
        {"one": "select 1 as id"},
        **outside,
        **{"shop/dbt_project.yml": "name: shop\nprofile: unused\n" + paths},
    )
    assert project.build().ok
    assert project.sql("db", "from big") == [{"id": 1, "city": "Paris"}]
    assert {name: (project.root / name).read_text() for name in outside} == outside
    assert [*project.root.glob(".pipelines/cache/dbt/*/compiled/shop/models/one.sql")]
