"""Lineage through dbt, a transfer and SQLX, on two engines."""

import json

import pytest

from pipelines.core.errors import UsageError
from pipelines.lineage import query
from pipelines.lineage.search import search
from tests.support.project import Project
from tests.support.samples import ORDERS, SQLX_SETTINGS, TABLE, place, shop

CONFIG = place("reports", "far") + '[transfers."far/landing/mart"]\nfrom = "db/main/mart"\n'
MODELS = {
    "inlined": "{{ config(materialized='ephemeral') }} select * from " + ORDERS,
    "stg": "select id, {{ doubled('amount') }} as cents from {{ ref('inlined') }}",
    "mart": """{{ config(materialized='incremental') }}
        select id, cents {% if is_incremental() %} * rate {% endif %} as paid
        from {{ ref('stg') }}, {{ ref('rates') }}
        {% if is_incremental() %} where id > (select max(id) from {{ this }}) {% endif %}""",
    "listed": """select {% for c in adapter.get_columns_in_relation(source('raw', 'orders')) %}
        {{ c.name }} as old_{{ c.name }}, {% endfor %} from """
    + ORDERS,
    "asking": TABLE + "{% do run_query('create table touched as select 1') %} from {{ ref('stg') }}",
    "scripted.py": "def model(dbt, session):\n    return dbt.ref('mart')\n",
    "after": "select paid from {{ ref('scripted') }}",
    "from_file": "select k from {{ source('disk', 'lines') }}",
    "disk.yml": "sources: [{name: disk, tables: [{name: lines, meta: {external_location: lines.csv}}]}]",
}
FILES = {
    "reports/definitions/export.sqlx": 'config { type: "operations" } select 1 from ${ref("total")}',
    "shop/macros/doubled.sql": "{% macro doubled(c) %} 2 * {{ c }} {% endmacro %}",
    "shop/seeds/rates.csv": "rate\n2\n",
    "reports/workflow_settings.yaml": SQLX_SETTINGS,
    "reports/definitions/mart.sqlx": 'config { type: "declaration", schema: "landing" }',
    "reports/definitions/total.sqlx": 'config {type: "table"} select sum(PAID) Total from ${ref("mart")}',
}


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    project = shop(Project(tmp_path_factory.mktemp("lineage")), MODELS, CONFIG, **FILES)
    project.build("db/main/rates")
    yield project
    project.close()


def find(team, key, column, downstream=False):
    workspace = team.workspace
    found = search(workspace, workspace.names(create=False), key, column, downstream=downstream)
    return {f"{key}.{name}" for key, name in found.columns}, found


def test_the_command_follows_a_column_back_across_tools_and_engines(team):
    found = team.json("lineage", "far/reports/total", "total")
    assert found[0] == {"key": "far/landing/mart", "column": "paid"}
    assert {(row["key"], row["column"]) for row in found[1:]} == {
        ("db/main/mart", "paid"),
        ("db/main/stg", "cents"),
        ("db/main/rates", "rate"),
        ("db/raw/orders", "amount"),
    }
    done = team.cli("lineage", "db/main/scripted", "paid", "--json", status=1)
    assert json.loads(done.stdout) == []
    assert "scripted.py: the column paid of db/main/scripted cannot be traced" in done.stderr


def test_downstream_names_what_it_could_not_trace_and_runs_no_query_of_the_project(team):
    columns, found = find(team, "db/raw/orders", "amount", downstream=True)
    assert columns == {
        "db/main/stg.cents",
        "db/main/listed.old_amount",
        "db/main/mart.paid",
        "far/landing/mart.paid",
        "far/reports/total.Total",
    }
    assert {gap.key: why for gap, why in found.gaps.items()} == {
        "db/main/asking": "its Jinja runs a query, so its SQL depends on the data",
        "db/main/scripted": "it is a Python model",
        "far/reports/export": "it makes no table",
    }
    assert team.sql("db", "from duckdb_tables() where table_name = 'touched'") == []
    assert find(team, "db/raw/orders", "id", downstream=True)[1].conditions == ["db/main/mart"]


def test_a_trail_stops_at_what_is_not_sql(team):
    columns, found = find(team, "db/main/after", "paid")
    assert (columns, list(found.gaps)) == ({"db/main/scripted.paid"}, [("db/main/scripted", "paid")])
    assert find(team, "db/main/from_file", "k")[0] == {"db/disk/lines.k"}


def test_a_wrong_column_is_named(team):
    with pytest.raises(UsageError, match=r"no column 'cent'\. It has id, cents"):
        find(team, "db/main/stg", "cent")


def test_it_is_traced_again_only_when_the_code_or_a_sources_columns_change(team, monkeypatch):
    find(team, "far/reports/total", "total")
    traced, trace_query = [], query.trace_query
    monkeypatch.setattr(
        query, "trace_query", lambda sql, *rest: traced.append(sql) or trace_query(sql, *rest)
    )
    find(team, "far/reports/total", "total")
    assert traced == []
    team.sql("db", "alter table raw.orders add tax int")
    assert find(team, "db/main/listed", "old_tax")[0] == {"db/raw/orders.tax"}
    team.write({"shop/macros/doubled.sql": "{% macro doubled(c) %} tax {% endmacro %}"})
    assert find(team, "db/main/stg", "cents")[0] == {"db/raw/orders.tax"}
