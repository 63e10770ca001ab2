"""`pipelines dbt`: dbt's own commands, after which `sync` still knows what is out of date."""

import json
import socket
import threading
from datetime import date, timedelta

import pytest

from pipelines.core.errors import UsageError
from pipelines.execution.claims import claimed
from tests.support.samples import DBT, ORDERS, SOURCES, TABLE, names, shop
from tests.support.servers import engines_toml
from tests.support.shop import command

INCREMENTAL = "{{ config(materialized='incremental') }}"
MODELS = {
    "orders": TABLE + "select id, amount * {{ var('factor', 1) }} as amount from " + ORDERS,
    "total": TABLE + "select sum(amount)::int as amount from {{ ref('orders') }}",
    "log": INCREMENTAL + "select id from " + ORDERS,  # each run adds every row again
    "newer": INCREMENTAL + "select id from " + ORDERS + "{% if is_incremental() %} where id > "
    "(select max(id) from {{ this }}) {% endif %}",
}
MACROS = {
    "shop/macros/send.sql": """
        {% macro send(sql) %}
          {% do run_query('begin;' ~ sql.replace('ORDERS', ref('orders') | string) ~ '; commit') %}
        {% endmacro %}
        {% macro tell() %}{{ log(env_var('SHOP_KEY'), true) }}{{ print(env_var('SHOP_KEY')) }}{% endmacro %}
    """
}


@pytest.fixture(autouse=True)
def no_lookups(monkeypatch):
    """dbt's update check and its telemetry both begin by looking up a host."""
    hosts, stock = [], socket.getaddrinfo

    def only_local(host, *rest, **options):
        if host not in ("localhost", "127.0.0.1"):
            hosts.append(host)
            raise OSError(host)
        return stock(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_local)
    yield
    assert not hosts


def dbt(project, *arguments, status=0):
    done = command(project, "dbt", *arguments)
    assert done.exit_code == status, done.output
    return done.output


def send(project, sql, status=0):
    return dbt(project, "run-operation", "send", "--args", json.dumps({"sql": sql}), status=status)


def count(project, table):
    return project.sql("db", f"select count(*) as n from {table}")[0]["n"]


def test_a_whole_build_counts_and_any_other_write_does_not(project):
    shop(project, MODELS, **MACROS, **{"shop/seeds/rates.csv": "id\n1\n"})
    dbt(project, "build")
    assert (project.sync().built, count(project, "log")) == ({}, 2)
    dbt(project, "run", "-s", "orders")
    assert names(project.sync().built) == ["total"]
    dbt(project, "run", "-s", "orders", "total", "--vars", "factor: 3")
    assert project.sql("db", "from total") == [{"amount": 90}]
    assert names(project.sync().built) == ["orders", "total"]

    send(project, "comment on table ORDERS is 'kept'; create table notes as from ORDERS")
    assert not project.sync().built
    send(project, "delete from orders; delete from log where id = 1")
    assert names(project.sync().built) == ["orders", "total"]
    assert (count(project, "orders"), count(project, "log")) == (2, 1)
    assert "may only read" in dbt(project, "show", "--inline-direct", "delete from main.orders", status=2)


def test_what_dbt_read_while_it_built_is_watched(project):
    newest = "{{ run_query('select max(id) from raw.refunds')[0][0] or 0 if execute }}"
    models = {
        "inlined": "{{ config(materialized='ephemeral') }} select " + newest + " as id",
        "rendered": TABLE + "from {{ ref('inlined') }}",
        "by_hand": TABLE + "from {{ var('table', 'raw.extra') }}",
    }
    shop(project, models).sql("db", "create table raw.extra (id int)")
    dbt(project, "run")
    assert not project.sync().built
    project.sql("db", "insert into raw.refunds values (7); insert into raw.extra values (8)")
    assert names(project.sync().built) == ["by_hand", "rendered"]


def test_a_build_without_its_rows_is_never_the_real_thing(project, monkeypatch):
    shop(project, MODELS)
    dbt(project, "run", "--empty")
    dbt(project, "run", "-s", "newer")  # which adds nothing to an empty table
    assert count(project, "orders") == count(project, "newer") == 0
    assert names(project.sync().built) == sorted(MODELS)
    assert [count(project, name) for name in MODELS] == [2, 1, 2, 2]

    with monkeypatch.context() as patched:
        patched.setenv("DBT_EMPTY", "true")
        dbt(project, "build")
    assert names(project.sync().built) == ["orders", "total"]
    assert "Add --full-refresh" in dbt(project, "run", "--sample", "3 days", status=1)
    assert names(project.sync().built) == ["orders", "total"]
    assert [count(project, name) for name in MODELS] == [2, 1, 2, 2]


def test_a_window_or_a_sample_is_completed_and_history_is_kept(project):
    begin = date.today() - timedelta(days=4)
    files = {
        "shop/models/days.sql": "{{ config(materialized='table', event_time='day') }} select * from "
        f"(select '{begin}'::timestamp + to_days(n::int) as day, n from range(3) t(n))",
        "shop/models/batched.sql": "{{ config(materialized='incremental', incremental_strategy='microbatch', "
        f"event_time='day', batch_size='day', begin='{begin}') }}}} from {{{{ ref('days') }}}}",
        "shop/snapshots/history.sql": "{% snapshot history %}{{ config(unique_key='id', strategy='check', "
        "check_cols='all', hard_deletes='invalidate') }} select * from " + ORDERS + "{% endsnapshot %}",
    }
    shop(project, {}, **files)
    dbt(
        project, "build", "--event-time-start", f"{begin}", "--event-time-end", f"{begin + timedelta(days=1)}"
    )
    assert count(project, "batched") == 1
    assert (names(project.sync().built), count(project, "batched")) == (["batched"], 3)
    dbt(project, "run", "-s", "batched", "--full-refresh", "--sample", "1 day")
    assert count(project, "batched") == 0
    assert (names(project.sync().built), count(project, "batched")) == (["batched"], 3)
    assert "as deleted" in dbt(project, "snapshot", "--empty", status=1)
    assert count(project, "history where dbt_valid_to is null") == 2


def test_commands_that_read_show_and_store_no_secret(project, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "key-of-the-shop")
    models = {"orders": MODELS["orders"], "keyed": "select '{{ env_var('SHOP_KEY') }}' as key"}
    shop(project, models, **MACROS)
    plugin = '[engines.other]\ntype = "duckdb"\nsecrets = [{ type = "s3", secret = { env = "SHOP_KEY" } }]\n'
    project.write({"pipelines.toml": (project.root / "pipelines.toml").read_text() + plugin})
    said = dbt(project, "--send-anonymous-usage-stats", "run") + dbt(project, "run-operation", "tell")
    said += dbt(project, "--debug", "show", "-s", "keyed") + dbt(project, "docs", "generate", "--static")
    assert "***" in said and "key-of" not in said
    catalog = json.loads((project.root / "shop/target/catalog.json").read_text())
    assert list(catalog["nodes"]["model.shop.orders"]["columns"]) == ["id", "amount"]
    files = [file for file in project.root.rglob("*") if file.is_file() and ".duckdb" not in file.name]
    assert not [file for file in files if b"key-of" in file.read_bytes()]
    assert dbt(project, "ls", "-q", "-s", "source:raw.orders+").split() == [
        "shop.orders",
        "source:shop.raw.orders",
    ]
    assert not project.sync().built


def test_it_waits_for_a_run_that_is_writing(project, monkeypatch):
    workspace = shop(project, {"orders": MODELS["orders"]}).workspace
    claim = claimed(workspace, workspace.names(create=True), [workspace.graph.nodes["db/main/orders"]], print)
    claim.__enter__()
    waited = threading.Event()

    def release(line):
        assert "orders" not in workspace.engine("db").tables("main")
        waited.set()
        claim.__exit__(None, None, None)

    monkeypatch.setattr("pipelines.cli.dbt.progress", release)
    dbt(project, "run")
    assert (waited.is_set(), count(project, "orders")) == (True, 2)


def test_a_branch_has_its_own_tables_and_cannot_write_productions(project, postgres, git):
    files = {f"shop/models/{name}.sql": MODELS[name] for name in ("orders", "total")}
    files |= {"shop/dbt_project.yml": "name: shop\nprofile: unused\n", "shop/models/sources.yml": SOURCES}
    project.write({**files, **MACROS, "pipelines.toml": engines_toml(db=postgres) + DBT})
    project.sql("db", "create schema raw; create table raw.orders as select 1 as id, 10 as amount")
    with pytest.raises(UsageError, match="protected branch"):
        dbt(project, "run")
    project.env = "prod"
    dbt(project, "run")
    project.sql("db", "create function wipe() returns void language sql as 'delete from main.total'")
    send(project, "select wipe()")
    assert names(project.sync().built) == ["total"]

    project.env = None
    git("switch", "--create", "idea")
    dbt(project, "run")
    assert not project.sync().built
    assert "Refused on a branch" in send(project, "delete from main.orders", status=1)
    send(project, "delete from ORDERS")
    own = project.workspace.names(create=False).relation("db/main/orders")
    assert (count(project, own), count(project, "main.orders")) == (0, 1)
    assert names(project.sync().built) == ["orders", "total"]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("run --target prod", "Choose the environment with --env"),
        ("run --profiles-dir=x", "made from pipelines.toml"),
        ("debug", "pipelines debug"),
        ("retry", "pipelines sync"),
        ("--project shpo ls", "Did you mean 'shop'"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(project, arguments, says):
    project.write(
        {"pipelines.toml": '[engines.db]\ntype = "duckdb"' + DBT, "shop/dbt_project.yml": "name: shop"}
    )
    with pytest.raises(UsageError, match=says):
        dbt(project, *arguments.split())


def test_help_and_housekeeping_need_no_graph(project):
    settings = "name: shop\nprofile: unused\nclean-targets: [target]"
    files = {"shop/dbt_project.yml": settings, "shop/models/a.sql": "{{ broken", "shop/target/old": ""}
    project.write({"pipelines.toml": '[engines.db]\ntype = "duckdb"' + DBT, **files})
    assert "--project" in dbt(project) and "--full-refresh" in dbt(project, "run", "--help")
    assert "No such option" in dbt(project, "run", "--no-such-option", status=2)
    assert dbt(project, "--version").startswith("dbt-core 1.")
    dbt(project, "clean")
    assert not (project.root / "shop/target").exists()
