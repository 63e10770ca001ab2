"""dbt-bigquery projects on DuckDB. Nothing here starts the emulator: production is only named."""

import datetime
import sys
from decimal import Decimal

import pytest

from pipelines.core.errors import UsageError
from pipelines.execution.freshness import measure_lag
from pipelines.tools.dbt.dialect import dialect_of
from pipelines.workspace import load_config

LOCAL = """
[engines.wh]
type = "duckdb"
[projects.shop]
path = "shop"
schema = "mart"
"""
PRODUCTION = '[env.prod.engines.wh]\ntype = "bigquery"\nproject = "acme"\nlocation = "EU"\n'
DBT_PROJECT = "name: shop\nprofile: shop\nmodels: {+materialized: table}\n"
SOURCES = """
sources:
  - name: raw
    database: acme
    tables: [{name: orders}, {name: events, identifier: "events_*"}]
"""
ORDERS = "{{ source('raw', 'orders') }}"


def shop(project, models, more=None, *, config=LOCAL + PRODUCTION, settings=""):
    files = {f"shop/models/{name}.sql": sql for name, sql in models.items()}
    files |= {f"shop/{name}": text for name, text in (more or {}).items()}
    base = {"shop/dbt_project.yml": DBT_PROJECT + settings, "shop/models/sources.yml": SOURCES}
    return project.write({"pipelines.toml": config, **base, **files})


def load_orders(project, rows):
    project.sql(
        "wh",
        "CREATE SCHEMA IF NOT EXISTS raw; CREATE OR REPLACE TABLE raw.orders AS "
        f"SELECT id::BIGINT AS id, day::DATE AS day, v FROM (VALUES {rows}) AS t(id, day, v)",
    )


def values(project, table, columns="v"):
    rows = project.sql("wh", f"SELECT {columns} FROM {table} ORDER BY ALL")
    return [tuple(row.values()) if len(row) > 1 else next(iter(row.values())) for row in rows]


def succeeds(report):
    assert report.ok, (report.failed, {name: ran for name, ran in report.checks.items() if ran.is_error})
    return report


# DuckDB accepts each of these as it is written, and gives another answer.
ANSWERS = {
    "['a', 'b', 'c'][1]": "b",
    "extract(dayofweek from date '2024-01-07')": 1,
    "extract(week from date '2023-01-01')": 1,
    "(select v from (select 1 as v union all select null) order by v limit 1)": None,
    "greatest(1, cast(null as int64))": None,
    "concat('a', cast(null as string))": None,
    "regexp_replace('a-b-c', '-', '')": "abc",
    "'{{ target.type }} {{ target.project }} {{ target.location }}'": "bigquery acme EU",
    "{{ adapter.dispatch('which')() }}": "bigquery",
    "{{ dbt.datediff(\"'2024-01-06'\", \"'2024-01-07'\", 'week') }}": 1,
    "'{{ run_query('select [5, 6][1] as n').columns[0][0] if execute }}'": "6",
    "'{{ run_query(\"select numeric '1.50', numeric '100', numeric '0', to_json('x'), [to_json(1)]\")[0]"
    " | join(' ') if execute }}'": "1.5 100 0 x [1]",
    "{{ target.schema }}.second([5, 6])": 6,
    "(select v from {{ ref('inlined') }})": 8,
}


def test_every_kind_of_node_gives_bigquerys_answer(project):
    hooks = "['update {{ this }} set v = [1, 2][1] where true', after_commit('select error(\"ran\")')]"
    shop(
        project,
        {
            "answers": "select " + ", ".join(f"{sql} as c{n}" for n, sql in enumerate(ANSWERS)),
            "inlined": "{{ config(materialized='ephemeral') }} select [7, 8][1] as v",
            "hooked": f"{{{{ config(post_hook={hooks}) }}}} select 0 as v",
            "shown": "{{ config(materialized='materialized_view', grants={'roles/viewer': ['user:a']}) }}"
            "select split(code, '-')[0] as v from {{ ref('codes') }}",
            "header": "{% call set_sql_header(config) %} declare n default 4; {% endcall %} select n as v",
            "agreed": "select 1 as id, struct('x' as a, [1] as b) as s",
            "copied": "{{ config(materialized='copy') }} {{ ref('codes') }}",
            "called": "select {{ function('twice') }}(4) as v",
        },
        {
            "macros/which.sql": "{% macro default__which() %}'default'{% endmacro %}"
            "{% macro bigquery__which() %}'bigquery'{% endmacro %}",
            "seeds/codes.csv": "code,n,share,price,ok,day\n007-a,1,0.5,1.25,true,2024-01-02\nnull,,,,,\n",
            "seeds/times.csv": "v,ok\n1704164640,true \n2024/01/02 03:04,true\n2024-01-02T04:04+01,true\n",
            "functions/twice.sql": "x * 2",
            "functions/twice.yml": """
                functions:
                  - {name: twice, arguments: [{name: x, data_type: int64}], returns: {data_type: int64}}
            """,
            "tests/second.sql": "select 1 from {{ ref('hooked') }} where [1, 2][1] != v",
            "tests/warns.sql": "{{ config(severity='warn', store_failures=true) }}"
            "select [1, 2][1] as v from {{ ref('hooked') }}",
            "models/schema.yml": """
                seeds:
                  - {name: codes, config: {column_types: {price: numeric}}}
                  - {name: times, config: {column_types: {v: timestamp}}}
                models:
                  - name: agreed
                    description: It's "agreed".
                    config: {contract: {enforced: true}, persist_docs: {relation: true, columns: true}}
                    columns:
                      - name: id
                        data_type: int64
                        description: The key
                        constraints: [{type: not_null}, {type: primary_key}]
                        data_tests: [unique, not_null]
                      - {name: s.a, data_type: string}
                      - {name: s.b, data_type: array<int64>}
                unit_tests:
                  - name: splits
                    model: shown
                    given: [{input: ref('codes'), rows: [{code: a-b}]}]
                    expect: {rows: [{v: a}]}
            """,
        },
        settings="on-run-start: 'create or replace function {{target.schema}}.second(a any type) as (a[1])'",
    )
    report = succeeds(project.build())
    assert values(project, "mart.answers", "*") == [tuple(ANSWERS.values())]
    assert [values(project, f"mart.{name}") for name in ("hooked", "header", "called")] == [[2], [4], [8]]
    assert values(project, "mart.shown") == ["007", "null"]
    assert values(project, "mart.copied", "*") == [
        ("007-a", 1, 0.5, Decimal("1.25"), True, datetime.date(2024, 1, 2)),
        ("null", None, None, None, None, None),
    ]
    assert values(project, "mart.times", "epoch(v), ok") == [(1704164640, True)] * 3
    assert values(project, "mart.agreed", "s") == [{"a": "x", "b": [1]}]
    assert values(project, "duckdb_tables() WHERE table_name = 'agreed'", "comment") == ['It\'s "agreed".']
    assert report.checks["wh/mart/hooked:warns"].verdict.sample == [{"v": 2}]
    assert not succeeds(project.sync()).built
    succeeds(project.build())


def test_incrementals_and_snapshots_leave_the_rows_that_bigquery_would(project):
    def model(config, rest=""):
        return f"{{{{ config(materialized='incremental', {config}) }}}} select * from {ORDERS} {rest}"

    overwrite = "incremental_strategy='insert_overwrite', partition_by={'field': 'day', %s}"
    by_range = "'field': 'id', 'data_type': 'int64', 'range': {'start': 0, 'end': 99, 'interval': 2}"
    shop(
        project,
        {
            "merged": model("unique_key='id', partition_by={'field': 'day'}, require_partition_filter=true"),
            "appended": model("", "{% if is_incremental() %} where id > 3 {% endif %}"),
            "dynamic": model(overwrite % ""),
            "monthly": model(overwrite % "'granularity': 'month'"),
            "static": model(overwrite % "" + ", partitions=[\"date '2024-02-01'\"]"),
            "by_copy": model(overwrite % "'copy_partitions': true"),
            "ranged": model(f"incremental_strategy='insert_overwrite', partition_by={{{by_range}}}"),
            "newer": model(
                overwrite % "", "{% if is_incremental() %} where day < _dbt_max_partition {% endif %}"
            ),
            "widened": "{{ config(materialized='incremental', unique_key='id', "
            "on_schema_change='sync_all_columns') }} {% set again = is_incremental() %}"
            f"select id, v, struct(1 as a {{{{ ', 2 as b, [3] as c' if again }}}}) as s, "
            f"1 as {{{{ 'added' if again else 'dropped' }}}} from {ORDERS}",
        },
        {
            "snapshots/history.yml": """
                snapshots:
                  - name: history
                    relation: source('raw', 'orders')
                    config: {unique_key: id, strategy: check, check_cols: all, hard_deletes: invalidate}
            """
        },
    )
    load_orders(project, "(1, '2024-01-01', 'a'), (2, '2024-01-02', 'b'), (3, '2024-02-01', 'c')")
    succeeds(project.build())
    load_orders(project, "(2, '2024-01-02', 'B'), (4, '2024-01-03', 'd')")
    succeeds(project.sync())
    expected = {
        **dict.fromkeys(("merged", "dynamic", "by_copy", "newer", "widened"), "Bacd"),
        "appended": "abcd",
        "monthly": "Bcd",
        "static": "Babd",
        "ranged": "Bad",
    }
    assert {name: "".join(values(project, f"mart.{name}")) for name in expected} == expected
    assert values(project, "mart.widened", "s.b, added") == [(2, 1), (2, 1), (None, None), (None, None)]
    assert values(project, "mart.widened", "s.c") == [[], [], [3], [3]]
    assert values(project, "mart.history WHERE dbt_valid_to IS NULL") == ["B", "d"]
    assert values(project, "mart.history WHERE dbt_valid_to IS NOT NULL") == ["a", "b", "c"]
    assert not [name for name in project.workspace.engine("wh").tables("mart") if "__dbt" in name]

    load_orders(project, "(2, '2024-01-02', 'x'), (2, '2024-01-02', 'y')")
    assert "at most one source row" in project.build("wh/mart/merged").failed["wh/mart/merged"]


def test_a_microbatch_model_replaces_each_batchs_partition(project):
    today = datetime.datetime.now(datetime.UTC).date()
    first, second, third = (today - datetime.timedelta(days) for days in (3, 1, 0))

    def batched(column, type_, more=""):
        return (
            f"{{{{ config(materialized='incremental', incremental_strategy='microbatch', begin='{first}', "
            f"event_time='{column}', batch_size='day', partition_by={{'field': '{column}', "
            f"'data_type': '{type_}', 'granularity': 'day' {more}}}) }}}} "
            f"select * from {{{{ ref('{column}s') }}}}"
        )

    models = {
        "days": f"{{{{ config(event_time='day') }}}} select * from {ORDERS}",
        "moments": "{{ config(event_time='moment', materialized='view') }}"
        f"select v, timestamp(datetime(day, time '23:30:00')) as moment from {ORDERS}",
        "by_day": batched("day", "date"),
        "by_moment": batched("moment", "timestamp"),
        "by_copy": batched("moment", "timestamp", ", 'copy_partitions': true"),
    }
    shop(project, models)
    # The second build also takes the corrected day. An empty batch replaces no partition, as on BigQuery.
    for rows, expected in {
        f"(1, '{first}', 'a'), (2, '{second}', 'b'), (3, '{third}', 'c'), (4, '2000-01-01', 'early')": "abc",
        f"(1, '{first}', 'A'), (5, '{second}', 'x'), (6, '{second}', 'y')": "Acxy",
    }.items():
        load_orders(project, rows)
        succeeds(project.build())
        found = ["".join(values(project, f"mart.{name}")) for name in ("by_day", "by_moment", "by_copy")]
        assert found == [expected] * 3


def test_failures_name_their_cause_and_leave_the_old_rows(project):
    tested = "models: [{name: checked, columns: [{name: v, data_tests: [not_null]}]}]"
    tested += "\nunit_tests: [{name: u, model: one, given: [], expect: {format: sql, rows: select nothing}}]"
    shop(
        project,
        {
            "checked": f"{{{{ config(materialized='incremental') }}}} select v from {ORDERS}",
            "one": "select 1 as v",
            "distance": "select st_distance(st_geogpoint(1, 2), st_geogpoint(3, 4)) as v",
            "ingested": "{{ config(partition_by={'field': 'd', 'time_ingestion_partitioning': true}) }}"
            "select current_date as d",
        },
        {"models/tests.yml": tested, "models/py.py": "def model(dbt, session):\n    return None"},
    )
    failed = project.build().failed
    assert "pipelines pull" in failed["wh/mart/checked"]
    assert not project.workspace.engine("wh").tables("mart")
    for name, construct in {"distance": "ST_", "ingested": "time_ingestion", "py": "A Python model"}.items():
        assert construct in failed[f"wh/mart/{name}"]
        assert "is not supported" in failed[f"wh/mart/{name}"]
    load_orders(project, "(1, NULL, 'a')")
    succeeds(project.build("wh/mart/checked"))
    load_orders(project, "(1, NULL, 'b'), (2, NULL, NULL)")
    assert not project.build("wh/mart/checked").ok
    assert values(project, "mart.checked") == ["a"]


def test_sync_follows_new_shards_and_what_rendering_read(project):
    promise = "freshness: {error_after: {count: 1, period: day}}, loaded_at_field: 'timestamp_seconds(v)'"
    shop(
        project,
        {
            "shards": "{{ config(materialized='view') }} select v from {{ source('raw', 'events') }}",
            "total": "select sum(v) as v from {{ ref('shards') }}",
            "rendered": "select {{ run_query('select v from `acme.raw.setting`')[0][0] if execute }} as v",
        },
        {"models/sources.yml": SOURCES.replace('"events_*"', f'"events_*", config: {{{promise}}}')},
    )
    project.sql("wh", "CREATE SCHEMA raw; CREATE TABLE raw.events_1 AS SELECT 1 AS v")
    project.sql("wh", "CREATE TABLE raw.setting AS SELECT 5 AS v")
    succeeds(project.sync())
    assert not project.sync().built
    project.sql("wh", "CREATE TABLE raw.events_2 AS SELECT 2 AS v; UPDATE raw.setting SET v = 6")
    succeeds(project.sync())
    assert (values(project, "mart.total"), values(project, "mart.rendered")) == ([3], [6])
    workspace = project.workspace
    lag = measure_lag(workspace, workspace.names(create=False), "wh/raw/events_*")
    assert lag == pytest.approx(datetime.datetime.now().timestamp(), rel=1e-3)


def test_a_branch_is_guarded_in_builds_and_in_dbts_own_commands(project, git):
    wipe = "delete from `acme.raw.orders` where true"
    shop(
        project,
        {
            "fine": f"select [v, 'z'][1] as v from {ORDERS}",
            "wipes": f"{{{{ config(pre_hook='{wipe}') }}}} select 1 v",
        },
        {"macros/wipe.sql": f"{{% macro wipe() %}}{{% do run_query('{wipe}') %}}{{% endmacro %}}"},
    )
    load_orders(project, "(1, NULL, 'a')")
    git("switch", "-c", "feature")
    project.cli("dbt", "run", "--select", "fine")
    report = project.sync()
    assert not report.built
    assert "Refused on a branch" in report.failed["wh/mart/wipes"]
    assert "Refused on a branch" in project.cli("dbt", "run-operation", "wipe", status=1).stdout
    assert values(project, "raw.orders") == ["a"]
    table = project.workspace.names(create=False).relation("wh/mart/fine")
    assert (table.schema != "mart", values(project, table)) == (True, ["z"])


def test_tables_from_before_translation_stay_until_they_are_refreshed(project):
    models = {
        "seen": f"{{{{ config(materialized='view') }}}} select * from {ORDERS}",
        "added": "{{ config(materialized='incremental') }} select concat(v, null) v from {{ ref('seen') }}",
        "answer": "select ['a', 'b'][1] as v",
    }
    # With no production engine, it is built and recorded as by a release that never translated.
    shop(project, models, {"models/sources.yml": SOURCES.replace("database: acme", "")}, config=LOCAL)
    load_orders(project, "(1, NULL, 'a')")
    succeeds(project.sync())
    project.write({"pipelines.toml": LOCAL + PRODUCTION})
    assert "up to date" in project.cli("sync").stdout
    project.sql("wh", "ALTER TABLE raw.orders ADD COLUMN more BIGINT")
    assert "wh/mart/seen" in succeeds(project.sync()).built
    succeeds(project.build(full_refresh=True))
    assert (values(project, "mart.added"), values(project, "mart.answer")) == ([None], ["b"])

    project.write({"pipelines.toml": LOCAL + 'dialect = "duckdb"\n' + PRODUCTION})
    succeeds(project.sync())
    assert values(project, "mart.answer") == ["a"]


@pytest.mark.parametrize(
    ("key", "production", "files", "outcome"),
    [
        ("", "bigquery", {}, "stand_in"),
        ("bigquery", "duckdb", {}, "stand_in"),
        ("duckdb", "bigquery", {}, None),
        ("", "duckdb", {}, None),
        ("", "bigquery", {"profiles.yml": "shop: {outputs: {dev: {type: duckdb}}}"}, None),
        ("", "bigquery", {"macros/m.sql": "{% if target.type == 'duckdb' %}{% endif %}"}, None),
        ("", "bigquery", {"macros/m.sql": "{%- macro duckdb__day(x) %}{% endmacro %}"}, None),
        ("", "bigquery", {"macros/m.sql": "{% materialization m, adapter='duckdb' %}"}, None),
        ("", "bigquery", {"tests/t.sql": "{% if 'duckdb' == target['type'] %}{% endif %}"}, None),
        ("", "bigquery", {"snapshots/s.sql": "{{ adapter.type() | lower in [\n'duckdb'] }}"}, None),
        ("", "bigquery", {"macros/m.sql": "{# if target.type == 'duckdb' #}"}, "stand_in"),
        ("", "bigquery", {"dbt_packages/p/m.sql": "{% if target.type == 'duckdb' %}{% endif %}"}, "stand_in"),
        ("bigquery", "bigquery", {"profiles.yml": "shop: {outputs: {dev: {type: duckdb}}}"}, "stand_in"),
        ("", "postgres", {}, "warning"),
        ("", "snowflake", {}, "warning"),
        ("postgres", "postgres", {}, "refusal"),
        ("duckdb", "postgres", {}, None),
    ],
)
def test_which_projects_are_translated(project, key, production, files, outcome):
    config = LOCAL + f'dialect = "{key}"\n' * bool(key) + f'[env.prod.engines.wh]\ntype = "{production}"'
    dialect = dialect_of(load_config(shop(project, {}, files, config=config).root), "shop")
    found = [name for name in ("stand_in", "warning", "refusal") if getattr(dialect, name)]
    assert found == [outcome] * bool(outcome)


@pytest.mark.parametrize(
    ("overlays", "env", "is_translated"),
    [
        ({"live": "bigquery"}, None, True),
        ({"dev": "duckdb", "ci": "postgres", "production": "bigquery"}, "dev", True),
        ({"prod": "duckdb", "trial": "bigquery"}, None, False),
    ],
)
def test_with_no_prod_overlay_another_gives_the_dialect(project, overlays, env, is_translated):
    config = LOCAL + "".join(f'[env.{name}.engines.wh]\ntype = "{each}"\n' for name, each in overlays.items())
    dialect = dialect_of(load_config(shop(project, {}, config=config).root, env=env), "shop")
    assert (bool(dialect.stand_in), dialect.warning) == (is_translated, "")


def test_names_that_differ_only_in_case_are_not_taken_for_one_table(project):
    models = {
        "reads": "select v from acme.raw.Orders",
        "asks": "select {{ adapter.get_relation('acme', 'raw', 'ORDERS') is none }} as v",
        "Mixed": "{{ config(materialized='incremental') }} select 1 as v",
        "Reader": "select v from {{ ref('Mixed') }}",
    }
    load_orders(shop(project, models), "(1, NULL, 'a')")
    succeeds(project.build("wh/mart/Mixed"))
    assert ["differs only in case" in why for why in project.build().failed.values()] == [True, True]
    assert values(project, "mart.Reader") == [1, 1]
    twins = SOURCES + "  - {name: other, schema: Raw, database: acme, tables: [{name: orders}]}"
    with pytest.raises(UsageError, match=r"sources.yml: wh/.aw/orders and wh/.aw/orders differ only in case"):
        project.write({"shop/models/sources.yml": twins}).build()


def test_each_run_of_another_dialect_says_that_it_is_not_translated(project):
    shop(project, {"one": "select 1 as v"}, config=LOCAL + '[env.live.engines.wh]\ntype = "postgres"')
    done = project.cli("build")
    assert "postgres's SQL, which is not translated" in done.stdout + done.stderr


def test_another_dialect_is_refused_and_a_misspelt_one_is_named(project):
    shop(project, {"half": "select 1 / 2 as v"}, config=LOCAL + 'dialect = "postgres"')
    assert "not translated for duckdb" in project.build().failed["wh/mart/half"]
    project.write({"pipelines.toml": LOCAL + 'dialect = "bigqery"'})
    with pytest.raises(UsageError, match="Did you mean 'bigquery'"):
        project.build()


def test_without_dbt_bigquery_the_error_names_it(project, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("pipelines.engines.bigquery.translated.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "dbt.adapters.bigquery.column", None)
    with pytest.raises(UsageError, match=r"needs the package dbt-bigquery.*\[bigquery\] extra"):
        shop(project, {"one": "select 1 as v"}).build()
