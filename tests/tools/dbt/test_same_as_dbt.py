"""After each of a series of edits and data changes, `sync` leaves the tables that `dbt build` does."""

import json
import subprocess
import sys

import pytest

from tests.support.samples import DBT, DUCKDB, ORDERS, TABLE
from tests.tools.dbt import stock_dbt

pytestmark = pytest.mark.xdist_group("same_as_dbt")

SETTINGS = """
name: shop
profile: shop
on-run-start: ['create or replace macro with_tax(x) as x + %d', '{{ remember_newest() }}']
vars: {least: %d}
models: {+persist_docs: {relation: true}}
"""
MACROS = """
{% macro remember_newest() %}{% if execute %}
  {% do graph.setdefault('newest', run_query('select max(id) from raw.orders').columns[0][0]) %}
{% endif %}{% endmacro %}
{% macro star(table) %}{{ adapter.get_columns_in_relation(table) | join(', ', 'name') or '*' }}{% endmacro %}
{% macro masked() %}{% for name, column in model.columns.items() %}
  {{ 0 if column.config.meta.get('pii') else name }} as {{ name }}{{ ',' if not loop.last }}
{% endfor %}{% endmacro %}
{% macro doubled(column) %}{{ column }} * 2{% endmacro %}
"""
PROPERTIES = """
sources:
  - {name: raw, tables: [{name: orders}, {name: late}, {name: people}]}
models:
  - {name: people, columns: [{name: id}, {name: phone, config: {meta: {pii: %s}}}]}
  - {name: latest, description: %s, columns: [{name: id, data_tests: [unique]}]}
  - {name: rated, config: {tags: [%s]}}
snapshots:
  - name: history
    relation: source('raw', 'orders')
    config: {unique_key: id, strategy: timestamp, updated_at: seen}
"""
MODELS = {
    "staged": "select {{ star(source('raw', 'orders')) }} from " + ORDERS,
    "large": "{{ config(materialized='ephemeral') }}"
    "from {{ ref('staged') }} where amount > {{ var('least') }}",
    "large_orders": TABLE + "from {{ ref('large') }}",
    "latest": "{{ config(materialized='incremental', unique_key='id') }} select id, amount from " + ORDERS,
    "journal": "{{ config(materialized='incremental') }} select id from "
    + ORDERS
    + "{% if is_incremental() %} where id > (select max(id) from {{ this }}) {% endif %}",
    "newest": TABLE + "select count(*) as n, {{ graph.newest if execute else 0 }} as id from " + ORDERS,
    "pivoted": """{% set orders = source('raw', 'orders') %}
        select 0 as x {% for row in run_query('from ' ~ orders ~ ' order by 1') or [] %}
        , sum(amount) filter (id = {{ row[0] }}) as n{{ row[0] }} {% endfor %} from {{ orders }}""",
    "late": """{% set late = source('raw', 'late') %}
        {% if load_relation(late) %} from {{ late }} {% else %} select null::int as id limit 0 {% endif %}""",
    "late_count": TABLE + "select count(*) as n from {{ ref('late') }}",
    "people": TABLE + "select {{ masked() }} from {{ source('raw', 'people') }}",
    "by_hand": TABLE + "select sum(fee) as fees from raw.fees",
    "taxed": TABLE + "select with_tax(100) as gross",
    "rated": TABLE + "select {{ doubled('rate') }} as rate from {{ ref('rates') }}",
    "tagged": TABLE
    + "select {{ graph.nodes.values() | selectattr('tags', 'eq', ['a']) | list | length if execute }} as n",
}
FIRST_FILES = {
    "dbt_project.yml": SETTINGS % (10, 0),
    "macros/all.sql": MACROS,
    "models/all.yml": PROPERTIES % ("false", "Old", ""),
    "seeds/rates.csv": "rate\n1\n",
    **{f"models/{name}.sql": sql for name, sql in MODELS.items()},
}
FIRST_ROWS = """
    create schema raw;
    create table raw.orders as select 1 as id, 10 as amount, timestamp '2024-01-01' as seen;
    create table raw.people as select 1 as id, 555 as phone;
    create table raw.fees as select 1 as fee
"""
# The edits and statements of one change reach different models, so that none hides another.
CHANGES = [
    (FIRST_FILES, FIRST_ROWS),
    ({}, "insert into raw.orders values (2, 20, '2024-01-02'); insert into raw.fees values (2)"),
    (
        {},
        "create table raw.late as select 1 as id; alter table raw.orders add note text default 'new';"
        "update raw.orders set amount = 11, seen = '2024-01-03' where id = 1",
    ),
    (
        {
            "dbt_project.yml": SETTINGS % (20, 15),
            "models/all.yml": PROPERTIES % ("true", "New", "a"),
            "macros/all.sql": MACROS.replace("* 2", "* 3"),
        },
        "drop table raw.late",
    ),
    ({"seeds/rates.csv": "rate\n1\n2\n"}, "delete from raw.fees; insert into raw.people values (2, 556)"),
]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    done = subprocess.run(
        [sys.executable, stock_dbt.__file__],
        cwd=tmp_path_factory.mktemp("stock"),
        input=json.dumps(CHANGES),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("is_warm", [False, True], ids=["cold", "warm"])
def test_sync_leaves_what_dbt_build_does(project, expected, is_warm):
    """A cold sync loads the workspace anew. A warm one keeps it, as the worker does."""
    project.write({"pipelines.toml": DUCKDB + DBT})
    for (files, sql), tables in zip(CHANGES, expected, strict=True):
        project.write({f"shop/{name}": text for name, text in files.items()})
        project.sql("db", sql)
        if not is_warm:
            project.close()
            project._workspace = None
        assert project.sync().failed == {}
        assert len(tables) == len(MODELS) + 1  # the seed and the snapshot, less the ephemeral model
        assert (
            stock_dbt.contents(lambda query: [tuple(row.values()) for row in project.sql("db", query)])
            == tables
        )
        assert project.sync().built == {}
