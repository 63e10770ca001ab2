"""Every change to a source is seen, whenever it comes, on DuckDB and PostgreSQL."""

import json
from contextlib import closing, suppress

import pytest

from pipelines.core.engine import earlier_signal
from pipelines.core.errors import UsageError
from pipelines.core.graph import Relation
from pipelines.core.report import Listener
from pipelines.core.requests import sync_request
from pipelines.engines.duckdb.signals import DuckDBSignals
from pipelines.engines.postgres.draft import PostgresDraft
from pipelines.engines.postgres.signals import PostgresSignals
from pipelines.execution.executor import Execution, execute
from pipelines.execution.pipeline import StepPipeline
from pipelines.sensors.watch import StreamWatch
from pipelines.workspace import Workspace
from tests.support.checked import DBT_PROJECT, ORDERS, Mart, dbt_model
from tests.support.dev_server import eventually
from tests.support.servers import database, open_engine

on_duckdb = pytest.mark.parametrize("mart", ["duckdb"], indirect=True)
on_postgres = pytest.mark.parametrize("mart", ["postgres"], indirect=True)
ALL = f"select id from {ORDERS}"
SQLX_ALL = 'select id from ${ref("raw", "orders")}'
EMPTY, LOAD = "delete from raw.orders", "insert into raw.orders values (1, 10), (2, 20)"


@pytest.fixture(params=["duckdb", "postgres"])
def mart(request, project, tmp_path):
    with database(request.param, tmp_path) as engine:
        yield Mart(project, engine)
        project.close()


def signal(mart, name):
    return mart.project.workspace.engine("db").signals.read(Relation("raw", name))


def sync_while(mart, **writes):
    """As each named model starts, someone else runs a statement."""
    with closing(Workspace.load(mart.project.root, "prod")) as other:

        class Loader(Listener):
            def started(self, step):
                if statement := writes.get(step.id.rpartition("/")[2]):
                    other.engine("db").execute(statement)

        workspace = mart.project.workspace
        assert execute(workspace, sync_request(workspace.graph), listener=Loader()).ok


@on_duckdb
def test_duckdb_tells_apart_values_that_compare_equal(mart):
    pairs = [
        ("'paris' collate nocase", "'Paris' collate nocase"),
        ("'e' collate noaccent", "'é' collate noaccent"),
        ("'paris'", "'paris' collate nocase"),
        ("['paris' collate nocase]", "['Paris' collate nocase]"),
        ("{a: 'paris' collate nocase}", "{a: 'Paris' collate nocase}"),
        ("0.0::double", "'-0.0'::double"),
        ("[0.0::float]", "['-0.0'::float]"),
        ("'a'::enum('a')", "'b'::enum('b')"),
        ("union_value(a := 1)::union(a int, b int)", "union_value(b := 1)::union(a int, b int)"),
        ("1::variant", "1.0::variant"),
        ("'a'", "'a '"),
    ]
    with mart.project.workspace.engine("db").hold():
        for pair in pairs:
            seen = []
            for value in pair:
                mart.sql(f"create or replace table raw.t as select {value} as x")
                mart.sql(f"create or replace view raw.v as select {value} as x")
                seen.append((signal(mart, "t"), signal(mart, "v")))
            assert seen[0][1] != seen[1][1], pair
            assert seen[0][0] != seen[1][0] or pair[0] == "'paris'", pair  # CREATE TABLE AS may drop it


@on_postgres
def test_postgres_sees_changes_of_type_that_write_no_row(mart):
    mart.sql(
        "create type plain as enum ('a'); create type listed as enum ('a'); create type inner_ as enum ('a');"
        "create type based as enum ('a'); create type ranged as enum ('a'); create domain dom as based;"
        "create type span as range (subtype = ranged); create type pair as (x int, y inner_);"
        "create table raw.t (p plain, l listed[], c pair, d dom, r span, s text);"
        "insert into raw.t values ('a', '{a}', '(1,a)', 'a', '[a,a]', 'a')"
    )
    changes = [
        *(
            f"alter type {name} rename value 'a' to 'b'"
            for name in ("plain", "listed", "inner_", "based", "ranged")
        ),
        "alter type pair rename attribute x to z",
        "alter type pair add attribute w int",
        'alter table raw.t alter s type text collate "POSIX"',
    ]
    for change in changes:
        before = signal(mart, "t")
        mart.sql(change)
        assert signal(mart, "t") != before, change
    before = signal(mart, "t")
    mart.sql("alter type plain add value 'unused'")
    assert signal(mart, "t") == before


@on_postgres
def test_a_login_needs_only_the_columns_that_it_reads(mart):
    role = f"narrow_{mart.engine['dbname']}"
    mart.sql(
        f'create role "{role}"; grant create on database "{mart.engine["dbname"]}" to "{role}"; '
        f'grant usage on schema raw to "{role}"; grant select (id) on raw.orders to "{role}"'
    )
    with closing(Workspace.load(mart.project.root, "prod")) as owner:
        mart.engine = {**mart.engine, "role": role}
        mart.sqlx(ids=f'config {{type: "table"}} {SQLX_ALL}')
        mart.dbt({"models/plain.sql": dbt_model(ALL, materialized="table")})
        mart.syncs()
        assert not mart.syncs().built
        owner.engine("db").execute("update raw.orders set id = id + 10")
        mart.syncs()
        assert mart.ids("plain") == mart.ids("ids") == [11, 12]


def test_an_unreadable_source_is_named_and_holds_back_only_its_readers(mart):
    mart.sql("alter table raw.orders rename to stored; create table raw.text as select 'x' as n")
    mart.sql("create view raw.orders as select id, cast(n as int) as amount from raw.stored, raw.text")
    models = {"reader": ALL, "after": "select * from {{ ref('reader') }}", "apart": "select 1 as id"}
    mart.dbt({f"models/{name}.sql": dbt_model(sql, materialized="table") for name, sql in models.items()})
    report = mart.fails()
    assert list(report.failed) == ["db/raw/orders"]
    assert "cannot tell whether db/raw/orders has changed" in report.failed["db/raw/orders"]
    assert (list(report.built), set(report.held)) == (["db/mart/apart"], {"db/mart/reader", "db/mart/after"})
    mart.sql("update raw.text set n = '1'")
    assert set(mart.syncs().built) == {"db/mart/reader", "db/mart/after"}


@pytest.mark.parametrize("first_look", ["sync", "sensor"])
@on_duckdb
def test_records_with_the_old_signal_are_upgraded_without_a_build(mart, monkeypatch, first_look):
    mart.sql("alter table raw.orders add city varchar collate nocase default 'paris'")
    mart.sqlx(log='config {type: "incremental"} select city from ${ref("raw", "orders")}')
    mart.configure(
        '[streams."db/raw/orders"]\n[transfers."db/mart/copy"]\nfrom = "db/raw/orders"\nkey = ["id"]\n'
    )
    with monkeypatch.context() as patch:
        read = DuckDBSignals.read
        patch.setattr(DuckDBSignals, "read", lambda *given, **named: earlier_signal(read(*given, **named)))
        mart.syncs()
    not_in_old_records = """'{"source_signal": null, "detail": {"inventory": null}}'"""
    mart.sql(f"update pipelines_state.records set body = json_merge_patch(body, {not_in_old_records})")
    if first_look == "sync":
        assert not mart.syncs().built
    else:
        assert not StreamWatch(mart.project.workspace, "db/raw/orders").decide(lambda *_: ()).request
    [(body,)] = mart.sql("select body from pipelines_state.records where name = 'asset:db/mart/copy'")
    assert json.loads(body)["signal"] != earlier_signal(json.loads(body)["signal"])
    mart.sql("update raw.orders set city = 'Paris'")
    assert "db/mart/log" in mart.syncs().built
    assert mart.sql("select city from mart.log order by encode(city)") == [("Paris",)] * 2 + [("paris",)] * 2


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_reload_to_the_same_rows_leaves_no_reader_empty(mart, monkeypatch, is_killed):
    mart.sql("alter table raw.orders rename to stored; create view raw.orders as select * from raw.stored")
    mart.dbt(
        {
            "models/first.sql": dbt_model(ALL, materialized="table"),
            "models/last.sql": dbt_model("select * from {{ ref('first') }}", materialized="table"),
        }
    )
    with monkeypatch.context() as patch, suppress(ZeroDivisionError):
        if is_killed:
            patch.setattr(StepPipeline, "finish", lambda *_: 1 / 0)
        sync_while(mart, first=EMPTY.replace("orders", "stored"), last=LOAD.replace("orders", "stored"))
    assert mart.ids("first") == []
    mart.syncs()
    assert mart.ids("first") == mart.ids("last") == [1, 2]


def test_a_row_that_hooks_add_and_remove_is_not_left_in_a_reader(mart):
    hooks = {"pre_hook": "insert into raw.orders values (9, 9)", "post_hook": f"{EMPTY} where id = 9"}
    mart.dbt({"models/first.sql": dbt_model(ALL, materialized="table", **hooks)}).syncs()
    assert mart.ids("first") == [1, 2, 9]
    assert "db/mart/first" in mart.syncs().built


def test_a_batch_that_arrives_during_a_run_is_appended_once(mart):
    mart.dbt({"models/log.sql": dbt_model(ALL, materialized="incremental")})
    mart.sqlx(x_log=f'config {{type: "incremental"}} {SQLX_ALL}').syncs()
    mart.sql("update raw.orders set id = id + 10")
    sync_while(mart, **dict.fromkeys(["log", "x_log"], "update raw.orders set id = id + 10 where id < 20"))
    assert not mart.syncs().built
    assert mart.ids("log") == mart.ids("x_log") == [1, 2, 21, 22]


@on_postgres
def test_a_batch_that_arrives_during_a_pre_hook_is_appended_once(mart, monkeypatch):
    mart.dbt({"models/log.sql": dbt_model(ALL, materialized="incremental", pre_hook="select 'wait'")}).syncs()
    mart.sql("update raw.orders set id = id + 10")
    adapt = PostgresDraft.adapt
    with closing(Workspace.load(mart.project.root, "prod")) as other:

        def load_during_the_hook(draft, statement, tokens):
            if "'wait'" in statement:
                other.engine("db").execute("update raw.orders set id = id + 10")
            return adapt(draft, statement, tokens)

        monkeypatch.setattr(PostgresDraft, "adapt", load_during_the_hook)
        mart.syncs()
    assert not mart.syncs().built
    assert mart.ids("log") == [1, 2, 21, 22]


@on_postgres
@pytest.mark.parametrize("tool", ["dbt", "ephemeral", "sqlx"])
def test_a_batch_whose_loader_keeps_the_query_waiting_is_appended_once(mart, tool):
    if tool == "sqlx":
        mart.sqlx(log=f'config {{type: "incremental"}} {SQLX_ALL}')
    else:
        rows = ALL if tool == "dbt" else "select id from {{ ref('rows') }}"
        mart.dbt({"models/rows.sql": dbt_model(ALL, materialized="ephemeral")})
        mart.dbt({"models/log.sql": dbt_model(rows, materialized="incremental")})
    mart.syncs()
    mart.sql("update raw.orders set id = id + 10")
    with closing(open_engine(mart.engine)) as other, closing(other.connect()) as loader:

        class Loader(Listener):
            def started(self, step):
                other.fetch(loader, "begin; truncate raw.orders; insert into raw.orders values (21, 1)")

        workspace = mart.project.workspace
        running = Execution(workspace, sync_request(workspace.graph), listener=Loader()).start()
        waiting = "select 1 from pg_locks where not granted and relation = 'raw.orders'::regclass"
        eventually(lambda: other.query(waiting))
        other.fetch(loader, "commit")
        assert running.result().ok
    assert not mart.syncs().built
    assert mart.ids("log") == [1, 2, 21]


def test_a_runs_own_commits_cause_no_scans(mart, monkeypatch):
    models = {f"models/m{n}.sql": dbt_model(ALL, materialized="table") for n in range(6)}
    mart.engine = {**mart.engine, "threads": 1}
    mart.dbt(models).syncs()
    scans = []
    for owner, name in ((DuckDBSignals, "_checksum"), (PostgresSignals, "_scan")):
        scan = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, scan=scan: scans.append(1) or scan(*given))
    counts = []
    while len(counts) < 5 and 2 not in counts:  # on PostgreSQL, autovacuum and other tests commit too
        mart.sql("update raw.orders set id = id + 1")
        scans.clear()
        assert len(mart.syncs().built) == 6
        counts.append(len(scans))
    assert 2 in counts  # as the run begins, and as it ends


@on_postgres
def test_dbt_names_that_differ_only_in_case_need_quoting(mart):
    models = {f"models/{n}.sql": dbt_model("select 1", alias=alias) for n, alias in enumerate(["T", "t"])}
    assert {"db/mart/T", "db/mart/t"} <= mart.dbt(models).project.workspace.graph.nodes.keys()
    mart.dbt({"dbt_project.yml": DBT_PROJECT + "quoting: {identifier: false}"})
    with pytest.raises(UsageError, match="as one table"):
        mart.project.workspace.graph  # noqa: B018
