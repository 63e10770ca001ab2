"""What rendering and SQL read, besides what a model declares, makes it out of date, and nothing else does."""

import time
from dataclasses import replace

import pytest

from pipelines.core.planner import Planner
from pipelines.core.requests import sync_request
from pipelines.sensors.watch import StreamWatch
from pipelines.state.observer import Observer
from pipelines.state.records import StepRecords
from pipelines.tools.dbt.python_inputs import python_inputs
from tests.support.samples import DBT, DUCKDB, ORDERS, SOURCES, STREAM, TABLE, names, shop
from tests.support.servers import engines_toml

APPEND = "{{ config(materialized='incremental') }}\n"
PROJECT = "name: shop\nprofile: unused\n"


def planned(project):
    workspace = project.workspace
    planner = Planner(workspace.names(create=False), sync_request(workspace.graph))
    plan = planner.plan(Observer(workspace, workspace.names(create=False)).observe(planner.selected))
    return {step.id.rpartition("/")[2]: str(reason) for step, reason in plan.steps.items()}


def synced(project):
    """What one sync builds. It leaves nothing out of date."""
    report = project.sync()
    assert report.ok, (report.failed, report.checks)
    assert planned(project) == {}
    return names(report.built)


def rows(project, query):
    return [tuple(row.values()) for row in project.sql("db", query)]


def test_tables_named_by_hand_are_watched_and_ordered(project):
    models = {
        "a_literal": TABLE + "select sum(amount) as total from main.z_orders",
        "a_computed": TABLE + "select count(*) as n from {{ target.schema }}.z_orders",
        "a_bare": TABLE + "select count(*) as n from z_orders",
        "z_orders": TABLE + "from " + ORDERS,
        "revenue": TABLE + "select sum(amount) as total from other.events",
        "a_view": "from other.events",
        "over_view": TABLE + "from {{ ref('a_view') }}",
        "from_file": TABLE + "from read_csv('rates.csv')",
        "audited": "{{ config(materialized='table', post_hook='insert into other.audit values (1)') }}"
        "select count(*) as n from other.audit",
    }
    models["runs"] = TABLE + "select count(*) as n from other.runs"
    closing = "on-run-end: \"insert into other.{{ 'RUNS' | lower }} values (1)\""
    files = {
        "shop/dbt_project.yml": PROJECT + closing,
        "shop/rates.csv": "x\n1\n",
        "shop/tests/small.sql": "from other.events where amount > 100",
    }
    shop(project, models, **files)
    project.sql("db", "create schema other; create table other.events as select 10 as amount")
    project.sql("db", "create table other.audit (x int); create table other.runs (x int)")
    assert len(synced(project)) == len(models)

    project.sql("db", "insert into other.events values (5)")
    assert planned(project) == dict.fromkeys(
        ["revenue", "over_view", "shop_tests:small"], "other.events changed"
    )
    assert synced(project) == ["over_view", "revenue"]
    assert rows(project, "from revenue") == [(15,)]

    project.write({"shop/rates.csv": "x\n2\n"}).sql("db", "insert into raw.orders values (3, 30)")
    assert synced(project) == ["a_bare", "a_computed", "a_literal", "from_file", "z_orders"]
    assert rows(project, "from a_literal, a_computed, from_file") == [(60, 3, 2)]


def test_a_view_follows_what_its_rendering_asked_the_engine(project):
    models = {
        "pivoted": """
            {% set orders = source('raw', 'orders') %}
            {% set ids = run_query('from ' ~ orders ~ ' order by 1').columns[0] if execute else [] %}
            select 0 as x {% for id in ids %}, sum(amount) filter (id = {{ id }}) as n{{ id }} {% endfor %}
            from {{ orders }}""",
        "late": """
            {{ config(materialized='ephemeral') }}
            {% if adapter.get_relation(target.database, 'raw', 'late') %} select id from raw.late
            {% else %} select null::int as id limit 0 {% endif %}""",
        "late_a": "from {{ ref('late') }}",
        "late_b": "from {{ ref('late') }}",
        "totals": TABLE + "select count(*) as n from {{ ref('late_b') }}",
        "shards": """
            {{ config(materialized='table') }}
            {% set query = "select table_schema, table_name from information_schema.tables
                            where table_name like 'shard%'" %}
            select 0 as x {% for row in (run_query(query) if execute else []) if row[1] != 'shards' %}
            union all from {{ row[0] }}.{{ row[1] }} {% endfor %}""",
        "plain": "from " + ORDERS,
    }
    synced(shop(project, models))
    project.sql("db", "insert into raw.orders values (3, 30)")
    assert synced(project) == ["pivoted"]
    assert rows(project, "from pivoted") == [(0, 10, 20, 30)]

    project.sql("db", "create table raw.late as select 1 as id; create table raw.shard_1 as select 7 as x")
    assert planned(project)["late_a"] == "whether raw.late exists changed"
    assert synced(project) == ["late_a", "late_b", "shards", "totals"]
    assert rows(project, "select n, (select sum(x) from shards) as x from totals") == [(1, 7)]

    # The new model is no dependency, so the first sync can only learn of it.
    project.write({"shop/models/shard_2.sql": TABLE + "select sum(id) as x from " + ORDERS}).sync()
    synced(project)
    project.sql("db", "insert into raw.orders values (4, 40)")
    assert synced(project) == ["pivoted", "shard_2", "shards"]
    assert rows(project, "select sum(x) from shards") == [(17,)]


def test_an_edit_rebuilds_the_models_whose_jinja_read_it(project, monkeypatch):
    macros = """
    {% macro masked() %}{% for name, column in model.columns.items() %}
      {{ 0 if column.config.meta.get('pii') else name }} as {{ name }}{{ ',' if not loop.last }}
    {% endfor %}{% endmacro %}
    {% macro rate_a() %}11{% endmacro %}
    """
    described = """
    models:
      - {name: masked, description: %s, columns: [{name: id}, {name: amount, config: {meta: {pii: %s}}}]}
      - {name: plain, config: {tags: [%s]}}
    """
    models = {
        "masked": TABLE + "select {{ masked() }} from " + ORDERS,
        "tagged": TABLE
        + "select {{ graph.nodes.values() | selectattr('tags') | list | length if execute }} as n",
        "dumped": TABLE + "select $${{ tojson(model.columns) }} {{ toyaml(model.meta) }}$$ as x",
        "by_name": TABLE + "select {{ context['rate_' ~ 'a']() }} as x",
        "by_env": TABLE + "select {{ env_var('SHOP_' ~ 'RATE', '1') if execute }} as x",
        "plain": TABLE + "select 1 as x",
        "s.yml": described % ("One", "false", ""),
    }
    synced(shop(project, models, **{"shop/macros/m.sql": macros}))
    assert synced(project.write({"shop/models/s.yml": described % ("Two", "false", "")})) == []
    assert synced(project.write({"shop/models/s.yml": described % ("Two", "true", "a")})) == [
        "masked",
        "tagged",
    ]
    assert rows(project, "select distinct amount, n from masked, tagged") == [(0, 1)]
    assert synced(project.write({"shop/macros/m.sql": macros.replace("11", "12")})) == ["by_name"]
    monkeypatch.setenv("SHOP_RATE", "4")
    project.close()
    project._workspace = None
    assert synced(project) == ["by_env"]


@pytest.mark.parametrize("engine", ["duckdb", "postgres"])
def test_hooks_functions_and_descriptions_reach_the_engine(project, request, engine):
    create = {
        "duckdb": "create or replace macro {{ target.schema }}.%s(x) as %s;",
        "postgres": "create or replace function main.%s(x int) returns int language sql as 'select %s';",
    }[engine]

    def macro(tax):
        functions = create % ("tax", tax) + create % ("gross", "x + main.tax(x)") + create % ("same", "x")
        return {
            "shop/macros/m.sql": "{% macro functions() %}create schema if not exists main;"
            + functions
            + "{% endmacro %}"
        }

    def docs(about, column):
        entries = (
            f"{{name: {name}, description: {about}, columns: [{{name: x, description: '{column}'}}]}}"
            for name in ("taxed", "log", "shown")
        )
        return {"shop/models/s.yml": f"models: [{', '.join(entries)}]"}

    def comments(name):
        if engine == "postgres":
            return rows(
                project,
                f"select obj_description(t), col_description(t, 1) from to_regclass('main.{name}') t",
            )[0]
        return rows(
            project,
            f"""select t.comment, c.comment from duckdb_columns() c join (
            select table_name, comment from duckdb_tables()
            union all select view_name, comment from duckdb_views()
            ) t using (table_name) where table_name = '{name}'""",
        )[0]

    settings = PROJECT + "on-run-start: ['{{ functions() }}']\n"
    engines = engines_toml(db=request.getfixturevalue("postgres")) if engine == "postgres" else DUCKDB
    project.env = "prod" if engine == "postgres" else None
    project.write(
        {
            "pipelines.toml": engines + DBT,
            "shop/dbt_project.yml": settings,
            "shop/models/taxed.sql": "{{ config(materialized='table', "
            "post_hook='create index by_x on {{ this }} (x)') }}"
            "select main.gross(100) as x",
            "shop/models/untaxed.sql": TABLE + "select main.same(100) as x",
            "shop/models/shown.sql": "select x from {{ ref('untaxed') }}",
            "shop/models/log.sql": APPEND + "select x from {{ ref('shown') }}",
            **macro("10"),
            **docs("Old", "Dollars"),
        }
    )
    synced(project)
    assert synced(project.write(macro("20"))) == ["taxed"]
    assert rows(project, "select x from main.taxed") == [(120,)]

    project.write(
        {"shop/dbt_project.yml": settings + "models: {+persist_docs: {relation: true, columns: true}}"}
    )
    assert synced(project) == ["shown", "taxed"]
    assert comments("taxed") == ("Old", "Dollars")
    assert synced(project.write(docs("New", "Cents"))) == []
    assert [comments(name) for name in ("taxed", "log", "shown")] == [("New", "Cents")] * 3
    assert synced(project.write(docs("New", ""))) == ["shown", "taxed"]
    assert not comments("taxed")[1]
    assert rows(project, "select x from main.log") == [(100,)]


def test_a_source_may_be_one_of_the_projects_later_models(project):
    models = {
        "sources.yml": SOURCES + "  - {name: last, schema: main, tables: [{name: report}]}\n",
        "totals": TABLE
        + """{% set last = source('last', 'report') %} select sum(amount) as total,
            {% if load_relation(last) %} (select total from {{ last }}) {% else %} 0 {% endif %} as previous
            from """
        + ORDERS,
        "report": TABLE + "select total, total - previous as growth from {{ ref('totals') }}",
        "after": TABLE + "from {{ source('last', 'report') }}",
    }
    synced(shop(project, models))
    project.sql("db", "insert into raw.orders values (3, 5)")
    assert synced(project) == ["after", "report", "totals"]
    assert rows(project, "from after") == [(35, 5)]


def test_the_clock_rebuilds_what_depends_on_it_and_never_an_append(project, monkeypatch):
    def in_zone(zone):
        return {"pipelines.toml": DUCKDB + f'settings = {{ TimeZone = "{zone}" }}\n' + DBT + STREAM}

    def later(seconds):
        monkeypatch.setattr(
            "pipelines.state.implicit.time", type("Clock", (), {"time": lambda: time.time() + seconds})
        )

    models = {
        "daily": TABLE + "select id, current_date as day from " + ORDERS,
        "recent_view": f"from {ORDERS} where to_timestamp(id) < now()",
        "recent": TABLE + "from {{ ref('recent_view') }}",
        "eager": "{{ config(materialized='table', meta={'clock_interval': '5m'}) }}"
        "from {{ ref('recent_view') }}",
        "frozen": "select 1 as x where '{{ run_started_at }}' > '2'",
        "stamped": TABLE + "select id, now() as at, '{{ run_started_at }}' as started from " + ORDERS,
        "own_log": APPEND + "select id, current_date as day from " + ORDERS,
        "below": TABLE + "from {{ ref('daily') }}",
        "log": APPEND + "from {{ ref('below') }}",
    }
    synced(shop(project, models).write(in_zone("Etc/GMT+12")))
    project.write(in_zone("Etc/GMT-14"))  # 26 hours ahead
    assert planned(project) == {"daily": "the date has moved on", "below": "db/main/daily will be rebuilt"}
    request = StreamWatch(project.workspace, "db/raw/orders").decide(lambda *_: ()).request
    assert names(request.assets) == synced(project) == ["below", "daily"]
    assert rows(project, "select distinct day = current_date from below") == [(True,)]
    later(400)
    assert synced(project) == ["eager"]
    later(3650)
    assert synced(project) == ["eager", "frozen", "recent"]
    assert rows(project, "select count(*) from log union all select count(*) from own_log") == [(2,), (2,)]
    project.sql("db", "delete from raw.orders where id = 1")
    assert {"log", "own_log"} <= set(synced(project))


def test_an_earlier_releases_records_are_up_to_date_and_then_watched(project):
    models = {
        "z_orders": TABLE + "from " + ORDERS,
        "a_view": "from main.z_orders",
        "log": APPEND + "select id from {{ ref('a_view') }}",
        "refunded": APPEND + "from other.events",
    }
    shop(project, models).sql("db", "create schema other; create table other.events as select 1 as id")
    synced(project)
    workspace = project.workspace
    everything, plain = set(workspace.graph.needs), workspace.names(create=False)
    earlier = replace(Observer(workspace, plain).observe(everything), declared_only=True)
    StepRecords(workspace, plain).write(
        {
            step: replace(record, implicit=None, inputs=earlier.inputs(step))
            for step, record in earlier.records.items()
        }
    )
    assert synced(project) == []
    project.sql("db", "update other.events set id = 2; delete from raw.orders where id = 1")
    assert synced(project) == ["log", "refunded", "z_orders"]


def test_each_run_starts_clean_and_its_closing_hook_gets_every_result(project):
    macros = """
    {% macro start() %}{% if execute %}
      {% do graph.setdefault('runs', []).append(1) %}
      {% do graph.nodes['model.shop.good'].tags.append('seen') %}
      {% do var('seen').append(1) %}
    {% endif %}{% endmacro %}
    {% macro finish(results, schemas) %}{% if execute %}
      insert into raw.runs values ('{{ run_started_at }}', '{{ invocation_id }}', '{{ schemas | join(" ") }}',
        {{ (graph.runs + graph.nodes['model.shop.good'].tags + var('seen')) | length }},
        '{% for r in results | sort(attribute="node.name") %}{{ r.node.name }}:{{ r.status }} {% endfor %}')
    {% endif %}{% endmacro %}
    """
    hooks = (
        "on-run-start: ['{{ start() }}']\non-run-end: ['{{ finish(results, schemas) }}']\nvars: {seen: []}"
    )
    models = {
        "good": TABLE + "select 1 as id",
        "bad": TABLE + "select nope",
        "held": "from {{ ref('bad') }}",
        "s.yml": "models: [{name: good, columns: [{name: id, data_tests: [unique]}]}]",
    }
    shop(project, models, **{"shop/macros/m.sql": macros, "shop/dbt_project.yml": PROJECT + hooks})
    project.sql("db", "create table raw.runs (started text, id text, schemas text, n int, results text)")
    project.build()
    project.build()
    assert rows(project, "select count(distinct started), count(distinct id) from raw.runs") == [(2, 2)]
    assert rows(project, "select distinct schemas, n, results from raw.runs") == [
        ("main", 3, "bad:error good:success held:skipped unique_good_id:pass ")
    ]


def test_tests_that_keep_tables_or_name_their_model_by_hand_see_its_new_version(project, postgres):
    remembering = """
    {% test remembering(model) %}
      {% if execute %}
        {% set name = 'seen_' ~ invocation_id[:8] %}
        {% do adapter.get_relation(target.database, 'raw', name) %}
        {% do run_query('create table raw.' ~ name ~ ' as select * from ' ~ model) %}
        select * from raw.{{ name }} where id = 2
      {% endif %}
    {% endtest %}
    """
    project.env = "prod"
    project.write(
        {
            "pipelines.toml": engines_toml(db=postgres) + DBT,
            "shop/dbt_project.yml": PROJECT,
            "shop/macros/m.sql": remembering,
            "shop/models/s.yml": SOURCES + "models: [{name: orders, data_tests: [remembering]}]",
            "shop/models/orders.sql": TABLE + "select * from " + ORDERS,
            "shop/tests/by_hand.sql": "-- {{ ref('orders') }}\nselect * from main.orders where id = 2",
        }
    ).sql("db", "create schema raw; create table raw.orders as select 1 as id")
    synced(project)
    project.sql("db", "update raw.orders set id = 2")
    report = project.sync()
    assert [result.is_error for result in report.checks.values()] == [True, True]
    assert rows(project, "select * from main.orders") == [(2,)]


def hooked(sql, materialized="table", **hooks):
    settings = "".join(f', {name}="{hook}"' for name, hook in hooks.items())
    return f"{{{{ config(materialized='{materialized}'{settings}) }}}} {sql}"


@pytest.mark.parametrize("engine", ["duckdb", "postgres"])
def test_what_hooks_and_their_functions_read_is_watched(project, request, engine):
    function = {
        "duckdb": "create or replace macro raw.rate() as (select max(x) from raw.rates)",
        "postgres": "create or replace function raw.rate() returns int language sql "
        "as $$ select max(x) from raw.rates; $$",
    }[engine]
    opening = [
        function,
        "delete from raw.copied; insert into raw.copied select x from raw.rates",
        "insert into audit.rates values (1)",
        "create table if not exists raw.pruned (x int); delete from raw.pruned where x < 0",
    ]
    erase = "delete from {{ this }} where x in (select x from raw.erased)"
    models = {
        "called": TABLE + "select raw.rate() as x",
        "of_copy": TABLE + "select x from raw.copied",
        "same_name": TABLE + "select x from raw.rates",
        "of_pruned": TABLE + "select x from raw.pruned",
        "erased": hooked("select 1 as x union select 2", post_hook=erase),
        "erased_log": hooked("select 1 as x", "incremental", post_hook=erase),
        "a_early": hooked("select 1 as x", post_hook="insert into {{ this }} select x from main.z_late"),
        "z_late": TABLE + "select 5 as x",
        "consumer": hooked("select x from raw.queue", "incremental", post_hook="delete from raw.queue"),
        "marker": hooked("select count(*) as n from raw.jobs", post_hook="update raw.jobs set x = x + 1"),
        "tidy": hooked("select 1 as x", post_hook="delete from audit.rates where now() < '2000-01-01'"),
    }
    engines = engines_toml(db=request.getfixturevalue("postgres")) if engine == "postgres" else DUCKDB
    project.env = "prod" if engine == "postgres" else None
    files = {f"shop/models/{name}.sql": text for name, text in models.items()}
    project.write({"pipelines.toml": engines + DBT, **files})
    project.write({"shop/dbt_project.yml": PROJECT + f"on-run-start: {opening}"})
    tables = [f"raw.{name}" for name in ("rates", "copied", "pruned", "erased", "queue", "jobs")]
    creating = "".join(f"create table {name} as select 1 as x;" for name in (*tables, "audit.rates"))
    project.sql("db", "create schema raw; create schema audit;" + creating)
    synced(project)
    project.sql("db", "update raw.rates set x = 2")
    assert synced(project) == ["called", "of_copy", "same_name"]
    assert rows(project, "select a.x, b.x as y from main.called a, main.of_copy b") == [(2, 2)]
    project.sql("db", "".join(f"insert into {name} values (2);" for name in tables[2:]))
    assert synced(project) == ["consumer", "erased", "marker", "of_pruned"]
    assert rows(project, "select x from main.erased") == []
    assert rows(project, "select x from main.consumer order by x") == [(1,), (2,)]
    assert not any("time" in name for record in records(project) for name in record.implicit or ())


def test_settings_that_do_not_apply_are_named(project):
    flags = "flags: {skip_nodes_if_on_run_start_fails: false, source_freshness_run_project_hooks: true}\n"
    model = "{{ config(materialized='table') }} select 1 as x"
    shop(project, {"a": model}, **{"shop/dbt_project.yml": PROJECT + flags + "on-run-start: select 1"})
    assert project.sync().ok
    runner = project.workspace.project("shop").last_runner[1]
    runner.nodes["model.shop.a"].config.materialized = "materialized_view"
    runner.nodes["model.shop.a"].config.on_configuration_change = "fail"
    named = [text.split("`")[1].split(":")[0] for text in runner.unheeded_settings(["model.shop.a"])]
    assert named == [
        "skip_nodes_if_on_run_start_fails",
        "source_freshness_run_project_hooks",
        "on_configuration_change",
    ]


def records(project):
    workspace = project.workspace
    return StepRecords(workspace, workspace.names(create=False)).read(list(workspace.graph.needs)).values()


def test_python_models_tests_and_profile_keys_have_implicit_inputs(project):
    def rooted(folder):
        (project.root / folder).mkdir()
        return {"pipelines.toml": DUCKDB + f'external_root = "{folder}"\n' + DBT}

    models = {
        "sources.yml": SOURCES + "  - {name: own, schema: MAIN, tables: [{name: Z_Orders}]}\n",
        "a_python.py": """
            import os, uuid
            RATES, LOG = os.path.join("data", "rate.txt"), "data/log.txt"
            def model(dbt, session):
                with open(LOG, "w") as log, open(RATES) as file:
                    log.write(str(uuid.uuid4()))
                    rate = int(file.read())
                refunds = session.table("raw.refunds")
                total = f"select {rate} * count(*) + (select count(*) from refunds) as n"
                return session.sql(total + " from main.z_orders")
            """,
        "a_spelt": TABLE + "select count(*) as n from {{ source('own', 'Z_Orders') }}",
        "saved": "{{ config(materialized='external') }} select 1 as x",
        "y": TABLE + "from " + ORDERS,
        "z_orders": TABLE + "from {{ ref('y') }}",
    }
    files = {"shop/data/rate.txt": "10", "shop/tests/by_hand.sql": "from main.z_orders where id > 9"}
    synced(shop(project, models, **files).write(rooted("one")))
    assert synced(project.write({"shop/data/rate.txt": "20"})) == ["a_python"]
    project.sql("db", "insert into raw.refunds values (1)")
    assert synced(project) == ["a_python"]
    project.sql("db", "insert into raw.orders values (3, 30)")
    assert synced(project) == ["a_python", "a_spelt", "y", "z_orders"]
    assert rows(project, "select a.n, b.n as m from a_python a, a_spelt b") == [(61, 3)]
    assert synced(project.write(rooted("two"))) == ["saved"]
    assert (project.root / "two/saved.parquet").exists()


@pytest.mark.parametrize(
    ("code", "kinds"),
    [
        ("x = date.today()", ["date"]),
        ("x = datetime.now().date()", ["date"]),
        ("now = datetime.now(); x = df[df.at > now]", ["time"]),
        ("df['at'] = datetime.now()", []),
        ("x = pd.read_csv(Path('data') / 'a.csv'); x.to_csv('b.csv')", ["file"]),
        ("x = pd.read_csv('s3://bucket/a.csv')", []),
    ],
)
def test_python_code_shows_its_files_and_clock(code, kinds):
    assert [read.kind for read in python_inputs(code).others] == kinds
