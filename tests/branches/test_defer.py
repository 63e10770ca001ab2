"""A branch builds what differs from production, and reads the rest there."""

import json
import uuid

import pytest

from pipelines.core.errors import UsageError
from pipelines.core.graph import Relation
from pipelines.execution.executor import execute
from pipelines.sensors.watch import StreamWatch
from tests.contract.harness import Database
from tests.support.servers import database, engine_types, engines_toml, open_engine
from tests.support.shop import command, open_shop, total

LARGE = "select id, amount from {{ ref('orders') }} where amount > "
TABLE = "{{ config(materialized='table') }} "
MATERIALIZED = "{{ config(materialized='materialized_view') }} "
SNAPSHOT = """{%% snapshot history %%} {{ config(unique_key='id', strategy='check', check_cols='all') }}
select %d as id {%% endsnapshot %%}"""


def in_production(project):
    project.env = "prod"
    report = project.sync()
    project.env = None
    assert report.ok, report.failed
    return report


def deferring(project, monkeypatch, branch="feat"):
    """Builds production, and moves to a branch that defers to it."""
    in_production(project)
    project.write({"pipelines.toml": "defer = true\n" + (project.root / "pipelines.toml").read_text()})
    monkeypatch.setenv("PIPELINES_BRANCH", branch)
    return project


def synced(project):
    """The names of the assets that were built and the checks that were run."""
    report = project.sync()
    assert report.ok, report.failed
    return sorted(step.rpartition("/")[2].rpartition(":")[2] for step in (*report.built, *report.checks))


def as_json(project, *arguments):
    done = command(project, *arguments, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def test_the_commands_take_only_what_differs_and_what_follows(project, monkeypatch):
    dev_only = "select id from {{ ref('orders') }} {% if target.name != 'prod' %} limit 1 {% endif %}"
    shop = open_shop(project).write({"dbt/models/sampled.sql": dev_only})
    in_production(shop)
    monkeypatch.setenv("PIPELINES_BRANCH", "feat")
    shop.sql("db", "INSERT INTO raw.orders VALUES (4, 1000)")  # production has not seen it
    assert as_json(shop, "sync", "--defer")["built"] == []

    shop.write({"dbt/models/large_orders.sql": LARGE + "25"})
    changed = ["db/sales/large_orders", "db/reports/revenue"]
    assert [entry["key"] for entry in as_json(shop, "plan", "--defer")["build"]] == changed
    assert len(as_json(shop, "plan")["build"]) == 4
    built = as_json(shop, "build", "--defer")
    assert (built["built"], built["skipped"]) == (changed, ["db/sales/orders", "db/sales/sampled"])
    assert [check["asset"] for check in built["checks"]] == ["db/reports/revenue"]
    assert (total(shop, "feat_reports"), total(shop)) == (30, 50)
    assert shop.workspace.engine("db").tables("feat_sales") == {"large_orders": "view"}
    assert as_json(shop, "sync", "--defer")["built"] == []
    assert as_json(shop, "diff", "revenue", "--defer")["key"] == "db/reports/revenue"
    assert as_json(shop, "ci", "--defer")["built"] == changed

    # The view's code is the same without --defer, but it must now read the branch's table.
    assert "db/sales/large_orders" in as_json(shop, "sync")["built"]
    assert total(shop, "feat_reports") == 1030
    assert as_json(shop, "sync", "--defer")["built"] == changed
    assert total(shop, "feat_reports") == 30


def test_a_sensor_follows_production_and_leaves_it_what_it_has(project, monkeypatch):
    shop = open_shop(project)
    shop.write({"pipelines.toml": (shop.root / "pipelines.toml").read_text() + '[streams."db/raw/orders"]'})
    deferring(shop, monkeypatch).write({"dbt/models/large_orders.sql": LARGE + "25"})

    def tick():
        request = StreamWatch(shop.workspace, "db/raw/orders").decide(lambda *_: ()).request
        return request and list(execute(shop.workspace, request).built)

    assert tick() == ["db/sales/large_orders", "db/reports/revenue"]
    shop.sql("db", "INSERT INTO raw.orders VALUES (4, 1000)")
    assert tick() is None
    assert shop.build("db/sales/orders").unchanged == ["db/sales/orders"]  # as a run from the UI asks
    shop.write({"dbt/models/large_orders.sql": LARGE + "15"})
    in_production(shop)
    shop.write({"dbt/models/large_orders.sql": LARGE + "25"})
    assert tick() == ["db/reports/revenue"]
    assert (total(shop, "feat_reports"), total(shop)) == (1030, 1050)


def test_new_checks_moved_sources_and_missing_tables_count_as_differences(project, monkeypatch):
    files = "sources: [{name: files, tables: [{name: rates, meta: {external_location: '%s.csv'}}]}]"
    shop = open_shop(project).write(
        {
            "dbt/old.csv": "rate\n1\n",
            "dbt/new.csv": "rate\n2\n",
            "dbt/models/files.yml": files % "old",
            "dbt/models/rates.sql": TABLE + "select * from {{ source('files', 'rates') }}",
        }
    )
    deferring(shop, monkeypatch)
    shop.write({"dbt/tests/positive.sql": "select * from {{ ref('orders') }} where amount < 0"})
    assert synced(shop) == ["positive"]
    shop.write({"dbt/models/files.yml": files % "new"})
    assert synced(shop) == ["rates"]
    shop.sql("db", "CREATE SCHEMA other; CREATE TABLE other.orders AS SELECT 9 AS id, 99 AS amount")
    schema = (shop.root / "dbt/models/schema.yml").read_text()
    shop.write({"dbt/models/schema.yml": schema.replace("name: raw,", "name: raw, schema: other,")})
    assert {"orders", "large_orders", "revenue", "unique_orders_id"} <= set(synced(shop))
    shop.write({"dbt/models/schema.yml": schema})
    shop.sql("db", "DROP TABLE reports.revenue")
    assert "revenue" in synced(shop)
    assert total(shop, "feat_reports") == 50


def test_a_branch_gets_its_own_copy_of_what_its_hooks_and_operations_write(project, monkeypatch):
    hook = "insert into {{ ref('audit') }} select count(*) from {{ ref('orders') }}"
    hooked = f'{{{{ config(post_hook="{hook}") }}}} {LARGE}'
    purge = "config { type: 'operations' } DELETE FROM ${ref('days')} WHERE day = %d"
    log = TABLE + "select 0 as n where false"
    shop = open_shop(project).write(
        {
            "dbt/models/audit.sql": log,
            "dbt/models/large_orders.sql": hooked + "15",
            "dbt/dbt_packages/kit/dbt_project.yml": "name: kit\non-run-end: '{{ kit.upload() }}'",
            "dbt/dbt_packages/kit/models/runs.sql": log,
            "dbt/dbt_packages/kit/macros/upload.sql": "{% macro upload() %}{% if execute %}"
            "{% set node = graph.nodes.values() | selectattr('name', 'eq', 'runs') | first %}"
            "insert into {{ node.relation_name }} values (1){% endif %}{% endmacro %}",
            "sqlx/definitions/days.sqlx": "config { type: 'table' } SELECT 1 AS day UNION ALL SELECT 2",
            "sqlx/definitions/purge.sqlx": purge % 0,
        }
    )
    deferring(shop, monkeypatch)
    tables = ("sales.audit", "sales.runs", "reports.days")

    def counts(prefix):
        return [shop.sql("db", f"SELECT count(*) AS n FROM {prefix}{table}")[0]["n"] for table in tables]

    before = counts("")
    assert synced(shop) == []
    shop.write({"dbt/models/large_orders.sql": hooked + "25", "sqlx/definitions/purge.sqlx": purge % 1})
    assert "orders" not in synced(shop)
    assert (counts("feat_"), counts("")) == ([1, 1, 1], before)


@pytest.mark.parametrize("engine_type", engine_types())
def test_each_edit_of_an_incremental_starts_from_productions_rows(
    project, engine_type, tmp_path, monkeypatch
):
    def model(number):
        sql = f"{{{{ config(materialized='incremental') }}}} select {number} as id, "
        return {"dbt/models/log.sql": sql + "{{ 1 if is_incremental() else 0 }} as added"}

    with database(engine_type, tmp_path) as table:
        db = Database(table, open_engine(table), name := f"defer_{uuid.uuid4().hex[:8]}")

        def rows(schema, table):
            found = db.engine.query(f"SELECT id, added FROM {db.engine.render(Relation(schema, table))}")
            return sorted((row["id"], row["added"]) for row in found)

        settings = engines_toml(db=table) + f'\n[projects.models]\npath = "dbt"\nschema = "{name}"\n'
        project.write({"pipelines.toml": settings, "dbt/dbt_project.yml": "name: shop\nprofile: shop\n"})
        project.write({"dbt/models/shown.sql": "select id, added from {{ ref('log') }}", **model(1)})
        try:
            deferring(project, monkeypatch, name)
            for number in (2, 3):
                assert "log" in synced(project.write(model(number)))
                assert rows(f"{name}_{name}", "shown") == [(1, 0), (number, 1)]
            assert synced(project) == []
            assert project.build(full_refresh=True).ok
            assert (rows(f"{name}_{name}", "log"), rows(name, "log")) == ([(3, 0)], [(1, 0)])
        finally:
            project.close()
            db.engine.drop_schema("pipelines_state")
            db.clean_up()


def test_on_postgres_nothing_of_a_branchs_is_bound_to_production(project, postgres, monkeypatch):
    keyed = "{{ config(materialized='table', post_hook='alter table {{ this }} add unique (id)') }} "
    log = "{{ config(materialized='incremental') }} select %d as id, 1 as n"
    shop = open_shop(project, postgres).write(
        {
            "dbt/models/orders.sql": TABLE
            + "select *, 'x'::varchar(5) code from {{ source('raw', 'orders') }}",
            "dbt/models/rates.sql": TABLE + "select 2 as rate",
            "dbt/models/items.sql": keyed + "select 1::bigint as id",
            "dbt/models/log.sql": log % 1,
            "dbt/snapshots/history.sql": SNAPSHOT % 1,
            "sqlx/definitions/journal.sqlx": "config { type: 'incremental' } SELECT 1 AS id",
        }
    )
    deferring(shop, monkeypatch)
    shop.sql("db", "ALTER TABLE sales.log DROP n; ALTER TABLE sales.log ADD n serial")
    key = "alter table {{ this }} add foreign key (id) references {{ ref('items') }} (id)"
    shop.write(
        {
            "dbt/models/large_orders.sql": "select * from {{ ref('orders') }} where code not like 'o''%'",
            "dbt/models/stored.sql": MATERIALIZED + "table {{ ref('rates') }}",
            "dbt/models/lines.sql": TABLE + f'{{{{ config(post_hook="{key}") }}}} select 1::bigint id',
            "dbt/tests/kept.sql": "{{ config(store_failures_as='view') }} table {{ ref('orders') }} limit 0",
            "dbt/models/log.sql": log % 2,
            "dbt/snapshots/history.sql": SNAPSHOT % 2,
            "sqlx/definitions/journal.sqlx": "config { type: 'incremental' } SELECT 2 AS id",
            "sqlx/definitions/ids.sqlx": "config { type: 'view' } SELECT id FROM `sales.orders`",
        }
    )
    assert {"large_orders", "stored", "rates", "lines", "items", "kept", "log"} <= set(synced(shop))
    assert shop.build("db/sales/large_orders").ok
    engine = shop.workspace.engine("db")
    assert engine.kind(Relation("feat_sales", "large_orders")) == "view"
    assert engine.columns(Relation("feat_sales", "large_orders"))["code"] == "character varying(5)"
    assert total(shop, "feat_reports") == 60
    for table in ("feat_sales.log", "feat_sales.history", "feat_reports.journal"):
        assert shop.sql("db", f"SELECT id FROM {table} ORDER BY 1") == [{"id": 1}, {"id": 2}]
    shop.sql("db", "INSERT INTO feat_sales.log (id) VALUES (7)")
    assert shop.sql("db", "SELECT n FROM feat_sales.log WHERE id = 7") == [{"n": 2}]
    assert shop.sql("db", "SELECT last_value FROM sales.log_n_seq") == [{"last_value": 1}]

    shop.sql("db", "UPDATE sales.orders SET amount = 1")
    assert shop.sql("db", "SELECT sum(amount) FROM feat_sales.large_orders") == [{"sum": 3}]
    shop.sql(
        "db", "DROP VIEW sales.large_orders; DROP TABLE sales.orders, sales.rates, sales.items, sales.log"
    )


def test_on_risingwave_a_view_gets_inputs_of_its_own(project, tmp_path, monkeypatch):
    view = MATERIALIZED + "select id + %d as id from {{ ref('%s') }}"
    with database("risingwave", tmp_path) as table:
        project.write(
            {
                "pipelines.toml": engines_toml(db=table) + '\n[projects.m]\npath = "dbt"\nschema = "live"\n',
                "dbt/dbt_project.yml": "name: shop\nprofile: shop\n",
                "dbt/models/first.sql": TABLE + "select 1 as id",
                "dbt/models/second.sql": TABLE + "select id from {{ ref('first') }}",
                "dbt/models/third.sql": view % (1, "second"),
            }
        )
        deferring(project, monkeypatch).write({"dbt/models/third.sql": view % (2, "second")})
        assert synced(project) == ["second", "third"]
        project.workspace.engine("db").check_droppable(["live"])
        project.close()


def test_a_login_that_cannot_read_productions_records_is_told_so(project, postgres, monkeypatch):
    shop, role = deferring(open_shop(project, postgres), monkeypatch), f"guest_{uuid.uuid4().hex}"
    shop.sql("db", f"CREATE ROLE {role} LOGIN PASSWORD '{postgres.get('password', '')}'")
    settings = (shop.root / "pipelines.toml").read_text()
    shop.write({"pipelines.toml": settings.replace(f'user = "{postgres["user"]}"', f'user = "{role}"')})
    with pytest.raises(UsageError, match=r"may not read the tables in pipelines_state,"):
        command(shop, "plan")
    assert "Let this login read them" in command(shop, "plan", "--env", "prod").output
